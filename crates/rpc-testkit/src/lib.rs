//! Process groups, faulty links and a simulated device for testing tensor-rpc, on Linux.
//!
//! A test wraps its body in [`scenario`], which runs it in a process of its own: the *driver*.
//! The driver starts workers with [`Group`]. Both are the test binary, executed again, so every
//! `#[function]` in it is registered on all sides.
//!
//! ```no_run
//! use rpc_core::{CallErrorKind, Transport, function};
//! use rpc_testkit::{fails, pair, scenario};
//!
//! #[function]
//! fn add(a: u32, b: u32) -> u32 {
//!     a + b
//! }
//!
//! // The body of a `#[test]`:
//! scenario(async {
//!     let group = pair(Transport::Tcp).await;
//!     assert_eq!(group.call("server", add(1, 2)).await.unwrap(), 3);
//!     group.process("server").kill();
//!     fails!(group.call("server", add(1, 2)).await, CallErrorKind::PeerDead(_));
//! });
//! ```
//!
//! Set `TENSOR_RPC_LOG` to add the agents' logs to the output of a failing test.
#![cfg(target_os = "linux")]

pub mod event;
mod fork;
mod group;
mod host;
mod macros;
pub mod pattern;
mod port;
mod process;
mod proxy;
mod scale;
mod scenario;
mod serve;
pub mod sim;
mod usage;
mod wait;
mod worker;

pub use fork::{Forked, fork};
pub use group::{Group, GroupBuilder, Ids, pair};
pub use host::{Capture, Host};
pub use port::reserve_port;
pub use process::Process;
pub use proxy::{Direction, Proxy};
pub use scale::scale;
pub use scenario::{
    Ending, background_fault, config_folder, entered, folder, scenario, scenario_blocking,
    scenario_encrypted, scenario_within, supervise, supervise_aloud,
};
pub use serve::{Failure, Flavor, own_agent};
pub use usage::Usage;
pub use wait::{settled, until, until_blocking, until_within, within};
pub use worker::Worker;

/// Bytes in a kibibyte.
pub const KIB: usize = 1 << 10;
/// Bytes in a mebibyte.
pub const MIB: usize = 1 << 20;
/// Bytes in a gibibyte.
pub const GIB: usize = 1 << 30;
