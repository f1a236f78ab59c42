//! The TCP exchange by which the two ends learn each other's address.
//!
//! The client sends its address, the server answers with its own, and the client says "done".
//! Each is text with a final NUL; an address is `LID:QPN:PSN:GID` in hexadecimal.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rdma_kit::{Gid, QueueAddress};
use rustix::net::sockopt::{Timeout, set_socket_timeout};

const ADDRESS_BYTES: usize = 4 + 1 + 6 + 1 + 6 + 1 + 32 + 1;
const DONE: [u8; 5] = *b"done\0";

pub struct Exchange(TcpStream);

impl Exchange {
    pub fn dial(host: &str, port: u16, timeout: Duration) -> Result<Self> {
        let stream = TcpStream::connect((host, port))
            .with_context(|| format!("cannot connect to {host}:{port}"))?;
        Self::over(stream, timeout)
    }

    pub fn accept(port: u16, timeout: Duration) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))
            .with_context(|| format!("cannot listen on port {port}"))?;
        set_socket_timeout(&listener, Timeout::Recv, Some(timeout))?;
        Self::over(listener.accept().context("no client came")?.0, timeout)
    }

    fn over(stream: TcpStream, timeout: Duration) -> Result<Self> {
        stream.set_read_timeout(Some(timeout))?;
        Ok(Self(stream))
    }

    pub fn local_ip(&self) -> Option<IpAddr> {
        self.0.local_addr().ok().map(|address| address.ip())
    }

    pub fn send_address(&mut self, address: &QueueAddress) -> Result<()> {
        let gid = u128::from_be_bytes(address.gid.0);
        let text = format!(
            "{:04x}:{:06x}:{:06x}:{gid:032x}\0",
            address.lid, address.queue_pair, address.first_packet
        );
        Ok(self.0.write_all(text.as_bytes())?)
    }

    pub fn receive_address(&mut self) -> Result<QueueAddress> {
        let mut bytes = [0; ADDRESS_BYTES];
        self.0
            .read_exact(&mut bytes)
            .context("the peer sent no address")?;
        let text = String::from_utf8_lossy(&bytes);
        parse(&text).with_context(|| format!("the peer sent {text:?}, which is no address"))
    }

    pub fn send_done(mut self) -> Result<()> {
        Ok(self.0.write_all(&DONE)?)
    }

    pub fn receive_done(mut self) -> Result<()> {
        let mut bytes = [0; DONE.len()];
        self.0
            .read_exact(&mut bytes)
            .context("the client did not finish the exchange")?;
        ensure!(
            bytes == DONE,
            "the client sent {bytes:?} in place of \"done\""
        );
        Ok(())
    }
}

fn parse(text: &str) -> Option<QueueAddress> {
    let fields = text
        .strip_suffix('\0')?
        .split(':')
        .map(|field| u128::from_str_radix(field, 16).ok());
    let [lid, queue_pair, first_packet, gid] =
        fields.collect::<Option<Vec<_>>>()?.try_into().ok()?;
    Some(QueueAddress::new(
        Gid(gid.to_be_bytes()),
        lid.try_into().ok()?,
        queue_pair.try_into().ok()?,
        first_packet.try_into().ok()?,
    ))
}
