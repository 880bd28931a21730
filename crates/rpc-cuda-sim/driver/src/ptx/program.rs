//! A kernel, ready to run.

use std::ops::Range;

use super::arithmetic::{Function, Type};

/// An index into a thread's values: special registers, declared ones, and constants.
pub(super) type Slot = usize;

/// Each has `.x`, `.y` and `.z`. They take the first slots, in this order.
pub(super) const SPECIAL_REGISTERS: [&str; 4] = ["%tid", "%ntid", "%ctaid", "%nctaid"];

pub(crate) struct Module {
    /// The first driver version that knows the module's PTX version.
    pub(crate) oldest_driver: i32,
    pub(crate) kernels: Vec<Kernel>,
}

pub(crate) struct Kernel {
    pub(crate) name: String,
    /// Where each parameter lies in the parameter space.
    pub(crate) parameters: Vec<Range<usize>>,
    /// What each slot holds when a thread starts.
    pub(super) slots: Vec<u64>,
    pub(super) code: Vec<Instruction>,
}

pub(super) struct Instruction {
    pub(super) line: usize,
    /// A predicate, and the value that it needs for the instruction to run.
    pub(super) guard: Option<(Slot, bool)>,
    pub(super) operation: Operation,
}

pub(super) enum Operation {
    Compute {
        function: Function,
        ty: Type,
        to: Slot,
        from: [Slot; 3],
    },
    LoadParameter(Memory),
    Load(Memory),
    Store(Memory),
    /// The slot holds the index of the instruction to go to.
    Branch(Slot),
    ReadTimer(Slot),
    Sleep,
    Fence,
    Trap,
    Exit,
}

/// The operands of a load or a store.
pub(super) struct Memory {
    pub(super) ty: Type,
    /// One for each element of the vector.
    pub(super) values: Vec<Slot>,
    pub(super) base: Slot,
    pub(super) offset: u64,
    pub(super) volatile: bool,
}
