//! What must hold for any bytes that a peer sends in the handshake.

use super::wire::{MAX_MESSAGE, Message};

/// A message lies within what arrived, needs all of its bytes, and survives being written again.
pub fn handshake(input: &[u8]) {
    let Ok(Some((message, used))) = Message::decode(input) else {
        return;
    };
    assert!(used <= input.len().min(MAX_MESSAGE));
    assert_eq!(Message::decode(&input[..used - 1]), Ok(None));
    if !matches!(message, Message::Reject(_)) {
        assert_eq!(
            Message::decode(&message.encode()),
            Ok(Some((message, used)))
        );
    }
}
