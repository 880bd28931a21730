//! A device's primary context, which this crate shares with every other CUDA library in the process.

use std::ffi::{CStr, c_uint};
use std::marker::PhantomData;
use std::ptr;

use cudarc::driver::sys::{
    CUctx_st, CUdevice, CUevent_st, CUfunc_st, CUresult, CUstreamCaptureMode,
};
use parking_lot::Mutex;
use rpc_core::Device;
use rpc_core::device::DeviceError;

use super::process::{self, Visit};
use super::table::{Failure, Table, unless};
use super::{Driver, Handle, Uuid};
use crate::Result;

/// It is never released, since tensors may live to the end of the process.
pub(crate) struct Context {
    pub(crate) device: Device,
    driver: &'static Driver,
    gpu: CUdevice,
    pub(super) handle: Handle<CUctx_st>,
    pub(super) spare_events: Mutex<Vec<Handle<CUevent_st>>>,
}

/// Keeps a context current on this thread.
pub(crate) struct Entered<'a> {
    table: &'a Table,
    _visit: Visit,
    _not_send: PhantomData<*const ()>,
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        // SAFETY: it undoes the push that made this guard, on the same thread.
        _ = unsafe { self.table.cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
    }
}

/// A function of a module that stays loaded.
pub(crate) struct Kernel(pub(super) Handle<CUfunc_st>);

impl Context {
    /// It may block.
    pub(crate) fn retain(device: Device) -> Result<&'static Self> {
        let driver = Driver::get()?;
        let mut context = Self {
            device,
            driver,
            gpu: driver.gpus[driver.ordinal(device)?].0,
            handle: Handle(ptr::null_mut()),
            spare_events: Mutex::default(),
        };
        let (handle, gpu) = (&mut context.handle.0, context.gpu);
        // SAFETY: the result goes to a field, and the device is one that the driver named.
        let retained = unsafe { driver.table.cuDevicePrimaryCtxRetain(handle, gpu) };
        retained.map_err(|failure| context.error(failure))?;
        process::watch_exit();
        Ok(Box::leak(Box::new(context)))
    }

    fn error(&self, failure: Failure) -> DeviceError {
        let what = self.driver.table.explain(failure);
        DeviceError::Failed(format!("on {}, {what}", self.device))
    }

    pub(crate) fn enter(&self) -> Result<Entered<'_>> {
        let (_visit, table) = (Visit::begin()?, &self.driver.table);
        // SAFETY: the context is never released.
        let pushed = unsafe { table.cuCtxPushCurrent_v2(self.handle.0) };
        pushed.map_err(|failure| self.error(failure))?;
        Ok(Entered {
            table,
            _visit,
            _not_send: PhantomData,
        })
    }

    /// Makes driver calls in this context.
    pub(super) fn call<T>(&self, calls: impl FnOnce(&Table) -> Result<T, Failure>) -> Result<T> {
        let (_entered, table) = (self.enter()?, &self.driver.table);
        // In the default mode, a query or an allocation here would spoil a graph that any other thread
        // is capturing.
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as c_uint;
        let mut swap_mode = || {
            // SAFETY: `mode` holds a mode.
            (table.exchange_capture_mode).map(|exchange| unsafe { exchange(&mut mode) })
        };
        let relaxed = swap_mode() == Some(0);
        let result = calls(table);
        if relaxed {
            swap_mode();
        }
        result.map_err(|failure| self.error(failure))
    }

    /// Whether this device can reach the memory of a GPU. `None` if that is hidden from this process.
    pub(crate) fn can_access(&self, uuid: &Uuid) -> Result<Option<bool>> {
        let Some(&(peer, _)) = self.driver.gpus.iter().find(|gpu| gpu.1 == *uuid) else {
            return Ok(None);
        };
        let mut can = 1;
        if peer != self.gpu {
            // SAFETY: the result goes to a local.
            self.call(|cu| unsafe { cu.cuDeviceCanAccessPeer(&mut can, self.gpu, peer) })?;
        }
        Ok(Some(can != 0))
    }

    /// Lets this context reach the memory of another, and says whether it now can. It may block.
    pub(crate) fn enable_access(&self, peer: &Self) -> bool {
        let enable = |cu: &Table| {
            // SAFETY: neither context is ever released.
            let enabled = unsafe { cu.cuCtxEnablePeerAccess(peer.handle.0, 0) };
            unless(CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, enabled)
        };
        let uuid = self.driver.uuid(peer.device);
        uuid.and_then(|uuid| self.can_access(&uuid)) == Ok(Some(true)) && self.call(enable).is_ok()
    }

    /// Compiles PTX. It may block until running kernels have ended.
    pub(crate) fn load_kernel(&self, ptx: &CStr, name: &CStr) -> Result<Kernel> {
        let (mut module, mut function) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the results go to locals, and both texts end in a NUL.
        self.call(|cu| unsafe {
            cu.cuModuleLoadData(&mut module, ptx.as_ptr().cast())?;
            cu.cuModuleGetFunction(&mut function, module, name.as_ptr())
        })?;
        Ok(Kernel(Handle(function)))
    }
}
