//! Payloads that do not move in one piece: above the locked-memory limit, in lists, and by ranges.

use std::cell::{Cell, RefCell};
use std::future::pending;
use std::rc::Rc;

use futures_util::future::{join, join_all};
use rdma_kit::rpc::{CallError, Cause, EndpointBuilder, HandlerError, Method, Payload, Reply};
use rdma_kit::{Buffer, registered_bytes};

use super::{ECHO, Local, MAKE, client, poll_once, remote, run, run_until, server, strict};
use crate::support::{
    MIB, allocations, assert_mentions, buffer_with, domain, limit_locked_memory, loopback, pattern,
};
use crate::verbs::grant_settings;

/// Gives its bulk back.
const MIRROR: Method<(), Reply<()>> = Method::new("mirror");
/// Pulls these ranges, and pushes each to where it was.
const RANGES: Method<Vec<(usize, usize)>, Reply<()>> = Method::new("ranges");
const TEST: Method<(), Reply<()>> = Method::new("test");

fn mirroring() -> EndpointBuilder {
    server()
        .serve(MIRROR, async |request| {
            let bulk = request.pull().await?;
            assert!(bulk.is_empty() || bulk.as_ptr().addr() % 4096 == 0);
            Ok::<_, HandlerError>(Reply::new((), bulk))
        })
        .serve(RANGES, async |request| {
            for &(start, end) in request.iter() {
                let part = request.pull_range(start..end).await?;
                assert!(part.is_empty() || part.as_ptr().addr() % 4096 == 0);
                request.push(start, part).await?;
            }
            Ok::<_, HandlerError>(Reply::new((), ()))
        })
}

/// Under the usual limit, with memory windows and without.
fn each_setting(test: impl Fn(&Local)) {
    limit_locked_memory(8 * MIB);
    for settings in grant_settings() {
        let calling = client().queue_pair(strict(settings));
        test(&Local::new(mirroring(), calling));
    }
}

fn payloads_above_the_locked_memory_limit_go_both_ways() {
    limit_locked_memory(2 * MIB);
    for settings in grant_settings() {
        let (_peer, endpoint, session) = remote(client().queue_pair(strict(settings)));
        let calls = (0..2).map(|seed| session.call(ECHO, pattern(seed, 3 * MIB + 5)));
        let replies = endpoint.block_on(join_all(calls)).unwrap();
        for (reply, seed) in replies.into_iter().zip(0..) {
            assert!(reply.unwrap()[..] == pattern(seed, 3 * MIB + 5));
        }
    }
}

fn bulk_of_every_size_is_pulled_to_the_start_of_a_page() {
    each_setting(|local| {
        for len in [0, 1, 4_000, 4_305, 9_000, MIB + 4_096, 2 * MIB + 1] {
            let call = local.session.call(MIRROR, &()).bulk(pattern(1, len));
            assert!(
                local.run(call).unwrap().bulk[..] == pattern(1, len),
                "{len}"
            );
        }
    });
}

fn transfers_go_on_when_the_application_has_taken_all_other_locked_memory() {
    limit_locked_memory(2 * MIB);
    let local = Local::new(server(), client());
    let echo = || assert!(local.call(ECHO, pattern(1, 300_000)) == Ok(pattern(1, 300_000)));
    echo();
    let take = || Buffer::allocate(local.client.domain(), 32 << 10).ok();
    let mut taken = Vec::from_iter(std::iter::from_fn(take).take(100));
    // Without windows a piece's grant needs this much.
    taken.pop().unwrap();
    echo();
}

fn a_burst_of_messages_leaves_the_last_locked_memory_to_pieces() {
    limit_locked_memory(2 * MIB);
    let local = Local::new(server(), client());
    let take = || Buffer::allocate(local.client.domain(), 4_096).ok();
    let mut taken = Vec::from_iter(std::iter::from_fn(take).take(600));
    // Enough for each side's pieces and their grants, or for some more message buffers.
    taken.truncate(taken.len() - 30);
    let burst = (0..200).map(|seed| local.session.call(ECHO, pattern(seed, 3_000)));
    for (reply, seed) in local.run(join_all(burst)).into_iter().zip(0..) {
        assert!(reply.unwrap()[..] == pattern(seed, 3_000));
    }
    assert!(local.call(ECHO, pattern(1, 300_000)).unwrap() == pattern(1, 300_000));
}

