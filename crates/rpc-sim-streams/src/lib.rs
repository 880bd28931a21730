//! Deferred streams with happens-before tracking, for simulated devices.
//!
//! Work submitted to a stream runs only when the host asks about something that depends on it, and
//! then on the asking thread. So a consumer that forgot to wait finds that its producer has not run.
//!
//! Besides, every piece of work carries a vector clock over the streams and the host. Two accesses
//! to one byte, not both reads, that no wait or host observation orders are reported as a [`Race`],
//! in whichever order they ran. The host is one timeline: what any thread saw finish precedes
//! everything submitted afterwards.
//!
//! ```
//! use std::sync::mpsc;
//!
//! use rpc_sim_streams::{Access, Engine, Work};
//!
//! let (report, races) = mpsc::channel();
//! let engine = Engine::new(move |race| report.send(race).unwrap());
//! let (producer, consumer, buffer) = (engine.stream(), engine.stream(), engine.buffer());
//! let read = || Work::new("read", vec![Access::read(buffer, 0..4)], || ());
//!
//! engine.submit(producer, Work::new("fill", vec![Access::write(buffer, 0..8)], || ()));
//! engine.submit(consumer, read());
//! assert!(races.try_recv().is_ok());
//!
//! engine.wait(consumer, &engine.record(producer));
//! engine.submit(consumer, read());
//! engine.synchronize(&engine.record(consumer));
//! assert!(races.try_recv().is_err());
//! ```

mod access;
mod clock;
mod engine;
mod history;
mod work;

pub use access::{Access, AccessKind, Buffer, Footprint};
pub use clock::{Mark, Stream};
pub use engine::Engine;
pub use history::{Party, Race};
pub use work::{Gate, Step, Work};
