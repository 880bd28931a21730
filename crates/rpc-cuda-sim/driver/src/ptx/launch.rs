//! Runs the threads of one launch, one after another.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::{SystemTime, UNIX_EPOCH};

use rpc_sim_streams::{AccessKind, Footprint, Step};

use super::Reach;
use super::program::{Kernel, Memory, Operation};
use crate::error::{
    CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_LAUNCH_FAILED, CUDA_ERROR_MISALIGNED_ADDRESS, Error,
};

/// The end of a kernel that breaks the process's devices.
pub(crate) struct Crash {
    pub(crate) error: Error,
    /// None for a `trap`, which the kernel meant.
    pub(crate) violation: Option<String>,
}

impl Crash {
    fn new(error: Error, what: impl Into<String>) -> Self {
        let violation = Some(what.into());
        Self { error, violation }
    }
}

pub(crate) struct Launch {
    kernel: Arc<Kernel>,
    grid: [u32; 3],
    block: [u32; 3],
    parameters: Vec<u8>,
    reach: Reach,
    /// The running thread: its place in its block, and its block's in the grid.
    place: [[u32; 3]; 2],
    slots: Vec<u64>,
    next: usize,
    /// The instructions that have looked at the outside since the thread last paused, with the
    /// address that each looked at. A second such look means that the thread is spinning.
    looks: Vec<(usize, u64)>,
}

impl Launch {
    pub(crate) fn new(
        kernel: Arc<Kernel>,
        grid: [u32; 3],
        block: [u32; 3],
        parameters: Vec<u8>,
        reach: Reach,
    ) -> Self {
        let mut launch = Self {
            slots: kernel.slots.clone(),
            kernel,
            grid,
            block,
            parameters,
            reach,
            place: [[0; 3]; 2],
            next: 0,
            looks: Vec::new(),
        };
        launch.start_thread();
        launch
    }

    /// Runs until the last thread ends, or until one spins.
    pub(crate) fn resume(&mut self, footprint: &mut Footprint) -> Result<Step, Crash> {
        let kernel = self.kernel.clone();
        loop {
            self.looks.clear();
            match self.run_thread(&kernel, footprint) {
                Ok(Step::Done) if self.move_to_next_thread() => self.start_thread(),
                Ok(step) => return Ok(step),
                Err(crash) => return Err(self.locate(crash)),
            }
        }
    }

    fn locate(&self, crash: Crash) -> Crash {
        let (name, line) = (&self.kernel.name, self.kernel.code[self.next].line);
        let [thread, block] = self.place;
        let place = format!("{name}, line {line}, thread {thread:?} of block {block:?}");
        let violation = crash.violation.map(|what| format!("{place}: {what}"));
        Crash { violation, ..crash }
    }

    fn start_thread(&mut self) {
        self.slots.copy_from_slice(&self.kernel.slots);
        let special = [self.place[0], self.block, self.place[1], self.grid];
        for (slot, &value) in self.slots.iter_mut().zip(special.as_flattened()) {
            *slot = value.into();
        }
        self.next = 0;
    }

    fn move_to_next_thread(&mut self) -> bool {
        let sizes = [self.block, self.grid];
        let indices = self.place.as_flattened_mut().iter_mut();
        indices.zip(sizes.as_flattened()).any(|(index, &size)| {
            *index = if *index + 1 < size { *index + 1 } else { 0 };
            *index > 0
        })
    }

