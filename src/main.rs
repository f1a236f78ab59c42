//! The `rdma-kit` command.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use rdma_kit::Device;

#[derive(Parser)]
#[command(version, about)]
enum Command {
    /// List every port with its GIDs, and mark the default choice
    Devices,
}

fn main() -> ExitCode {
    let Command::Devices = Command::parse();
    match list_devices(&mut io::stdout().lock()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("rdma-kit: {error}");
            ExitCode::FAILURE
        }
    }
}

fn list_devices(out: &mut impl Write) -> io::Result<()> {
    let default = Device::open_default();
    let chosen = default.as_ref().ok().map(Device::to_string);
    for device in Device::finder().list()? {
        describe(out, &device, chosen == Some(device.to_string()))?;
    }
    Ok(default.map(drop)?)
}

fn describe(out: &mut impl Write, device: &Device, is_default: bool) -> io::Result<()> {
    let port = device.port()?;
    let mark = if is_default { " (default)" } else { "" };
    writeln!(
        out,
        "{device}{mark}: {:?}, {:?}, MTU {}",
        port.state,
        port.link_layer,
        port.mtu.bytes()
    )?;
    for entry in device.gids()? {
        writeln!(
            out,
            "  GID {}: {} ({:?})",
            entry.index, entry.gid, entry.kind
        )?;
    }
    Ok(())
}
