//! A GPU's memory. Most of it runs on a stand-in for the driver, and the same checks on a real GPU.

#![allow(
    unsafe_code,
    reason = "adopts memory and events, and steers the stand-in"
)]

mod driver;
mod staging;

use std::os::unix::process::CommandExt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rdma_kit::cuda::{Gpu, GpuBuffer, GpuPath};
use rdma_kit::net::{Node, SharedPool};
use rdma_kit::rpc::{Client, Method, Payload, Reply, Server};
use rdma_kit::{Device, Rights, soft};

use crate::net::peers::{self, after, complete, scattered, share};
use crate::net::rig::{self, holding, on_one_runtime, options, require_soft0};
use crate::support::harness::{Role, command_for, own_role, skip};
use crate::support::programs::example;
use crate::support::{MIB, assert_mentions, loopback, pattern};

roles!(TESTS:
    with_no_driver_opening_says_so,
    buffers_are_zeroed_checked_and_keep_their_owners,
    pages_move_between_gpus_and_hosts_in_every_direction,
    a_card_takes_a_dma_buf_and_stages_without_one,
    a_kernel_device_takes_peer_memory,
    messages_and_bulk_come_from_and_go_to_a_gpu,
    a_real_gpu_does_all_that,
);

pub fn tests() -> Vec<Role> {
    [TESTS, driver::TESTS, staging::TESTS].concat()
}

/// Starts the test again with the stand-in in that mode. Call it first.
fn stand_in(mode: &str) -> Gpu {
    if std::env::var_os("CUDA_STAND_IN").is_none() {
        let mut again = command_for(&own_role());
        again.env("LD_LIBRARY_PATH", example("libcuda.so").parent().unwrap());
        panic!("{}", again.env("CUDA_STAND_IN", mode).exec());
    }
    Gpu::open(0).unwrap()
}

fn control(name: &std::ffi::CStr) -> &'static AtomicU64 {
    // SAFETY: the stand-in has such statics, and is never unloaded.
    unsafe {
        let library = libc::dlopen(c"libcuda.so".as_ptr(), libc::RTLD_NOW);
        libc::dlsym(library, name.as_ptr())
            .cast::<AtomicU64>()
            .as_ref()
            .unwrap()
    }
}

/// A pool with its regions, on the GPU or else on the host.
struct Cache(SharedPool, Vec<GpuBuffer>);

impl Cache {
    fn new(gpu: Option<&Gpu>, node: &Node, regions: &[usize], rights: Rights) -> Self {
        let buffers = Vec::from_iter(
            gpu.into_iter()
                .flat_map(|gpu| regions.iter().map(|&it| gpu.allocate(it).unwrap())),
        );
        let builder = match gpu {
            Some(_) => buffers
                .iter()
                .cloned()
                .fold(SharedPool::builder(), |builder, it| builder.gpu(it)),
            None => regions
                .iter()
                .fold(SharedPool::builder(), |builder, &it| builder.regions(1, it)),
        };
        Self(builder.rights(rights).build(node).unwrap(), buffers)
    }

    fn set(&self, mut bytes: &[u8]) {
        if self.1.is_empty() {
            return self.0.copy_in(0, bytes).unwrap();
        }
        for buffer in &self.1 {
            buffer
                .copy_in(0, bytes.split_off(..buffer.len()).unwrap())
                .unwrap();
        }
    }

    fn get(&self) -> Vec<u8> {
        match self.1.is_empty() {
            true => peers::contents(&self.0),
            false => self.1.iter().flat_map(bytes_of).collect(),
        }
    }
}

fn bytes_of(buffer: &GpuBuffer) -> Vec<u8> {
    Payload::try_from(buffer).unwrap().into_vec()
}

fn with_no_driver_opening_says_so() {
    match Gpu::open(0) {
        Ok(_) => skip("this machine has a GPU"),
        Err(error) => assert_mentions(error, "cannot open GPU 0: "),
    }
}

fn buffers_are_zeroed_checked_and_keep_their_owners() {
    check_buffers(&stand_in(""));
}

