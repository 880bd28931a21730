//! The contexts, and the objects that belong to them.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};
use std::time::Instant;
use std::{io, ptr};

use cudarc::driver::sys::{CUcontext, CUstream};
use rpc_cuda_sim_control::Report;
use rpc_sim_streams::{Engine, Mark, Stream};

use crate::call::{Call, current_context};
use crate::error::*;
use crate::memory::{Exporter, Kind, Space};
use crate::ptx::Kernel;

/// The handle of the primary context of ordinal 0. The others follow it.
const FIRST_CONTEXT: usize = 0x1000;
const LEGACY_STREAM: usize = 1;
const PER_THREAD_STREAM: usize = 2;

pub(crate) struct State {
    /// The primary context of each ordinal.
    pub(crate) contexts: Vec<Context>,
    pub(crate) streams: Handles<Stream>,
    pub(crate) events: Handles<Event>,
    /// The handle of each function, by name.
    pub(crate) modules: Handles<HashMap<String, usize>>,
    pub(crate) functions: Handles<Arc<Kernel>>,
    pub(crate) space: Space,
    pub(crate) exporter: Exporter,
}

pub(crate) struct Context {
    pub(crate) retained: usize,
    /// The ordinals whose memory this context's kernels may use.
    pub(crate) peers: HashSet<usize>,
    legacy: Stream,
    per_thread: HashMap<ThreadId, Stream>,
    /// Destroyed streams stay in these lists, since their work goes on.
    blocking: Vec<Stream>,
    non_blocking: Vec<Stream>,
}

pub(crate) struct Event {
    pub(crate) mark: Mark,
    pub(crate) timed: bool,
    /// When the latest record of a timed event ran.
    pub(crate) time: Option<Arc<OnceLock<Instant>>>,
}

/// A stream that a call named.
pub(crate) struct Queue {
    pub(crate) stream: Stream,
    pub(crate) ordinal: usize,
}

impl Context {
    pub(crate) fn new(engine: &Engine) -> Self {
        Self {
            retained: 0,
            peers: HashSet::new(),
            legacy: engine.stream(),
            per_thread: HashMap::new(),
            blocking: Vec::new(),
            non_blocking: Vec::new(),
        }
    }

    pub(crate) fn add_stream(&mut self, engine: &Engine, blocking: bool) -> Stream {
        let stream = engine.stream();
        match blocking {
            true => self.blocking.push(stream),
            false => self.non_blocking.push(stream),
        }
        stream
    }

    pub(crate) fn is_non_blocking(&self, stream: Stream) -> bool {
        self.non_blocking.contains(&stream)
    }

    pub(crate) fn all_work(&self, engine: &Engine) -> Mark {
        let mut all = self.work_of(engine, self.legacy);
        for &stream in &self.non_blocking {
            all.join(&engine.record(stream));
        }
        all
    }

    /// What a query of `stream` asks about. For the legacy stream that includes the blocking ones.
    pub(crate) fn work_of(&self, engine: &Engine, stream: Stream) -> Mark {
        let mut work = engine.record(stream);
        for &blocking in self.blocking.iter().filter(|_| stream == self.legacy) {
            work.join(&engine.record(blocking));
        }
        work
    }

    fn per_thread_stream(&mut self, engine: &Engine) -> Stream {
        let thread = thread::current().id();
        if !self.per_thread.contains_key(&thread) {
            let stream = self.add_stream(engine, true);
            self.per_thread.insert(thread, stream);
        }
        self.per_thread[&thread]
    }
}

impl State {
    pub(crate) fn new(engine: &Engine, devices: usize) -> io::Result<Self> {
        Ok(Self {
            contexts: (0..devices).map(|_| Context::new(engine)).collect(),
            streams: Handles::new("stream", 1),
            events: Handles::new("event", 2),
            modules: Handles::new("module", 3),
            functions: Handles::new("function", 4),
            space: Space::new()?,
            exporter: Exporter::new()?,
        })
    }

