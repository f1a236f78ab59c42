//! The second process: serves writes until its standard input ends.

use std::cell::Cell;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result};
use rdma_kit::rpc::{Endpoint, HandlerError, Payload};
use tokio::task::spawn_blocking;

use crate::destination::Partial;
use crate::protocol::{CALLS_IN_FLIGHT, COMMIT, Digest, REQUEST_BYTES, WRITE};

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
        .bulk_buffers([(REQUEST_BYTES, CALLS_IN_FLIGHT)])
        .serve(WRITE, async move |request| {
            // A slow disk must not stall the endpoint, so the buffer visits another thread.
            let (file, chunk) = (file.clone(), request.into_payload());
            let digest = spawn_blocking(move || write_chunk(&file, &chunk)).await??;
            written.set(written.get().plus(digest));
            Ok(())
        })
        .serve(COMMIT, async move |request| {
            if request[..] != total.get().to_bytes() {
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

fn write_chunk(file: &File, chunk: &Payload) -> io::Result<Digest> {
    let (offset, bytes) = chunk
        .split_first_chunk()
        .ok_or(io::ErrorKind::InvalidData)?;
    let offset = u64::from_le_bytes(*offset);
    file.write_all_at(bytes, offset)?;
    Ok(Digest::of_chunk(offset, bytes))
}
