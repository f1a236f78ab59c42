//! A table that is written by typed RPC, and read by one-sided READ while it changes.
//!
//! A READ can see part of a write. So each slot has a checksum, and a torn read is tried again.

mod roles;

use std::cell::{Cell, RefCell};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use rdma_kit::net::{Connection, Node, RemoteMemory};
use rdma_kit::rpc::{Endpoint, Method, Session};
use rdma_kit::{Buffer, RemoteRegion, Rights};
use xxhash_rust::xxh3::xxh3_64;

const KEYS: u8 = 8;
const VERSIONS: u64 = 100;
const VALUE_BYTES: usize = 1024;
/// A checksum, then the value.
const SLOT_BYTES: usize = 8 + VALUE_BYTES;

const PUT: Method<(u8, Vec<u8>), ()> = Method::new("kv.put");
/// The port for readers, and the table.
const LOCATE: Method<(), (u16, RemoteRegion)> = Method::new("kv.locate");

fn main() -> ExitCode {
    roles::run(serve, write_and_read)
}

fn slot_of(value: &[u8]) -> Vec<u8> {
    [&xxh3_64(value).to_le_bytes(), value].concat()
}

async fn serve(address: &str) -> Result<()> {
    let (node, (host, _)) = (
        Node::new()?,
        address
            .rsplit_once(':')
            .context("an address is HOST:PORT")?,
    );
    let readers = node.listen(format!("{host}:0")).await?;
    let domain = node.allocator().domain();
    let mut table = Buffer::allocate(domain, usize::from(KEYS) * SLOT_BYTES)?;
    table.extend_from_slice(&slot_of(&[0; VALUE_BYTES]).repeat(KEYS.into()))?;
    let table = RefCell::new(domain.grant(table, Rights::READ)?);
    let location = (readers.local_address().port(), table.borrow().remote());

    let endpoint = Endpoint::builder()
        .serve_sync(LOCATE, move |_| location)
        .serve_sync(PUT, move |request| {
            let (key, value) = &*request;
            if *key >= KEYS || value.len() != VALUE_BYTES {
                return Err("there is no such slot, or the value does not fill it".into());
            }
            Ok(table
                .borrow_mut()
                .copy_in(usize::from(*key) * SLOT_BYTES, &slot_of(value))?)
        })
        .listen(address)?;
    // Reads need no code here, only a connection that stays open.
    rdma_kit::tokio::run_until(&endpoint, async {
        loop {
            let reader = readers.accept().await?;
            tokio::spawn(async move { reader.closed().await });
        }
    })
    .await?
}

async fn write_and_read(address: &str) -> Result<()> {
    let endpoint = Endpoint::builder().build()?;
    rdma_kit::tokio::run_until(&endpoint, async {
        let session = endpoint.connect(address).await?;
        let (port, table) = session.call(LOCATE, &()).await?;
        let mut server = session.peer_address();
        server.set_port(port);
        let reader = Reader {
            connection: Connection::connect(server).await?,
            table: table.into(),
            torn: Cell::new(0),
        };

        let (is_written, mut reads) = (Cell::new(false), 0u64);
        let reading = async {
            while !is_written.get() {
                reader.version_of(reads as u8 % KEYS).await?;
                reads += 1;
            }
            Ok(())
        };
        tokio::try_join!(write(&session, &is_written), reading)?;
        for key in 0..KEYS {
            ensure!(
                reader.version_of(key).await? == VERSIONS,
                "key {key} is stale"
            );
        }
        let (writes, torn) = (VERSIONS * u64::from(KEYS), reader.torn.get());
        println!("verified {reads} reads during {writes} writes; {torn} were torn and read again");
        Ok(())
    })
    .await?
}

fn value_of(version: u64) -> Vec<u8> {
    version.to_le_bytes().repeat(VALUE_BYTES / 8)
}

async fn write(session: &Session, is_written: &Cell<bool>) -> Result<()> {
    for version in 1..=VERSIONS {
        let puts = (0..KEYS).map(|key| session.call(PUT, &(key, value_of(version))));
        futures_util::future::try_join_all(puts).await?;
    }
    is_written.set(true);
    Ok(())
}

struct Reader {
    connection: Connection,
    table: RemoteMemory,
    torn: Cell<u64>,
}

impl Reader {
    async fn get(&self, key: u8) -> Result<Vec<u8>> {
        let start = u64::from(key) * SLOT_BYTES as u64;
        let slot = self
            .table
            .slice(start..start + SLOT_BYTES as u64)
            .context("no such key")?;
        let mut buffer = self.connection.allocator().allocate(SLOT_BYTES).await?;
        for _ in 0..1000 {
            buffer = self.connection.read(buffer, &slot).await?;
            let (checksum, value) = buffer.split_first_chunk().context("a short read")?;
            if u64::from_le_bytes(*checksum) == xxh3_64(value) {
                return Ok(value.into());
            }
            self.torn.update(|torn| torn + 1);
        }
        bail!("key {key} never holds still")
    }

    async fn version_of(&self, key: u8) -> Result<u64> {
        let value = self.get(key).await?;
        let version = u64::from_le_bytes(value[..8].try_into()?);
        ensure!(value == value_of(version), "key {key} mixes two versions");
        Ok(version)
    }
}
