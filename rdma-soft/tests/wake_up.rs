//! The wake-up protocol under every interleaving and memory order that loom can produce.

#![allow(
    clippy::duplicate_mod,
    reason = "the doorbell is built with and without its fence"
)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use loom::sync::Arc;
use loom::sync::atomic::AtomicU32;

/// Builds the device's own doorbell, and a model around it, with the given fence.
macro_rules! model_with {
    ($name:ident, $fence:expr) => {
        #[path = "../src/wire"]
        mod $name {
            use super::*;

            const FENCE: fn(std::sync::atomic::Ordering) = $fence;
            fn fence(order: std::sync::atomic::Ordering) {
                FENCE(order);
            }

            mod doorbell;

            pub fn check() {
                super::check(doorbell::request, doorbell::cancel, doorbell::take_request);
            }
        }
    };
}

model_with!(fenced, loom::sync::atomic::fence);
model_with!(unfenced, |_| {});

/// A writer publishes two records while a reader parks, is made active, and parks again.
/// At the end the reader must have seen both, or have a wake-up waiting in its socket.
fn check(request: fn(&AtomicU32), cancel: fn(&AtomicU32), take_request: fn(&AtomicU32) -> bool) {
    loom::model(move || {
        let shared = Arc::new([0; 3].map(AtomicU32::new));
        let writer = loom::thread::spawn({
            let shared = shared.clone();
            move || {
                let [published, bell, socket] = &*shared;
                for count in 1..=2 {
                    published.store(count, Release);
                    if take_request(bell) {
                        socket.fetch_add(1, Release);
                    }
                }
            }
        });
        let [published, bell, socket] = &*shared;
        request(bell);
        let mut seen = published.load(Acquire);
        if socket.swap(0, Acquire) != 0 {
            cancel(bell);
            request(bell);
            seen = published.load(Acquire);
        }
        writer.join().unwrap();
        assert!(seen == 2 || socket.load(Relaxed) != 0, "a wake-up was lost");
    });
}

#[test]
fn no_wake_up_is_lost() {
    fenced::check();
}

#[test]
#[should_panic = "a wake-up was lost"]
fn the_model_catches_a_missing_fence() {
    unfenced::check();
}
