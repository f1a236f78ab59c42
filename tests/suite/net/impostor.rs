//! A peer that says whatever a script has it say. The fuzzer runs this too.

use std::time::{Duration, Instant};

use futures_util::stream::FuturesUnordered;
use futures_util::{AsyncReadExt, FutureExt, StreamExt};
use rdma_kit::net::{Connection, Listener, Node, Options, Stream};
use rdma_kit::{Device, Rights};
use tokio::task::yield_now;

/// 32 receives of 4 KiB, a window of 1 MiB, messages of up to 1 GiB, and a time-out of an hour.
pub const HELLO: &[u8] = b"RNET\x01\x20\0\0\x10\0\0\0\0\x10\0\0\0\0\x40\0\0\0\0\x80\xee\x36\0\0\0";
/// It follows a script's hello, and announces lent messages.
const TRAILER: &[u8] = b"\x10\0\0\0\0\0\0\0\0\0\0\0";
/// How many words each kind of frame has.
pub const WORDS: [usize; 20] = [0, 0, 1, 0, 0, 3, 0, 0, 0, 1, 4, 5, 1, 1, 1, 1, 1, 2, 2, 2];
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_STEPS: usize = 24;

pub fn frame(kind: u8, words: &[u64], payload: &[u8]) -> Vec<u8> {
    let words = words.iter().flat_map(|word| word.to_le_bytes());
    [kind, 0, 0, 0, 0, 0, 0, 0]
        .into_iter()
        .chain(words)
        .chain(payload.iter().copied())
        .collect()
}

/// Makes a frame of a byte for its kind, one for each word and one for its flag. Random bytes are
/// almost never a frame, and would reach little beyond the parser.
fn expand(short: &[u8]) -> Vec<u8> {
    let byte = |index: usize| short.get(index).copied().unwrap_or_default();
    let kind = byte(0) % 18 + 1;
    let words = [1, 2, 3, 4, 5].map(|index| match byte(index) {
        small @ ..192 => u64::from(small % 16),
        255 => u64::MAX,
        large => 1 << (large - 192),
    });
    let payload = if kind <= 3 || kind == 18 { short } else { &[] };
    let mut bytes = frame(kind, &words[..WORDS[usize::from(kind)]], payload);
    bytes[1] = byte(6) % 3;
    bytes
}

/// Each step of a script is an action, a length and that many bytes. Those of the first flip bits
/// of the hello.
pub struct Script<'a> {
    pub hello: Vec<u8>,
    pub steps: Vec<(u8, &'a [u8])>,
}

impl<'a> Script<'a> {
    pub fn new(mut bytes: &'a [u8]) -> Self {
        let mut steps = std::iter::from_fn(|| {
            let [action, length] = *bytes.split_off(..2)?.first_chunk()?;
            Some((action, bytes.split_off(..usize::from(length))?))
        });
        let mut hello = HELLO.to_vec();
        let flips = steps.next().unwrap_or_default().1;
        (hello.iter_mut().zip(flips)).for_each(|(byte, flip)| *byte ^= flip);
        hello.extend_from_slice(TRAILER);
        let steps = steps.take(MAX_STEPS).collect();
        Self { hello, steps }
    }
}

pub struct Deadline(Instant);

impl Deadline {
    pub fn start() -> Self {
        Self(Instant::now() + PATIENCE)
    }

    pub fn check(&self, complaint: &str) {
        assert!(Instant::now() < self.0, "{complaint}");
    }
}

/// The raw end of the victim's connection.
pub trait Impostor {
    async fn say(&self, bytes: &[u8]);

    /// Lets the node work.
    async fn pause(&self);
}

impl Impostor for Connection {
    async fn say(&self, bytes: &[u8]) {
        let _may_have_ended = self.send(bytes).await;
    }

    async fn pause(&self) {
        yield_now().await;
    }
}

pub fn victim_options() -> Options {
    (Options::new().peer_timeout(PATIENCE))
        .window(300)
        .max_message_size(1 << 16)
        .lending_quota(1 << 16)
}

