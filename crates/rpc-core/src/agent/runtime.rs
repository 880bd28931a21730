//! The tokio runtimes that an agent owns.

use std::io;

use tokio::runtime::{Builder, Handle, Runtime};
use tracing::Span;

use crate::observe::enter_for_good;

/// A runtime that may be dropped anywhere, even by one of its own tasks.
pub(super) struct OwnRuntime(Option<Runtime>);

impl OwnRuntime {
    pub(super) fn new(thread_name: &str, worker: &Span) -> io::Result<Self> {
        #[cfg(test)]
        if crate::simulation::is_on() {
            return Ok(Self(None));
        }
        // A few threads fill the memory bus or the network; more would only cost every worker stacks.
        let threads = std::thread::available_parallelism()?.get().clamp(2, 4);
        let worker = worker.clone();
        let runtime = Builder::new_multi_thread()
            .worker_threads(threads)
            .thread_name(thread_name)
            .on_thread_start(move || enter_for_good(Some(&worker)))
            .on_thread_stop(|| enter_for_good(None))
            .enable_all()
            .build()?;
        Ok(Self(Some(runtime)))
    }

    pub(super) fn handle(&self) -> Handle {
        #[cfg(test)]
        if crate::simulation::is_on() {
            return Handle::current();
        }
        self.0
            .as_ref()
            .expect("taken only when dropped")
            .handle()
            .clone()
    }
}

impl Drop for OwnRuntime {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
