//! How deep the queues are, given the settings and what the device allows.

use rdma_core::{Error, Limits, Result};

use super::Settings;
use crate::protocol::IDLE_CREDITS;

/// Send slots for grants and transfers, beyond one for each credit.
const TRANSFER_SLOTS: usize = 48;
/// Below this a session would crawl, so it is better to refuse the last ones.
const MIN_SEND_DEPTH: usize = 16;
const MAX_MESSAGE_BUFFERS: usize = 1 << 20;

pub(super) struct Sizes {
    pub(super) completions: u32,
    pub(super) send_depth: u32,
    /// `None` if each session has a receive queue of its own.
    pub(super) shared_receives: Option<u32>,
    /// The receive buffers that busy sessions may have beyond those of an idle one, all together.
    pub(super) extra_receives: u32,
    pub(super) message_buffers: usize,
}

impl Sizes {
    pub(super) fn new(settings: &Settings, limits: &Limits) -> Result<Self> {
        if settings.max_sessions == 0 {
            return Err(Error::InvalidInput(
                "max_sessions must be at least 1".into(),
            ));
        }
        let sessions = settings.max_sessions.min(MAX_MESSAGE_BUFFERS);
        let (credits, idle) = (settings.hello.credits.into(), usize::from(IDLE_CREDITS));
        let entries = limits.max_completions as usize;
        let mut extra = (settings.receive_memory / usize::from(settings.hello.message_size))
            .min(sessions.saturating_mul(credits - idle))
            .min(MAX_MESSAGE_BUFFERS);
        let shared = (sessions * idle + extra)
            .min(limits.max_shared_queue_depth as usize)
            .min(entries / 2);
        let own = if shared == 0 { credits } else { 0 };
        if shared > 0 {
            // Busy sessions must leave a small queue to new ones.
            extra = extra.min(shared.saturating_sub(sessions * idle).max(shared / 8));
        }
        let send_depth = ((entries - shared) / sessions)
            .saturating_sub(own)
            .clamp(MIN_SEND_DEPTH, credits + TRANSFER_SLOTS)
            .min(limits.max_queue_depth as usize);
        let completions = sessions.saturating_mul(send_depth + own);
        Ok(Self {
            completions: completions.saturating_add(shared).min(entries) as u32,
            send_depth: send_depth as u32,
            shared_receives: (shared > 0).then_some(shared as u32),
            extra_receives: extra as u32,
            // One for each receive, and one for each message in flight.
            message_buffers: (sessions.saturating_mul(credits + send_depth))
                .min(MAX_MESSAGE_BUFFERS),
        })
    }
}
