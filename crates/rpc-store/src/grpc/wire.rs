//! The service's messages, and how timeouts and errors travel in them.

use std::time::Duration;

use prost::Message;
use tonic::{Code, Status};

pub(super) use self::generated::*;
use crate::{StoreError, limits};

#[allow(unreachable_pub, dead_code, reason = "generated")]
mod generated {
    tonic::include_proto!("tensor_rpc.store.v1");
}

/// The largest batch, with room for the tags and lengths around each of its entries.
pub(super) const MAX_MESSAGE_BYTES: usize = limits::MAX_BATCH_BYTES + 16 * limits::MAX_BATCH_KEYS;

pub(super) fn nanos(timeout: Duration) -> u64 {
    timeout.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl From<StoreError> for Status {
    fn from(error: StoreError) -> Status {
        use failure::Kind;
        let (code, kind) = match error {
            StoreError::TimedOut { mut keys, timeout } => {
                // Details travel in a header, which has little room.
                let mut room = limits::MAX_KEY_BYTES + 8;
                keys.retain(|key| {
                    let left = room.checked_sub(key.len() + 8);
                    room = left.unwrap_or(0);
                    left.is_some()
                });
                let timeout_ns = nanos(timeout);
                let keys = Keys { keys, timeout_ns };
                (Code::DeadlineExceeded, Kind::TimedOut(keys))
            }
            StoreError::NotANumber { key } => (Code::FailedPrecondition, Kind::NotANumber(key)),
            StoreError::Overflow { key } => (Code::OutOfRange, Kind::Overflow(key)),
            StoreError::QueueEmpty { key } => (Code::NotFound, Kind::QueueEmpty(key)),
            StoreError::TooLarge { what, size, limit } => {
                let details = failure::TooLarge { what, size, limit };
                (Code::ResourceExhausted, Kind::TooLarge(details))
            }
            other => return Status::internal(other.to_string()),
        };
        let details = Failure { kind: Some(kind) }.encode_to_vec();
        Status::with_details(code, "", details.into())
    }
}

/// The store's own error, if the status carries one.
pub(super) fn store_error(status: &Status) -> Option<StoreError> {
    use failure::Kind;
    Some(match Failure::decode(status.details()).ok()?.kind? {
        Kind::TimedOut(Keys { keys, timeout_ns }) => {
            let timeout = Duration::from_nanos(timeout_ns);
            StoreError::TimedOut { keys, timeout }
        }
        Kind::NotANumber(key) => StoreError::NotANumber { key },
        Kind::Overflow(key) => StoreError::Overflow { key },
        Kind::QueueEmpty(key) => StoreError::QueueEmpty { key },
        Kind::TooLarge(failure::TooLarge { what, size, limit }) => {
            StoreError::TooLarge { what, size, limit }
        }
    })
}
