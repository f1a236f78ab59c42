//! The side of a peer that dials: its first rail, and the task that makes all its further channels.

use std::fmt;
use std::future::poll_fn;
use std::io::ErrorKind;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::task::Poll;
use std::time::{Duration, Instant};

use rdma_core::conn::{self, Target};
use rdma_core::drive::deadline_after;
use rdma_core::{Device, Error as Core};

use super::listening::{DEVICE_DOWN, UNKNOWN_SESSION};
use super::{Peer, for_peers, random};
use crate::engine::{Engine, Errand, Session, SessionKey};
use crate::pool_memory::{PoolMemory, Registration};
use crate::wire::{Answer, LaneName, MAX_RAILS, Purpose, Secret};
use crate::{Connection, Error, Node, Options, Result};

/// Between the tries of a rail. The pauses double, and grow longer for one that has never been up.
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE_IF_NEVER_UP: Duration = Duration::from_secs(10);

/// Marks the listener's device for a rail once that has been up.
const PROVEN: u8 = 0x80;

struct Dialer {
    node: Node,
    key: SessionKey,
    secret: Secret,
    /// The address that has answered, because a name may lead to several listeners.
    target: Target,
    options: Options,
    /// By rail, the listener's device to try.
    devices: Vec<AtomicU8>,
}

impl Node {
    /// Adds the peer that listens at `address`: what its [`PeerListener::address`](crate::PeerListener::address)
    /// gave, or a plain `host:port`. It returns once one rail is up, and the others follow.
    ///
    /// # Errors
    /// Those of [`connect_with`](Self::connect_with), and invalid input for `raw`, `own_domain` or a
    /// long token. A listener refuses the address of an earlier one.
    pub async fn add_peer(&self, address: impl fmt::Display, options: &Options) -> Result<Peer> {
        let options: &Options = &for_peers(options)?;
        let (target, incarnation): (Target, Option<u64>) = parse(&address.to_string())?;
        let secret: Secret = random()?;
        let (first, rail) = self
            .dial_first(target, (secret, incarnation), options)
            .await?;
        let (answer, token): (Answer, &[u8]) =
            Answer::decode(first.peer_token()).ok_or_else(|| {
                Error::handshake(
                    first.peer_address(),
                    "it takes plain connections, and no peers",
                )
            })?;

        // Each device on either side gets a rail, and the pairs are in step with the first.
        let count: usize = self.rail_count().max(answer.devices.into()).min(MAX_RAILS);
        let (devices, shift) = (usize::from(answer.devices), usize::from(answer.device));
        let device =
            |number: usize| (number + shift + devices - usize::from(rail) % devices) % devices;
        let devices: Vec<AtomicU8> =
            Vec::from_iter((0..count).map(|number| (device(number) as u8 & !PROVEN).into()));
        devices[usize::from(rail)].fetch_or(PROVEN, Relaxed);

        let peer: Peer = Peer::new(first.clone(), rail, (secret, true), token.into(), options);
        let dialer: Dialer = Dialer {
            node: self.clone(),
            key: peer.0.key,
            secret,
            target: Target::resolved(peer.address())?,
            options: Options {
                retries: false,
                ..options.clone()
            },
            devices,
        };
        self.runtime().spawn(dialer.run(rail))?;
        Ok(peer)
    }

    /// Tries each pair of devices, those in step first, for as long as the devices may be to blame.
    async fn dial_first(
        &self,
        target: Target,
        (secret, incarnation): (Secret, Option<u64>),
        options: &Options,
    ) -> Result<(Connection, u8)> {
        let (count, deadline): (u8, Instant) = (
            self.rail_count() as u8,
            deadline_after(options.connect_timeout),
        );
        let mut failure: Option<Error> = None;
        for (shift, rail) in (0..count).flat_map(|shift| (0..count).map(move |rail| (shift, rail)))
        {
            let purpose: Purpose = Purpose::Session {
                secret,
                rail,
                device: rail + shift,
                incarnation,
            };
            let attempt = async {
                let options: Options = Options {
                    start: Some(self.rail(rail.into())?),
                    token: purpose.encode(&options.token),
                    connect_timeout: deadline.saturating_duration_since(conn::now()),
                    ..options.clone()
                };
                self.dial(target.clone(), &options).await
            };
            match attempt.await {
                Ok(connection) => return Ok((connection, rail)),
                Err(error) if is_absence(&error) || conn::now() >= deadline => return Err(error),
                Err(error) => failure = Some(error),
            }
        }
        Err(failure.unwrap_or(Error::Closed))
    }
}

