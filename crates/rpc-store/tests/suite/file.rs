//! The file of a `file://` store: shared by processes, and cut short by crashes.

use std::{
    env, fs,
    io::Write,
    path::{Path, PathBuf},
    process::{Child, Stdio},
};

use rpc_store::{Store, StoreClient, StoreError};
use tempfile::TempDir;

use crate::fixture::{LONG, SHORT, assert_mentions, promptly, rerun, until};

fn place() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("store");
    (folder, path)
}

async fn open(path: &Path) -> StoreClient {
    StoreClient::file(path, LONG).await.unwrap()
}

#[tokio::test]
async fn a_handle_outlives_another_and_fails_at_once_when_the_file_is_deleted() {
    let (_folder, path) = place();
    let (first, second) = (open(&path).await, open(&path).await);
    first.set("k", b"v").await.unwrap();
    drop(first);
    assert_eq!(second.get("k").await.unwrap(), b"v");

    let deleting = async {
        until(async || second.num_waiters() == 1).await;
        fs::remove_file(&path).unwrap();
    };
    let (blocked, ()) = promptly(async { tokio::join!(second.get("absent"), deleting) }).await;
    for error in [blocked.unwrap_err(), second.get("k").await.unwrap_err()] {
        assert!(matches!(error, StoreError::File { .. }));
        assert_mentions(&error, &[path.to_str().unwrap(), "deleted"]);
    }
}

#[tokio::test]
async fn the_last_user_leaves_no_file() {
    let (folder, path) = place();
    open(&path).await.set("k", b"v").await.unwrap();
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

/// Kills its process, which may be holding the lock or writing.
struct Adder(Child);

impl Drop for Adder {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

#[tokio::test]
async fn processes_add_atomically_and_their_deaths_spoil_neither_this_run_nor_the_next() {
    if let Some(path) = env::var_os("TEST_STORE_FILE") {
        let (store, own) = (open(path.as_ref()).await, std::process::id().to_string());
        loop {
            let sum = store.add("sum", 1).await.unwrap();
            store
                .append("seen", format!("{sum} ").as_bytes())
                .await
                .unwrap();
            store.set(&own, &[1; 5000]).await.unwrap();
        }
    }
    let (_folder, path) = place();
    let start = |_| {
        let test =
            "file::processes_add_atomically_and_their_deaths_spoil_neither_this_run_nor_the_next";
        let mut adder = rerun(test);
        adder.env("TEST_STORE_FILE", &path).stdout(Stdio::null());
        Adder(adder.spawn().unwrap())
    };
    let store = open(&path).await;
    let adders = [0; 4].map(start);
    for Adder(adder) in &adders {
        store.wait(&[&adder.id().to_string()], None).await.unwrap();
    }
    until(async || store.add("sum", 0).await.unwrap() > 200).await;
    drop(adders);
    let seen = String::from_utf8(open(&path).await.get("seen").await.unwrap()).unwrap();
    let mut sums: Vec<i64> = seen
        .split_whitespace()
        .map(|n| n.parse().unwrap())
        .collect();
    let count = sums.len();
    sums.sort_unstable();
    sums.dedup();
    assert_eq!(sums.len(), count, "two additions gave one sum");
    let unreported = store.add("sum", 0).await.unwrap() - count as i64;
    assert!((0..=4).contains(&unreported), "{unreported}");

    let last = start(0);
    store.wait(&[&last.0.id().to_string()], None).await.unwrap();
    drop(store);
    drop(last);
    assert!(fs::metadata(&path).unwrap().len() > 5000);
    assert_eq!(open(&path).await.num_keys().await.unwrap(), 0);
}

#[tokio::test]
async fn a_record_cut_short_at_any_byte_or_damaged_is_as_never_written() {
    let (_folder, path) = place();
    let store = open(&path).await;
    let start = fs::read(&path).unwrap().len();
    store.append("k", b"x").await.unwrap();
    let record = fs::read(&path).unwrap().split_off(start);
    let mut damaged = record.clone();
    damaged[record.len() - 5] ^= 1;
    let cuts = (1..record.len()).map(|cut| &record[..cut]);
    for (tail, earlier) in cuts.chain([&damaged[..]]).zip(1..) {
        let mut file = fs::File::options().append(true).open(&path).unwrap();
        file.write_all(tail).unwrap();
        store.append("k", b"x").await.unwrap();
        let seen = open(&path).await.get("k").await.unwrap();
        assert_eq!(seen, b"x".repeat(earlier + 1));
    }
}

#[tokio::test]
async fn a_path_that_will_not_do_is_named_and_left_as_it_is() {
    let (folder, path) = place();
    fs::write(&path, "my thesis").unwrap();
    for (path, cause) in [
        (&*path, "other than a store"),
        (&folder.path().join("absent/store"), "No such file"),
        (folder.path(), "directory"),
    ] {
        let error = StoreClient::file(path, LONG).await.unwrap_err();
        assert_mentions(&error, &[path.to_str().unwrap(), cause]);
    }
    assert_eq!(fs::read_to_string(&path).unwrap(), "my thesis");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[tokio::test]
async fn a_lock_that_is_never_released_ends_in_an_error() {
    let (_folder, path) = place();
    let holder = fs::File::create(&path).unwrap();
    holder.lock().unwrap();
    let error = promptly(StoreClient::file(&path, SHORT)).await.unwrap_err();
    assert_mentions(&error, &[path.to_str().unwrap(), "locked"]);
}
