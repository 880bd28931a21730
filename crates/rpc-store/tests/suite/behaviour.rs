//! One behaviour suite, run on every store.

use std::{any::Any, sync::Arc, time::Duration};

use futures::future::{join_all, try_join_all};
use rpc_store::{MemoryStore, Store, StoreClient, StoreError, limits};
use tokio::task::JoinHandle;

use crate::fixture::{SHORT, assert_mentions, promptly, until};

/// An empty store.
pub(crate) struct Subject {
    pub(crate) store: Arc<dyn Store>,
    value_limit: usize,
    /// Counts its blocked operations.
    waiters: Box<dyn Fn() -> usize + Send + Sync>,
    _server: Box<dyn Any + Send + Sync>,
}

impl Subject {
    /// A store whose operations block in `engine`.
    pub(crate) fn over(
        engine: MemoryStore,
        store: impl Store,
        server: impl Any + Send + Sync,
    ) -> Self {
        Self {
            store: Arc::new(store),
            value_limit: limits::MAX_VALUE_BYTES,
            waiters: Box::new(move || engine.num_waiters()),
            _server: Box::new(server),
        }
    }

    pub(crate) fn client(
        client: StoreClient,
        value_limit: usize,
        server: impl Any + Send + Sync,
    ) -> Self {
        Self {
            store: Arc::new(client.clone()),
            value_limit,
            waiters: Box::new(move || client.num_waiters()),
            _server: Box::new(server),
        }
    }

