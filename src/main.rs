//! The `rdma-kit` command.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use rdma_kit::Device;

#[derive(Parser)]
#[command(version, about)]
enum Command {
    /// List each device's best port and its GIDs, and mark the default choice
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
    for name in Device::names()? {
        let chosen = default.as_ref().ok().filter(|device| device.name() == name);
        match chosen.cloned().map_or_else(|| Device::open(&name), Ok) {
            Ok(device) => describe(out, &device, chosen.is_some())?,
            Err(error) => writeln!(out, "{name}: {error}")?,
        }
    }
    Ok(default.map(drop)?)
}

fn describe(out: &mut impl Write, device: &Device, is_default: bool) -> io::Result<()> {
    let port = device.port()?;
    let mark = if is_default { " (default)" } else { "" };
    writeln!(
        out,
        "{device}{mark}: {:?}, MTU {}",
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
