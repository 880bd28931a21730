//! The functions of this program, as `#[function]` registers them at link time.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::BoxFuture;
use once_cell::sync::Lazy;
use rustc_hash::FxHashMap;

use super::{CallContext, Finished, Invocation, Mode};
use crate::error::{Failure, JoinError};
use crate::wire::Message;

/// A handler is quick if it takes less than this, which is about what waking another thread costs.
const QUICK_NANOS: u32 = 50_000;

pub(super) type Outcome = Result<Message, Failure>;

#[doc(hidden)]
pub struct Function {
    name: &'static str,
    module: &'static str,
    mode: Option<Mode>,
    handler: Handler,
}

#[derive(Clone, Copy)]
pub(super) enum Handler {
    Async(fn(&CallContext, Invocation) -> BoxFuture<'static, Finished>),
    Plain(fn(&CallContext, Invocation) -> Finished),
}

impl Function {
    pub const fn asynchronous(
        name: &'static str,
        module: &'static str,
        mode: Option<Mode>,
        handler: fn(&CallContext, Invocation) -> BoxFuture<'static, Finished>,
    ) -> Self {
        Self {
            name,
            module,
            mode,
            handler: Handler::Async(handler),
        }
    }

    pub const fn plain(
        name: &'static str,
        module: &'static str,
        mode: Option<Mode>,
        handler: fn(&CallContext, Invocation) -> Finished,
    ) -> Self {
        Self {
            name,
            module,
            mode,
            handler: Handler::Plain(handler),
        }
    }
}

inventory::collect!(Function);

/// A function, and how long it has lately held a thread.
pub(super) struct Entry {
    pub(super) handler: Handler,
    /// How it uses its object, if it is a method.
    pub(super) mode: Option<Mode>,
    pub(super) name: &'static str,
    module: &'static str,
    nanos: AtomicU32,
}

impl Entry {
    #[inline]
    pub(super) fn is_quick(&self) -> bool {
        self.nanos.load(Relaxed) < QUICK_NANOS
    }

    /// One long run may be a preemption, so it takes three in a row to count as slow.
    #[inline]
    pub(super) fn took(&self, time: Duration) {
        let nanos = time.as_nanos().min(u128::from(4 * QUICK_NANOS)) as u32;
        self.nanos
            .store((self.nanos.load(Relaxed) * 7 + nanos) / 8, Relaxed);
    }

    pub(super) fn mark_slow(&self) {
        self.nanos.store(2 * QUICK_NANOS, Relaxed);
    }
}

struct Table {
    by_name: FxHashMap<&'static [u8], Entry>,
    clash: Option<(&'static str, [&'static str; 2])>,
}

static TABLE: Lazy<Table> = Lazy::new(|| Table::new(inventory::iter::<Function>()));

impl Table {
    fn new<'a>(functions: impl Iterator<Item = &'a Function>) -> Self {
        let mut table = Self {
            by_name: FxHashMap::default(),
            clash: None,
        };
        for &Function {
            name,
            module,
            mode,
            handler,
        } in functions
        {
            let entry = Entry {
                handler,
                mode,
                name,
                module,
                nanos: AtomicU32::new(0),
            };
            entry.mark_slow();
            if let Some(other) = table.by_name.insert(name.as_bytes(), entry) {
                table.clash = Some((name, [other.module, module]));
            }
        }
        table
    }
}

pub(crate) fn check_functions() -> Result<(), JoinError> {
    TABLE.clash.map_or(Ok(()), |(name, modules)| {
        Err(JoinError::DuplicateFunction { name, modules })
    })
}

#[inline]
pub(super) fn find(name: &[u8]) -> Option<&'static Entry> {
    TABLE.by_name.get(name)
}
