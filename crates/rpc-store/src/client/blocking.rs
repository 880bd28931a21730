//! Blocking operations, made of attempts and of waits for a key in between.

use std::{
    future::pending,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::future::try_join_all;
use tokio::{runtime::Handle, time};
use tokio_util::sync::CancellationToken;

use super::Backend;
use crate::{
    DEFAULT_TIMEOUT, StoreError,
    memory::{Answer, Op},
    store::{answer_limit, within},
};

/// Bounds the pause between attempts on a key that exists but will not do, as at a barrier.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// What the clones of a client share.
pub(super) struct Session {
    backend: Arc<dyn Backend>,
    waiters: AtomicUsize,
}

struct Waiter<'a>(&'a AtomicUsize);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Session {
    pub(super) fn new(backend: Arc<dyn Backend>) -> Self {
        let waiters = AtomicUsize::new(0);
        Self { backend, waiters }
    }

    pub(super) fn address(&self) -> &str {
        self.backend.address()
    }

    pub(super) fn num_waiters(&self) -> usize {
        self.waiters.load(Relaxed)
    }

    fn lost(&self, cause: String) -> StoreError {
        let address = self.address().to_owned();
        StoreError::Disconnected { address, cause }
    }

    pub(super) async fn perform(
        &self,
        op: &Op<'_>,
        timeout: Duration,
    ) -> Result<Answer, StoreError> {
        op.check(&self.backend.limits())?;
        match op {
            Op::Get(keys) | Op::Check(keys) if keys.is_empty() => return Ok(Answer::number(true)),
            Op::Set(entries) if entries.is_empty() => return Ok(Answer::default()),
            _ => {}
        }
        let limit = answer_limit(timeout);
        let answer = within(limit, self.backend.perform(op)).await;
        answer.unwrap_or_else(|| Err(self.lost(format!("it gave no answer within {limit:?}"))))
    }

    /// Performs `op` until its answer is `good`, which it cannot be while one of `keys` is missing.
    pub(super) async fn until(
        &self,
        op: &Op<'_>,
        keys: &[&str],
        timeout: Duration,
        good: impl Fn(&Answer) -> bool,
    ) -> Result<Answer, StoreError> {
        self.persist(op, keys, timeout, good, pending()).await
    }

    /// [`Self::until`], where `quit` acts as the timeout. Neither cuts an attempt short.
    async fn persist(
        &self,
        op: &Op<'_>,
        keys: &[&str],
        timeout: Duration,
        good: impl Fn(&Answer) -> bool,
        quit: impl Future<Output = ()>,
    ) -> Result<Answer, StoreError> {
        let began = time::Instant::now();
        let mut over = pin!(async {
            match began.checked_add(timeout).filter(|_| !timeout.is_zero()) {
                Some(deadline) => drop(time::timeout_at(deadline, quit).await),
                None => quit.await,
            }
        });
        let (mut waiter, mut pause) = (None, Duration::ZERO);
        loop {
            let answer = self.perform(op, timeout).await?;
            if good(&answer) {
                return Ok(answer);
            }
            let missing = self.missing(keys, timeout).await?;
            waiter.get_or_insert_with(|| {
                self.waiters.fetch_add(1, Relaxed);
                Waiter(&self.waiters)
            });
            let arrivals = async {
                if !pause.is_zero() {
                    time::sleep(pause).await;
                }
                try_join_all(missing.iter().map(|key| self.backend.appears(key))).await
            };
            tokio::select! {
                biased;
                () = &mut over => break,
                arrived = arrivals => arrived?,
            };
            pause = (pause * 2).clamp(Duration::from_millis(1), LONGEST_PAUSE);
        }
        let missing = self.missing(keys, timeout).await?;
        let keys = missing.into_iter().map(str::to_owned).collect();
        Err(StoreError::TimedOut { keys, timeout })
    }

    /// Those of `keys` that do not exist, or all of them if that leaves none to blame.
    async fn missing<'a>(
        &self,
        keys: &[&'a str],
        timeout: Duration,
    ) -> Result<Vec<&'a str>, StoreError> {
        let mut missing = keys.to_vec();
        if keys.len() > 1 {
            let checks: Vec<_> = keys.iter().map(|&key| Op::Check(vec![key])).collect();
            let found = try_join_all(checks.iter().map(|check| self.perform(check, timeout)));
            let mut found = found.await?.into_iter();
            missing.retain(|_| !found.next().is_some_and(|answer| answer.is_yes()));
        }
        Ok(match missing.is_empty() {
            true => keys.to_vec(),
            false => missing,
        })
    }

    pub(super) async fn pop(
        self: &Arc<Self>,
        key: &str,
        block: bool,
        timeout: Duration,
    ) -> Result<Vec<u8>, StoreError> {
        let (session, key, quit) = (self.clone(), key.to_owned(), CancellationToken::new());
        let _quits_on_drop = quit.clone().drop_guard();
        // In a task of its own, which sees the answer even if this future is dropped.
        let popping = tokio::spawn(async move {
            let good = |answer: &Answer| !block || !answer.items.is_empty();
            let (pop, keys) = (Op::Pop(&key), [key.as_str()]);
            let popped = session.persist(&pop, &keys, timeout, good, quit.cancelled());
            let Some(item) = popped.await?.items.pop() else {
                return Err(StoreError::QueueEmpty { key });
            };
            let (entry, runtime) = (Some((key, item)), Handle::current());
            Ok(InTransit {
                entry,
                session,
                runtime,
            })
        });
        let stopped = |_| self.lost("its client's runtime is shutting down".into());
        let entry = popping.await.map_err(stopped)??.entry.take();
        Ok(entry.expect("taken only here or on drop").1)
    }
}

/// An item between the queue and the caller. If it is dropped there, it is pushed again.
struct InTransit {
    entry: Option<(String, Vec<u8>)>,
    session: Arc<Session>,
    runtime: Handle,
}

impl Drop for InTransit {
    fn drop(&mut self) {
        let Some((key, item)) = self.entry.take() else {
            return;
        };
        let session = self.session.clone();
        self.runtime.spawn(async move {
            let push = Op::Push(&key, &item);
            if let Err(error) = session.perform(&push, DEFAULT_TIMEOUT).await {
                tracing::warn!(%error, "cannot give an unwanted item back to its queue");
            }
        });
    }
}
