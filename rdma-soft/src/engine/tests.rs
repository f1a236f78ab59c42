//! An engine whose peer writes records that no device would.

use std::os::fd::AsFd;

use rustix::event::epoll;
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use super::*;
use crate::memory::{Mapping, Span};
use crate::wire::{Header, Hello, Link, MAX_PAYLOAD, Op};

const BYTES: usize = 1 << 16;

/// Only the middle third of the memory is registered.
struct Victim {
    engine: Engine,
    memory: Arc<Mapping>,
    key: u32,
    cq: u32,
    qp: u32,
    /// The peer's ends of the link into the QP, and of the link out of it.
    requests: Link,
    responses: Link,
}

impl Victim {
    fn new(transport: ibv_qp_type) -> Self {
        let profile = crate::with_profile("default", || Profile::selected(false)).unwrap();
        let mut engine = Engine::new(profile, Arc::new(Signals::new().unwrap())).unwrap();
        let network = || {
            Network::join(Arc::new(
                epoll::create(epoll::CreateFlags::CLOEXEC).unwrap(),
            ))
            .unwrap()
        };
        let mut peer = network();
        engine.join(network());
        let file = memfd_create(c"victim", MemfdFlags::CLOEXEC).unwrap();
        ftruncate(&file, 3 * BYTES as u64).unwrap();
        let memory = Arc::new(Mapping::new(file.as_fd(), 0, 3 * BYTES, true).unwrap());
        let (pd, cq) = (
            engine.alloc_pd().unwrap(),
            engine.create_cq(256, None).unwrap(),
        );
        let region = Region::within(memory.clone(), BYTES, BYTES).unwrap();
        let key = engine
            .register(pd, region, 0, keys::REMOTE_ACCESS | IBV_ACCESS_LOCAL_WRITE)
            .unwrap();
        let cap = ibv_qp_cap {
            max_send_wr: 8,
            max_recv_wr: 8,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let mut plan = QpPlan {
            pd,
            send_cq: cq,
            recv_cq: cq,
            srq: None,
            cap,
            transport,
            signal_all: true,
        };
        let (qp, destination) = engine.create_qp(&mut plan).unwrap();

        let (source, victim) = (peer.qp_num(0), &mut engine.qps[qp]);
        victim.state = IBV_QPS_RTS;
        victim.attr = ibv_qp_attr {
            dest_qp_num: source,
            port_num: 1,
            qp_access_flags: keys::REMOTE_ACCESS,
            max_rd_atomic: 8,
            max_dest_rd_atomic: 8,
            ..victim.attr
        };
        let hello = Hello {
            source,
            destination,
            transport,
            psn: 0,
            rnr_retry: 0,
            first_request: 0,
        };
        let requests = peer.connect(hello).unwrap();
        let (hello, link) = engine.shared.network.as_mut().unwrap().next_link();
        victim.attach(&mut engine.shared, hello, link);
        // A datagram QP connects on demand, and no response comes to it.
        victim.transport = IBV_QPT_RC;
        victim.connect_early(&engine.shared).unwrap();
        victim.transport = transport;
        Self {
            engine,
            memory,
            key,
            cq,
            qp,
            requests,
            responses: peer.next_link().1,
        }
    }

    fn is_blank(&self, third: usize) -> bool {
        let mut bytes = vec![0; BYTES];
        Span::of(&mut bytes).copy_from(self.memory.span().skip(third * BYTES));
        bytes == [0; BYTES]
    }
}

#[test]
fn forged_records_cause_no_panic_and_reach_only_registered_memory() {
    let (mut state, mut placed, mut refused) = (0u64, 0, 0);
    let mut pick = |choices: &[u64]| {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        choices[(state >> 33) as usize % choices.len()]
    };
    for round in 0..450 {
        let mut victim = Victim::new([IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD][round % 3]);
        let Victim {
            engine, key, qp, ..
        } = &mut victim;
        let list = [ibv_sge {
            addr: BYTES as u64 - 5000,
            length: 5000,
            lkey: *key,
        }];
        for _ in 0..4 {
            engine.post_recv(*qp, 0, &list).unwrap();
            let action = Action::Transmit {
                header: Header {
                    op: Op::Read,
                    ..Header::default()
                },
                operands: [0; 2],
                destination: 0,
            };
            let posted = engine.post_send(
                *qp,
                Post {
                    wr_id: 0,
                    action,
                    flags: 0,
                    list: &list,
                },
                |_| Span::of(&mut []),
            );
            assert_eq!(posted.is_ok(), round % 3 == 0);
        }
        engine.start_sends(*qp);
        let first = u64::from(engine.qps[*qp].requester.links[0].first_request);
        for _ in 0..12 {
            let payload = pick(&[0, 8, 16, 4000, 5000, MAX_PAYLOAD as u64]);
            let header = Header {
                op: [
                    Op::Send,
                    Op::Datagram,
                    Op::Write,
                    Op::Read,
                    Op::FetchAdd,
                    Op::CompareSwap,
                    Op::Response,
                ][pick(&[0, 0, 1, 1, 2, 2, 2, 3, 4, 5, 6, 6]) as usize],
                flags: pick(&[0, 0, 0, 1, 2, 8, 16, 128, 255]) as u8,
                immediate: pick(&[0, victim.key.into()]) as u32,
                ack: pick(&[first, first + 1, first + 4, first + 5, 0]) as u32,
                address: pick(&[0, 8, BYTES as u64 - 8, BYTES as u64 - 4, u64::MAX - 7]),
                key: pick(&[victim.key.into(), victim.key.into(), 0]) as u32,
                length: pick(&[payload, payload, payload, 8, 2 * payload, u32::MAX.into()]) as u32,
            };
            let link = if pick(&[0, 0, 0, 1]) == 0 {
                &mut victim.requests
            } else {
                &mut victim.responses
            };
            let fill = |room: Span<'_>| {
                room.copy_from(Span::of(&mut [0xff; MAX_PAYLOAD]));
                Ok::<(), ()>(())
            };
            assert_eq!(link.push(&header, payload as usize, fill), Ok(true));
            link.acknowledge(pick(&[0, 0, 0, 3, u32::MAX.into()]) as u32);
            victim.engine.poll_cq(victim.cq, 64, |_, _| {}).unwrap();
        }
        assert!(victim.is_blank(0) && victim.is_blank(2));
        placed += usize::from(!victim.is_blank(1));
        refused += usize::from(victim.engine.qps[victim.qp].state == IBV_QPS_ERR);
    }
    assert!(
        placed > 20 && refused > 20,
        "{placed} placed, {refused} refused"
    );
}

