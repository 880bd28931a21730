//! What an agent knows of its peers, as state machines with no socket and no clock.

mod census;
mod ledger;
mod liveness;
mod outbox;

pub(crate) use census::{Census, Note};
pub use ledger::ReferenceCounts;
pub(crate) use ledger::{Ledger, Letter};
pub(crate) use liveness::{Pulse, Silence, Standing};
pub(crate) use outbox::{Abandoned, Account, Admission, Departure, NewCall, Outbox, Sketch};