pub struct Stage {
    node: Node,
    listener: Listener,
}

impl Stage {
    pub async fn new(device: &Device) -> Self {
        let node = Node::builder().device(device).build().unwrap();
        let listener = node.listen_with("127.0.0.1:0", &victim_options()).await;
        let listener = listener.unwrap();
        Self { node, listener }
    }

    /// Plays a script on a new connection, and gives what [`act`] does.
    pub async fn play(&self, script: &[u8]) -> bool {
        let Script { hello, steps } = Script::new(script);
        let (address, options) = (self.listener.local_address(), Options::new().raw());
        let Ok(impostor) = self.node.connect_with(address, &options.token(hello)).await else {
            return false;
        };
        let victim = self.listener.accept().await.unwrap();
        let got_something = act(&impostor, &victim, steps).await;
        drop((victim, impostor));

        let deadline = Deadline::start();
        while self.node.connections() + self.node.allocator().statistics().in_use > 0 {
            deadline.check("something was never released");
            yield_now().await;
        }
        got_something
    }
}

/// Ends with the victim's connection. Tells whether its program got a message or memory.
pub async fn act(impostor: &impl Impostor, victim: &Connection, steps: Vec<(u8, &[u8])>) -> bool {
    let (mut stream, mut has_read) = (Stream::from(victim.clone()), false);
    let (mut loans, mut waits) = (Vec::new(), FuturesUnordered::new());
    for (action, bytes) in steps {
        match action % 14 {
            0 => waits.push(offer(victim).boxed()),
            1 => waits.push(borrow(victim).boxed()),
            2 => waits.push(victim.send(bytes).map(drop).boxed()),
            3 => waits.push(victim.next_handed_back().map(drop).boxed()),
            4 => (loans, waits) = Default::default(),
            5 => has_read |= matches!(stream.read(&mut [0; 99]).now_or_never(), Some(Ok(1..))),
            6 => loans.extend(victim.next_offer().now_or_never().and_then(Result::ok)),
            12 => waits.push(send_from(victim).boxed()),
            13 => waits.push(receive_into(victim).boxed()),
            8.. if bytes.len() < 8 => impostor.say(&expand(bytes)).await,
            _ => impostor.say(bytes).await,
        }
        impostor.pause().await;
        while waits.next().now_or_never() == Some(Some(())) {}
    }
    impostor.say(b"no frame").await;
    waits.push(victim.closed().map(drop).boxed());
    // Only futures that were woken are polled again, so a lost wake-up shows too.
    let deadline = Deadline::start();
    while !waits.is_empty() {
        deadline.check("the victim still waits");
        impostor.pause().await;
        while waits.next().now_or_never() == Some(Some(())) {}
    }
    has_read || !loans.is_empty()
}

async fn offer(victim: &Connection) {
    let mut buffer = victim.allocator().try_allocate(8).unwrap();
    buffer.extend_from_slice(&[7; 8]).unwrap();
    if let Ok(mut offer) = victim.offer(buffer, Rights::READ_WRITE).await {
        let _however_it_ends = offer.returned().await;
    }
}

async fn send_from(victim: &Connection) {
    const TWO_FRAMES: usize = 5000;
    let mut buffer = victim.allocator().try_allocate(TWO_FRAMES).unwrap();
    buffer.resize(TWO_FRAMES, 7).unwrap();
    let _however_it_ends = victim.send_from(buffer).await;
}

async fn receive_into(victim: &Connection) {
    let buffer = victim.allocator().try_allocate(64).unwrap();
    let _with_a_forged_key = victim.receive_into(buffer).await;
}

async fn borrow(victim: &Connection) {
    if let Ok(remote) = victim.request_memory(8, Rights::READ_WRITE).await {
        let _however_it_ends = remote.renew().await;
        let buffer = victim.allocator().try_allocate(8).unwrap();
        let _with_a_forged_key = victim.read(buffer, &remote).await;
    }
}
