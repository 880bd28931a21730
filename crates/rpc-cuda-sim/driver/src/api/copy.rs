//! The copy and fill entry points.
//!
//! # Safety
//! Each unsafe function needs the pageable memory that it is given to be valid during the call.

use std::ffi::{c_uchar, c_uint};
use std::ptr;

use cudarc::driver::sys::{CUDA_MEMCPY2D, CUcontext, CUdeviceptr, CUmemorytype, CUstream};
use rpc_cuda_sim_control::CopyKind;
use rpc_sim_streams::{AccessKind, Work};

use super::device::MAX_PITCH;
use super::stream;
use super::transfer::Side::{Device, Either, Host};
use super::transfer::{self, End, Place, Shape};
use crate::call::Call;
use crate::error::*;

const LEGACY: CUstream = ptr::null_mut();

fn line(len: usize) -> Shape {
    Shape {
        width: len as u64,
        rows: 1,
    }
}

/// Defines a copy on a given stream, and its twin on the legacy stream.
macro_rules! copies {
    ($($queued:ident, $blocking:ident: $from:ident to $to:ident;)*) => {$(
        pub(crate) unsafe fn $queued(
            call: Call,
            to: u64,
            from: u64,
            len: usize,
            stream: CUstream,
        ) -> Result {
            // SAFETY: the caller vouches for pageable memory.
            unsafe { transfer::submit(call, [$to.at(to), $from.at(from)], line(len), stream) }
                .map(drop)
        }

        pub(crate) unsafe fn $blocking(call: Call, to: u64, from: u64, len: usize) -> Result {
            // SAFETY: likewise.
            unsafe { blocking(call, [$to.at(to), $from.at(from)], len) }
        }
    )*};
}

copies! {
    upload_async, upload: Host to Device;
    download_async, download: Device to Host;
    on_device_async, on_device: Device to Device;
    unified_async, unified: Either to Either;
}

/// Despite their names, these wait for the copy only if it ends on the host or starts in pinned
/// memory.
unsafe fn blocking(call: Call, ends: [End; 2], len: usize) -> Result {
    let from_pinned = call
        .state()?
        .space
        .regions()
        .find(ends[1].address)
        .is_some();
    // SAFETY: the caller vouches for pageable memory.
    match unsafe { transfer::submit(call, ends, line(len), LEGACY) }? {
        Some(CopyKind::DeviceToHost) => stream::synchronize(call, LEGACY),
        Some(CopyKind::HostToDevice) if from_pinned => stream::synchronize(call, LEGACY),
        _ => Ok(()),
    }
}

pub(crate) fn peer_async(
    call: Call,
    to: CUdeviceptr,
    to_context: CUcontext,
    from: CUdeviceptr,
    from_context: CUcontext,
    len: usize,
    stream: CUstream,
) -> Result {
    let state = call.state()?;
    for (address, context) in [(to, to_context), (from, from_context)] {
        let ordinal = state.ordinal_of(context)?;
        let region = state.space.regions().find(address);
        if region.is_some_and(|region| region.ordinal != ordinal) {
            let what = format_args!("{address:#x} does not belong to the context given for it");
            return Err(call.misuse(CUDA_ERROR_INVALID_VALUE, what));
        }
    }
    drop(state);
    // SAFETY: a device end is never pageable.
    unsafe { on_device_async(call, to, from, len, stream) }
}

pub(crate) unsafe fn rows_async(
    call: Call,
    copy: *const CUDA_MEMCPY2D,
    stream: CUstream,
) -> Result {
    // SAFETY: the caller passes null or a description.
    let copy = unsafe { copy.as_ref() }.ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let end = |kind, host: usize, device, [x, y, pitch]: [usize; 3]| {
        let start = match kind {
            CUmemorytype::CU_MEMORYTYPE_HOST => Host.at(host as u64),
            CUmemorytype::CU_MEMORYTYPE_DEVICE => Device.at(device),
            CUmemorytype::CU_MEMORYTYPE_UNIFIED => Either.at(device),
            CUmemorytype::CU_MEMORYTYPE_ARRAY => return Err(CUDA_ERROR_NOT_SUPPORTED),
        };
        let fits = (x.saturating_add(copy.WidthInBytes)..=MAX_PITCH).contains(&pitch);
        require(fits, CUDA_ERROR_INVALID_VALUE)?;
        let offset = y.saturating_mul(pitch).saturating_add(x);
        Ok(End {
            address: start.address.saturating_add(offset as u64),
            pitch: pitch as u64,
            ..start
        })
    };
    let host = copy.dstHost.expose_provenance();
    let layout = [copy.dstXInBytes, copy.dstY, copy.dstPitch];
    let to = end(copy.dstMemoryType, host, copy.dstDevice, layout)?;
    let host = copy.srcHost.expose_provenance();
    let layout = [copy.srcXInBytes, copy.srcY, copy.srcPitch];
    let from = end(copy.srcMemoryType, host, copy.srcDevice, layout)?;
    let shape = Shape {
        width: copy.WidthInBytes as u64,
        rows: copy.Height as u64,
    };
    // SAFETY: the caller vouches for pageable memory.
    unsafe { transfer::submit(call, [to, from], shape, stream) }.map(drop)
}

fn fill<const N: usize>(
    call: Call,
    to: CUdeviceptr,
    pattern: [u8; N],
    count: usize,
    stream: CUstream,
) -> Result {
    let (mut state, _) = call.in_context()?;
    let queue = state.stream_for_work(call, stream)?;
    require(to.is_multiple_of(N as u64), CUDA_ERROR_INVALID_VALUE)?;
    if count == 0 {
        return Ok(());
    }
    let shape = line(count.saturating_mul(N));
    let place = Place::find(call, &state.space, Device.at(to), shape)?;
    let accesses = Vec::from_iter(place.access(AccessKind::Write, shape));
    // SAFETY: `Place::find` checked the bounds, and the place keeps its region alive.
    let fill = move || unsafe { place.row(0).fill(pattern, count) };
    let work = Work::new(call.name, accesses, fill);
    call.engine.submit(queue.stream, work);
    Ok(())
}

pub(crate) fn fill_8_async(call: Call, to: u64, byte: c_uchar, n: usize, on: CUstream) -> Result {
    fill(call, to, [byte], n, on)
}

pub(crate) fn fill_32_async(call: Call, to: u64, word: c_uint, n: usize, on: CUstream) -> Result {
    fill(call, to, word.to_ne_bytes(), n, on)
}

pub(crate) fn fill_8(call: Call, to: u64, byte: c_uchar, n: usize) -> Result {
    fill(call, to, [byte], n, LEGACY)
}
