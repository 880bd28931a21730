//! What every copy does: finding its ends, staging pageable memory, and queueing the work.

use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use rpc_cuda_sim_control::CopyKind;
use rpc_sim_streams::{Access, AccessKind, Stream, Work};

use crate::call::Call;
use crate::error::*;
use crate::memory::{Bytes, Region, Space};

/// How much pageable memory the driver takes without waiting for the stream.
const STAGING: u64 = 64 << 10;

/// Where the caller says that one end is.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Side {
    Host,
    Device,
    /// Told by the address.
    Either,
}

/// One end of a copy, as the caller gives it.
#[derive(Clone, Copy)]
pub(crate) struct End {
    pub(crate) side: Side,
    pub(crate) address: u64,
    /// From one row to the next.
    pub(crate) pitch: u64,
}

impl Side {
    pub(crate) fn at(self, address: u64) -> End {
        End {
            side: self,
            address,
            pitch: 0,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) width: u64,
    pub(crate) rows: u64,
}

/// One end of a copy, checked. With no region it is pageable memory.
#[derive(Clone)]
pub(crate) struct Place {
    end: End,
    region: Option<Arc<Region>>,
}

impl Place {
    pub(crate) fn find(call: Call, space: &Space, end: End, shape: Shape) -> Result<Self> {
        let End { side, address, .. } = end;
        let span = (shape.rows - 1).saturating_mul(end.pitch);
        let span = span.saturating_add(shape.width);
        let region = space.regions().find(address).cloned();
        let problem = match (&region, side) {
            (Some(region), _) if !region.contains(address, span) => "overrun their allocation",
            (Some(region), Side::Host) if region.gpu.is_some() => "are not host memory",
            (None, Side::Device) => "are in no live allocation",
            (None, _) if address == 0 || space.is_device_address(address) => {
                "are in no live allocation"
            }
            _ => return Ok(Self { end, region }),
        };
        let what = format_args!("{span} bytes at {address:#x} {problem}");
        Err(call.misuse(CUDA_ERROR_INVALID_VALUE, what))
    }

    pub(crate) fn row(&self, row: u64) -> Bytes {
        let start = match &self.region {
            Some(region) => region.bytes_at(self.end.address),
            None => Bytes::host(self.end.address),
        };
        start.skip(row * self.end.pitch)
    }

    pub(crate) fn access(&self, kind: AccessKind, shape: Shape) -> Option<Access> {
        let region = self.region.as_ref()?;
        let starts =
            (0..shape.rows).map(|row| self.end.address - region.base + row * self.end.pitch);
        let ranges = starts.map(|start| start..start + shape.width);
        Some(Access::new(region.buffer, kind, ranges))
    }

    fn gpu(&self) -> Option<usize> {
        self.region.as_ref()?.gpu
    }

    fn skip(mut self, len: u64) -> Self {
        self.end.address += len;
        self
    }
}

struct Transfer {
    to: Place,
    from: Place,
    shape: Shape,
    /// The driver's copy of a pageable source, which `from` then points into.
    staged: Vec<u8>,
}

/// Queues a copy, and returns its kind unless it is empty.
///
/// # Safety
/// An end in pageable memory must be valid during the call.
pub(crate) unsafe fn submit(
    call: Call,
    [to, from]: [End; 2],
    shape: Shape,
    stream: CUstream,
) -> Result<Option<CopyKind>> {
    let (mut state, _) = call.in_context()?;
    let stream = state.stream_for_work(call, stream)?.stream;
    if shape.width == 0 || shape.rows == 0 {
        return Ok(None);
    }
    let transfer = Transfer {
        to: Place::find(call, &state.space, to, shape)?,
        from: Place::find(call, &state.space, from, shape)?,
        shape,
        staged: Vec::new(),
    };
    drop(state);
    if let [write, read] = &transfer.accesses()[..]
        && write.overlap(read).is_some()
    {
        let what = "the source and the destination overlap";
        return Err(call.misuse(CUDA_ERROR_INVALID_VALUE, what));
    }
    let kind = transfer.kind();
    let mut tally = call.driver.tally.lock();
    let copies = tally.copies.entry(kind).or_default();
    copies.count += 1;
    copies.bytes += shape.width * shape.rows;
    drop(tally);

    if transfer.to.region.is_none() || kind == CopyKind::HostToHost {
        transfer.queue(call, stream);
        call.synchronize(&call.engine.record(stream))?;
    } else if transfer.from.region.is_none() {
        transfer.stage(call, stream)?.queue(call, stream);
    } else {
        transfer.queue(call, stream);
    }
    Ok(Some(kind))
}

impl Transfer {
    fn kind(&self) -> CopyKind {
        match (self.from.gpu(), self.to.gpu()) {
            (None, None) => CopyKind::HostToHost,
            (None, Some(_)) => CopyKind::HostToDevice,
            (Some(_), None) => CopyKind::DeviceToHost,
            (from, to) if from == to => CopyKind::WithinDevice,
            _ => CopyKind::BetweenDevices,
        }
    }

    fn accesses(&self) -> Vec<Access> {
        let write = self.to.access(AccessKind::Write, self.shape);
        let read = self.from.access(AccessKind::Read, self.shape);
        write.into_iter().chain(read).collect()
    }

    /// Finishes with a pageable source before the call returns, and gives the part still to do.
    ///
    /// As with a real driver, a large copy waits for the stream, and its end arrives only later.
    fn stage(mut self, call: Call, stream: Stream) -> Result<Self> {
        if self.shape.rows == 1 && self.shape.width > STAGING {
            let width = self.shape.width - STAGING;
            let head = Self {
                to: self.to.clone(),
                from: self.from.clone(),
                shape: Shape { width, rows: 1 },
                staged: Vec::new(),
            };
            head.queue(call, stream);
            call.drain(&call.engine.record(stream))?;
            (self.to, self.from) = (self.to.skip(width), self.from.skip(width));
            self.shape.width = STAGING;
        }
        self.staged = vec![0; (self.shape.width * self.shape.rows) as usize];
        let end = End {
            side: Side::Host,
            address: self.staged.as_mut_ptr().expose_provenance() as u64,
            pitch: self.shape.width,
        };
        let staging = Place { end, region: None };
        copy_rows(&staging, &self.from, self.shape);
        self.from = staging;
        Ok(self)
    }

    fn queue(self, call: Call, stream: Stream) {
        let work = Work::new(call.name, self.accesses(), move || {
            copy_rows(&self.to, &self.from, self.shape);
            drop(self.staged);
        });
        call.engine.submit(stream, work);
    }
}

fn copy_rows(to: &Place, from: &Place, shape: Shape) {
    for row in 0..shape.rows {
        // SAFETY: `Place::find` checked the bounds of a region, and the place keeps it alive.
        // `submit` does not return while queued work points into the caller's pageable memory.
        unsafe { to.row(row).copy_from(from.row(row), shape.width as usize) };
    }
}
