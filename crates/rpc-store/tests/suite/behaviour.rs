//! One behaviour suite, run on every store.

use std::{sync::Arc, time::Duration};

use futures::future::{join_all, try_join_all};
use rpc_store::{MemoryStore, PrefixStore, Store, StoreError, StoreServer, limits};
use tokio::task::JoinHandle;

use crate::fixture::{SHORT, assert_mentions, connect, form, group, promptly, serve, until};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Memory,
    Prefix,
    Grpc,
}

/// A store, and the engine under it.
pub(crate) struct Subject {
    pub(crate) store: Arc<dyn Store>,
    engine: MemoryStore,
    _server: Option<StoreServer>,
}

impl Subject {
    pub(crate) async fn new(kind: Kind) -> Self {
        let (mut engine, mut _server) = (MemoryStore::new(), None);
        let store: Arc<dyn Store> = match kind {
            Kind::Memory => Arc::new(engine.clone()),
            Kind::Prefix => Arc::new(PrefixStore::new("job", Arc::new(engine.clone()))),
            Kind::Grpc => {
                let server = _server.insert(serve().await);
                engine = server.store();
                Arc::new(connect(server).await)
            }
        };
        Self {
            store,
            engine,
            _server,
        }
    }

    async fn blocked(&self, count: usize) {
        until(async || self.engine.num_waiters() == count).await;
    }

    fn spawn_get(&self, key: String) -> JoinHandle<Vec<u8>> {
        let store = self.store.clone();
        tokio::spawn(async move { store.get(&key).await.unwrap() })
    }

    fn spawn_pop(&self) -> JoinHandle<Vec<u8>> {
        let store = self.store.clone();
        tokio::spawn(async move { store.queue_pop("q", true).await.unwrap() })
    }
}

macro_rules! suite {
    ($($test:ident)*) => {
        suite!(@on memory Memory $($test)*);
        suite!(@on prefix Prefix $($test)*);
        suite!(@on grpc Grpc $($test)*);
    };
    (@on $module:ident $kind:ident $($test:ident)*) => {
        mod $module {$(
            #[tokio::test]
            async fn $test() {
                let subject = super::Subject::new(super::Kind::$kind).await;
                super::$test(&subject, &*subject.store).await;
                subject.blocked(0).await;
            }
        )*}
    };
}

suite! {
    add_keeps_decimal_text_and_is_atomic
    a_failed_compare_set_on_a_missing_key_writes_nothing
    blocked_gets_stall_nothing_else
    wait_needs_every_key_and_counts_a_queue
    a_timeout_names_the_missing_keys_and_leaves_the_store_usable
    a_zero_timeout_means_none
    cancelled_waits_leave_nothing_behind
    each_pushed_item_goes_to_one_waiter
    a_pop_dropped_at_any_point_loses_no_item
    a_barrier_opens_when_the_last_arrives
    sizes_up_to_the_limits_pass_and_larger_are_refused
    a_group_forms_on_it
}

async fn add_keeps_decimal_text_and_is_atomic(_: &Subject, store: &dyn Store) {
    let sums = try_join_all((0..50).map(|_| store.add("n", -1))).await;
    let mut sums = sums.unwrap();
    sums.sort_unstable();
    assert_eq!(sums, Vec::from_iter(-50..0));
    assert_eq!(store.get("n").await.unwrap(), b"-50");
}

async fn a_failed_compare_set_on_a_missing_key_writes_nothing(on: &Subject, store: &dyn Store) {
    let reader = on.spawn_get("k".into());
    on.blocked(1).await;
    assert_eq!(store.compare_set("k", b"a", b"b").await.unwrap(), b"a");
    assert_eq!(store.compare_set("k", b"", b"c").await.unwrap(), b"c");
    assert_eq!(promptly(reader).await.unwrap(), b"c");
}

async fn blocked_gets_stall_nothing_else(on: &Subject, store: &dyn Store) {
    let readers: Vec<_> = (0..300).map(|n| on.spawn_get(n.to_string())).collect();
    on.blocked(300).await;
    for (n, reader) in readers.into_iter().enumerate() {
        let key = n.to_string();
        promptly(store.set(&key, key.as_bytes())).await.unwrap();
        assert_eq!(promptly(reader).await.unwrap(), key.as_bytes());
        assert_eq!(on.engine.num_waiters(), 299 - n);
    }
}

async fn wait_needs_every_key_and_counts_a_queue(on: &Subject, store: &dyn Store) {
    store.append("a", b"1").await.unwrap();
    let waiting = store.wait(&["a", "q"], None);
    let pushing = async {
        on.blocked(1).await;
        store.queue_push("q", b"2").await
    };
    promptly(async { tokio::try_join!(waiting, pushing) })
        .await
        .unwrap();
    assert_eq!(store.queue_len("q").await.unwrap(), 1);
}

