//! Calls: making them, serving them, and the threads and links that they need.
//!
//! A [`Hub`] is the inside of an agent. The files here each add one job to it:
//!
//! - making a call: `request` → `outgoing` → `reply`
//! - serving one: `incoming` → `handlers` → `shift` → `serve`, with `inbox`, `congestion`, `function` and `context`
//! - links: `connect` opens and ends a `session`, and `watch` is the I/O thread
//! - tensors on devices: `devices` has their streams, and the `courier` carries them
//! - waiting without sleeping: `spin`, `turns` and `lease`
//!
//! Locks are taken in this order: a link's reader, then any one of the others. None is held while
//! user code runs.

mod congestion;
mod connect;
mod context;
mod courier;
mod devices;
mod function;
mod handlers;
mod hub;
mod inbox;
mod incoming;
mod lease;
mod outgoing;
mod reply;
mod request;
mod serve;
mod session;
mod shift;
mod slot;
mod spin;
mod stop;
mod turns;
mod watch;

pub use context::CallContext;
pub use courier::DevicePath;
pub(crate) use function::check_functions;
pub use function::{Function, arguments, finish, finish_result};
pub(crate) use hub::{Hub, Parts, States};
pub use reply::Reply;
pub use request::Call;
pub use session::LinkStatus;
pub(crate) use shift::block_on;
