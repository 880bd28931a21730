//! A reference to a value, as a message holds it.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use crate::id::{Seat, ValueKey};

/// Keeps a value alive on its owner. What it is, is the call layer's business.
pub(crate) type Pin = Arc<dyn Any + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Reference {
    /// Stands for the run of the group, outside of which the rest means nothing.
    pub(crate) group: u64,
    pub(crate) owner: Seat,
    pub(crate) key: ValueKey,
    /// `None` in a message that has come in, until its references are adopted.
    pub(crate) pin: Option<Pin>,
}

impl fmt::Debug for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reference({}, {:?})", self.owner, self.key)
    }
}