fn a_payload_with_no_memory_for_a_single_piece_fails_alone_and_names_the_limit() {
    limit_locked_memory(2 * MIB);
    let local = Local::new(server(), client());
    let take = || Buffer::allocate(local.client.domain(), 4_096).ok();
    let taken = Vec::from_iter(std::iter::from_fn(take).take(600));
    let request = local.call(ECHO, vec![0; MIB]).unwrap_err();
    let reply = local.call(MAKE, MIB.to_le_bytes()).unwrap_err();
    for error in [request, reply] {
        assert_mentions(&error, "the locked-memory limit is 2 MiB");
        assert!(matches!(error, CallError::OutcomeUnknown(Cause::Memory(_))));
    }
    local.assert_echoes();
    drop(taken);
    assert_eq!(local.call(ECHO, vec![0; MIB]).unwrap().len(), MIB);
}

fn a_list_of_any_memory_arrives_as_one_payload() {
    each_setting(|local| {
        let (own, whole) = (local.client.domain(), pattern(1, 900_000));
        let parts: [Payload; 7] = [
            buffer_with(own, &whole[..300_000]).into(),
            whole[300_000..300_010].into(),
            ().into(),
            buffer_with(own, &whole[300_010..300_020]).into(),
            buffer_with(own, &whole[300_020..400_000]).freeze().into(),
            buffer_with(&domain(), &whole[400_000..500_000]).into(),
            bytes::Bytes::copy_from_slice(&whole[500_000..]).into(),
        ];
        let call = local.session.call(MIRROR, &());
        let reply = local.run(call.bulk(Payload::from_iter(parts))).unwrap();
        assert!(reply.bulk[..] == whole);
    });
}

fn registered_lists_move_both_ways_with_no_copy() {
    const PART: usize = 40_000;
    let serving = domain();
    let cached =
        Payload::from_iter((0..20).map(|seed| buffer_with(&serving, &pattern(seed, PART))));
    let reading = server().domain(&serving).serve(TEST, async move |request| {
        let landing = Buffer::allocate(&serving, 20 * PART)?;
        assert!(request.pull_into(landing).await?[..] == cached[..]);
        Ok::<_, HandlerError>(Reply::new((), cached.clone()))
    });
    // A window that widened would register more receives.
    let local = Local::new(reading.credits(3), client().credits(3));
    let own = local.client.domain();
    let list = Payload::from_iter((0..20).map(|seed| buffer_with(own, &pattern(seed, PART))));
    let rooms = Vec::from_iter((0..20).map(|_| buffer_with(own, &[0; PART])));
    let (starts, registered) = (
        Vec::from_iter(rooms.iter().map(|it| it.as_ptr())),
        registered_bytes(),
    );
    let call = local.session.call(TEST, &()).bulk(list.clone());
    let parts = local
        .run(call.reply_into_list(rooms))
        .unwrap()
        .bulk
        .into_parts();
    assert_eq!((parts.len(), registered_bytes()), (20, registered));
    for (seed, part) in parts.into_iter().enumerate() {
        let part = part.into_buffer().unwrap();
        assert!(part.as_ptr() == starts[seed] && part[..] == pattern(seed as u64, PART));
    }
}

fn a_list_as_a_raw_request_or_reply_is_never_copied_together() {
    const LONG: usize = 300_000;
    let whole = Payload::from(pattern(1, LONG));
    let list = move || Payload::from_iter([0..9, 9..LONG].map(|it| whole.slice(it).unwrap()));
    let (soon, later) = (list.clone(), list.clone());
    let serving = server()
        .serve_sync(Method::<Payload, Payload>::new("soon"), move |_| soon())
        .serve(Method::<Payload, Payload>::new("later"), async move |_| {
            later()
        });
    let local = Local::new(serving, client());
    for method in ["soon", "later"].map(Method::<Payload, Payload>::new) {
        let mut reply = None;
        let call = || reply = local.run(local.session.call(method, list())).ok();
        assert!(allocations::largest_in(call) < LONG);
        assert!(reply.unwrap()[..] == list()[..]);
    }
}

fn ranges_that_were_not_pushed_never_show_an_earlier_payload() {
    const LONG: usize = 3 * MIB;
    limit_locked_memory(2 * MIB);
    let local = Local::new(mirroring(), client());
    let bytes = Payload::from(vec![7; LONG]);
    for start in [0, LONG - 1] {
        let call = local.session.call(RANGES, &vec![(start, LONG)]);
        let reply = local.run(call.bulk(bytes.clone())).unwrap().bulk;
        assert!(reply[..start] == vec![0; start] && reply[start..] == bytes[start..]);
    }
}

