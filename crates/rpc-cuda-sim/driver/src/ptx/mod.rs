//! An interpreter for a subset of PTX, so that tests run the very kernels that ship.
//!
//! It covers kernels whose threads are independent: integer and floating-point arithmetic,
//! comparisons, conversions, branches, and loads and stores of parameters and global memory. There
//! is no shared or local memory, and there are no barriers, atomics or calls. It does not check
//! that the types of registers match their uses; only `ptxas` or a real driver does.

mod arithmetic;
mod decode;
mod launch;
mod parse;
mod program;
mod reach;
mod scope;
mod tokens;

pub(crate) use launch::Launch;
pub(crate) use parse::parse;
pub(crate) use program::Kernel;
pub(crate) use reach::Reach;

/// The error says what is wrong with the text.
type Parsed<T> = Result<T, String>;
