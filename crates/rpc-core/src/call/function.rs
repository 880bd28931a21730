//! The functions of this program, as `#[function]` registers them at link time, and bindings later.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::BoxFuture;
use once_cell::sync::Lazy;
use rustc_hash::FxHashMap;

use super::{CallContext, Duty, Finished, Invocation, Mode};
use crate::error::{Failure, JoinError};
use crate::wire::{Message, Raw};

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
pub(crate) enum Handler {
    Async(fn(&CallContext, Invocation) -> BoxFuture<'static, Finished>),
    Plain(fn(&CallContext, Invocation) -> Finished),
    /// A binding's. It runs as a plain one does, and answers by itself.
    Bound(fn(Duty, Raw)),
    /// A binding's that needs no place in the pool.
    Unpooled(fn(Duty, Raw)),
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
    fn new(name: &'static str, module: &'static str, mode: Option<Mode>, handler: Handler) -> Self {
        let entry = Self {
            handler,
            mode,
            name,
            module,
            nanos: AtomicU32::new(0),
        };
        entry.mark_slow();
        entry
    }

    #[inline]
    pub(super) fn is_bound(&self) -> bool {
        matches!(self.handler, Handler::Bound(_) | Handler::Unpooled(_))
    }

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
            let entry = Entry::new(name, module, mode, handler);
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
    let added = || {
        ADDED
            .iter()
            .map(|(_, entry)| entry)
            .find(|entry| entry.name.as_bytes() == name)
    };
    TABLE.by_name.get(name).or_else(added)
}

/// Those that bindings have added. Finding one takes no lock, which a `fork` could leave held.
static ADDED: boxcar::Vec<Entry> = boxcar::Vec::new();

pub(crate) fn add_function(name: &str, mode: Option<Mode>, handler: Handler) -> bool {
    let is_new = find(name.as_bytes()).is_none();
    if is_new {
        let name = name.to_owned().leak();
        ADDED.push(Entry::new(name, "a binding", mode, handler));
    }
    is_new
}
