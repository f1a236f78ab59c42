//! A connected pair on one device, and what can be seen of it.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use rdma_sys_gen::*;

use super::script::{Key, Range, Step, Verb};
use crate::rig::*;

pub const BYTES: usize = 32 * 1024;

const RECEIVE: u64 = 1 << 32;

/// The fields of a completion that the contract defines.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    pub wr_id: u64,
    pub status: ibv_wc_status,
    opcode: ibv_wc_opcode,
    byte_len: u32,
    flags: u32,
    immediate: u32,
}

/// A copy of an end's buffer, which prints as its hash.
#[derive(Default, PartialEq, Eq)]
pub struct Memory(Vec<u8>);

impl fmt::Debug for Memory {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        BuildHasherDefault::<DefaultHasher>::default()
            .hash_one(&self.0)
            .fmt(formatter)
    }
}

/// What one end has shown since the last step.
#[derive(Debug, Default)]
pub struct Seen {
    pub returned: Vec<i32>,
    pub sends: Vec<Outcome>,
    pub receives: Vec<Outcome>,
    pub state: ibv_qp_state,
    pub memory: Memory,
}

struct Side {
    end: End,
    read_only: *mut ibv_mr,
    window: *mut ibv_mw,
    ah: *mut ibv_ah,
    bound: bool,
    /// The key that the window gets if the bind in flight succeeds.
    next_key: u32,
    sends: usize,
    receives: usize,
}

pub struct World {
    pub transport: ibv_qp_type,
    pub seen: [Seen; 2],
    sides: [Side; 2],
    steps: u64,
}

fn contents(end: usize) -> Vec<u8> {
    pattern(BYTES + 99 * end).split_off(99 * end)
}

impl Side {
    fn new(end: End, index: usize) -> Self {
        let verbs = end.options.verbs;
        end.write(0, &contents(index));
        Self {
            read_only: verb!(verbs => reg_mr(end.pd, end.address(0) as *mut _, BYTES, IBV_ACCESS_REMOTE_READ)),
            window: unsafe { ibv_alloc_mw(end.pd, IBV_MW_TYPE_2) },
            ah: verb!(verbs => ibv_create_ah(end.pd, &mut end.route())),
            end,
            bound: false,
            next_key: 0,
            sends: 0,
            receives: 0,
        }
    }

    fn key(&self, key: Key) -> u32 {
        match key {
            Key::Full => self.end.key(),
            Key::ReadOnly => unsafe { (*self.read_only).rkey },
            Key::Window => unsafe { (*self.window).rkey },
            Key::Unknown => self.end.key() ^ 0x80,
        }
    }

    fn list(&self, range: Range, pieces: usize) -> Vec<ibv_sge> {
        let edge = |piece: usize| range.length * piece / pieces;
        let element = |piece| ibv_sge {
            lkey: self.key(range.key),
            ..self
                .end
                .sge(range.offset + edge(piece), edge(piece + 1) - edge(piece))
        };
        (0..pieces)
            .map(element)
            .filter(|element| element.length != 0 || pieces > 2 && range.length != 0)
            .collect()
    }

