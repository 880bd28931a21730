//! Memory as the driver gives it: on a device, pinned on the host, or mapped from another process.
//!
//! Making any of these is slow, and ending one may also wait for all work on the device.

use std::ffi::{c_char, c_uint};
use std::ptr;

use cudarc::driver::sys::{self, CUdeviceptr, CUipcMem_flags, CUipcMemHandle, CUresult};
use rpc_core::device::DeviceError;

use super::Context;
use super::table::{Table, unless};
use crate::Result;

/// Names an allocation to other processes on this host.
pub(crate) type IpcHandle = [u8; 64];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Device,
    /// Pinned, and cacheable, since the CPU reads it too.
    Host,
}

/// Drop it only once no stream and no other process uses it.
pub(crate) struct Allocation {
    context: &'static Context,
    side: Side,
    pub(crate) address: CUdeviceptr,
    pub(crate) len: usize,
}

impl Allocation {
    /// `None` if there is no room.
    pub(crate) fn new(context: &'static Context, side: Side, len: usize) -> Result<Option<Self>> {
        let mut address = 0;
        // SAFETY: the results go to locals.
        let mut allocate = |cu: &Table| unsafe {
            if side == Side::Device {
                return cu.cuMemAlloc_v2(&mut address, len);
            }
            let mut host = ptr::null_mut();
            cu.cuMemHostAlloc(&mut host, len, sys::CU_MEMHOSTALLOC_PORTABLE)?;
            address = host.expose_provenance() as CUdeviceptr;
            Ok(())
        };
        let found = context.call(|cu| unless(CUresult::CUDA_ERROR_OUT_OF_MEMORY, allocate(cu)))?;
        Ok(found.then(|| Self {
            context,
            side,
            address,
            len,
        }))
    }

    pub(crate) fn export(&self) -> Result<IpcHandle> {
        let mut handle = CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the result goes to a local.
        (self.context).call(|cu| unsafe { cu.cuIpcGetMemHandle(&mut handle, self.address) })?;
        Ok(handle.reserved.map(|byte| byte.to_ne_bytes()[0]))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let host = ptr::with_exposed_provenance_mut(self.address as usize);
        // SAFETY: the memory is this value's own. An error means that the context is lost.
        _ = self.context.call(|cu| unsafe {
            match self.side {
                Side::Device => cu.cuMemFree_v2(self.address),
                Side::Host => cu.cuMemFreeHost(host),
            }
        });
    }
}

/// Another process's allocation. It stays mapped until it is closed.
pub(crate) struct Mapping {
    context: &'static Context,
    pub(crate) address: CUdeviceptr,
}

impl Mapping {
    /// Opens an allocation that is said to have `len` bytes.
    pub(crate) fn open(context: &'static Context, handle: IpcHandle, len: usize) -> Result<Self> {
        const FLAGS: c_uint = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as c_uint;
        let reserved = handle.map(|byte| c_char::from_ne_bytes([byte]));
        let (handle, mut address) = (CUipcMemHandle { reserved }, 0);
        // SAFETY: the result goes to a local, and the driver checks the handle.
        let mut open =
            |cu: &Table| unsafe { cu.cuIpcOpenMemHandle_v2(&mut address, handle, FLAGS) };
        if !context.call(|cu| unless(CUresult::CUDA_ERROR_OUT_OF_MEMORY, open(cu)))? {
            let (device, bytes) = (context.device, len);
            return Err(DeviceError::OutOfMemory { device, bytes });
        }
        let (mapping, mut base, mut mapped) = (Self { context, address }, 0, 0);
        // SAFETY: the results go to locals.
        let measure =
            |cu: &Table| unsafe { cu.cuMemGetAddressRange_v2(&mut base, &mut mapped, address) };
        // cuda.h does not promise an answer for imported memory.
        if context.call(measure).is_ok() && mapped < len {
            mapping.close()?;
            let short = format!("the peer offered {len} bytes in an allocation of {mapped}");
            return Err(DeviceError::Failed(short));
        }
        Ok(mapping)
    }

    /// Call it only once no stream uses the memory.
    pub(crate) fn close(self) -> Result<()> {
        // SAFETY: the mapping is this value's own.
        (self.context).call(|cu| unsafe { cu.cuIpcCloseMemHandle(self.address) })
    }
}
