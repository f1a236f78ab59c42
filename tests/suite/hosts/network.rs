//! The two guests' network, and the line by which a test commands the other guest.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv6Addr, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};

use crate::support::PATIENCE;

pub const THERE_V4: &str = "10.77.0.2";
pub const THERE_V6: &str = "[fd77::2]";
pub const CONTROL: (Ipv6Addr, u16) = (Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, 0, 2), 7000);

pub const LOSSY: &str = "tc qdisc add dev eth0 root netem loss 5% delay 2ms";
pub const DISORDERLY: &str = "tc qdisc add dev eth0 root netem loss 5% delay 2ms 1ms reorder 25%";
pub const LINK_DOWN: &str = "ip link set eth0 down";
const RESET: &str = "tc qdisc del dev eth0 root 2>/dev/null; \
    echo 1 >/proc/sys/net/ipv6/conf/eth0/keep_addr_on_down && \
    ip link set eth0 mtu 9000 up && ip address replace 10.77.0.$GUEST/24 dev eth0";

/// If rdma_cm sends while the link is down, rxe fails the kernel's queue pair 1 for good. Linux 6.1
/// does not even show that.
const REVIVE_DEVICE: &str = "rdma link delete rxe0 && rdma link add rxe0 type rxe netdev eth0";

/// Undoes what an earlier test did to this guest's device, which must not be open.
pub fn revive_device() {
    shell(1, REVIVE_DEVICE);
}

/// Runs a shell command in this guest, which is the `guest`th.
pub fn shell(guest: u8, command: &str) {
    assert!(super::in_two_guests(), "this would change a real network");
    let status = Command::new("/bin/sh")
        .args(["-c", command])
        .env("GUEST", guest.to_string())
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .status();
    assert!(status.unwrap().success(), "`{command}` failed");
}

/// A sound network, and a new process on the other guest that ends when this is dropped.
pub struct Network(BufReader<TcpStream>);

impl Network {
    pub fn new() -> Self {
        shell(1, RESET);
        let deadline = Instant::now() + 2 * PATIENCE;
        let line = loop {
            match TcpStream::connect_timeout(&CONTROL.into(), PATIENCE) {
                Ok(line) => break line,
                Err(error) => assert!(Instant::now() < deadline, "no other guest: {error}"),
            }
            std::thread::sleep(Duration::from_millis(100));
        };
        line.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut network = Self(BufReader::new(line));
        network.there(RESET);
        network
    }

    pub fn here(&self, command: &str) {
        shell(1, command);
    }

    pub fn both(&mut self, command: &str) {
        self.there(command);
        self.here(command);
    }

    pub fn repair(&mut self) {
        self.here(RESET);
        self.there(RESET);
    }

    /// Resets the other guest's processor, so that nothing is closed or said.
    pub fn crash_the_other_guest(&mut self) {
        writeln!(self.0.get_mut(), "echo b >/proc/sysrq-trigger").unwrap();
    }

    pub fn there(&mut self, command: &str) {
        writeln!(self.0.get_mut(), "{command}").unwrap();
        let mut answer = String::new();
        self.0.read_line(&mut answer).unwrap();
        assert_eq!(answer, "done\n", "`{command}` failed there");
    }
}
