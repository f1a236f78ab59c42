//! What sessions need for the rings of GPUs' pools: a fair turn at their slots, and word of their copies.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Wake, Waker};

use rdma_core::conn::Notifier;

use super::SessionKey;
use crate::Result;
use crate::engine::Engine;
use crate::pool_memory::{Slot, Slots};

#[derive(Default)]
pub(super) struct Staging {
    inbox: Option<Arc<Inbox>>,
    /// Those that wait for a slot, in order, each with whether it has asked in its last visit.
    line: VecDeque<(SessionKey, Arc<Slots>, bool)>,
}

/// The sessions that another thread has woken. That takes no lock of the engine's, which may be waiting for it.
struct Inbox {
    sessions: Mutex<Vec<SessionKey>>,
    is_filled: AtomicBool,
    notifier: Notifier,
}

struct SessionWaker(Arc<Inbox>, SessionKey);

impl Wake for SessionWaker {
    fn wake(self: Arc<Self>) {
        let Self(inbox, session) = &*self;
        (inbox
            .sessions
            .lock()
            .unwrap_or_else(PoisonError::into_inner))
        .push(*session);
        if !inbox.is_filled.swap(true, Ordering::AcqRel) {
            inbox.notifier.notify();
        }
    }
}

impl Engine {
    /// One that has the session visited.
    pub(super) fn waker_of(&mut self, session: SessionKey) -> Result<Waker> {
        let inbox: &Arc<Inbox> = match &mut self.sessions.staging.inbox {
            Some(inbox) => inbox,
            vacant => {
                let notifier: Notifier = Notifier::new()?;
                self.wakeups.poller.watch(&notifier)?;
                vacant.insert(Arc::new(Inbox {
                    sessions: Mutex::default(),
                    is_filled: false.into(),
                    notifier,
                }))
            }
        };
        Ok(Arc::new(SessionWaker(inbox.clone(), session)).into())
    }

    #[inline]
    pub(in crate::engine) fn has_woken_sessions(&self) -> bool {
        (self.sessions.staging.inbox.as_ref())
            .is_some_and(|inbox| inbox.is_filled.load(Ordering::Relaxed))
    }

    #[cold]
    pub(in crate::engine) fn take_woken_sessions(&mut self) {
        let Some(inbox) = &self.sessions.staging.inbox else {
            return;
        };
        inbox.notifier.clear();
        inbox.is_filled.swap(false, Ordering::AcqRel);
        for session in (inbox
            .sessions
            .lock()
            .unwrap_or_else(PoisonError::into_inner))
        .drain(..)
        {
            self.wakeups.activate(session);
        }
    }

    /// Without one, the session is visited when its turn has come.
    pub(super) fn take_slot(&mut self, session: SessionKey, slots: &Arc<Slots>) -> Option<Slot> {
        let line: &mut VecDeque<(SessionKey, Arc<Slots>, bool)> = &mut self.sessions.staging.line;
        let first: Option<usize> = line
            .iter()
            .position(|(_, wanted, _)| Arc::ptr_eq(wanted, slots));
        if first.is_none_or(|index| line[index].0 == session)
            && let Some(slot) = slots.take()
        {
            first.map(|index| line.remove(index));
            return Some(slot);
        }
        match line
            .iter_mut()
            .find(|(other, wanted, _)| *other == session && Arc::ptr_eq(wanted, slots))
        {
            Some((.., has_asked)) => *has_asked = true,
            None => line.push_back((session, slots.clone(), true)),
        }
        None
    }

    /// Follows each visit, which is where slots come free.
    pub(super) fn move_line(&mut self, visited: SessionKey) {
        let line: &mut VecDeque<(SessionKey, Arc<Slots>, bool)> = &mut self.sessions.staging.line;
        line.retain_mut(|(session, _, has_asked)| *session != visited || std::mem::take(has_asked));
        let mut served: Vec<&Arc<Slots>> = Vec::new();
        for (session, slots, _) in line.iter() {
            if !served.iter().any(|other| Arc::ptr_eq(other, slots)) {
                served.push(slots);
                if slots.has_free() {
                    self.wakeups.activate(*session);
                }
            }
        }
    }
}
