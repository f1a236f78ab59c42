//! One prefill worker, and several decode workers that pull the KV caches of their requests from it.
//!
//! The prefill's cache is one shared pool with a region for each layer. It keeps a request's blocks until
//! the decoder's read has an outcome, which is a fence: the blocks can be used again at once. One request
//! is cancelled, and one worker restarts in the middle of a request.

mod roles;

use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join3;
use rdma_kit::net::prelude::{
    Node, Options, Page, Peer, RemotePool, SharedPool, Transfer, TransferOptions,
};
use rdma_kit::{QueuePairBuilder, Rights};

const LAYERS: usize = 8;
/// In each layer of the prefill's cache, and in a request.
const BLOCKS: u8 = 8;
const REQUEST_BLOCKS: usize = 2;
/// The keys and values of 16 tokens: 2 heads of 64 half-precision numbers.
const PAGE_BYTES: usize = 2 * 16 * 2 * 64 * 2;
const PATIENCE: Duration = Duration::from_secs(60);

fn main() -> ExitCode {
    roles::run(prefill, decode)
}

/// Stands in for the model.
fn contents(request: u8, layer: usize, place: usize) -> Vec<u8> {
    [request, layer as u8, place as u8, 1].repeat(PAGE_BYTES / 4)
}

/// Each of a request's pages, as its layer and its place in the request.
fn pages() -> impl Iterator<Item = (usize, usize)> {
    (0..LAYERS).flat_map(|layer| (0..REQUEST_BLOCKS).map(move |place| (layer, place)))
}

/// Where the prefill keeps a block of a layer.
fn offset(layer: usize, block: u8) -> usize {
    (layer * usize::from(BLOCKS) + usize::from(block)) * PAGE_BYTES
}

async fn prefill(address: &str, settings: QueuePairBuilder) -> Result<()> {
    let node: Node = Node::new()?;
    let listener = node
        .listen_for_peers(address, &Options::new().queue_pair(settings))
        .await?;
    let layers = SharedPool::builder().regions(LAYERS, usize::from(BLOCKS) * PAGE_BYTES);
    let cache: SharedPool = layers.rights(Rights::READ).build(&node)?;
    let free: Arc<Mutex<Vec<u8>>> = Arc::new(Mutex::new((0..BLOCKS).collect()));
    loop {
        // A decoder that fails harms no other.
        tokio::spawn(serve(listener.accept().await?, cache.clone(), free.clone()));
    }
}

async fn serve(decoder: Peer, cache: SharedPool, free: Arc<Mutex<Vec<u8>>>) -> Result<()> {
    decoder.share(&cache, "cache")?;
    while let Some(message) = decoder.receive().await? {
        let request: u8 = *message.first().context("an empty request")?;
        let read: Transfer = decoder.expect(PATIENCE)?;
        let blocks: Vec<u8> = {
            let mut free = free.lock().unwrap();
            let left: usize = free
                .len()
                .checked_sub(REQUEST_BLOCKS)
                .context("the cache is full")?;
            free.split_off(left)
        };
        for (layer, place) in pages() {
            let start: usize = offset(layer, blocks[place]);
            (cache.slice_mut(start..start + PAGE_BYTES)?)
                .copy_from_slice(&contents(request, layer, place));
        }
        let _ends_the_read_too = decoder
            .send(&[&read.id().to_le_bytes(), &blocks[..]].concat())
            .await;
        if let Err(error) = read.wait().await {
            eprintln!("prefill: request {request} is given up: {error}");
        }
        free.lock().unwrap().extend(blocks);
    }
    Ok(())
}

struct Decoder {
    prefill: Peer,
    remote: RemotePool,
    /// No peer can write it, so it lends slices.
    cache: SharedPool,
}

impl Decoder {
    async fn start(address: &str, settings: &QueuePairBuilder) -> Result<Self> {
        let options = Options::new()
            .queue_pair(settings.clone())
            .retrying()
            .connect_timeout(PATIENCE);
        let prefill: Peer = Node::new()?.add_peer(address, &options).await?;
        Ok(Self {
            remote: prefill.pool("cache").await?,
            cache: SharedPool::builder()
                .regions(LAYERS, REQUEST_BLOCKS * PAGE_BYTES)
                .build(prefill.node())?,
            prefill,
        })
    }

    /// Has `request` prefilled, and starts to read its cache.
    async fn fetch(&self, request: u8) -> Result<Transfer> {
        self.prefill.send(&[request]).await?;
        let answer = self
            .prefill
            .receive()
            .await?
            .context("the prefill has left")?;
        let (id, blocks) = answer.split_first_chunk().context("a short answer")?;
        ensure!(
            blocks.len() == REQUEST_BLOCKS,
            "the block table is of another request"
        );
        let pages = (0..).zip(pages()).map(|(index, (layer, place))| {
            Page::new(
                offset(layer, blocks[place]),
                index * PAGE_BYTES as u64,
                PAGE_BYTES,
            )
        });
        let options = TransferOptions::new().expected_as(u64::from_le_bytes(*id));
        Ok(self
            .remote
            .prepare_read(&self.cache, pages)?
            .start_with(options.timeout(PATIENCE))?)
    }

    /// Gives the number of pages that it has checked.
    async fn decode(&self, request: u8) -> Result<usize> {
        self.fetch(request).await?.wait().await?;
        for (index, (layer, place)) in pages().enumerate() {
            let page = self
                .cache
                .slice(index * PAGE_BYTES..(index + 1) * PAGE_BYTES)?;
            ensure!(
                page[..] == contents(request, layer, place),
                "page {index} of request {request} is wrong"
            );
        }
        Ok(pages().count())
    }
}

async fn decode(address: &str, settings: QueuePairBuilder) -> Result<()> {
    let steady = async {
        let worker: Decoder = Decoder::start(address, &settings).await?;
        anyhow::Ok(worker.decode(1).await? + worker.decode(2).await? + worker.decode(3).await?)
    };
    let cancelling = async {
        let worker: Decoder = Decoder::start(address, &settings).await?;
        worker.fetch(4).await?.cancel().await?;
        // Nothing of request 4 can land any more, so the next takes the same pages.
        worker.decode(5).await
    };
    let restarting = async {
        drop(Decoder::start(address, &settings).await?.fetch(6).await?);
        Decoder::start(address, &settings).await?.decode(6).await
    };
    let (steady, cancelling, restarting) = try_join3(steady, cancelling, restarting).await?;
    println!(
        "verified {} pages of {PAGE_BYTES} bytes",
        steady + cancelling + restarting
    );
    Ok(())
}
