//! Copies a file to a second process by RPC.
//!
//! ```sh
//! cargo run --release --example file_copy -- SRC DST
//! ```

mod destination;
mod protocol;
mod receiver;
mod sender;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

/// Copies a file to a second process over RDMA. Set RDMA_DEVICE to choose the device.
#[derive(Parser)]
#[command(name = "file_copy")]
struct Arguments {
    /// The file to read
    #[arg(value_name = "SRC")]
    source: PathBuf,
    /// The file to write, or a folder to put it in
    #[arg(value_name = "DST")]
    destination: PathBuf,
    /// Be the receiver: create SRC with these permissions, and rename it to DST when it is whole
    #[arg(long, hide = true)]
    receive_with_mode: Option<u32>,
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("file_copy: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(
    Arguments {
        source,
        destination,
        receive_with_mode,
    }: Arguments,
) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = match receive_with_mode {
        Some(mode) => runtime.block_on(receiver::run(source, destination, mode)),
        None => runtime.block_on(sender::run(&source, &destination)),
    };
    // A thread may be stuck reading a pipe that has no more to say.
    runtime.shutdown_background();
    outcome
}
