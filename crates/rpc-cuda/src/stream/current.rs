//! Which stream is current on this thread: a guard's, the running handler's, or the legacy one.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rpc_core::Device;
use rpc_core::device::Streams;
use smallvec::SmallVec;

use super::Stream;
use crate::Result;
use crate::driver::Marks;
use crate::gpu::Gpu;

thread_local! {
    /// The innermost last.
    static SCOPES: RefCell<Vec<Scope>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone)]
enum Scope {
    /// With its guard's number.
    Entered(Stream, u64),
    /// It hides all that is outside it.
    Call(Arc<Call>),
}

struct Call {
    devices: Arc<[Device]>,
    /// Only their readiness is kept, so that the handler is their one holder and may write to them.
    inputs: Marks,
    /// Most handlers need a stream on few devices or on none, so each is taken at its first use.
    taken: Mutex<SmallVec<Stream, 1>>,
}

impl Call {
    fn stream(&self, gpu: &Gpu) -> Result<Stream> {
        let mut taken = self.taken.lock();
        if let Some(stream) = taken.iter().find(|it| it.device() == gpu.device()) {
            return Ok(stream.clone());
        }
        let stream = gpu.streams.take()?;
        stream.queue.follow(&self.inputs)?;
        taken.push(stream.clone());
        Ok(stream)
    }

    fn has_taken(&self, device: Device) -> bool {
        self.taken.lock().iter().any(|it| it.device() == device)
    }
}

/// The scope that chooses the stream on `device`, if any does.
fn scope(device: Device) -> Option<Scope> {
    let innermost = |scopes: &RefCell<Vec<Scope>>| {
        let decides = |scope: &&Scope| match scope {
            Scope::Entered(stream, _) => stream.device() == device,
            Scope::Call(_) => true,
        };
        scopes.borrow().iter().rfind(decides).cloned()
    };
    match SCOPES.try_with(innermost).ok()?? {
        Scope::Call(call) if !call.devices.contains(&device) => None,
        scope => Some(scope),
    }
}

pub(super) fn stream(gpu: &Gpu) -> Result<Stream> {
    match scope(gpu.device()) {
        Some(Scope::Entered(stream, _)) => Ok(stream),
        Some(Scope::Call(call)) => call.stream(gpu),
        None => Ok(Stream::over(gpu.legacy.clone())),
    }
}

/// The unfinished work of the current stream.
pub(crate) fn current_work(gpu: &Gpu) -> Result<Marks> {
    match scope(gpu.device()) {
        Some(Scope::Call(call)) if !call.has_taken(gpu.device()) => Ok(call.inputs.clone()),
        _ => stream(gpu)?.queue.unfinished(),
    }
}

/// Keeps a stream current on this thread. See [`Stream::enter`].
///
/// It cannot be sent, so a task that may change threads cannot hold it across an `await`:
///
/// ```compile_fail
/// # async fn work(stream: rpc_cuda::Stream) {
/// tokio::spawn(async move {
///     let _guard = stream.enter();
///     tokio::task::yield_now().await;
/// });
/// # }
/// ```
#[derive(Debug)]
#[must_use = "the stream is current only until this is dropped"]
pub struct StreamGuard(u64, PhantomData<*const ()>);

impl StreamGuard {
    pub(super) fn new(stream: Stream) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let number = NEXT.fetch_add(1, Relaxed);
        SCOPES.with_borrow_mut(|scopes| scopes.push(Scope::Entered(stream, number)));
        Self(number, PhantomData)
    }
}

impl Drop for StreamGuard {
    fn drop(&mut self) {
        // Guards may be dropped in any order.
        let is_ours = |scope: &Scope| matches!(scope, Scope::Entered(_, n) if *n == self.0);
        _ = SCOPES.try_with(|scopes| {
            let mut scopes = scopes.borrow_mut();
            let index = scopes.iter().rposition(is_ours);
            index.map(|index| scopes.remove(index))
        });
    }
}

/// The streams of one handler.
pub(crate) struct CallStreams(Arc<Call>);

impl CallStreams {
    pub(crate) fn new(devices: Arc<[Device]>, inputs: Marks) -> Self {
        Self(Arc::new(Call {
            devices,
            inputs,
            taken: Mutex::default(),
        }))
    }
}

impl Streams for CallStreams {
    fn enter(&self, work: &mut dyn FnMut()) {
        /// Ends the call's scope, and any whose guard the handler leaked.
        struct Leave(usize);
        impl Drop for Leave {
            fn drop(&mut self) {
                SCOPES.with_borrow_mut(|scopes| scopes.truncate(self.0));
            }
        }
        let _leave = SCOPES.with_borrow_mut(|scopes| {
            scopes.push(Scope::Call(self.0.clone()));
            Leave(scopes.len() - 1)
        });
        work();
    }
}