fn a_reply_fills_a_list_of_buffers_as_far_as_it_reaches() {
    each_setting(|local| {
        let sizes = [10, 100_000, 3, 50_000, 70_000];
        let expected: [(usize, &[usize]); 4] = [
            (12, &[10, 2, 0, 0, 0]),
            (120_000, &[10, 100_000, 3, 19_987, 0]),
            (220_013, &sizes),
            (220_014, &[220_014]),
        ];
        for (len, lengths) in expected {
            let rooms = sizes.map(|size| buffer_with(local.client.domain(), &vec![9; size]));
            let call = local.session.call(MIRROR, &()).bulk(pattern(1, len));
            let bulk = local.run(call.reply_into_list(rooms)).unwrap().bulk;
            assert!(bulk[..] == pattern(1, len));
            let parts = bulk.into_parts();
            assert_eq!(Vec::from_iter(parts.iter().map(Payload::len)), lengths);
        }
    });
}

fn a_handler_pulls_and_pushes_any_ranges_and_only_those_move() {
    each_setting(|local| {
        let own = local.client.domain();
        for (len, is_registered) in [(3_000, false), (600_000, true), (1_200_000, false)] {
            let tenths = [(5, 8), (0, 1), (3, 3), (0, 2), (7, 9)];
            let ranges = Vec::from(tenths.map(|(start, end)| (start * len / 10, end * len / 10)));
            let mut expected = pattern(1, len)[..9 * len / 10].to_vec();
            expected[2 * len / 10..5 * len / 10].fill(0);
            for room in [None, Some(len), Some(len / 10 * 8)] {
                let mut call = local.session.call(RANGES, &ranges);
                call = match is_registered {
                    true => call.bulk(buffer_with(own, &pattern(1, len))),
                    false => call.bulk(pattern(1, len)),
                };
                if let Some(room) = room {
                    call = call.reply_into(buffer_with(own, &vec![9; room]));
                }
                let before = local.server.statistics().bytes_read as usize;
                let bulk = local.run(call).unwrap().bulk;
                assert!(bulk[..] == expected, "{len} bytes into {room:?}");
                assert_eq!(bulk.into_buffer().is_ok(), room == Some(len));
                let read = local.server.statistics().bytes_read as usize - before;
                assert_eq!(read, if len > 4_304 { 8 * len / 10 } else { 0 });
            }
        }
    });
}

fn ranges_that_make_no_sense_are_errors_and_the_call_goes_on() {
    let checking = server().serve(TEST, async |request| {
        for (start, end) in [(0, 9_001), (5, 4), (usize::MAX, usize::MAX)] {
            let length = 9_000;
            let pulled = request.pull_range(start..end).await;
            assert_eq!(pulled.err(), Some(Cause::OutOfRange { start, end, length }));
        }
        for offset in [100_000, usize::MAX] {
            let pushed = request.push(offset, "x").await;
            assert!(matches!(
                pushed,
                Err(Cause::TooLarge { limit: 100_000, .. })
            ));
        }
        let (front, whole) = join(request.pull_range(0..4), request.pull()).await;
        assert_eq!(request.pull_range(0..4).await.err(), Some(Cause::BulkTaken));
        // Not awaited to its end, and still ahead of the reply's own bulk.
        assert!(poll_once(&mut Box::pin(request.push(0, front?))).is_pending());
        Ok::<_, HandlerError>(Reply::new((), whole?))
    });
    let local = Local::new(checking, client().max_payload(100_000));
    let (call, sent) = (local.session.call(TEST, &()), pattern(1, 9_000));
    let reply = local.run(call.bulk(&sent)).unwrap();
    assert!(reply.bulk[..] == [&sent[..4], &sent].concat());
}

fn a_call_that_ends_in_the_middle_of_its_pieces_frees_all_and_harms_no_other() {
    each_setting(|local| {
        let both_ways = |statistics: rdma_kit::rpc::Statistics| {
            (statistics.bytes_read + statistics.bytes_written) as usize
        };
        for moved in [1, 2 * MIB, 3 * MIB + 1] {
            let before = both_ways(local.server.statistics());
            let mut call = local.session.call(ECHO, vec![1; 3 * MIB]);
            assert!(poll_once(&mut call).is_pending());
            local.run_until(|| both_ways(local.server.statistics()) >= before + moved);
            drop(call);
            assert!(local.call(ECHO, pattern(1, 50_000)) == Ok(pattern(1, 50_000)));
        }
        // It waits for every slot and grant.
        local
            .run(local.server.shutdown(crate::support::PATIENCE))
            .unwrap();
    });
}

fn a_handler_that_fails_after_pushing_shows_its_error_and_none_of_its_bytes() {
    let failing = server().serve(TEST, async |request| -> Result<Reply<()>, HandlerError> {
        request.push(0, vec![1; 100_000]).await?;
        Err("the disk failed".into())
    });
    let local = Local::new(failing, client());
    let failed = local.run(local.session.call(TEST, &()));
    assert_eq!(
        failed.err(),
        Some(CallError::Failed("the disk failed".into()))
    );
    local.assert_echoes();
}

