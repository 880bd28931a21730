//! What a worker logs while it waits.

use std::{io, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rpc_store::{MemoryStore, StoreClient};
use tracing::instrument::WithSubscriber;

use crate::fixture::{assert_formed, assert_mentions, claim, join, reserve_port};

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

async fn logged<T>(work: impl Future<Output = T>) -> (T, String) {
    // With a single subscriber, tracing lets another test's thread decide that nobody listens.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let log = Log::default();
    let writer = log.clone();
    let subscriber = tracing_subscriber::fmt().with_writer(move || writer.clone());
    let outcome = work.with_subscriber(subscriber.finish()).await;
    let text = String::from_utf8(log.0.lock().clone()).unwrap();
    (outcome, text)
}

#[tokio::test(start_paused = true)]
async fn a_waiting_worker_logs_who_is_still_missing() {
    let store = MemoryStore::new();
    let claims = [("a", 0), ("b", 1), ("c", 2)].map(|(name, id)| claim(name, Some(id), 3));
    let after = async |seconds, at: usize| {
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        join(&store, claims[at].clone()).await
    };
    let ((a, log), b, c) = tokio::join!(logged(after(0, 0)), after(15, 1), after(45, 2));
    assert_formed(&claims, vec![a, b, c]);
    let lines: Vec<_> = log.lines().collect();
    assert_eq!(lines.len(), 2, "{log}");
    assert_mentions(&lines[0], &["1 of 3", "missing: ids 1, 2"]);
    assert_mentions(&lines[1], &["2 of 3", "\"b\"", "missing: id 2"]);
}

#[tokio::test]
async fn a_worker_logs_the_store_that_it_cannot_reach_yet() {
    let (_held, port) = reserve_port();
    let (dialled, log) = logged(StoreClient::tcp("127.0.0.1", port, Duration::from_secs(2))).await;
    dialled.unwrap_err();
    assert_mentions(&log, &[&format!("127.0.0.1:{port}"), "refused"]);
}
