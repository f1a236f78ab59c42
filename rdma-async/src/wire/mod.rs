//! The protocol, with no I/O and no clock. `docs/wire-format.md` describes it.

mod flow;
mod frame;
mod hello;
mod job;
mod peering;
mod record;

pub(crate) use flow::{Flow, Refund};
pub(crate) use frame::{
    Decline, Frame, HEADER_BYTES, Head, LeaseFrame, LeaseGrant, LeaseRequest, Notice, Release,
    Scope,
};
pub(crate) use hello::Hello;
pub(crate) use job::{JobId, OTHER_JOB};

pub(crate) use peering::{Answer, LaneName, MAX_PEER_TOKEN, Purpose, Secret};
pub(crate) use record::{
    MAX_MESSAGE, MAX_POOLS, MAX_RAILS, MAX_TAG, MAX_TRANSFERS, Outcome, Record, RecordStream,
    RegionKey,
};

/// How the peer broke the protocol.
pub(crate) type Violation = &'static str;
