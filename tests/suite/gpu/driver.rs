//! Habits of the real driver, and of the programs that share it with us.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::mpsc;
use std::task::Waker;

use rdma_kit::MemoryOptions;
use rdma_kit::cuda::Span;
use rdma_kit::net::TransferOptions;

use super::*;
use crate::support::PATIENCE;

roles!(TESTS:
    transfers_go_on_while_another_thread_captures_a_graph,
    a_kernel_that_found_no_room_is_loaded_again,
    an_error_of_a_later_driver_is_named,
    a_gpus_memory_is_never_paged_on_demand,
    no_owner_is_dropped_while_a_copy_runs,
);

fn after_event(gpu: &Gpu, state: u32) -> TransferOptions {
    let word = Arc::new(AtomicU32::new(state));
    // SAFETY: the clone keeps the stand-in's event.
    TransferOptions::new().after(unsafe { gpu.adopt_event(word.as_ptr().cast(), word.clone()) })
}

fn transfers_go_on_while_another_thread_captures_a_graph() {
    let gpu = stand_in("");
    control(c"STAND_IN_CAPTURES").store(1, SeqCst);
    on_one_runtime(async || {
        let rig = staging::rig(&gpu, false, &options()).await;
        let transfer = rig.list.start_with(after_event(&gpu, 1)).unwrap();
        transfer.wait().await.unwrap();
    });
}

fn a_kernel_that_found_no_room_is_loaded_again() {
    let gpu = stand_in("");
    control(c"STAND_IN_LOAD_FAILURES").store(1, SeqCst);
    on_one_runtime(async || drop(staging::rig(&gpu, false, &options()).await));
}

fn an_error_of_a_later_driver_is_named() {
    let gpu = stand_in("");
    on_one_runtime(async || {
        let rig = staging::rig(&gpu, false, &options()).await;
        let transfer = rig.list.start_with(after_event(&gpu, 3)).unwrap();
        assert_mentions(
            transfer.wait().await.unwrap_err(),
            "CUDA_ERROR_OF_A_LATER_DRIVER",
        );
    });
}

/// The kernel refuses that for a dma-buf, and takes any address for it, which then faults in a transfer.
fn a_gpus_memory_is_never_paged_on_demand() {
    let gpu = stand_in("dma-buf");
    on_one_runtime(async || {
        let node = match rig::is_soft0() {
            true => soft::with_profile("mlx5", Node::new),
            false => Node::new(),
        };
        let node = node.unwrap();
        if !node.device().limits().on_demand_paging {
            skip("the device has no paging on demand");
        }
        let path = |options| {
            let builder = SharedPool::builder().gpu(gpu.allocate(8).unwrap());
            let pool = builder.options(options).build(&node);
            pool.unwrap().gpu_paths()[0].1
        };
        assert_eq!(path(MemoryOptions::ON_DEMAND), path(MemoryOptions::empty()));
    });
}

/// An owner may want the lock of an engine, which may be waiting for that copy.
fn no_owner_is_dropped_while_a_copy_runs() {
    struct OnDrop(Box<dyn FnMut() + Send + Sync>);
    impl Drop for OnDrop {
        fn drop(&mut self) {
            self.0();
        }
    }

    let gpu = stand_in("");
    let buffer = gpu.allocate(2).unwrap();
    let copy = |on_drop: Box<dyn FnMut() + Send + Sync>| {
        let span = Span {
            target: buffer.address(),
            source: buffer.address() + 1,
            length: 1,
        };
        // SAFETY: the clone keeps both bytes.
        unsafe {
            gpu.copy(
                vec![span],
                (buffer.clone(), OnDrop(on_drop)),
                Waker::noop().clone(),
            )
        }
    };
    // The first owner holds the thread up, so that the other two copies are taken together.
    let (gate, (report, reports)) = (Arc::new(std::sync::Barrier::new(2)), mpsc::channel());
    let other_side = gate.clone();
    let _first = copy(Box::new(move || _ = (other_side.wait(), other_side.wait())));
    gate.wait();
    let running = copy(Box::new(|| ()));
    let running = std::mem::ManuallyDrop::new(running);
    drop(copy(Box::new(move || {
        report.send(running.outcome().is_some()).unwrap()
    })));
    gate.wait();
    assert!(reports.recv_timeout(PATIENCE).unwrap());
}