impl Dialer {
    async fn run(self, first_rail: u8) {
        let others = (0..self.devices.len() as u8).filter(|&rail| rail != first_rail);
        let mut running: Vec<Pin<Box<_>>> =
            Vec::from_iter(others.map(|rail| Box::pin(self.perform(Errand::Rail(rail)))));
        poll_fn(|context| {
            let next = |engine: &mut Engine| {
                engine.poll_session(self.key, |session, wakeups| {
                    session.poll_errand(context.waker(), wakeups)
                })
            };
            while let Poll::Ready(errand) = self.node.shared().with(next) {
                let Some(errand) = errand.flatten() else {
                    return Poll::Ready(());
                };
                running.push(Box::pin(self.perform(errand)));
            }
            running.retain_mut(|errand| errand.as_mut().poll(context).is_pending());
            Poll::Pending
        })
        .await;
    }

    async fn perform(&self, errand: Errand) {
        match errand {
            Errand::Rail(rail) => {
                let connection: Connection = self.bring_up(rail).await;
                let link = connection.clone().into_link();
                self.in_session(|session, engine| session.add_rail(rail, link, engine));
            }
            Errand::Lane(name, device, pool) => {
                // The clones that stay here are dropped outside the lock, if the session is gone.
                let (kept, made) = match self.dial_lane(name, &device, &pool).await {
                    Ok((lane, pool)) => (
                        Some((lane.clone(), pool.clone())),
                        Ok((lane.into_link(), pool)),
                    ),
                    Err(error) => (None, Err(error)),
                };
                self.in_session(|session, engine| session.add_lane(name, made, engine));
                drop(kept);
            }
        }
    }

    /// Tries for as long as the session lasts.
    async fn bring_up(&self, rail: u8) -> Connection {
        let (place, mut pause): (&AtomicU8, Duration) =
            (&self.devices[usize::from(rail)], FIRST_PAUSE);
        loop {
            let (device, is_proven): (u8, bool) = (
                place.load(Relaxed) & !PROVEN,
                place.load(Relaxed) & PROVEN != 0,
            );
            if let Ok(start) = self.node.rail(rail.into()) {
                let purpose: Purpose = Purpose::Rail {
                    secret: self.secret,
                    rail,
                    device,
                };
                let error: Error = match self
                    .dial(
                        purpose,
                        Options {
                            start: Some(start),
                            ..self.options.clone()
                        },
                    )
                    .await
                {
                    Ok(connection) => {
                        place.fetch_or(PROVEN, Relaxed);
                        return connection;
                    }
                    Err(error) => error,
                };
                rdma_core::report!(debug, rail, %error, "a rail cannot be connected");
                let says = |reason: &str| {
                    error
                        .peers_reason()
                        .is_some_and(|it| it.starts_with(reason))
                };
                if is_absence(&error) || says(UNKNOWN_SESSION) {
                    self.in_session(|session, _| session.note_absence());
                } else if !is_proven && !says(DEVICE_DOWN) {
                    // The two may be on different networks.
                    place.store((device + 1) & !PROVEN, Relaxed);
                }
            }
            self.node.runtime().sleep_until(conn::now() + pause).await;
            pause = (2 * pause).min(if is_proven {
                LONGEST_PAUSE
            } else {
                LONGEST_PAUSE_IF_NEVER_UP
            });
        }
    }

    async fn dial_lane(
        &self,
        name: LaneName,
        device: &Device,
        pool: &PoolMemory,
    ) -> Result<(Connection, Arc<Registration>)> {
        let registration: Arc<Registration> = pool.on(device)?;
        let options: Options = self
            .options
            .for_lane(self.key, &registration, !name.is_dialers);
        Ok((
            self.dial(Purpose::Lane(self.secret, name), options).await?,
            registration,
        ))
    }

    async fn dial(&self, purpose: Purpose, options: Options) -> Result<Connection> {
        self.node
            .dial(self.target.clone(), &options.token(purpose.encode(&[])))
            .await
    }

    fn in_session(&self, action: impl FnOnce(&mut Session, &mut Engine)) {
        self.node
            .shared()
            .with(|engine| engine.in_session(self.key, action));
    }
}

fn parse(address: &str) -> Result<(Target, Option<u64>)> {
    let Some((name, incarnation)) = address.rsplit_once('/') else {
        return Ok((Target::named(address)?, None));
    };
    let incarnation: u64 = u64::from_str_radix(incarnation.trim(), 16).map_err(|_| {
        Error::invalid(format_args!(
            "{address:?} is neither `host:port` nor the address of a `PeerListener`"
        ))
    })?;
    Ok((Target::named(name)?, Some(incarnation)))
}

/// Whether nobody listens there, whichever devices are used.
fn is_absence(error: &Error) -> bool {
    matches!(error, Error::Core(Core::Io { cause, .. })
        if matches!(cause.kind(), ErrorKind::ConnectionRefused | ErrorKind::NotFound))
}