fn check_buffers(gpu: &Gpu) {
    assert_mentions(
        Gpu::open(u32::MAX).unwrap_err(),
        "CUDA_ERROR_INVALID_DEVICE",
    );
    assert_mentions(
        gpu.allocate(1 << 50).unwrap_err(),
        "CUDA_ERROR_OUT_OF_MEMORY",
    );
    assert_mentions(gpu.allocate(0).unwrap_err(), "0 bytes");
    let buffer = gpu.allocate(100).unwrap();
    buffer.slice(10..20).unwrap().copy_in(5, b"hello").unwrap();
    assert_mentions(buffer.copy_in(96, b"hello").unwrap_err(), "outside");
    assert_mentions(
        buffer.copy_out(usize::MAX, &mut [0; 2]).unwrap_err(),
        "outside",
    );
    assert_eq!(
        bytes_of(&buffer),
        [&[0; 15][..], b"hello", &[0; 80]].concat()
    );

    let (witness, host) = (Arc::new(()), [0u8; 8]);
    // SAFETY: the clone keeps the one range that is taken.
    let adopt =
        |address, length| unsafe { gpu.adopt(address, length, (buffer.clone(), witness.clone())) };
    for (address, length) in [
        (host.as_ptr().addr() as u64, 8),
        (buffer.address(), 0),
        (buffer.address(), usize::MAX),
    ] {
        assert_mentions(adopt(address, length).unwrap_err(), "not memory of GPU 0");
    }
    let part = adopt(buffer.address() + 15, 10)
        .unwrap()
        .slice(0..5)
        .unwrap();
    assert_eq!(
        (bytes_of(&part), Arc::strong_count(&witness)),
        (b"hello".into(), 2)
    );
    drop(part);
    assert_eq!(Arc::strong_count(&witness), 1);
}

/// Gives the path that the GPU's pools have taken.
async fn check_pages(gpu: &Gpu, node: impl Fn() -> Node) -> GpuPath {
    const BYTES: usize = 700_000;
    let mut paths = Vec::new();
    for (here, there) in [(Some(gpu), Some(gpu)), (Some(gpu), None), (None, Some(gpu))] {
        let (mover, owner) = peers::pair_on(&node(), &node(), &options()).await;
        let ours = Cache::new(here, mover.node(), &[BYTES / 2; 2], Rights::empty());
        let theirs = Cache::new(
            there,
            owner.node(),
            &[100_001, BYTES - 100_001],
            Rights::READ_WRITE,
        );
        let remote = share(&owner, &theirs.0, &mover).await;
        for (seed, longest) in [(1, 3000), (2, 300_000)] {
            let (own, far) = (pattern(seed, BYTES), pattern(seed + 10, BYTES));
            ours.set(&own);
            theirs.set(&far);
            let pages = scattered(seed, BYTES, longest);
            complete(&remote.prepare_write(&ours.0, pages.clone()).unwrap()).await;
            let far = after(far, &own, &pages);
            assert!(theirs.get() == far);
            let pages = scattered(seed + 10, BYTES, longest);
            complete(&remote.prepare_read(&ours.0, pages.clone()).unwrap()).await;
            assert!(ours.get() == after(own, &far, &pages));
        }
        paths.extend(
            [ours, theirs]
                .iter()
                .flat_map(|it| it.0.gpu_paths())
                .map(|(_, path)| path),
        );
        mover.close().await.unwrap();
    }
    assert_eq!(paths, [paths[0]; 4]);
    paths[0]
}

fn pages_move_between_gpus_and_hosts_in_every_direction() {
    let gpu = stand_in("");
    on_one_runtime(async || {
        assert_eq!(
            check_pages(&gpu, || Node::new().unwrap()).await,
            GpuPath::Staged
        );
        let mixed = SharedPool::builder()
            .gpu(gpu.allocate(8).unwrap())
            .regions(1, 8);
        assert_mentions(
            mixed.build(&Node::new().unwrap()).unwrap_err(),
            "all on that GPU",
        );
    });
}

