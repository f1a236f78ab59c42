//! Delays Ctrl-C and its kin until destructors have removed children and temporary files.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

/// The number of the signal that arrived, or 0.
static PENDING: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// From now on, a signal only makes [`check`] fail.
pub fn defer() -> Result<()> {
    for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM] {
        signal_hook::flag::register_usize(signal, Arc::clone(&PENDING), signal as usize)
            .context("cannot handle signals")?;
    }
    Ok(())
}

pub fn check() -> Result<()> {
    ensure!(PENDING.load(Ordering::SeqCst) == 0, "interrupted");
    Ok(())
}

/// Dies of the deferred signal, if there is one, so that a calling script stops too.
pub fn obey() {
    let signal = PENDING.load(Ordering::SeqCst) as i32;
    if signal != 0 {
        // This fails only for an unknown signal.
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    }
}