    /// The ordinal of a context that is retained.
    pub(crate) fn ordinal_of(&self, handle: CUcontext) -> Result<usize> {
        let ordinal = handle.addr().wrapping_sub(FIRST_CONTEXT);
        let context = self.contexts.get(ordinal);
        let retained = context.ok_or(CUDA_ERROR_INVALID_CONTEXT)?.retained > 0;
        require(retained, CUDA_ERROR_CONTEXT_IS_DESTROYED)?;
        Ok(ordinal)
    }

    pub(crate) fn find_stream(&mut self, call: Call, handle: CUstream) -> Result<Queue> {
        if handle.addr() > PER_THREAD_STREAM {
            let (ordinal, &mut stream) = self.streams.get(call, handle)?;
            return Ok(Queue { stream, ordinal });
        }
        let ordinal = current_context().ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
        let stream = match handle.addr() {
            0 | LEGACY_STREAM => self.contexts[ordinal].legacy,
            _ => self.contexts[ordinal].per_thread_stream(call.engine),
        };
        Ok(Queue { stream, ordinal })
    }

    /// Finds a stream that is about to get work. The legacy stream and the blocking ones wait for
    /// each other.
    pub(crate) fn stream_for_work(&mut self, call: Call, handle: CUstream) -> Result<Queue> {
        let queue = self.find_stream(call, handle)?;
        let (context, engine) = (&self.contexts[queue.ordinal], call.engine);
        if queue.stream == context.legacy {
            engine.wait(queue.stream, &context.work_of(engine, context.legacy));
        } else if context.blocking.contains(&queue.stream) {
            engine.wait(queue.stream, &engine.record(context.legacy));
        }
        Ok(queue)
    }

    pub(crate) fn describe(&self, report: &mut Report) {
        let ordinals = 0..self.contexts.len();
        report.contexts = ordinals
            .filter(|&o| self.contexts[o].retained > 0)
            .collect();
        report.streams = self.streams.objects.len() as u64;
        report.events = self.events.objects.len() as u64;
        for region in self.space.regions().iter() {
            match region.kind {
                Kind::Device(_) | Kind::Pool => report.device_bytes += region.len,
                Kind::Pinned | Kind::Registered => report.pinned_bytes += region.len,
                Kind::Imported(_) => report.imports += 1,
            }
        }
    }
}

pub(crate) fn context_handle(ordinal: usize) -> CUcontext {
    ptr::without_provenance_mut(FIRST_CONTEXT + ordinal)
}

/// Objects of one sort, each with its context's ordinal. No handle is used twice, so that a stale
/// one is always noticed.
pub(crate) struct Handles<T> {
    sort: &'static str,
    objects: HashMap<usize, (usize, T)>,
    last: usize,
}

impl<T> Handles<T> {
    fn new(sort: &'static str, tag: usize) -> Self {
        Self {
            sort,
            objects: HashMap::new(),
            last: tag << 40,
        }
    }

    pub(crate) fn add<H>(&mut self, ordinal: usize, object: T) -> *mut H {
        self.last += 8;
        self.objects.insert(self.last, (ordinal, object));
        ptr::without_provenance_mut(self.last)
    }

    pub(crate) fn get<H>(&mut self, call: Call, handle: *mut H) -> Result<(usize, &mut T)> {
        let sort = self.sort;
        let found = self.objects.get_mut(&handle.addr());
        let (ordinal, object) = found.ok_or_else(|| stale(call, sort, handle))?;
        Ok((*ordinal, object))
    }

    pub(crate) fn remove<H>(&mut self, call: Call, handle: *mut H) -> Result<T> {
        let found = self.objects.remove(&handle.addr());
        Ok(found.ok_or_else(|| stale(call, self.sort, handle))?.1)
    }

    pub(crate) fn remove_all_of(&mut self, ordinal: usize) {
        self.objects.retain(|_, (owner, _)| *owner != ordinal);
    }
}

fn stale<H>(call: Call, sort: &str, handle: *mut H) -> Error {
    let what = format_args!("the {sort} {handle:p} was destroyed or never existed");
    call.misuse(CUDA_ERROR_INVALID_HANDLE, what)
}
