//! The second process: serves writes until its standard input ends.

use std::cell::Cell;
use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result};
use rdma_kit::rpc::{Endpoint, HandlerError};
use tokio::task::spawn_blocking;

use crate::destination::Partial;
use crate::protocol::{CALLS_IN_FLIGHT, CHUNK_BYTES, COMMIT, Digest, WRITE};

pub async fn run(partial: PathBuf, destination: PathBuf, mode: u32) -> Result<()> {
    let created = OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(mode)
        .open(&partial);
    let file =
        Arc::new(created.with_context(|| format!("cannot write {}", destination.display()))?);
    let partial = Partial(partial);
    let written = Rc::new(Cell::new(Digest::default()));
    let total = written.clone();

    let endpoint = Endpoint::builder()
        .max_sessions(1)
        .bulk_memory(CHUNK_BYTES * CALLS_IN_FLIGHT)
        .serve(WRITE, async move |request| {
            // A slow disk must not stall the endpoint, so the buffer visits another thread.
            let (file, offset, chunk) = (file.clone(), *request, request.pull().await?);
            let writing = spawn_blocking(move || {
                file.write_all_at(&chunk, offset)
                    .map(|()| Digest::of_chunk(offset, &chunk))
            });
            let digest = writing.await??;
            written.set(written.get().plus(digest));
            Ok(())
        })
        .serve(COMMIT, async move |request| {
            if *request != total.get() {
                return Err(HandlerError::from("the checksums differ"));
            }
            let (from, to) = (partial.0.clone(), destination.clone());
            Ok(spawn_blocking(move || fs::rename(from, to)).await??)
        })
        .listen("127.0.0.1:0")?;
    println!(
        "{}",
        endpoint
            .local_address()
            .context("the endpoint is not listening")?
    );

    let sender_gone = spawn_blocking(|| io::copy(&mut io::stdin(), &mut io::sink()));
    rdma_kit::tokio::run_until(&endpoint, sender_gone).await???;
    Ok(())
}
