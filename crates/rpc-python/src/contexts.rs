//! The books of distributed autograd's contexts: which are alive, and whom each has touched.
//!
//! A context's id is its creator's rank and a rising number. To release one, its creator sends *news*:
//! its next id, and those before it that are still open. Each worker keeps the latest news of each
//! creator, so a late call never revives a context, and nothing is kept for those that are gone.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use pyo3::prelude::*;
use rpc_core::binding::Duty;

/// The key of a call's context in its metadata.
pub(crate) const METADATA: &str = "autograd.context";
const NUMBER_BITS: u32 = 48;

/// The first id that a creator has yet to use, and its open ones.
type News = (u64, BTreeSet<u64>);

fn has_ended((next, open): &News, id: u64) -> bool {
    id < *next && !open.contains(&id)
}

/// Its lock is never held while Python code runs.
#[pyclass(frozen, module = "tensor_rpc._native")]
#[derive(Clone)]
pub(crate) struct Contexts(Arc<Mutex<Books>>);

struct Books {
    own: News,
    /// By rank.
    news: BTreeMap<u64, News>,
    alive: BTreeMap<u64, Context>,
}

#[derive(Default)]
struct Context {
    /// The workers that this one has called in it, or been called by.
    peers: BTreeSet<String>,
    /// What Python keeps for it.
    graph: Option<Py<PyAny>>,
}

impl Context {
    fn note_peer(&mut self, peer: &str) {
        if !self.peers.contains(peer) {
            self.peers.insert(peer.to_owned());
        }
    }
}

impl Contexts {
    pub(crate) fn new(rank: u32) -> Self {
        // By the clock, so that a restarted worker's numbers are above those of its earlier life.
        let first = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_micros() as u64
            / 16;
        Self(Arc::new(Mutex::new(Books {
            own: (u64::from(rank) << NUMBER_BITS | first, BTreeSet::new()),
            news: BTreeMap::new(),
            alive: BTreeMap::new(),
        })))
    }

    /// For a call that goes out. False if the context is not alive.
    pub(crate) fn note_peer(&self, id: u64, peer: &str) -> bool {
        let mut books = self.0.lock();
        books
            .alive
            .get_mut(&id)
            .map(|context| context.note_peer(peer))
            .is_some()
    }

    /// For a call that has come in. False if the context has been released.
    fn join(&self, id: u64, caller: &str) -> bool {
        let mut books = self.0.lock();
        let has_ended =
            (books.news.get(&(id >> NUMBER_BITS))).is_some_and(|news| has_ended(news, id));
        if !has_ended {
            books.alive.entry(id).or_default().note_peer(caller);
        }
        !has_ended
    }

    pub(crate) fn clear(&self) {
        let alive = std::mem::take(&mut self.0.lock().alive);
        drop(alive);
    }
}

#[pymethods]
impl Contexts {
    fn __len__(&self) -> usize {
        self.0.lock().alive.len()
    }

    fn open(&self) -> u64 {
        let mut books = self.0.lock();
        let id = books.own.0;
        books.own.0 += 1;
        books.own.1.insert(id);
        books.alive.insert(id, Context::default());
        id
    }

    /// An id above all of this rank's that have been heard of here.
    fn next_of(&self, rank: u64) -> u64 {
        let books = self.0.lock();
        let mut alive = books
            .alive
            .range(rank << NUMBER_BITS..(rank + 1) << NUMBER_BITS);
        let told = books.news.get(&rank).map_or(0, |news| news.0);
        told.max(alive.next_back().map_or(0, |(id, _)| id + 1))
    }

    /// For a worker whose earlier life had a clock that was ahead.
    fn skip_to(&self, id: u64) {
        let (next, _) = &mut self.0.lock().own;
        *next = id.max(*next);
    }

    /// Gives the news that one of this worker's own has ended.
    fn close(&self, id: u64) -> (u64, Vec<u64>) {
        let (next, open) = &mut self.0.lock().own;
        open.remove(&id);
        (*next, open.iter().copied().collect())
    }

