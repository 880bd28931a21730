//! Questions about pointers.

use std::ffi::{c_int, c_uint, c_void};

use cudarc::driver::sys::{CUdeviceptr, CUmemorytype, CUpointer_attribute};

use crate::call::{Call, Out};
use crate::error::*;
use crate::memory::{Kind, Region};
use crate::state::context_handle;

pub(crate) fn address_range(
    call: Call,
    base: Out<CUdeviceptr>,
    len: Out<usize>,
    address: CUdeviceptr,
) -> Result {
    let (state, _) = call.in_context()?;
    let region = state.space.regions().find(address);
    let region = region.ok_or(CUDA_ERROR_NOT_FOUND)?;
    base.set_if_wanted(region.base);
    len.set_if_wanted(region.len as usize);
    Ok(())
}

/// With unified addressing, a device reaches pinned memory at the host's address.
pub(crate) fn device_pointer(
    call: Call,
    out: Out<CUdeviceptr>,
    host: u64,
    flags: c_uint,
) -> Result {
    let (state, _) = call.in_context()?;
    let region = state.space.regions().find(host);
    let pinned = region.is_some_and(|region| region.gpu.is_none());
    require(pinned && flags == 0, CUDA_ERROR_INVALID_VALUE)?;
    out.set(host)
}

/// # Safety
/// `out` must be null or hold the attribute's type.
pub(crate) unsafe fn attribute(
    call: Call,
    out: *mut c_void,
    attribute: CUpointer_attribute,
    address: CUdeviceptr,
) -> Result {
    let state = call.state()?;
    let region = state.space.regions().find(address);
    let region = region.ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let asks_host = attribute == CUpointer_attribute::CU_POINTER_ATTRIBUTE_HOST_POINTER;
    require(!asks_host || region.gpu.is_none(), CUDA_ERROR_INVALID_VALUE)?;
    // SAFETY: the caller vouches for `out`.
    unsafe { write(call, out, attribute, Some(region), address) }
}

/// Unlike [`attribute`], this gives null values for memory that CUDA does not know.
///
/// # Safety
/// Both arrays must be null or have `count` elements, and each of `outs` be as for [`attribute`].
pub(crate) unsafe fn attributes(
    call: Call,
    count: c_uint,
    attributes: *mut CUpointer_attribute,
    outs: *mut *mut c_void,
    address: CUdeviceptr,
) -> Result {
    let state = call.state()?;
    let given = !attributes.is_null() && !outs.is_null();
    require(given, CUDA_ERROR_INVALID_VALUE)?;
    let region = state.space.regions().find(address).map(|region| &**region);
    // SAFETY: the caller vouches for both arrays.
    (0..count as usize)
        .try_for_each(|i| unsafe { write(call, *outs.add(i), *attributes.add(i), region, address) })
}

unsafe fn write(
    call: Call,
    out: *mut c_void,
    attribute: CUpointer_attribute,
    region: Option<&Region>,
    address: CUdeviceptr,
) -> Result {
    use CUpointer_attribute::*;
    let of = |value: &dyn Fn(&Region) -> u64| region.map_or(0, value);
    let wide = |value: u64| value.to_ne_bytes().to_vec();
    let narrow = |value: u64| (value as c_uint).to_ne_bytes().to_vec();
    // cuda.h calls these booleans. One byte fits whichever type the caller took that to mean.
    let boolean = |value: u64| vec![value as u8];
    let bytes = match attribute {
        CU_POINTER_ATTRIBUTE_CONTEXT => wide(of(&|region| match region.kind {
            Kind::Pool => 0,
            _ => context_handle(region.ordinal).addr() as u64,
        })),
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE => narrow(of(&|region| match region.gpu {
            Some(_) => CUmemorytype::CU_MEMORYTYPE_DEVICE as u64,
            None => CUmemorytype::CU_MEMORYTYPE_HOST as u64,
        })),
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER => wide(of(&|_| address)),
        CU_POINTER_ATTRIBUTE_HOST_POINTER => wide(of(&|region| region.gpu.map_or(address, |_| 0))),
        CU_POINTER_ATTRIBUTE_BUFFER_ID => wide(of(&|region| region.buffer.id())),
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR => wide(of(&|region| region.base)),
        CU_POINTER_ATTRIBUTE_RANGE_SIZE => wide(of(&|region| region.len)),
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => {
            const NO_DEVICE: c_int = -2;
            let ordinal = region.map_or(NO_DEVICE, |region| region.ordinal as c_int);
            ordinal.to_ne_bytes().to_vec()
        }
        CU_POINTER_ATTRIBUTE_IS_MANAGED => boolean(0),
        CU_POINTER_ATTRIBUTE_MAPPED => boolean(of(&|_| 1)),
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE => {
            boolean(of(&|region| matches!(region.kind, Kind::Device(_)).into()))
        }
        other => {
            let what = format_args!("the stand-in does not simulate {other:?}");
            return Err(call.misuse(CUDA_ERROR_NOT_SUPPORTED, what));
        }
    };
    require(!out.is_null(), CUDA_ERROR_INVALID_VALUE)?;
    // SAFETY: the caller vouches that `out` holds the attribute's type, which has this size.
    unsafe { out.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len()) };
    Ok(())
}
