//! Follows a device's `state` file, by which another process fails it.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::io::Errno;

use super::{Device, fork};
use crate::catalog::{self, State};
use crate::{Result, explain, require};

/// A user may have only 128 inotify descriptors, and some shared folders raise no events.
const INTERVAL: Duration = Duration::from_millis(20);

/// Applies the present state, and starts a thread if there can be others.
pub(super) fn start(device: &Arc<Device>) -> Result<Option<JoinHandle<()>>> {
    if device.entry.folder.is_none() {
        return Ok(None);
    }
    let state: Option<State> = device.entry.state().map_err(|why| catalog::refusal(&why))?;
    let state: State = state.unwrap_or(State::Up);
    require(state != State::Failed, Errno::IO)?;
    let mut engine = device.lock();
    engine.set_port_up(state == State::Up);
    // The program has never seen the port up.
    engine.take_async_event();
    drop(engine);
    let device = device.clone();
    fork::spawn(move || follow(&device, state)).map(Some)
}

/// Runs until the context is closed. A failure is for good.
fn follow(device: &Device, mut state: State) {
    let mut has_complained: bool = false;
    while !device.signals.is_stopped() {
        thread::park_timeout(INTERVAL);
        match device.entry.state() {
            Ok(Some(State::Failed)) => {
                device.lock().fail_device();
                break;
            }
            Ok(Some(new)) if new != state => {
                state = new;
                device.lock().set_port_up(new == State::Up);
            }
            Err(why) if !std::mem::replace(&mut has_complained, true) => explain(&why),
            _ => {}
        }
    }
    while !device.signals.is_stopped() {
        thread::park();
    }
}
