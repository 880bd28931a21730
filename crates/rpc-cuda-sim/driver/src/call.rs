//! What happens around every entry point: counting, faults, the thread's context, and panics.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::mem::ManuallyDrop;
use std::panic::{self, AssertUnwindSafe};

use parking_lot::MutexGuard;
use rpc_sim_streams::{Engine, Mark};

use crate::driver::Driver;
use crate::error::*;
use crate::folder;
use crate::state::State;

thread_local! {
    /// Ordinals. It has no destructor, since the caller's own thread-locals call us from theirs.
    pub(crate) static CONTEXT_STACK: ManuallyDrop<RefCell<Vec<usize>>> =
        const { ManuallyDrop::new(RefCell::new(Vec::new())) };
    pub(crate) static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

/// One call of an entry point.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub(crate) name: &'static str,
    pub(crate) driver: &'static Driver,
    pub(crate) engine: &'static Engine,
}

/// Runs the body of the entry point `name`, and returns its `CUresult`.
pub(crate) fn enter(name: &'static str, body: impl FnOnce(Call) -> Result) -> u32 {
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        let driver = Driver::get()?;
        let call = Call {
            name,
            driver,
            engine: &driver.engine,
        };
        call.run(body)
    }));
    let outcome = outcome.unwrap_or_else(|_| {
        folder::violation(format_args!("the stand-in itself panicked in {name}"));
        if let Ok(driver) = Driver::get() {
            driver.break_devices(CUDA_ERROR_UNKNOWN);
        }
        Err(CUDA_ERROR_UNKNOWN)
    });
    outcome.err().unwrap_or(CUDA_SUCCESS).0
}

impl Call {
    fn run(self, body: impl FnOnce(Self) -> Result) -> Result {
        let driver = self.driver;
        let name = self.name.to_owned();
        *driver.tally.lock().calls.entry(name).or_default() += 1;
        if IN_HOST_FUNCTION.get() {
            return Err(self.misuse(CUDA_ERROR_NOT_PERMITTED, "called from a host function"));
        }
        if let Some(fault) = driver.faults.meet(self.name) {
            if fault.times.is_none() {
                driver.break_devices(Error(fault.code));
            }
            return Err(Error(fault.code));
        }
        if driver.sites.visit(self.name, &driver.setup) {
            driver.tally.lock().skipped += 1;
            return Ok(());
        }
        let outcome = body(self);
        if driver.setup.eager {
            self.engine.advance(&self.engine.record_all());
        }
        outcome
    }

    /// Records a violation, and passes `error` on.
    pub(crate) fn misuse(self, error: Error, what: impl Display) -> Error {
        folder::violation(format_args!("{}: {what}", self.name));
        error
    }

    pub(crate) fn state(self) -> Result<MutexGuard<'static, State>> {
        let state = self.driver.state.get();
        Ok(state.ok_or(CUDA_ERROR_NOT_INITIALIZED)?.lock())
    }

    /// The state and the ordinal of the thread's context, which must exist and be unbroken.
    pub(crate) fn in_context(self) -> Result<(MutexGuard<'static, State>, usize)> {
        let state = self.state()?;
        let ordinal = current_context().ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
        let retained = state.contexts[ordinal].retained > 0;
        require(retained, CUDA_ERROR_CONTEXT_IS_DESTROYED)?;
        self.driver.health()?;
        Ok((state, ordinal))
    }

    pub(crate) fn query(self, mark: &Mark) -> Result {
        let finished = self.engine.query(mark);
        self.driver.health()?;
        require(finished, CUDA_ERROR_NOT_READY)
    }

    pub(crate) fn synchronize(self, mark: &Mark) -> Result {
        self.engine.synchronize(mark);
        self.driver.health()
    }

    /// Blocks as a real driver may, without giving the caller an order to rely on.
    pub(crate) fn drain(self, mark: &Mark) -> Result {
        self.engine.drain(mark);
        self.driver.health()
    }
}

pub(crate) fn current_context() -> Option<usize> {
    CONTEXT_STACK.with(|stack| stack.borrow().last().copied())
}

/// A place for a result, which the caller may have left null.
pub(crate) struct Out<T>(*mut T);

impl<T> Out<T> {
    pub(crate) fn set(self, value: T) -> Result {
        require(!self.0.is_null(), CUDA_ERROR_INVALID_VALUE)?;
        self.set_if_wanted(value);
        Ok(())
    }

    pub(crate) fn set_if_wanted(self, value: T) {
        if !self.0.is_null() {
            // SAFETY: `from_c` was promised a pointer that is null or writable.
            unsafe { self.0.write_unaligned(value) };
        }
    }
}

/// Turns a C argument into what the implementation takes.
pub(crate) trait Argument<C> {
    /// # Safety
    /// `raw` must be what cuda.h asks for: a result pointer is null or writable during the call.
    unsafe fn from_c(raw: C) -> Self;
}

impl<T> Argument<T> for T {
    unsafe fn from_c(raw: T) -> Self {
        raw
    }
}

impl<T> Argument<*mut T> for Out<T> {
    unsafe fn from_c(raw: *mut T) -> Self {
        Self(raw)
    }
}

impl<T> Argument<*mut T> for u64 {
    unsafe fn from_c(raw: *mut T) -> Self {
        raw.expose_provenance() as u64
    }
}

impl<T> Argument<*const T> for u64 {
    unsafe fn from_c(raw: *const T) -> Self {
        raw.expose_provenance() as u64
    }
}
