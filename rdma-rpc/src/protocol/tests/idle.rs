//! Two sides that have only heartbeats to exchange.

use super::*;

const WIDEST: u16 = 16;
/// Each side has this many turns at which a heartbeat may be due.
const TURNS: usize = 8 * WIDEST as usize;

struct Pair {
    sides: [Protocol; 2],
    has_sent: [bool; 2],
}

impl Pair {
    fn new(windows: [u16; 2]) -> Self {
        let hello = Hello {
            credits: WIDEST,
            ..HELLO
        };
        let sides = windows.map(|window| {
            let mut protocol = Protocol::default();
            protocol.open(&hello, &hello);
            protocol.widen(window - IDLE_CREDITS);
            protocol
        });
        let has_sent = [false; 2];
        Self { sides, has_sent }
    }

    /// Has `side` send, and delivers that and all that answers it.
    fn speak(&mut self, side: usize) {
        self.sides[side].queue_heartbeat();
        for from in (side..).take(8).map(|turn| turn % 2) {
            for message in messages(&mut self.sides[from], 8) {
                let to = &mut self.sides[1 - from];
                assert!(requests(to, &message, Instant::now()).unwrap().is_empty());
                to.reposted();
                self.has_sent[from] = true;
            }
        }
        assert!(!self.sides.iter().any(Protocol::has_news));
    }

    fn turn(&mut self, side: usize) {
        if !std::mem::take(&mut self.has_sent[side]) {
            self.sides[side].fell_idle();
            self.speak(side);
        }
    }

    fn windows(&self) -> [u16; 2] {
        self.sides.each_ref().map(Protocol::window)
    }
}

#[test]
fn heartbeats_and_returns_of_credit_keep_no_window_wide_however_they_interleave() {
    let widths = || IDLE_CREDITS..=WIDEST;
    for windows in widths().flat_map(|left| widths().map(move |right| [left, right])) {
        // Its bits say who spoke before the quiet began, and how lately.
        for past in 0..64_usize {
            let mut pair = Pair::new(windows);
            (0..4).for_each(|bit| pair.speak(past >> bit & 1));
            pair.has_sent = [past & 16 > 0, past & 32 > 0];
            (0..2 * TURNS).for_each(|turn| pair.turn(turn % 2));
            assert_eq!(pair.windows(), [IDLE_CREDITS; 2], "{windows:?}, {past}");
        }
    }
}

#[test]
fn a_window_is_kept_again_once_a_frame_has_come() {
    let mut pair = Pair::new([IDLE_CREDITS; 2]);
    pair.sides[0].fell_idle();
    pair.sides[1].say_goodbye();
    pair.sides[1].do_deferred(Instant::now);
    pair.speak(1);
    pair.sides[0].widen(WIDEST - IDLE_CREDITS);
    (0..WIDEST).for_each(|_| pair.speak(1));
    assert_eq!(pair.windows()[0], WIDEST);
}