    pub(crate) async fn blocked(&self, count: usize) {
        until(async || (self.waiters)() == count).await;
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

/// Makes a module of all the tests, each on the [`Subject`] that the async function `$subject` gives.
macro_rules! suite {
    ($subject:ident) => {
        $crate::behaviour::suite! { $subject:
            behaviour::add_keeps_decimal_text_and_is_atomic
            behaviour::a_failed_compare_set_on_a_missing_key_writes_nothing
            behaviour::blocked_gets_stall_nothing_else
            behaviour::wait_needs_every_key_and_counts_a_queue
            behaviour::get_takes_an_empty_value_but_no_queue_for_one
            behaviour::a_gather_is_whole_or_an_error
            behaviour::a_timeout_names_the_missing_keys_and_leaves_the_store_usable
            behaviour::a_zero_timeout_means_none
            behaviour::cancelled_waits_leave_nothing_behind
            behaviour::each_pushed_item_goes_to_one_waiter
            behaviour::a_pop_dropped_at_any_point_loses_no_item
            behaviour::a_barrier_opens_when_the_last_arrives
            behaviour::sizes_up_to_the_limits_pass_and_larger_are_refused
            model::random_operations_agree_with_the_model
            groups::groups_of_several_sizes_follow_each_other
            groups::workers_that_join_one_by_one_each_see_the_whole_group
            groups::a_clash_fails_everyone_and_a_retry_succeeds
            groups::a_crashed_worker_neither_counts_nor_clashes_with_its_successor
            groups::a_surplus_worker_is_refused
            groups::junk_in_every_record_does_not_stop_the_next_group
        }
    };
    ($subject:ident: $($module:ident::$test:ident)*) => {
        mod $subject {$(
            #[tokio::test]
            async fn $test() {
                let subject = super::$subject().await;
                $crate::$module::$test(&subject, &*subject.store).await;
                subject.blocked(0).await;
            }
        )*}
    };
}
pub(crate) use suite;

pub(crate) async fn add_keeps_decimal_text_and_is_atomic(_: &Subject, store: &dyn Store) {
    let sums = try_join_all((0..50).map(|_| store.add("n", -1))).await;
    let mut sums = sums.unwrap();
    sums.sort_unstable();
    assert_eq!(sums, Vec::from_iter(-50..0));
    assert_eq!(store.get("n").await.unwrap(), b"-50");
}

pub(crate) async fn a_failed_compare_set_on_a_missing_key_writes_nothing(
    on: &Subject,
    store: &dyn Store,
) {
    let reader = on.spawn_get("k".into());
    on.blocked(1).await;
    assert_eq!(store.compare_set("k", b"a", b"b").await.unwrap(), b"a");
    assert_eq!(store.compare_set("k", b"", b"c").await.unwrap(), b"c");
    assert_eq!(promptly(reader).await.unwrap(), b"c");
}

pub(crate) async fn blocked_gets_stall_nothing_else(on: &Subject, store: &dyn Store) {
    let readers: Vec<_> = (0..300).map(|n| on.spawn_get(n.to_string())).collect();
    on.blocked(300).await;
    for (n, reader) in readers.into_iter().enumerate() {
        let key = n.to_string();
        promptly(store.set(&key, key.as_bytes())).await.unwrap();
        assert_eq!(promptly(reader).await.unwrap(), key.as_bytes());
        assert_eq!((on.waiters)(), 299 - n);
    }
}

pub(crate) async fn wait_needs_every_key_and_counts_a_queue(on: &Subject, store: &dyn Store) {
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

pub(crate) async fn a_timeout_names_the_missing_keys_and_leaves_the_store_usable(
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

pub(crate) async fn a_zero_timeout_means_none(on: &Subject, store: &dyn Store) {
    store.set_timeout(Duration::ZERO);
    let reader = on.spawn_get("k".into());
    on.blocked(1).await;
    store.wait(&["k"], Some(SHORT)).await.unwrap_err();
    store.set("k", b"v").await.unwrap();
    assert_eq!(promptly(reader).await.unwrap(), b"v");
}

pub(crate) async fn cancelled_waits_leave_nothing_behind(on: &Subject, store: &dyn Store) {
    let gets = (0..300).map(|n| on.spawn_get(n.to_string()));
    let waits: Vec<_> = gets.chain((0..300).map(|_| on.spawn_pop())).collect();
    on.blocked(600).await;
    waits.iter().for_each(JoinHandle::abort);
    on.blocked(0).await;
    store.queue_push("q", b"1").await.unwrap();
    assert_eq!(store.queue_len("q").await.unwrap(), 1);
}

pub(crate) async fn each_pushed_item_goes_to_one_waiter(on: &Subject, store: &dyn Store) {
    let takers: Vec<_> = (0..8).map(|_| on.spawn_pop()).collect();
    on.blocked(8).await;
    for item in 0..8 {
        store.queue_push("q", &[item]).await.unwrap();
    }
    let mut taken = promptly(try_join_all(takers)).await.unwrap().concat();
    taken.sort_unstable();
    assert_eq!(taken, Vec::from_iter(0..8));
}

pub(crate) async fn a_pop_dropped_at_any_point_loses_no_item(on: &Subject, store: &dyn Store) {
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

pub(crate) async fn a_barrier_opens_when_the_last_arrives(on: &Subject, store: &dyn Store) {
    let early = join_all((0..3).map(|_| store.barrier("b", 4, None)));
    let last = async {
        on.blocked(3).await;
        store.barrier("b", 4, None).await
    };
    let (early, last) = promptly(async { tokio::join!(early, last) }).await;
    assert!(early.iter().all(Result::is_ok) && last.is_ok());
    assert_eq!(store.get("b").await.unwrap(), b"4");
}

pub(crate) async fn sizes_up_to_the_limits_pass_and_larger_are_refused(
    on: &Subject,
    store: &dyn Store,
) {
    let over = vec![7; on.value_limit + 1];
    store.set("big", &over[1..]).await.unwrap();
    assert!(store.get("big").await.unwrap() == over[1..]);
    let long_key = "k".repeat(limits::MAX_KEY_BYTES + 1);
    for refused in [
        store.set("k", &over).await,
        store.set(&long_key, b"").await,
        store.wait(&[&long_key], None).await,
        store.queue_push("k", &over).await,
        store.append("big", &over).await,
        store.multi_set(&[("k", b""), ("big", &over)]).await,
    ] {
        assert!(matches!(refused, Err(StoreError::TooLarge { .. })));
    }
    assert_eq!(store.list_keys().await.unwrap(), ["big"]);
}

pub(crate) async fn get_takes_an_empty_value_but_no_queue_for_one(on: &Subject, store: &dyn Store) {
    store.queue_push("k", b"item").await.unwrap();
    let reader = on.spawn_get("k".into());
    on.blocked(1).await;
    store.set("k", b"").await.unwrap();
    assert_eq!(promptly(reader).await.unwrap(), b"");
}

pub(crate) async fn a_gather_is_whole_or_an_error(on: &Subject, store: &dyn Store) {
    let keys = ["a", "b", "c", "d"];
    let arriving = async {
        for key in keys {
            on.blocked(1).await;
            let early = store.wait(&keys, Some(SHORT)).await.unwrap_err();
            assert_mentions(&early, &[&format!("{key}\"")]);
            store.set(key, key.as_bytes()).await.unwrap();
        }
    };
    let (gathered, ()) = promptly(async { tokio::join!(store.multi_get(&keys), arriving) }).await;
    assert_eq!(gathered.unwrap().concat(), b"abcd");
}
