//! Entering Python from the agent's threads, and leaving it for good before it exits.
#![allow(unsafe_code)]

use std::cell::OnceCell;
use std::ffi::c_ulong;
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

/// How long handlers and callbacks have to unwind when the interpreter exits.
const GRACE: Duration = Duration::from_secs(2);

static IS_CLOSED: AtomicBool = AtomicBool::new(false);
/// How many of our threads are in Python, or on their way there.
static INSIDE: AtomicIsize = AtomicIsize::new(0);
/// Locked only with the GIL held, so no `fork` finds it locked.
static THREADS: Mutex<Vec<c_ulong>> = Mutex::new(Vec::new());

thread_local! {
    static STATE: OnceCell<ThreadState> = const { OnceCell::new() };
}

/// An attribute of a Python module, looked up once.
macro_rules! python {
    ($py:expr, $module:literal, $name:literal) => {{
        static FOUND: pyo3::sync::PyOnceLock<pyo3::Py<pyo3::PyAny>> = pyo3::sync::PyOnceLock::new();
        FOUND.import($py, $module, $name)
    }};
}
pub(crate) use python;

/// Keeps a thread's state in Python from one entry to the next. Making it anew costs more than a call.
struct ThreadState(ffi::PyGILState_STATE, c_ulong);

impl ThreadState {
    fn pin(_: Python<'_>) -> Self {
        // SAFETY: the thread is attached, so this only counts one more use of its state.
        let state = unsafe { Self(ffi::PyGILState_Ensure(), ffi::PyThread_get_thread_ident()) };
        THREADS.lock().push(state.1);
        state
    }
}

impl Drop for ThreadState {
    fn drop(&mut self) {
        attach(|_| {
            THREADS.lock().retain(|&thread| thread != self.1);
            // SAFETY: it undoes `pin`, on the same thread and while that is attached.
            unsafe { ffi::PyGILState_Release(self.0) };
        });
    }
}

/// Runs `work` with the GIL, unless the interpreter is exiting.
#[inline]
pub(crate) fn attach<T>(work: impl for<'py> FnOnce(Python<'py>) -> T) -> Option<T> {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            INSIDE.fetch_sub(1, SeqCst);
        }
    }
    INSIDE.fetch_add(1, SeqCst);
    let _leave = Leave;
    if IS_CLOSED.load(SeqCst) {
        return None;
    }
    // SAFETY: it needs no GIL, and the interpreter lives until the gate has closed.
    let is_new = unsafe { ffi::PyGILState_GetThisThreadState() }.is_null();
    Some(Python::attach(|py| {
        if is_new {
            let _ = STATE.try_with(|state| _ = state.get_or_init(|| ThreadState::pin(py)));
        }
        work(py)
    }))
}

unsafe extern "C-unwind" {
    fn PyObject_CallObject(
        callable: *mut ffi::PyObject,
        args: *mut ffi::PyObject,
    ) -> *mut ffi::PyObject;
}

/// Calls Python code that may take long.
///
/// Before 3.14, Python ends a thread that wants the GIL of an exiting interpreter by unwinding it, which
/// would abort the process once it reached Rust. Such a thread stops here, as it does in later versions.
#[inline]
pub(crate) fn call<'py>(
    callable: &Bound<'py, PyAny>,
    arguments: impl IntoPyObject<'py, Target = PyTuple, Output = Bound<'py, PyTuple>, Error = PyErr>,
) -> PyResult<Bound<'py, PyAny>> {
    struct Hang;
    impl Drop for Hang {
        fn drop(&mut self) {
            loop {
                thread::park();
            }
        }
    }
    let py = callable.py();
    let (arguments, hang) = (arguments.into_pyobject(py)?, Hang);
    // SAFETY: both are live objects, the second a tuple, and the thread is attached.
    let result = unsafe { PyObject_CallObject(callable.as_ptr(), arguments.as_ptr()) };
    std::mem::forget(hang);
    // SAFETY: it gives a new reference, or null with an error set.
    unsafe { Bound::from_owned_ptr_or_err(py, result) }
}

/// The check for a blocking wait, by which Ctrl-C ends it.
pub(crate) fn check_signals() -> PyResult<()> {
    Python::attach(|py| py.check_signals())
}

/// For `atexit`: lets no thread of ours enter Python any more, and ends the work of those that are in it.
#[pyfunction]
pub(crate) fn leave_interpreter(py: Python<'_>) {
    IS_CLOSED.store(true, SeqCst);
    for &thread in THREADS.lock().iter() {
        // SAFETY: the thread is attached, and the exception is a class that lives as long as Python.
        unsafe { ffi::PyThreadState_SetAsyncExc(thread as _, ffi::PyExc_SystemExit) };
    }
    py.detach(|| {
        let start = Instant::now();
        while INSIDE.load(SeqCst) > 0 && start.elapsed() < GRACE {
            thread::sleep(Duration::from_millis(1));
        }
    });
}

/// For a child of `fork`, which has none of the parent's threads.
#[pyfunction]
pub(crate) fn forked() {
    THREADS.lock().clear();
    INSIDE.store(0, SeqCst);
}
