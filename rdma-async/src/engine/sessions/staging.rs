//! What sessions need for the rings of GPUs' pools: a fair turn at their slots, and word of their copies.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use rdma_core::conn::Inbox;

use super::SessionKey;
use crate::Result;
use crate::engine::Engine;
use crate::pool_memory::{Slot, Slots};

#[derive(Default)]
pub(super) struct Staging {
    inbox: Option<Arc<Inbox<SessionKey>>>,
    /// Those that wait for a slot, in order, each with whether it has asked in its last visit.
    line: VecDeque<(SessionKey, Arc<Slots>, bool)>,
}

impl Engine {
    /// One that has the session visited.
    pub(super) fn waker_of(&mut self, session: SessionKey) -> Result<Waker> {
        let inbox: &Arc<Inbox<SessionKey>> = match &mut self.sessions.staging.inbox {
            Some(inbox) => inbox,
            vacant => {
                let inbox: Arc<Inbox<SessionKey>> = Inbox::new()?;
                self.wakeups.poller.watch(&inbox)?;
                vacant.insert(inbox)
            }
        };
        Ok(inbox.waker(session))
    }

    #[inline]
    pub(in crate::engine) fn has_woken_sessions(&self) -> bool {
        (self.sessions.staging.inbox.as_ref()).is_some_and(|inbox| inbox.is_filled())
    }

    #[cold]
    pub(in crate::engine) fn take_woken_sessions(&mut self) {
        let Some(inbox) = &self.sessions.staging.inbox else {
            return;
        };
        for session in inbox.take() {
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
