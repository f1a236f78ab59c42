//! Choosing a device.

use rdma_kit::{Device, Error, NoDevice, PortState};

use crate::support::assert_mentions;

fn the_default_device_is_listed_active_and_addressable() {
    let device = Device::open_default().unwrap();
    assert!(
        Device::names()
            .unwrap()
            .iter()
            .any(|name| name == device.name())
    );
    assert_eq!(device.port().unwrap().state, PortState::Active);
    assert!(!device.gids().unwrap().is_empty());
}

fn a_named_device_that_is_absent_is_an_error_that_lists_the_others() {
    let present = Device::open_default().unwrap();
    let error = Device::open("nosuch0").unwrap_err();
    assert!(matches!(error, Error::NoDevice(NoDevice::NotFound { .. })));
    assert_mentions(&error, "`nosuch0`");
    assert_mentions(&error, present.name());
}

fn a_named_port_and_gid_are_used_or_refused() {
    let device = Device::open_default().unwrap();
    let (name, port, entry) = (
        device.name(),
        device.port().unwrap().number,
        device.gids().unwrap()[0],
    );
    let chosen = Device::open(&format!("{name}:{port}:{}", entry.index)).unwrap();
    let domain = rdma_kit::ProtectionDomain::new(&chosen).unwrap();
    let mut completions = rdma_kit::CompletionQueue::new(&chosen, 128).unwrap();
    let queue_pair = rdma_kit::QueuePair::builder()
        .build(&domain, &mut completions)
        .unwrap();
    assert_eq!(queue_pair.address(None).unwrap().gid, entry.gid);

    assert_mentions(
        Device::open(&format!("{name}:99")).unwrap_err(),
        "has no port 99",
    );
    assert_mentions(
        Device::open(&format!("{name}:{port}:250")).unwrap_err(),
        "no GID at index 250",
    );
}

roles!(TESTS:
    the_default_device_is_listed_active_and_addressable,
    a_named_device_that_is_absent_is_an_error_that_lists_the_others,
    a_named_port_and_gid_are_used_or_refused,
);
