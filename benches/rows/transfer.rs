//! Transfers between two shared pools, with default settings on a single-threaded tokio runtime.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rdma_kit::Rights;
use rdma_kit::cuda::{Gpu, GpuBuffer};
use rdma_kit::net::{Node, Options, Page, PageList, Peer, RemotePool, SharedPool, Transfer};

use crate::probe::{self, Figures, Role, Stopwatch};

/// How many transfers are under way.
const DEPTH: usize = 2;

#[derive(Clone, Copy)]
struct Shape {
    pool: usize,
    page: usize,
    pages: usize,
    is_read: bool,
    /// Whether the same two lists serve throughout.
    is_prepared: bool,
    is_on_gpu: bool,
}

/// With its memory, if that is a GPU's.
struct Pool(SharedPool, Option<GpuBuffer>);

impl Pool {
    /// Writes the offset of a page at its start.
    fn label(&self, offset: usize) -> Result<()> {
        match &self.1 {
            Some(buffer) => Ok(buffer.copy_in(offset, &offset.to_le_bytes())?),
            None => Ok(self.0.copy_in(offset, &offset.to_le_bytes())?),
        }
    }

    fn label_at(&self, offset: usize) -> Result<usize> {
        let mut label: [u8; 8] = [0; 8];
        match &self.1 {
            Some(buffer) => buffer.copy_out(offset, &mut label)?,
            None => self.0.copy_out(offset, &mut label)?,
        }
        Ok(usize::from_le_bytes(label))
    }
}

pub fn run(workload: &str, role: Role, time: Duration) -> Result<()> {
    let shape: Shape = match workload.split('-').collect::<Vec<&str>>()[1..] {
        ["small", _] => Shape {
            pool: 8 << 20,
            page: 1 << 10,
            pages: 4096,
            is_read: false,
            is_prepared: true,
            is_on_gpu: false,
        },
        [way, pool] => Shape {
            pool: pool.parse()?,
            page: 32 << 10,
            pages: 256,
            is_read: way != "write",
            is_prepared: false,
            is_on_gpu: way == "gpu",
        },
        _ => bail!("there is no workload {workload}"),
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let node: Node = Node::new()?;
        let builder = SharedPool::builder().rights(Rights::READ_WRITE);
        let pool: Pool = match shape.is_on_gpu {
            true => {
                let buffer: GpuBuffer = Gpu::open(0)?.allocate(shape.pool)?;
                Pool(builder.gpu(buffer.clone()).build(&node)?, Some(buffer))
            }
            false => Pool(builder.regions(1, shape.pool).build(&node)?, None),
        };
        if shape.is_read == matches!(role, Role::Server) {
            (0..shape.pool)
                .step_by(shape.page)
                .try_for_each(|offset| pool.label(offset))?;
        }
        match role {
            Role::Client(server) => {
                probe::finish(measure(&node, &pool, server, shape, time).await?)
            }
            _ => {
                let listener = node
                    .listen_for_peers(probe::any_port(), &Options::new())
                    .await?;
                probe::announce(listener.local_address());
                let client: Peer = listener.accept().await?;
                client.share(&pool.0, "pool")?;
                Ok(client.closed().await?)
            }
        }
    })
}

/// Counts pages.
async fn measure(
    node: &Node,
    pool: &Pool,
    server: SocketAddr,
    shape: Shape,
    time: Duration,
) -> Result<Figures> {
    let remote: RemotePool = node
        .add_peer(server, &Options::new())
        .await?
        .pool("pool")
        .await?;
    let mut targets: Vec<usize> = Vec::from_iter((0..shape.pool).step_by(shape.page));
    fastrand::shuffle(&mut targets);
    let mut targets = targets.chunks(shape.pages).cycle();
    let mut choose = || -> Vec<Page> {
        let source = || fastrand::usize(..shape.pool / shape.page) * shape.page;
        let targets = targets.next().into_iter().flatten();
        Vec::from_iter(targets.map(|&target| Page::new(source(), target as u64, shape.page)))
    };
    let prepare = |pages: Vec<Page>| -> Result<(PageList, Vec<Page>)> {
        let list = match shape.is_read {
            true => remote.prepare_read(&pool.0, pages.iter().copied()),
            false => remote.prepare_write(&pool.0, pages.iter().copied()),
        };
        Ok((list?, pages))
    };
    let (mut stopwatch, mut running) =
        (Stopwatch::for_rate(time), VecDeque::<(Transfer, _)>::new());
    for _ in 0..DEPTH {
        let work: (PageList, Vec<Page>) = prepare(choose())?;
        running.push_back((work.0.start()?, work));
    }
    let (mut figures, pages): (Figures, Vec<Page>) = loop {
        let (transfer, work) = running.pop_front().context("nothing runs")?;
        transfer.wait().await?;
        if let Some(figures) = stopwatch.tick() {
            break (figures, work.1);
        }
        let work: (PageList, Vec<Page>) = if shape.is_prepared {
            work
        } else {
            prepare(choose())?
        };
        running.push_back((work.0.start()?, work));
    };
    for (transfer, _) in running {
        transfer.wait().await?;
    }
    for page in pages {
        // What was written is read back to the same place here.
        let target: usize = page.target as usize;
        if !shape.is_read {
            remote
                .prepare_read(&pool.0, [Page::new(target, page.target, 8)])?
                .start()?
                .wait()
                .await?;
        }
        ensure!(
            pool.label_at(target)? == page.source,
            "{page:?} arrived wrong"
        );
    }
    figures.per_second *= shape.pages as f64;
    Ok(figures)
}
