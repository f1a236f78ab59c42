//! What a handler is given.

use std::ops::Deref;

use crate::{Payload, Session};

/// A call that has arrived. It derefs to the request's bytes.
#[derive(Debug)]
pub struct Request {
    session: Session,
    payload: Payload,
}

impl Request {
    #[inline]
    pub(crate) fn new(session: Session, payload: Payload) -> Self {
        Self { session, payload }
    }

    /// The session that it came on. A handler can call the peer back on it.
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// The bytes, with no copy.
    #[inline]
    pub fn into_payload(self) -> Payload {
        self.payload
    }
}

impl Deref for Request {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.payload
    }
}