fn a_clone_shares_its_bytes_so_one_chunk_goes_to_two_replicas() {
    let local = Local::new(server(), client());
    let chunk = pattern(1, 50_000);
    let payloads: [Payload; 3] = [
        buffer_with(local.client.domain(), &chunk).into(),
        bytes::Bytes::from(chunk.clone()).into(),
        chunk.clone().into(),
    ];
    for payload in payloads {
        assert_eq!(payload.clone().as_ptr(), payload.as_ptr());
        assert_eq!(payload.slice(7..9).unwrap().as_ptr(), payload[7..].as_ptr());
        assert!(payload.slice(0..50_001).is_none());
        let replies = local.run(join_all(
            [0, 1].map(|_| local.session.call(ECHO, payload.clone())),
        ));
        assert!(replies.into_iter().all(|reply| reply.unwrap()[..] == chunk));
        assert!(payload.into_vec() == chunk);
    }
}

fn a_client_that_stops_in_the_middle_of_large_calls_leaves_registered_memory_to_others() {
    limit_locked_memory(8 * MIB);
    let in_buffers = Rc::new(Cell::new(0));
    let count = in_buffers.clone();
    let counting = server()
        .request_memory(4 * MIB)
        .serve(TEST, async move |request| {
            let is_registered = request.pull().await?.into_buffer().is_ok();
            count.set(count.get() + usize::from(is_registered));
            Ok::<_, HandlerError>(Reply::new((), ()))
        });
    let (local, stopping) = (Local::new(counting, client()), client().build().unwrap());
    let session = local.connect(&stopping);
    let mut calls = join_all((0..8).map(|_| session.call(TEST, &()).bulk(vec![0; MIB + 1])));
    assert!(poll_once(&mut calls).is_pending());
    run_until(&[&stopping], || stopping.statistics().messages_sent > 0);
    local.run_until(|| local.server.statistics().requests_received == 8);
    local
        .run(local.session.call(TEST, &()).bulk(vec![0; MIB / 2]))
        .unwrap();
    assert_eq!(in_buffers.get(), 1);
    assert!(
        run(&[&local.server, &stopping], calls)
            .iter()
            .all(Result::is_ok)
    );
}

fn a_server_that_never_pulls_leaves_the_callers_memory_to_other_servers() {
    limit_locked_memory(8 * MIB);
    let local = Local::new(server(), client());
    let held = Rc::new(RefCell::new(0));
    let count = held.clone();
    let idle = server().serve(TEST, async move |_| -> Reply<()> {
        *count.borrow_mut() += 1;
        pending().await
    });
    let idle = idle.listen(loopback()).unwrap();
    let connecting = local.client.connect(idle.local_address().unwrap());
    let session = run(&[&local.client, &idle], connecting).unwrap();
    let mut calls = join_all((0..12).map(|_| session.call(TEST, &()).bulk(vec![0; MIB])));
    assert!(poll_once(&mut calls).is_pending());
    run_until(&[&local.client, &idle], || *held.borrow() == 12);
    assert!(local.call(ECHO, pattern(1, MIB)) == Ok(pattern(1, MIB)));
}

roles!(TESTS:
    payloads_above_the_locked_memory_limit_go_both_ways,
    bulk_of_every_size_is_pulled_to_the_start_of_a_page,
    transfers_go_on_when_the_application_has_taken_all_other_locked_memory,
    a_burst_of_messages_leaves_the_last_locked_memory_to_pieces,
    a_payload_with_no_memory_for_a_single_piece_fails_alone_and_names_the_limit,
    a_list_of_any_memory_arrives_as_one_payload,
    registered_lists_move_both_ways_with_no_copy,
    a_list_as_a_raw_request_or_reply_is_never_copied_together,
    ranges_that_were_not_pushed_never_show_an_earlier_payload,
    a_reply_fills_a_list_of_buffers_as_far_as_it_reaches,
    a_handler_pulls_and_pushes_any_ranges_and_only_those_move,
    ranges_that_make_no_sense_are_errors_and_the_call_goes_on,
    a_call_that_ends_in_the_middle_of_its_pieces_frees_all_and_harms_no_other,
    a_handler_that_fails_after_pushing_shows_its_error_and_none_of_its_bytes,
    a_clone_shares_its_bytes_so_one_chunk_goes_to_two_replicas,
    a_client_that_stops_in_the_middle_of_large_calls_leaves_registered_memory_to_others,
    a_server_that_never_pulls_leaves_the_callers_memory_to_other_servers,
);
