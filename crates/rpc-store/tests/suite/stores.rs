//! The behaviour suite on each store that needs no outside program.

use std::sync::Arc;

use rpc_store::{MemoryStore, PrefixStore, Store, StoreClient, StoreError, limits};

use crate::{
    behaviour::{Subject, suite},
    fixture::{LONG, SHORT, connect, serve},
    tcp::{connect_tcp, serve_tcp},
};

async fn memory() -> Subject {
    let engine = MemoryStore::new();
    Subject::over(engine.clone(), engine, ())
}

async fn prefix() -> Subject {
    let engine = MemoryStore::new();
    Subject::over(
        engine.clone(),
        PrefixStore::new("job", Arc::new(engine)),
        (),
    )
}

async fn grpc() -> Subject {
    let server = serve().await;
    Subject::over(server.store(), connect(&server).await, server)
}

async fn tcp() -> Subject {
    let server = serve_tcp().await;
    Subject::client(connect_tcp(&server).await, 8 << 20, server)
}

async fn file() -> Subject {
    let folder = tempfile::tempdir().unwrap();
    let client = StoreClient::file(folder.path().join("store"), LONG).await;
    Subject::client(client.unwrap(), 8 << 20, folder)
}

suite!(memory);
suite!(prefix);
suite!(grpc);
suite!(tcp);
suite!(file);

#[tokio::test]
async fn neither_a_value_nor_a_reply_grows_past_its_limit() {
    let largest = vec![7; limits::MAX_VALUE_BYTES];
    for subject in [memory().await, grpc().await] {
        subject.store.set("big", &largest).await.unwrap();
        for refused in [
            subject.store.append("big", b"1").await,
            subject.store.multi_get(&["big"; 5]).await.map(drop),
        ] {
            assert!(matches!(refused, Err(StoreError::TooLarge { .. })));
        }
    }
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
