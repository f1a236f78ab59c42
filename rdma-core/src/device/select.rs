//! Chooses a device and port: by name, or the best there is.

use std::sync::Arc;

use rdma_sys_gen::Verbs;

use super::context::{Context, DeviceList};
use super::{Device, PortState, Route};
use crate::{Error, NoDevice, Result};

/// `NAME[:PORT[:GID_INDEX]]`.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Selector<'a> {
    name: &'a str,
    port: Option<u8>,
    gid_index: Option<u8>,
}

impl<'a> Selector<'a> {
    pub(super) fn parse(text: &'a str) -> Result<Self> {
        let invalid = || {
            Error::InvalidInput(format!(
                "`{text}` is not a device; write NAME[:PORT[:GID_INDEX]], such as `mlx5_0:1:3`"
            ))
        };
        let mut parts = text.trim().splitn(3, ':');
        let name = parts
            .next()
            .filter(|name| !name.is_empty())
            .ok_or_else(invalid)?;
        let mut number = || {
            parts
                .next()
                .map(str::parse)
                .transpose()
                .map_err(|_| invalid())
        };
        Ok(Self {
            name,
            port: number()?,
            gid_index: number()?,
        })
    }

    pub(super) fn open(&self) -> Result<Device> {
        let mut names = Vec::new();
        let mut failure = None;
        // The software device comes first, so that naming it never loads the system's library.
        for list in software_devices()
            .into_iter()
            .chain(std::iter::once_with(system_devices))
        {
            match list {
                Ok(list) => match list.open(self.name) {
                    Some(context) => return self.on(context?),
                    None => names.extend(list.names()),
                },
                Err(error) => failure = Some(error),
            }
        }
        let detail = match failure {
            Some(error) if names.is_empty() => error.to_string(),
            _ => format!("this machine has {}", names.join(", ")),
        };
        Err(NoDevice::NotFound {
            name: self.name.into(),
            detail,
        }
        .into())
    }

    fn on(&self, context: Context) -> Result<Device> {
        let ports = context.limits().ports;
        if let Some(port) = self.port.filter(|port| !(1..=ports).contains(port)) {
            return Err(Error::InvalidInput(format!(
                "{} has no port {port}; its ports are 1 to {ports}",
                self.name
            )));
        }
        let device = Device {
            gid_index: self.gid_index,
            ..fastest_port([Ok(context)], self.port)?
        };
        if self.gid_index.is_some() {
            device.choose_gid(Route::default())?;
        }
        Ok(device)
    }
}

pub(super) fn best() -> Result<Device> {
    let list = match (system_devices(), software_devices()) {
        (Err(Error::NoDevice(_)), Some(software)) => {
            tracing::warn!(
                "there is no RDMA device, so the software device soft0 is used; it reaches this host only"
            );
            software?
        }
        (system, _) => system?,
    };
    fastest_port(list.names().iter().filter_map(|name| list.open(name)), None)
}

pub(super) fn names() -> Result<Vec<String>> {
    let mut names = match (system_devices(), cfg!(feature = "soft")) {
        (Err(Error::NoDevice(_)), true) => Vec::new(),
        (system, _) => system?.names(),
    };
    for name in software_devices()
        .transpose()?
        .iter()
        .flat_map(DeviceList::names)
    {
        // A preloaded software device is among the system's already.
        if !names.contains(&name) {
            names.push(name);
        }
    }
    Ok(names)
}

fn fastest_port(
    contexts: impl IntoIterator<Item = Result<Context>>,
    only: Option<u8>,
) -> Result<Device> {
    let mut best: Option<(u32, Device)> = None;
    let mut unusable = Vec::new();
    for context in contexts {
        let context = match context {
            Ok(context) => Arc::new(context),
            Err(error) => {
                unusable.push(error.to_string());
                continue;
            }
        };
        for number in
            (1..=context.limits().ports).filter(|&number| only.is_none_or(|only| only == number))
        {
            let device = Device {
                context: context.clone(),
                port: number,
                gid_index: None,
            };
            match device.port() {
                Ok(port) if port.state != PortState::Active => {
                    unusable.push(format!("{device} is {:?}", port.state))
                }
                Ok(port)
                    if best
                        .as_ref()
                        .is_none_or(|(speed, _)| port.megabits_per_second > *speed) =>
                {
                    best = Some((port.megabits_per_second, device));
                }
                Ok(_) => {}
                Err(error) => unusable.push(error.to_string()),
            }
        }
    }
    best.map(|(_, device)| device)
        .ok_or_else(|| NoDevice::NoActivePort(unusable.join("; ")).into())
}

fn system_devices() -> Result<DeviceList> {
    DeviceList::new(Verbs::system().map_err(NoDevice::NoLibrary)?)
}

fn software_devices() -> Option<Result<DeviceList>> {
    #[cfg(feature = "soft")]
    return Some(DeviceList::new(rdma_soft::verbs()));
    #[cfg(not(feature = "soft"))]
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn port_and_gid_index_are_optional() {
        for (text, port, gid_index) in [
            ("rxe0", None, None),
            (" rxe0:2\n", Some(2), None),
            ("rxe0:1:0", Some(1), Some(0)),
        ] {
            assert_eq!(
                Selector::parse(text).unwrap(),
                Selector {
                    name: "rxe0",
                    port,
                    gid_index
                }
            );
        }
    }

    #[test]
    fn a_malformed_selector_is_quoted_in_the_error() {
        for text in ["", ":1", "rxe0:", "rxe0:one", "rxe0:1:256", "rxe0:1:2:3"] {
            let message = Selector::parse(text).unwrap_err().to_string();
            assert!(
                message.starts_with(&format!("`{text}` is not a device")),
                "{message}"
            );
        }
    }
}