    fn run_thread(&mut self, kernel: &Kernel, footprint: &mut Footprint) -> Result<Step, Crash> {
        while let Some(instruction) = kernel.code.get(self.next) {
            if let Some((slot, wanted)) = instruction.guard
                && (self.slots[slot] & 1 == 1) != wanted
            {
                self.next += 1;
                continue;
            }
            match &instruction.operation {
                &Operation::Compute {
                    function,
                    ty,
                    to,
                    from: [a, b, c],
                } => {
                    let result = function.apply(ty, [self.slots[a], self.slots[b], self.slots[c]]);
                    let by_zero = || Crash::new(CUDA_ERROR_LAUNCH_FAILED, "a division by zero");
                    self.slots[to] = result.ok_or_else(by_zero)?;
                }
                Operation::LoadParameter(memory) => self.load_parameter(memory)?,
                Operation::Load(memory) => {
                    if memory.volatile && self.is_spinning(self.address(memory)?) {
                        return Ok(Step::Blocked);
                    }
                    self.access(memory, AccessKind::Read, footprint)?;
                }
                Operation::Store(memory) => self.access(memory, AccessKind::Write, footprint)?,
                Operation::Branch(target) => {
                    self.next = self.slots[*target] as usize;
                    continue;
                }
                Operation::ReadTimer(_) | Operation::Sleep if self.is_spinning(0) => {
                    return Ok(Step::Blocked);
                }
                Operation::ReadTimer(to) => {
                    let now = SystemTime::now().duration_since(UNIX_EPOCH);
                    self.slots[*to] = now.unwrap_or_default().as_nanos() as u64;
                }
                // PTX allows a sleep of no time at all.
                Operation::Sleep => {}
                Operation::Fence => fence(Ordering::SeqCst),
                Operation::Trap => {
                    return Err(Crash {
                        error: CUDA_ERROR_LAUNCH_FAILED,
                        violation: None,
                    });
                }
                Operation::Exit => break,
            }
            self.next += 1;
        }
        Ok(Step::Done)
    }

    fn is_spinning(&mut self, address: u64) -> bool {
        let look = (self.next, address);
        let repeated = self.looks.contains(&look);
        self.looks.retain(|&(instruction, _)| instruction != look.0);
        self.looks.push(look);
        repeated
    }

    fn address(&self, memory: &Memory) -> Result<u64, Crash> {
        let address = self.slots[memory.base].wrapping_add(memory.offset);
        let len = memory.ty.size() * memory.values.len() as u64;
        if address & (len - 1) != 0 {
            let what = format!("{len} bytes at {address:#x} are misaligned");
            return Err(Crash::new(CUDA_ERROR_MISALIGNED_ADDRESS, what));
        }
        Ok(address)
    }

    fn load_parameter(&mut self, memory: &Memory) -> Result<(), Crash> {
        let (start, size) = (self.address(memory)? as usize, memory.ty.size() as usize);
        let bytes = self.parameters.get(start..);
        let bytes = bytes.and_then(|bytes| bytes.get(..size * memory.values.len()));
        let outside = || Crash::new(CUDA_ERROR_ILLEGAL_ADDRESS, "a load beyond the parameters");
        for (&slot, bytes) in memory
            .values
            .iter()
            .zip(bytes.ok_or_else(outside)?.chunks(size))
        {
            let raw = bytes
                .iter()
                .rfold(0, |raw, &byte| raw << 8 | u64::from(byte));
            self.slots[slot] = memory.ty.extend(raw);
        }
        Ok(())
    }

    fn access(
        &mut self,
        memory: &Memory,
        kind: AccessKind,
        footprint: &mut Footprint,
    ) -> Result<(), Crash> {
        let (address, size) = (self.address(memory)?, memory.ty.size());
        let len = size * memory.values.len() as u64;
        let region = self.reach.find(address, len).map_err(|why| {
            let what = format!("{len} bytes at {address:#x} {why}");
            Crash::new(CUDA_ERROR_ILLEGAL_ADDRESS, what)
        })?;
        if !memory.volatile {
            let offset = address - region.base;
            footprint.add(region.buffer, kind, offset..offset + len);
        }
        let mut bytes = region.bytes_at(address);
        for &slot in &memory.values {
            // SAFETY: the address is aligned and within a region that `reach` keeps alive.
            unsafe {
                match kind {
                    AccessKind::Read => self.slots[slot] = memory.ty.extend(bytes.load(size)),
                    _ => bytes.store(size, self.slots[slot]),
                }
            }
            bytes = bytes.skip(size);
        }
        Ok(())
    }
}
