//! Calls: making them, serving them, and the threads and links that they need.
//!
//! A [`Hub`] is the inside of an agent. The files here each add one job to it:
//!
//! - making a call: `request` → `origin` → `outgoing` → `reply`, with `readiness`
//! - serving one: `incoming` → `arrival` → `handlers` → `shift` → `serve`, with `inbox`, `congestion`, `function`,
//!   `invocation`, `duty` and `context`
//! - values behind references: `refs`
//! - links: the `roll` has the peers, `connect` opens and ends a `session`, and `watch` is the I/O thread
//! - tensors on devices: `devices` has their streams, and the `courier` carries them
//! - being seen: `observed` for single calls, and `report` for an onlooker
//! - waiting without sleeping: `spin`, `turns` and `lease`
//!
//! Locks are taken in this order: a link's reader, then any one of the others. None is held while
//! user code runs.

mod arrival;
mod congestion;
mod connect;
mod context;
mod courier;
mod devices;
mod duty;
mod function;
mod handlers;
mod hub;
mod inbox;
mod incoming;
mod invocation;
mod lease;
mod observed;
mod origin;
mod outgoing;
mod readiness;
mod refs;
mod reply;
mod report;
mod request;
mod roll;
mod serve;
mod session;
mod shift;
#[cfg(test)]
mod simulated;
mod slot;
mod spin;
mod stop;
mod turns;
mod watch;

pub use context::CallContext;
pub(crate) use context::{current_origin, lift_current_deadline};
pub use courier::DevicePath;
pub use duty::Duty;
pub use function::Function;
pub(crate) use function::{Handler, add_function, check_functions};
pub(crate) use hub::{Hub, Parts, States};
pub use invocation::{Encodable, Finished, Invocation, Opaque, Probe, Returned, Scope, failed};
pub(crate) use invocation::{encode, refuse};
pub(crate) use origin::Origin;
pub(crate) use refs::{Access, Hold};
pub use refs::{Encoder, Mode, Value};
pub use reply::Reply;
pub use request::Call;
pub(crate) use request::{Options, option_methods};
pub use roll::{WorkerEvent, WorkerEvents};
pub(crate) use serve::panicked;
pub use session::LinkStatus;
pub(crate) use shift::block_on;
pub use shift::{block_on_while, leave_pool};
