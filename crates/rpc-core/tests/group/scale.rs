//! The size at which a test runs.

pub(crate) use rpc_testkit::scale;