    fn outcome(&mut self, wc: &ibv_wc) -> Outcome {
        let mut outcome = Outcome {
            wr_id: wc.wr_id,
            status: wc.status,
            ..Outcome::default()
        };
        if wc.status != IBV_WC_SUCCESS {
            return outcome;
        }
        outcome.opcode = wc.opcode;
        if wc.wr_id & RECEIVE != 0 || wc.opcode == IBV_WC_RDMA_READ {
            outcome.byte_len = wc.byte_len;
        }
        if wc.wr_id & RECEIVE != 0 {
            // rxe passes on the kernel's bit for an invalidation, which is another flag's here.
            let invalidated = wc.wc_flags & (IBV_WC_WITH_INV | IBV_WC_IP_CSUM_OK) != 0;
            outcome.flags =
                wc.wc_flags & IBV_WC_WITH_IMM | if invalidated { IBV_WC_WITH_INV } else { 0 };
        }
        if outcome.flags == IBV_WC_WITH_IMM {
            outcome.immediate = unsafe { wc.__bindgen_anon_1.imm_data };
        }
        if wc.opcode == IBV_WC_RECV && self.end.options.transport == IBV_QPT_UD {
            // The devices' addresses differ.
            self.end.write(0, &[0; 40]);
        }
        if wc.opcode == IBV_WC_BIND_MW {
            unsafe { (*self.window).rkey = self.next_key };
            self.bound = true;
        }
        self.bound &= wc.opcode != IBV_WC_LOCAL_INV && outcome.flags != IBV_WC_WITH_INV;
        outcome
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        let verbs = self.end.options.verbs;
        unsafe { ibv_dealloc_mw(self.window) };
        verb!(verbs => ibv_dereg_mr(self.read_only));
        verb!(verbs => ibv_destroy_ah(self.ah));
    }
}

impl World {
    pub fn new(verbs: &'static Verbs, transport: ibv_qp_type) -> Self {
        let (a, b) = pair(Options {
            verbs,
            transport,
            bytes: BYTES,
            depth: 63,
            timeout: 20,
            ..Options::default()
        });
        let mut world = Self {
            transport,
            seen: Default::default(),
            sides: [Side::new(a, 0), Side::new(b, 1)],
            steps: 0,
        };
        world.observe();
        world
    }

    pub fn is_bound(&self, end: usize) -> bool {
        self.sides[end].bound
    }

    pub fn posted_receives(&self, end: usize) -> usize {
        self.sides[end].receives
    }

    pub fn apply(&mut self, Step { end, verb }: Step) {
        self.steps += 1;
        let (side, peer, wr_id) = (&self.sides[end], &self.sides[1 - end], self.steps);
        let verbs = side.end.options.verbs;
        let post = |wr: ibv_send_wr, list: &[ibv_sge]| {
            side.end.try_post(ibv_send_wr { wr_id, ..wr }, list)
        };
        let returned = match verb {
            Verb::Receive(range) => side.end.try_receive(RECEIVE | wr_id, &side.list(range, 2)),
            Verb::Send {
                opcode,
                local,
                remote,
                pieces,
                inline,
                value,
            } => {
                let (address, key) = (peer.end.address(remote.offset), peer.key(remote.key));
                let mut wr = match opcode {
                    _ if self.transport == IBV_QPT_UD => ibv_send_wr {
                        opcode,
                        ..datagram(side.ah, peer.end.qp_num(), QKEY)
                    },
                    IBV_WR_ATOMIC_FETCH_AND_ADD | IBV_WR_ATOMIC_CMP_AND_SWP => {
                        // Half of the comparisons succeed.
                        let current = u64::from_ne_bytes(
                            peer.end
                                .read(remote.offset.min(BYTES - 8), 8)
                                .try_into()
                                .unwrap(),
                        );
                        atomic(
                            opcode,
                            address,
                            key,
                            [current ^ u64::from(value % 2), value.into()],
                        )
                    }
                    _ => one_sided(opcode, address, key),
                };
                wr.__bindgen_anon_1.imm_data = if opcode == IBV_WR_SEND_WITH_INV {
                    peer.key(Key::Window)
                } else {
                    value
                };
                wr.send_flags |= if inline { IBV_SEND_INLINE } else { 0 };
                post(wr, &side.list(local, pieces))
            }
            Verb::Bind {
                offset,
                length,
                access,
            } => {
                let (wr, key) =
                    End::bind_request(side.window, side.end.range(offset, length as u64, access));
                let returned = post(wr, &[]);
                self.sides[end].next_key = key;
                returned
            }
            Verb::Invalidate => post(with_key(IBV_WR_LOCAL_INV, side.key(Key::Window)), &[]),
            Verb::Modify { state, flipped } => {
                let (attr, mask) = side.end.step(state, peer.end.qp_num());
                side.end.modify((attr, mask ^ flipped))
            }
            Verb::DestroyParents => {
                self.seen[end]
                    .returned
                    .push(verb!(verbs => ibv_dealloc_pd(side.end.pd)));
                verb!(verbs => ibv_destroy_cq(side.end.cq))
            }
            Verb::Reconnect => return self.reconnect(),
        };
        self.seen[end].returned.push(returned);
        if matches!(verb, Verb::Receive(_)) && self.seen[end].state == IBV_QPS_ERR {
            // rxe flushes such a receive only when the QP is next modified.
            let end = &self.sides[end].end;
            assert_eq!(end.modify(end.step(IBV_QPS_ERR, 0)), 0);
        }
        match verb {
            Verb::Receive(_) if returned == 0 => self.sides[end].receives += 1,
            Verb::Send { .. } | Verb::Bind { .. } | Verb::Invalidate if returned == 0 => {
                self.sides[end].sends += 1
            }
            _ => {}
        }
    }

