//! A peer that says whatever a script has it say. The fuzzer runs this too.

use std::time::{Duration, Instant};

use futures_util::{AsyncReadExt, FutureExt};
use rdma_kit::net::{Connection, Listener, Node, Options, Stream};
use rdma_kit::{Device, Rights};
use tokio::task::yield_now;

/// 32 receives of 4 KiB, a window of 1 MiB, messages of up to 1 GiB, and a time-out of an hour.
pub const HELLO: &[u8] = b"RNET\x01\x20\0\0\x10\0\0\0\0\x10\0\0\0\0\x40\0\0\0\0\x80\xee\x36\0\0\0";
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_STEPS: usize = 24;

pub struct Stage {
    node: Node,
    listener: Listener,
}

impl Stage {
    pub async fn new(device: &Device) -> Self {
        let node = Node::builder().device(device).build().unwrap();
        let options = (Options::new().peer_timeout(PATIENCE))
            .window(300)
            .max_message_size(1 << 16)
            .lending_quota(1 << 16);
        let listener = node.listen_with("127.0.0.1:0", &options).await.unwrap();
        Self { node, listener }
    }

    /// Each step of `script` is an action, a length and that many bytes. Those of the first flip
    /// bits of the hello. Tells whether the victim's program got a message or memory.
    pub async fn play(&self, mut script: &[u8]) -> bool {
        let mut steps = std::iter::from_fn(|| {
            let [action, length] = *script.split_off(..2)?.first_chunk()?;
            Some((action, script.split_off(..usize::from(length))?))
        });
        let mut hello = HELLO.to_vec();
        let flips = steps.next().unwrap_or_default().1;
        (hello.iter_mut().zip(flips)).for_each(|(byte, flip)| *byte ^= flip);
        let (address, options) = (self.listener.local_address(), Options::new().raw());
        let Ok(impostor) = self.node.connect_with(address, &options.token(hello)).await else {
            return false;
        };
        let victim = self.listener.accept().await.unwrap();
        let got_something = act(impostor, victim, steps.take(MAX_STEPS)).await;

        let deadline = Instant::now() + PATIENCE;
        while self.node.connections() + self.node.allocator().statistics().in_use > 0 {
            assert!(Instant::now() < deadline, "something was never released");
            yield_now().await;
        }
        got_something
    }
}

async fn act(
    impostor: Connection,
    victim: Connection,
    steps: impl Iterator<Item = (u8, &[u8])>,
) -> bool {
    let (mut stream, mut has_read) = (Stream::from(victim.clone()), false);
    let (mut loans, mut waits) = (Vec::new(), Vec::new());
    for (action, bytes) in steps {
        match action % 12 {
            0 => waits.push(offer(&victim).boxed()),
            1 => waits.push(borrow(&victim).boxed()),
            2 => waits.push(victim.send(bytes).map(drop).boxed()),
            3 => waits.push(victim.next_handed_back().map(drop).boxed()),
            4 => (loans, waits) = Default::default(),
            5 => has_read |= matches!(stream.read(&mut [0; 99]).now_or_never(), Some(Ok(1..))),
            6 => loans.extend(victim.next_offer().now_or_never().and_then(Result::ok)),
            _ => drop(impostor.send(bytes).await),
        }
        yield_now().await;
        waits.retain_mut(|wait| wait.now_or_never().is_none());
    }
    let _may_have_ended = impostor.send(b"no frame").await;
    let ending = async {
        let _with_any_reason = victim.closed().await;
        futures_util::future::join_all(waits).await;
    };
    let ended = tokio::time::timeout(PATIENCE, ending).await;
    ended.expect("the victim still waits");
    has_read || !loans.is_empty()
}

async fn offer(victim: &Connection) {
    let mut buffer = victim.allocator().try_allocate(8).unwrap();
    buffer.extend_from_slice(&[7; 8]).unwrap();
    if let Ok(mut offer) = victim.offer(buffer, Rights::READ_WRITE).await {
        let _however_it_ends = offer.returned().await;
    }
}

async fn borrow(victim: &Connection) {
    if let Ok(remote) = victim.request_memory(8, Rights::READ_WRITE).await {
        let _however_it_ends = remote.renew().await;
        let buffer = victim.allocator().try_allocate(8).unwrap();
        let _with_a_forged_key = victim.read(buffer, &remote).await;
    }
}
