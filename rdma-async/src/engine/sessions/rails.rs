//! A session's channel on each rail. They carry its records, and show that the rail works.

use std::time::Instant;

use rdma_core::drive::deadline_after;
use rdma_core::{Device, PortState, TransportKind, conn};

use super::{Errand, Link, Session};
use crate::Error;
use crate::engine::Engine;
use crate::wire::Violation;

/// One way to a [`Peer`](crate::Peer): a port of this host, joined to one of the peer's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rail {
    /// This side's port.
    pub device: Device,
    /// What carries its traffic.
    pub transport: TransportKind,
    /// Whether it works now.
    pub is_up: bool,
    /// The bytes that this side's transfers have moved over it.
    pub moved: u64,
}

#[derive(Default)]
pub(super) struct Rails {
    /// By number. One that has never been up is `None`.
    all: Vec<Option<(Rail, Option<Link>)>>,
    /// The one that carries our records.
    carrier: Option<usize>,
    /// Set while none is up.
    pub(super) given_up_at: Option<Instant>,
    pub(super) last_error: Option<Error>,
}

impl Rails {
    /// Those that are up, with their numbers.
    pub(super) fn up(&self) -> impl Iterator<Item = (u8, &Device)> {
        let all = (0..).zip(&self.all);
        all.filter_map(|(number, it)| {
            Some((number, &it.as_ref().filter(|it| it.0.is_up)?.0.device))
        })
    }

    pub(super) fn device(&self, rail: u8) -> Option<Device> {
        let mut up = self.up();
        up.find_map(|(number, device)| (number == rail).then(|| device.clone()))
    }

    pub(super) fn count(&mut self, rail: u8, bytes: usize) {
        if let Some(Some((rail, _))) = self.all.get_mut(usize::from(rail)) {
            rail.moved += bytes as u64;
        }
    }

    fn link(&self, rail: usize) -> Option<&Link> {
        self.all[rail].as_ref()?.1.as_ref()
    }
}

impl Session {
    pub(crate) fn rails(&self) -> Vec<Rail> {
        Vec::from_iter(
            self.rails
                .all
                .iter()
                .flatten()
                .map(|(rail, _)| rail.clone()),
        )
    }

    /// `number` is below the limit.
    pub(crate) fn add_rail(&mut self, number: u8, link: Link, engine: &mut Engine) {
        if self.has_ended() {
            return engine.wakeups.waiters.discard(link);
        }
        let index: usize = number.into();
        (self.rails.all).resize_with(self.rails.all.len().max(index + 1), || None);
        self.cut_rail(index, "the peer has connected its rail again", engine);
        engine.attach(&link, self.key);
        let channel = &engine.channels[link.key];
        let rail: Rail = Rail {
            device: channel.device().clone(),
            transport: channel.transport(),
            is_up: true,
            moved: self.rails.all[index].take().map_or(0, |(old, _)| old.moved),
        };
        self.rails.all[index] = Some((rail, Some(link)));
        self.rails.given_up_at = None;
        self.routes.forgive(number);
    }

    /// The listener is gone, or does not know the session. That ends it, unless a rail says otherwise.
    pub(crate) fn note_absence(&mut self) {
        self.rails.given_up_at = self.rails.given_up_at.map(|_| conn::now());
    }

    /// Gives up the channels on the ports that are `down`, if another rail is left.
    pub(super) fn leave(&mut self, down: &[Device], engine: &mut Engine) {
        let is_down = |device: &Device| down.iter().any(|it| it.is(device));
        if self.rails.up().all(|(_, device)| is_down(device)) {
            return;
        }
        for channel in engine.channels.values_mut() {
            if channel.session == Some(self.key) && is_down(channel.device()) {
                channel.fail(format!("{} is down", channel.device()), &mut engine.wakeups);
            }
        }
    }

    pub(super) fn receive_pieces(&mut self, engine: &mut Engine) -> Result<(), Violation> {
        for link in self.rails.all.iter().flatten().flat_map(|(_, link)| link) {
            if !engine.channels[link.key].inbox.messages.is_empty() {
                engine.on(link.key, |channel, wakeups| {
                    std::iter::from_fn(|| channel.take_message(wakeups))
                        .try_for_each(|piece| self.stream.take_piece(&piece))
                })?;
            }
        }
        Ok(())
    }

    pub(super) fn drop_dead_rails(&mut self, engine: &mut Engine) {
        for index in 0..self.rails.all.len() {
            let Some(channel) = self
                .rails
                .link(index)
                .map(|link| &engine.channels[link.key])
            else {
                continue;
            };
            // Until a channel has ended, the peer's last records and its reason may still come.
            if !channel.has_ended() && !channel.has_closed() {
                if !channel.is_open() {
                    self.rails.carrier.take_if(|carrier| *carrier == index);
                }
                continue;
            }
            let (error, peer_has_gone) = (
                channel.error(),
                channel.has_closed() || channel.was_abandoned,
            );
            if !peer_has_gone {
                rdma_core::report!(warn, device = %channel.device(), %error, "a rail to a peer is down");
            }
            self.release_rail(index, engine);
            if self.rails.up().next().is_none() {
                let grace = self.settings.peer_timeout * u32::from(!peer_has_gone);
                (self.rails.given_up_at, self.rails.last_error) =
                    (Some(deadline_after(grace)), Some(error));
            }
            if self.settings.has_dialed {
                self.add_errand(Errand::Rail(index as u8), engine);
            }
        }
    }

    pub(super) fn send_records(&mut self, engine: &mut Engine) {
        if self.rails.carrier.is_none() {
            let works = |&rail: &usize| {
                (self.rails.link(rail)).is_some_and(|it| engine.channels[it.key].is_open())
            };
            self.rails.carrier = (0..self.rails.all.len()).find(works);
            self.stream.change_carrier();
        }
        if self.stream.has_output()
            && let Some(link) = self.rails.carrier.and_then(|rail| self.rails.link(rail))
        {
            engine.on(link.key, |channel, wakeups| {
                channel.in_pieces(|channel, most| {
                    (self.stream).drain(most, |piece| channel.send_whole(piece, None, wakeups))
                })
            });
        }
    }

    /// Each closes in the background, which tells the peer that the session is over.
    pub(super) fn release_rails(&mut self, engine: &mut Engine) {
        (0..self.rails.all.len()).for_each(|index| self.release_rail(index, engine));
    }

    fn cut_rail(&mut self, index: usize, reason: &str, engine: &mut Engine) {
        if let Some(link) = self.rails.link(index) {
            engine.cut(link.key, reason);
            self.release_rail(index, engine);
        }
    }

    fn release_rail(&mut self, index: usize, engine: &mut Engine) {
        self.rails.carrier.take_if(|carrier| *carrier == index);
        if let Some((rail, link)) = &mut self.rails.all[index]
            && let Some(link) = link.take()
        {
            rail.is_up = false;
            engine.on(link.key, |channel, wakeups| {
                channel.session = None;
                channel.close(wakeups);
            });
            engine.wakeups.waiters.discard(link);
        }
    }
}

pub(crate) fn is_up(device: &Device) -> bool {
    !device.has_failed()
        && device
            .port()
            .is_ok_and(|port| port.state == PortState::Active)
}