async fn a_timeout_names_the_missing_keys_and_leaves_the_store_usable(
    _: &Subject,
    store: &dyn Store,
) {
    store.set("here", b"1").await.unwrap();
    let waited = store.wait(&["here", "absent"], Some(SHORT)).await;
    store.set_timeout(SHORT);
    assert_eq!(store.timeout(), SHORT);
    for error in [
        waited.unwrap_err(),
        store.get("absent").await.unwrap_err(),
        store.multi_get(&["absent", "here"]).await.unwrap_err(),
        store.queue_pop("absent", true).await.unwrap_err(),
        store.barrier("absent", 2, None).await.unwrap_err(),
    ] {
        assert!(matches!(&error, StoreError::TimedOut { keys, .. } if keys.len() == 1));
        assert_mentions(&error, &["absent\"", "50ms"]);
    }
    let long: Vec<_> = (0..100).map(|n| format!("{n:04000}")).collect();
    let long: Vec<_> = long.iter().map(String::as_str).collect();
    let waited = store.wait(&long, None).await;
    assert!(matches!(waited, Err(StoreError::TimedOut { .. })));
    store.queue_push("absent", b"kept").await.unwrap();
    assert_eq!(store.queue_pop("absent", false).await.unwrap(), b"kept");
}

async fn a_zero_timeout_means_none(on: &Subject, store: &dyn Store) {
    store.set_timeout(Duration::ZERO);
    let reader = on.spawn_get("k".into());
    on.blocked(1).await;
    store.wait(&["k"], Some(SHORT)).await.unwrap_err();
    store.set("k", b"v").await.unwrap();
    assert_eq!(promptly(reader).await.unwrap(), b"v");
}

async fn cancelled_waits_leave_nothing_behind(on: &Subject, store: &dyn Store) {
    let gets = (0..300).map(|n| on.spawn_get(n.to_string()));
    let waits: Vec<_> = gets.chain((0..300).map(|_| on.spawn_pop())).collect();
    on.blocked(600).await;
    waits.iter().for_each(JoinHandle::abort);
    on.blocked(0).await;
    store.queue_push("q", b"1").await.unwrap();
    assert_eq!(store.queue_len("q").await.unwrap(), 1);
}

async fn each_pushed_item_goes_to_one_waiter(on: &Subject, store: &dyn Store) {
    let takers: Vec<_> = (0..8).map(|_| on.spawn_pop()).collect();
    on.blocked(8).await;
    for item in 0..8 {
        store.queue_push("q", &[item]).await.unwrap();
    }
    let mut taken = promptly(try_join_all(takers)).await.unwrap().concat();
    taken.sort_unstable();
    assert_eq!(taken, Vec::from_iter(0..8));
}

async fn a_pop_dropped_at_any_point_loses_no_item(on: &Subject, store: &dyn Store) {
    for steps in 0..20 {
        let mut quitter = store.queue_pop("q", true);
        assert!(futures::poll!(&mut quitter).is_pending());
        on.blocked(1).await;
        let stayer = on.spawn_pop();
        on.blocked(2).await;
        store.queue_push("q", &[steps]).await.unwrap();
        for _ in 0..steps {
            tokio::task::yield_now().await;
        }
        drop(quitter);
        assert_eq!(promptly(stayer).await.unwrap(), [steps]);
    }
    assert_eq!(store.queue_len("q").await.unwrap(), 0);
}

async fn a_barrier_opens_when_the_last_arrives(on: &Subject, store: &dyn Store) {
    let early = join_all((0..3).map(|_| store.barrier("b", 4, None)));
    let last = async {
        on.blocked(3).await;
        store.barrier("b", 4, None).await
    };
    let (early, last) = promptly(async { tokio::join!(early, last) }).await;
    assert!(early.iter().all(Result::is_ok) && last.is_ok());
    assert_eq!(store.get("b").await.unwrap(), b"4");
}

async fn sizes_up_to_the_limits_pass_and_larger_are_refused(_: &Subject, store: &dyn Store) {
    let over = vec![7; limits::MAX_VALUE_BYTES + 1];
    store.set("big", &over[1..]).await.unwrap();
    assert!(store.get("big").await.unwrap() == over[1..]);
    let long_key = "k".repeat(limits::MAX_KEY_BYTES + 1);
    for refused in [
        store.set("k", &over).await,
        store.set(&long_key, b"").await,
        store.queue_push("k", &over).await,
        store.append("big", b"1").await,
        store.multi_get(&["big"; 5]).await.map(drop),
        store.multi_set(&[("k", b""), ("big", &over)]).await,
    ] {
        assert!(matches!(refused, Err(StoreError::TooLarge { .. })));
    }
    assert_eq!(store.list_keys().await.unwrap(), ["big"]);
}

async fn a_group_forms_on_it(_: &Subject, store: &dyn Store) {
    form(store, &group(3)).await;
}

#[tokio::test]
async fn prefixes_keep_keys_apart_but_share_the_count_and_timeout() {
    let inner = Arc::new(MemoryStore::new());
    let [a, b] = ["a", "ab"].map(|prefix| PrefixStore::new(prefix, inner.clone()));
    a.set("k", b"1").await.unwrap();
    b.set("j", b"2").await.unwrap();
    assert_eq!(inner.list_keys().await.unwrap(), ["a/k", "ab/j"]);
    assert_eq!(a.list_keys().await.unwrap(), ["k"]);
    assert_eq!(a.num_keys().await.unwrap(), 2);
    a.set_timeout(SHORT);
    assert_eq!(b.timeout(), SHORT);
}
