//! The export through which a test reads counts and injects errors.

use std::ffi::{CStr, CString, c_char, c_void};
use std::panic;

use rpc_cuda_sim_control::{ControlFn, Request};

use crate::driver::Driver;
use crate::error::Error;

const _: ControlFn = rpc_cuda_sim_control;

/// See [`ControlFn`]. A request that cannot be served gets no reply.
#[unsafe(no_mangle)]
unsafe extern "C" fn rpc_cuda_sim_control(
    request: *const c_char,
    reply: unsafe extern "C" fn(*mut c_void, *const c_char),
    target: *mut c_void,
) {
    // SAFETY: the caller passes a C string.
    let request = unsafe { CStr::from_ptr(request) }.to_bytes();
    if let Ok(Some(report)) = panic::catch_unwind(|| serve(request)) {
        // SAFETY: `target` is the caller's own, and the string outlives the call.
        unsafe { reply(target, report.as_ptr()) };
    }
}

fn serve(request: &[u8]) -> Option<CString> {
    let driver = Driver::get().ok()?;
    match serde_json::from_slice(request).ok()? {
        Request::Report => {}
        Request::Inject(fault) => driver.faults.add(fault),
        Request::ClearFaults => driver.faults.clear(),
        Request::Break(code) => driver.break_devices(Error(code)),
    }
    let mut report = driver.tally.lock().clone();
    if let Some(state) = driver.state.get() {
        state.lock().describe(&mut report);
    }
    CString::new(serde_json::to_vec(&report).ok()?).ok()
}