    /// Drops the contexts that have ended by this news, and gives the workers that must hear it next.
    fn release(&self, next: u64, open: Vec<u64>) -> BTreeSet<String> {
        let (rank, told) = (next >> NUMBER_BITS, (next, BTreeSet::from_iter(open)));
        let mut books = self.0.lock();
        // News can overtake other news.
        let known = books.news.remove(&rank).unwrap_or_default();
        let is_open = |id: &u64| !has_ended(&known, *id) && !has_ended(&told, *id);
        let news = (
            known.0.max(next),
            known.1.union(&told.1).copied().filter(is_open).collect(),
        );
        let ended = books
            .alive
            .extract_if(rank << NUMBER_BITS..news.0, |&id, _| has_ended(&news, id));
        let ended: Vec<_> = ended.collect();
        books.news.insert(rank, news);
        drop(books);
        ended
            .into_iter()
            .flat_map(|(_, context)| context.peers)
            .collect()
    }

    /// Calls a function of C's if at most one context is alive. It keeps the GIL from the check on, so no
    /// handler of another context runs in between.
    fn call_if_alone(
        &self,
        function: &Bound<'_, PyAny>,
        argument: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        if self.__len__() <= 1 {
            function.call1((argument,))?;
        }
        Ok(())
    }

    fn peers(&self, id: u64) -> BTreeSet<String> {
        let books = self.0.lock();
        books
            .alive
            .get(&id)
            .map(|it| it.peers.clone())
            .unwrap_or_default()
    }

    /// What is kept for a context, unless that has ended. The first use keeps what `make(id)` gives.
    fn graph(&self, id: u64, make: &Bound<'_, PyAny>) -> PyResult<Option<Py<PyAny>>> {
        let py = make.py();
        match self.0.lock().alive.get(&id).map(|context| &context.graph) {
            Some(None) => {}
            graph => return Ok(graph.and_then(|graph| Some(graph.as_ref()?.clone_ref(py)))),
        }
        let (made, mut books) = (make.call1((id,))?, self.0.lock());
        let keep = |context: &mut Context| {
            let graph = context.graph.get_or_insert_with(|| made.clone().unbind());
            graph.clone_ref(py)
        };
        let graph = books.alive.get_mut(&id).map(keep);
        drop(books);
        Ok(graph)
    }
}

thread_local! {
    static SCOPE: Cell<Scope> = const { Cell::new(Scope::of_callback(None, 0)) };
}

/// What a thread's calls take over from the handler or the callback that it runs.
#[derive(Clone, Copy)]
pub(crate) struct Scope {
    pub(crate) context: Option<u64>,
    pub(crate) depth: u16,
    /// Whether the thread serves a call with a context, which rpc-core passes on unless told otherwise.
    inherits: bool,
}

impl Scope {
    #[inline]
    pub(crate) fn current() -> Self {
        SCOPE.get()
    }

    pub(crate) const fn of_callback(context: Option<u64>, depth: u16) -> Self {
        let inherits = false;
        Self {
            context,
            depth,
            inherits,
        }
    }

    /// With no `contexts`, the call joins none.
    #[inline]
    pub(crate) fn of_handler(contexts: Option<&Contexts>, duty: &Duty) -> Self {
        let call = duty.context();
        let id = call.metadata(METADATA).and_then(|id| id.parse().ok());
        Self {
            context: id
                .filter(|&id| contexts.is_some_and(|all| all.join(id, call.caller().name()))),
            depth: duty.depth().saturating_add(1),
            inherits: id.is_some(),
        }
    }

    /// The metadata for a call in `context`, if it needs any.
    #[inline]
    pub(crate) fn metadata(self, context: Option<u64>) -> Option<String> {
        context
            .map(|id| id.to_string())
            .or(self.inherits.then(String::new))
    }

    #[inline]
    pub(crate) fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        let outer = SCOPE.replace(self);
        let result = work();
        SCOPE.set(outer);
        result
    }
}

#[pyfunction]
pub(crate) fn current_context() -> Option<u64> {
    SCOPE.get().context
}

#[pyfunction]
pub(crate) fn set_current_context(context: Option<u64>) {
    SCOPE.set(Scope {
        context,
        ..SCOPE.get()
    });
}
