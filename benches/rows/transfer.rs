//! Transfers between two shared pools, with default settings on a single-threaded tokio runtime.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rdma_kit::Rights;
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
}

pub fn run(workload: &str, role: Role, time: Duration) -> Result<()> {
    let shape: Shape = match workload.split('-').collect::<Vec<&str>>()[1..] {
        ["small", _] => Shape {
            pool: 8 << 20,
            page: 1 << 10,
            pages: 4096,
            is_read: false,
            is_prepared: true,
        },
        [way, pool] => Shape {
            pool: pool.parse()?,
            page: 32 << 10,
            pages: 256,
            is_read: way == "read",
            is_prepared: false,
        },
        _ => bail!("there is no workload {workload}"),
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let node: Node = Node::new()?;
        let pool: SharedPool = SharedPool::builder()
            .regions(1, shape.pool)
            .rights(Rights::READ_WRITE)
            .build(&node)?;
        if shape.is_read == matches!(role, Role::Server) {
            (0..shape.pool)
                .step_by(shape.page)
                .try_for_each(|offset| pool.copy_in(offset, &offset.to_le_bytes()))?;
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
                client.share(&pool, "pool")?;
                Ok(client.closed().await?)
            }
        }
    })
}

/// Counts pages.
async fn measure(
    node: &Node,
    pool: &SharedPool,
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
            true => remote.prepare_read(pool, pages.iter().copied()),
            false => remote.prepare_write(pool, pages.iter().copied()),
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
        let (mut label, target): ([u8; 8], usize) = ([0; 8], page.target as usize);
        if !shape.is_read {
            remote
                .prepare_read(pool, [Page::new(target, page.target, 8)])?
                .start()?
                .wait()
                .await?;
        }
        pool.copy_out(target, &mut label)?;
        ensure!(
            usize::from_le_bytes(label) == page.source,
            "{page:?} arrived wrong"
        );
    }
    figures.per_second *= shape.pages as f64;
    Ok(figures)
}