#[test]
fn a_message_that_starts_as_a_write_cannot_end_as_a_send() {
    let mut victim = Victim::new(IBV_QPT_RC);
    let list = [ibv_sge {
        addr: 1000,
        length: 100,
        lkey: victim.key,
    }];
    victim.engine.post_recv(victim.qp, 0, &list).unwrap();
    for op in [Op::Write, Op::Send] {
        let header = Header {
            op,
            key: victim.key,
            length: 16,
            ..Header::default()
        };
        assert_eq!(
            victim.requests.push(&header, 8, |_| Ok::<(), ()>(())),
            Ok(true)
        );
    }
    let mut statuses = Vec::new();
    victim
        .engine
        .poll_cq(victim.cq, 8, |_, completion| {
            statuses.push(completion.status)
        })
        .unwrap();
    assert_eq!(statuses, [IBV_WC_WR_FLUSH_ERR]);
}

#[test]
fn payload_of_an_earlier_lap_never_passes_for_a_record() {
    let mut victim = Victim::new(IBV_QPT_UC);
    let header = Header {
        op: Op::Write,
        length: 1024,
        ..Header::default()
    };
    // One record of 17 cells, whose payload holds the stamps that its cells will have a lap later.
    let mut forged: Vec<u8> = (1..=16u32)
        .flat_map(|cell| (!(4096 + cell)).to_ne_bytes().repeat(16))
        .collect();
    let mut push = |victim: &mut Victim, header: Header| {
        let fill = |room: Span<'_>| {
            room.copy_from(Span::of(&mut forged));
            Ok::<(), ()>(())
        };
        victim.requests.reclaim();
        assert_eq!(
            victim.requests.push(&header, header.length as usize, fill),
            Ok(true)
        );
        let link = &mut victim.engine.qps[victim.qp].inbound[0].link;
        let record = link.peek().unwrap().unwrap();
        link.consume(&record);
        assert!(!link.has_record());
    };
    push(&mut victim, header);
    (0..4200).for_each(|_| push(&mut victim, Header::default()));
}

#[test]
fn a_deadline_that_nothing_waits_for_does_not_keep_the_agent_awake() {
    let Victim { mut engine, qp, .. } = Victim::new(IBV_QPT_RC);
    engine.qps[qp].requester.deadline = Some(std::time::Instant::now());
    engine.expire();
    assert_eq!(
        (
            engine.qps[qp].requester.deadline,
            engine.shared.signals.time_to_deadline()
        ),
        (None, None)
    );
}
