//! The process that the checker's pages come from.

use anyhow::Result;
use fastrand::Rng;
use rdma_kit::net::{Node, Peer, SharedPool, TransferOptions};
use rdma_kit::{Device, Rights};

use super::{Command, PAGE, PAGES, break_rail, contents, options, to_pages};

/// Prints the address that it listens on, and serves until it is killed.
pub async fn serve(rails: Vec<Device>, address: &str) -> Result<()> {
    let node: Node = Node::builder().rails(rails).build()?;
    let pool: SharedPool = SharedPool::builder()
        .regions(2, PAGES / 2 * PAGE)
        .rights(Rights::READ)
        .build(&node)?;
    (0..PAGES).try_for_each(|page| pool.copy_in(page * PAGE, &contents(page)))?;
    // A short lane makes a cancel find part of a transfer unsent.
    let listener = node
        .listen_for_peers(address, &options().bytes_in_flight(1))
        .await?;
    println!("{}", listener.local_address());
    loop {
        tokio::spawn(obey(listener.accept().await?, pool.clone()));
    }
}

async fn obey(checker: Peer, pool: SharedPool) -> Result<()> {
    checker.share(&pool, "source")?;
    let target = checker.pool("target").await?;
    while let Some(message) = checker.receive().await? {
        match postcard::from_bytes(&message)? {
            Command::Write { id, pages } => {
                let list = target.prepare_write(&pool, to_pages(&pages))?;
                if let Ok(write) = list.start_with(TransferOptions::new().expected_as(id)) {
                    tokio::spawn(async move { write.wait().await });
                }
            }
            Command::Freeze(time) => {
                let script: String = format!(
                    "exec 2>&-; kill -STOP {0}; sleep {1}; kill -CONT {0}",
                    std::process::id(),
                    time.as_secs_f64()
                );
                let mut shell = tokio::process::Command::new("/bin/sh")
                    .args(["-c", &script])
                    .spawn()?;
                tokio::spawn(async move { shell.wait().await });
            }
            Command::BreakRail { seed } => {
                let checker: Peer = checker.clone();
                tokio::spawn(async move { break_rail(&checker, &mut Rng::with_seed(seed)).await });
            }
        }
    }
    Ok(())
}