    /// With new windows, as what becomes of a window whose QP is reset is not defined.
    fn reconnect(&mut self) {
        for side in &mut self.sides {
            assert_eq!(
                (side.end.modify(side.end.step(IBV_QPS_RESET, 0)), unsafe {
                    ibv_dealloc_mw(side.window)
                }),
                (0, 0)
            );
            side.window = unsafe { ibv_alloc_mw(side.end.pd, IBV_MW_TYPE_2) };
            (side.bound, side.receives) = (false, 0);
        }
        for end in 0..2 {
            self.sides[end].end.write(0, &contents(end));
            self.sides[end]
                .end
                .connect(self.sides[1 - end].end.qp_num());
        }
    }

    /// Updates what has been seen, and gives whether every send had completed before. One end is
    /// looked at first, and may not show yet what the other's send has done.
    pub fn observe(&mut self) -> bool {
        let was_idle = self.sides.iter().all(|side| side.sends == 0);
        for (side, seen) in self.sides.iter_mut().zip(&mut self.seen) {
            seen.state = side.end.state();
            while let Some(wc) = side.end.poll() {
                let outcome = side.outcome(&wc);
                let (log, pending) = match wc.wr_id & RECEIVE {
                    0 => (&mut seen.sends, &mut side.sends),
                    _ => (&mut seen.receives, &mut side.receives),
                };
                log.push(outcome);
                *pending = pending
                    .checked_sub(1)
                    .expect("a completion that nobody asked for");
            }
            seen.memory = Memory(side.end.read(0, BYTES));
        }
        was_idle
    }

    /// Whether the step has sent an unreliable message that must arrive, and has yet to. Until then
    /// two devices can agree only because both are late.
    pub fn awaits_arrival(&self, Step { end, verb }: Step) -> bool {
        let Verb::Send {
            opcode,
            local,
            remote,
            ..
        } = verb
        else {
            return false;
        };
        let (own, peer) = (&self.seen[end], &self.seen[1 - end]);
        if self.transport == IBV_QPT_RC || !own.sends.iter().any(|it| it.status == IBV_WC_SUCCESS) {
            return false;
        }
        let is_sound = remote.is_sound_target_of(local);
        match opcode {
            IBV_WR_RDMA_WRITE => {
                is_sound
                    && peer.memory.0[remote.offset..][..local.length]
                        != own.memory.0[local.offset..][..local.length]
            }
            IBV_WR_RDMA_WRITE_WITH_IMM => is_sound && peer.receives.is_empty(),
            _ => peer.receives.is_empty(),
        }
    }

    pub fn forget(&mut self) {
        for seen in &mut self.seen {
            *seen = Seen {
                state: seen.state,
                ..Seen::default()
            };
        }
    }
}
