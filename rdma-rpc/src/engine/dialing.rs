//! Opening a session to a listener.

use std::rc::Rc;

use rdma_core::{Dialer, Error, Result};

use super::channel::Line;
use super::{ChannelKey, Engine, find};
use crate::protocol::Hello;
use crate::session::SessionState;

impl Engine {
    pub(super) fn start_dial(&mut self, session: Rc<SessionState>) {
        self.events.stay_alert();
        match self.add_dialer(&session) {
            Ok(key) => self.advance_dial(key),
            Err(error) => self.fail_dial(&session, error),
        }
    }

    fn add_dialer(&mut self, session: &Rc<SessionState>) -> Result<ChannelKey> {
        let target = session
            .wanted_target()
            .filter(|_| self.timers.shutdown.is_none())
            .ok_or_else(|| SessionState::never_opened("this side closed it"))?;
        let key = self.add_channel(session)?;
        let hello = self.settings.hello.encode(&target.introduction);
        let dialer = Dialer::new(&target.addresses[..], &hello, target.timeout)?.retrying();
        self.events.watch(&dialer, key)?;
        if let Some(channel) = find(&mut self.channels, key) {
            channel.line = Line::Dialing(dialer);
        }
        Ok(key)
    }

    pub(super) fn advance_dial(&mut self, key: ChannelKey) {
        let Some(channel) = find(&mut self.channels, key) else {
            return;
        };
        let Line::Dialing(dialer) = &mut channel.line else {
            return;
        };
        let Some(link) = dialer.try_connect(&mut channel.queue_pair).transpose() else {
            return self
                .timers
                .bring_forward(key, &mut channel.due, dialer.next_deadline());
        };
        self.events.unwatch(&*dialer);
        let session = channel.session.clone();
        let opened = link.and_then(|link| {
            let peer = link.peer_address();
            let (hello, _) = Hello::decode(link.peer_data())
                .map_err(|reason| Error::Handshake { peer, reason })?;
            self.open_channel(key, link, &hello)
        });
        if let Err(error) = opened {
            self.fail_dial(&session, error);
        }
    }

    fn fail_dial(&mut self, session: &SessionState, error: Error) {
        let reason = error.to_string().into();
        session.keep_failure(error);
        if !self.close_channel(session.key.get(), &reason) {
            session.end(&reason, &mut self.resources.woken);
        }
    }
}
