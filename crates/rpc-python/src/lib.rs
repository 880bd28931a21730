//! The native part of the `tensor_rpc` package: rpc-core's agent, as Python objects.

// Proving that a call is `Send` goes through every layer of tokio's runtime.
#![recursion_limit = "256"]

// Each module uses only those above it.
mod interpreter;

mod completers;
mod contexts;
mod errors;
mod worker;

mod tensor;

mod codec;

mod calls;
mod gradients;
mod reference;
mod serve;
mod store;

mod agent;
mod join;

/// What the package's Python modules are built on. Nothing here is public.
#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        agent::Agent,
        calls::{Deferred, Pending, first_result},
        contexts::{current_context, set_current_context},
        gradients::Desk,
        interpreter::{forked, leave_interpreter},
        join::{check_name, interface_address, join},
        reference::Reference,
        serve::{Postponed, expose},
        tensor::is_plain,
    };
}
