//! Random verbs, valid and invalid, in terms that mean the same on any device.

use rdma_sys_gen::*;

use super::world::{BYTES, World};

pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    fn below(&mut self, bound: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (self.0 >> 33) as usize % bound
    }

    fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Mostly a sound range of at most `longest` bytes.
    fn range(&mut self, longest: usize, keys: &[Key]) -> Range {
        let scale = self.pick(&[0, 8, 48, 1000, 5000, 20_000]).min(longest);
        let length = scale - self.below(scale / 2 + 1);
        let offset = if self.one_in(30) {
            BYTES - length / 2
        } else {
            self.below(BYTES - length)
        };
        Range {
            offset,
            length,
            key: if self.one_in(8) {
                self.pick(keys)
            } else {
                Key::Full
            },
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    Full,
    /// A second region over the same bytes, which allows only reading.
    ReadOnly,
    /// The type 2 window's latest key.
    Window,
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub struct Range {
    pub offset: usize,
    pub length: usize,
    pub key: Key,
}

impl Range {
    pub fn is_sound_target_of(self, local: Self) -> bool {
        self.key == Key::Full && self.offset + local.length <= BYTES
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Verb {
    Receive(Range),
    /// `remote` is the target of a one-sided request. `pieces` is the length of the list.
    Send {
        opcode: ibv_wr_opcode,
        local: Range,
        remote: Range,
        pieces: usize,
        inline: bool,
        value: u32,
    },
    Bind {
        offset: usize,
        length: usize,
        access: u32,
    },
    Invalidate,
    /// The usual step to `state`, with the bits of `flipped` changed in its mask.
    Modify {
        state: ibv_qp_state,
        flipped: u32,
    },
    DestroyParents,
    Reconnect,
}

#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub end: usize,
    pub verb: Verb,
}

impl Step {
    pub fn choose(random: &mut Random, world: &World) -> Vec<Self> {
        let end = random.below(2);
        let on = |end: usize, verb: Verb| Self { end, verb };
        let whole = Range {
            offset: 0,
            length: BYTES,
            key: Key::Full,
        };
        if let Some(broken) = world.seen.iter().position(|seen| seen.state != IBV_QPS_RTS) {
            return vec![
                on(broken, Verb::Receive(whole)),
                on(broken, send(random, world, broken)),
                on(0, Verb::Reconnect),
            ];
        }
        let (reliable, connected) = (world.transport == IBV_QPT_RC, world.transport != IBV_QPT_UD);
        let verb = match random.below(20) {
            0..3 if reliable => Verb::Receive(random.range(BYTES, &[Key::ReadOnly, Key::Unknown])),
            3..5 if connected && (!world.is_bound(end) || random.one_in(5)) => {
                let access = random.pick(&[
                    IBV_ACCESS_REMOTE_READ,
                    IBV_ACCESS_REMOTE_WRITE,
                    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
                ]);
                Verb::Bind {
                    offset: random.below(100),
                    length: random.pick(&[BYTES / 2, BYTES - 100, BYTES - 100, BYTES + 1]),
                    access,
                }
            }
            // rxe has no LOCAL_INV on UC.
            3..5 if reliable => Verb::Invalidate,
            5 => {
                let state = random.pick(&[
                    IBV_QPS_INIT,
                    IBV_QPS_RTR,
                    IBV_QPS_RTS,
                    IBV_QPS_RTS,
                    IBV_QPS_ERR,
                ]);
                Verb::Modify {
                    state,
                    flipped: random.pick(&[
                        0,
                        IBV_QP_SQ_PSN,
                        IBV_QP_QKEY,
                        IBV_QP_PORT,
                        IBV_QP_PATH_MTU,
                    ]),
                }
            }
            6 => Verb::DestroyParents,
            _ => {
                let send = send(random, world, end);
                // An unreliable message could race with a receive that is posted after it, and which
                // of two faults is found first is not defined.
                let may_starve = reliable
                    && matches!(send, Verb::Send { local, remote, .. } if remote.is_sound_target_of(local));
                let receive =
                    (!may_starve || !random.one_in(5)) && world.posted_receives(1 - end) == 0;
                let receive = receive.then(|| on(1 - end, Verb::Receive(whole)));
                return receive.into_iter().chain([on(end, send)]).collect();
            }
        };
        vec![on(end, verb)]
    }
}

fn send(random: &mut Random, world: &World, end: usize) -> Verb {
    const OPCODES: [ibv_wr_opcode; 8] = [
        IBV_WR_SEND,
        IBV_WR_SEND_WITH_IMM,
        IBV_WR_RDMA_WRITE,
        IBV_WR_RDMA_WRITE_WITH_IMM,
        IBV_WR_RDMA_READ,
        IBV_WR_ATOMIC_FETCH_AND_ADD,
        IBV_WR_ATOMIC_CMP_AND_SWP,
        IBV_WR_SEND_WITH_INV,
    ];
    let (choices, longest) = match world.transport {
        IBV_QPT_UD => (2, 1000),
        IBV_QPT_UC => (4, BYTES),
        _ => (7 + usize::from(world.is_bound(1 - end)), BYTES),
    };
    let opcode = random.pick(&OPCODES[..choices]);
    let mut local = random.range(longest, &[Key::Full, Key::ReadOnly, Key::Unknown]);
    let mut remote = random.range(BYTES, &[Key::ReadOnly, Key::Window, Key::Unknown]);
    if world.is_bound(1 - end) && random.one_in(3) {
        remote.key = Key::Window;
    }
    if local.offset + local.length > BYTES {
        // Within one packet, so that no fault of the peer's can be found first.
        (local.offset, local.length) = (BYTES - 100, 200);
    }
    if remote.key == Key::Window {
        // rxe checks only the region's range, not the window's, so stay inside every window.
        local.length = local.length.min(BYTES / 4);
        remote.offset = 104 + remote.offset % (BYTES / 8);
    }
    let mut pieces = if random.one_in(40) {
        40
    } else {
        1 + random.below(2)
    };
    if matches!(
        opcode,
        IBV_WR_ATOMIC_FETCH_AND_ADD | IBV_WR_ATOMIC_CMP_AND_SWP
    ) {
        (local.length, pieces, remote.offset) = (8, 1, remote.offset / 8 * 8);
    }
    let inline = !matches!(
        opcode,
        IBV_WR_RDMA_READ | IBV_WR_ATOMIC_FETCH_AND_ADD | IBV_WR_ATOMIC_CMP_AND_SWP
    ) && local.offset + local.length <= BYTES
        && (local.length <= 48 && random.one_in(2) || local.length > 2000 && random.one_in(20));
    Verb::Send {
        opcode,
        local,
        remote,
        pieces,
        inline,
        value: random.below(1 << 30) as u32,
    }
}
