//! Looks at the driver that this process has loaded, without loading one.
#![allow(unsafe_code, reason = "it calls into the loaded library")]

use std::ffi::{CStr, CString, c_char, c_void};

use libloading::os::unix::Library;
use rpc_cuda_sim_control::{CONTROL_SYMBOL, ControlFn, Fault, Report, Request};

use crate::library::DRIVER_NAME;

/// Which CUDA driver a process has loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loaded {
    /// None so far.
    Nothing,
    /// The stand-in.
    StandIn,
    /// One that is not the stand-in.
    Real,
}

/// Which driver this process has loaded.
pub fn loaded() -> Loaded {
    match driver() {
        None => Loaded::Nothing,
        Some(driver) if control(&driver).is_some() => Loaded::StandIn,
        Some(_) => Loaded::Real,
    }
}

/// What this process has done with the stand-in. Like the functions below, it panics unless the
/// stand-in is loaded; before that, use [`Setup::faults`](crate::Setup::faults).
pub fn report() -> Report {
    ask(&Request::Report)
}

/// Makes an entry point fail in this process.
pub fn inject(fault: Fault) {
    ask(&Request::Inject(fault));
}

/// Removes the faults of this process. Broken devices stay broken.
pub fn clear_faults() {
    ask(&Request::ClearFaults);
}

/// Breaks the devices of this process for good, as a kernel's illegal address does: queued work is
/// dropped, and every call that needs a context returns the `CUresult` `code`.
pub fn break_devices(code: u32) {
    ask(&Request::Break(code));
}

fn driver() -> Option<Library> {
    // SAFETY: with RTLD_NOLOAD nothing is loaded, so no initializer runs.
    unsafe { Library::open(Some(DRIVER_NAME), libc::RTLD_NOLOAD | libc::RTLD_LAZY) }.ok()
}

fn control(driver: &Library) -> Option<ControlFn> {
    // SAFETY: the stand-in checks at compile time that the symbol has this type.
    let symbol = unsafe { driver.get::<ControlFn>(CONTROL_SYMBOL) };
    symbol.ok().map(|symbol| *symbol)
}

fn ask(request: &Request) -> Report {
    unsafe extern "C" fn keep(target: *mut c_void, report: *const c_char) {
        // SAFETY: `target` is the vector below, and the stand-in passes a C string.
        unsafe { (*target.cast::<Vec<u8>>()).extend(CStr::from_ptr(report).to_bytes()) };
    }

    let driver = driver().expect("this process has not loaded a CUDA driver");
    let control = control(&driver).expect("the loaded CUDA driver is not the stand-in");
    let request = serde_json::to_vec(request).expect("a request is JSON");
    let request = CString::new(request).expect("JSON has no NUL");
    let mut report = Vec::<u8>::new();
    // SAFETY: `driver` keeps the function loaded, and both pointers outlive the call.
    unsafe { control(request.as_ptr(), keep, (&raw mut report).cast()) };
    serde_json::from_slice(&report).expect("the stand-in answers")
}
