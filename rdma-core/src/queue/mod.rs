//! Queue pairs and completion queues.
//!
//! A queue pair and its completion queue are separate `Send` values. They share one
//! single-producer, single-consumer ring of [`Slot`](slot::Slot)s per work queue, so neither
//! posting nor polling takes a lock.

mod address;
mod attachments;
mod batch;
mod builder;
mod channel;
mod completion;
mod completion_queue;
mod queue_pair;
mod receive_queue;
mod ring;
mod send_queue;
mod slot;
mod transition;
mod work;

pub use address::QueueAddress;
pub use batch::Batch;
pub use builder::QueuePairBuilder;
pub use channel::CompletionChannel;
pub use completion::{Completion, Operation, Status};
pub use completion_queue::{CompletionQueue, Completions};
pub use queue_pair::QueuePair;
pub(crate) use transition::move_to_error;
pub use work::Work;
