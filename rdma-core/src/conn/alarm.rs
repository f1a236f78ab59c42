//! Failures that a device reports only as events. Traffic then ends with no completion.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use rustix::event::epoll::EventFlags;
use rustix::event::{EventfdFlags, eventfd};

use crate::connect::Watcher;
use crate::device::{Failure, FailureListener};
use crate::{CompletionChannel, Device, Error, Result};

/// Makes a watcher report `token` for each event of the device, and for a failure of one engine.
#[derive(Debug)]
pub(super) struct Alarm {
    device: Device,
    watcher: Arc<Watcher>,
    token: u64,
    /// The address of the engine's completion channel.
    channel: usize,
    /// Why the engine cannot go on with the device.
    raised: OnceLock<&'static str>,
    /// Readable from a failure to the next check. Another reader may have emptied the device's descriptor.
    bell: Mutex<Option<OwnedFd>>,
}

impl Alarm {
    pub(super) fn new(
        channel: &CompletionChannel,
        watcher: Arc<Watcher>,
        token: u64,
    ) -> Result<Arc<Self>> {
        let device: &Device = channel.device();
        watcher.add_as(device.event_descriptor(), token, EventFlags::IN)?;
        let alarm: Arc<Self> = Arc::new(Self {
            device: device.clone(),
            watcher,
            token,
            channel: channel.as_raw().addr(),
            raised: OnceLock::new(),
            bell: Mutex::default(),
        });
        device.report_failures_to(Arc::downgrade(&alarm) as _);
        Ok(alarm)
    }

    pub(super) fn failed_device(&self) -> Option<Device> {
        self.raised.get().map(|_| self.device.clone())
    }

    /// Tells whether it was on that opening of a device.
    pub(super) fn stop_if_on(&self, device: &Device) -> bool {
        let is_on: bool = self.device.as_raw() == device.as_raw();
        if is_on {
            self.watcher.remove(device.event_descriptor());
            self.silence();
        }
        is_on
    }

    /// Follows the token. After an error that is not reported again.
    #[cold]
    pub(super) fn check(&self) -> Result<()> {
        let read: Result<()> = self.device.read_events();
        self.silence();
        let error: Error = match self.raised.get() {
            Some(cause) => Error::io(
                format!("go on using {}", self.device.name()),
                io::Error::other(*cause),
            ),
            None => match read {
                Ok(()) => return Ok(()),
                Err(error) => {
                    self.raised.get_or_init(|| "its events cannot be read");
                    error
                }
            },
        };
        self.watcher.remove(self.device.event_descriptor());
        Err(error)
    }

    fn silence(&self) {
        (self.bell().take().iter()).for_each(|bell| self.watcher.remove(bell));
    }

    fn bell(&self) -> MutexGuard<'_, Option<OwnedFd>> {
        self.bell.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl FailureListener for Alarm {
    fn note(&self, failure: Failure) {
        let _first_cause_stays = match failure {
            Failure::Port => Ok(()),
            Failure::Device => self.raised.set("it has had a fatal error, or was removed"),
            Failure::CompletionQueue { channel } if channel == self.channel => {
                self.raised.set("a completion queue has failed")
            }
            Failure::CompletionQueue { .. } => return,
        };
        let mut bell = self.bell();
        if bell.is_none() {
            let is_watched =
                |it: &OwnedFd| self.watcher.add_as(it, self.token, EventFlags::IN).is_ok();
            *bell = eventfd(1, EventfdFlags::CLOEXEC).ok().filter(is_watched);
        }
    }
}
