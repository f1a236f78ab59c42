//! Bounded waits for completions and events.

use std::ptr::null_mut;
use std::time::{Duration, Instant};

use rdma_sys_gen::*;

use super::{End, PATIENCE, verb};

pub fn wait_for<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(Instant::now() < deadline, "nothing came");
        std::thread::yield_now();
    }
}

fn is_readable(fd: i32, patience: Duration) -> bool {
    let mut request = libc::pollfd {
        fd,
        events: libc::POLLIN,
        revents: 0,
    };
    unsafe { libc::poll(&mut request, 1, patience.as_millis() as i32) == 1 }
}

impl End {
    pub fn poll(&self) -> Option<ibv_wc> {
        let mut wc = ibv_wc::default();
        let count = unsafe { ibv_poll_cq(self.cq, 1, &mut wc) };
        assert!(count >= 0);
        (count == 1).then_some(wc)
    }

    pub fn next(&self) -> ibv_wc {
        wait_for(|| self.poll())
    }

    pub fn sleep_until_next(&self) -> ibv_wc {
        wait_for(|| {
            self.poll().or_else(|| {
                self.arm(false);
                self.poll().or_else(|| {
                    self.await_event();
                    None
                })
            })
        })
    }

    /// Sleeps on the channel until the CQ's event comes.
    pub fn await_event(&self) {
        assert!(is_readable(unsafe { (*self.channel).fd }, PATIENCE));
        let mut cq = null_mut();
        assert_eq!(
            verb!(self.options.verbs => ibv_get_cq_event(self.channel, &mut cq, &mut null_mut())),
            0
        );
        assert_eq!(cq, self.cq);
        verb!(self.options.verbs => ibv_ack_cq_events(cq, 1));
    }

    /// The type of the next asynchronous event.
    pub fn async_event(&self) -> ibv_event_type {
        assert!(is_readable(unsafe { (*self.context).async_fd }, PATIENCE));
        let mut event = ibv_async_event::default();
        assert_eq!(
            verb!(self.options.verbs => ibv_get_async_event(self.context, &mut event)),
            0
        );
        verb!(self.options.verbs => ibv_ack_async_event(&mut event));
        event.event_type
    }

    pub fn has_event(&self) -> bool {
        is_readable(unsafe { (*self.channel).fd }, Duration::ZERO)
    }

    pub fn arm(&self, solicited_only: bool) {
        assert_eq!(
            unsafe { ibv_req_notify_cq(self.cq, solicited_only.into()) },
            0
        );
    }
}
