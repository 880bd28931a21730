//! The entry points' behaviour, grouped as in cuda.h.

pub(crate) mod allocation;
pub(crate) mod context;
pub(crate) mod copy;
pub(crate) mod device;
pub(crate) mod event;
pub(crate) mod ipc;
pub(crate) mod module;
pub(crate) mod pointer;
pub(crate) mod stream;
pub(crate) mod transfer;