fn a_card_takes_a_dma_buf_and_stages_without_one() {
    require_soft0();
    let gpu = stand_in("dma-buf");
    on_one_runtime(async || {
        let node = |profile| {
            let device = soft::with_profile(profile, || Device::open("soft0")).unwrap();
            Node::builder().device(&device).build().unwrap()
        };
        assert_eq!(check_pages(&gpu, || node("mlx5")).await, GpuPath::DmaBuf);
        let (buffer, card) = (gpu.allocate(3 * 4096).unwrap(), node("mlx5"));
        assert_mentions(
            buffer
                .register(node("default").allocator().domain())
                .unwrap_err(),
            "GPU memory",
        );
        // The stand-in exports only from the start of an allocation.
        let pool = SharedPool::builder()
            .gpu(buffer.slice(4096..8192).unwrap())
            .build(&card)
            .unwrap();
        assert_eq!(pool.gpu_paths()[0].1, GpuPath::Staged);

        let (client, server) = rig::pair_on(&card, &node("mlx5"), &options()).await;
        let _offer = server
            .offer(holding(&server, b"hello"), Rights::READ)
            .await
            .unwrap();
        let (target, path) = buffer
            .slice(7..12)
            .unwrap()
            .register(client.domain())
            .unwrap();
        client
            .read(target, &client.next_offer().await.unwrap())
            .await
            .unwrap();
        assert_eq!(
            (&bytes_of(&buffer)[6..13], path),
            (&b"\0hello\0"[..], GpuPath::DmaBuf)
        );
    });
}

fn a_kernel_device_takes_peer_memory() {
    if rig::is_soft0() {
        skip("soft0 never takes peer memory");
    }
    let gpu = stand_in("peer-memory");
    on_one_runtime(async || {
        assert_eq!(
            check_pages(&gpu, || Node::new().unwrap()).await,
            GpuPath::PeerMemory
        )
    });
}

fn messages_and_bulk_come_from_and_go_to_a_gpu() {
    let gpu = stand_in("");
    on_one_runtime(async || check_messages_and_bulk(&gpu).await);
}

async fn check_messages_and_bulk(gpu: &Gpu) {
    const BYTES: usize = 2 * MIB + 5;
    let (source, target) = (gpu.allocate(BYTES).unwrap(), gpu.allocate(BYTES).unwrap());
    source.copy_in(0, &pattern(1, BYTES)).unwrap();
    let (client, server) = rig::pair().await;
    client
        .send_from_gpu(&source.slice(0..50_000).unwrap())
        .await
        .unwrap();
    assert_mentions(
        server
            .receive_into_gpu(&target.slice(0..9).unwrap())
            .await
            .unwrap_err(),
        "room for 9",
    );
    assert_eq!(
        server.receive_into_gpu(&target).await.unwrap().unwrap().0,
        50_000
    );
    assert!(bytes_of(&target)[..50_000] == pattern(1, 50_000));
    let lent = futures_util::future::join(
        client.send_from(holding(&client, &[7; 9000])),
        server.receive_into_gpu(&target),
    );
    assert_eq!(lent.await.1.unwrap().unwrap().0, 9000);
    assert!(bytes_of(&target)[..9000] == [7; 9000]);
    client.close().await.unwrap();
    assert!(server.receive_into_gpu(&target).await.unwrap().is_none());

    const STORE: Method<(), Reply<()>> = Method::new("store");
    let builder = Server::builder().serve_with(STORE, target.clone(), async |target, request| {
        request.pull_into_gpu(&target).await?;
        Ok(Reply::new(
            (),
            Payload::try_from(&target.slice(0..3).unwrap())?,
        ))
    });
    let server = builder.listen(loopback()).unwrap();
    let client = Client::connect(server.local_address()).await.unwrap();
    let running = tokio::spawn(server.clone().run(tokio::spawn));
    let reply = client
        .call(STORE, &())
        .bulk(Payload::try_from(&source).unwrap())
        .await
        .unwrap();
    assert!(bytes_of(&target) == pattern(1, BYTES) && reply.bulk[..] == pattern(1, 3));
    assert_mentions(
        client
            .call(STORE, &())
            .bulk(vec![0; BYTES + 1])
            .await
            .unwrap_err(),
        "do not fit",
    );
    client.call(STORE, &()).await.unwrap();
    running.abort();
}

fn a_real_gpu_does_all_that() {
    let gpu = Gpu::open(0).unwrap_or_else(|error| skip(&format!("it needs a GPU: {error}")));
    check_buffers(&gpu);
    rig::Executor::TokioThreads.run(async {
        println!(
            "the path is {:?}",
            check_pages(&gpu, || Node::new().unwrap()).await
        );
        check_messages_and_bulk(&gpu).await;
    });
    // The driver keeps its descriptors.
    crate::support::harness::pass_with_leaks();
}
