//! A store of torch's as one of ours, for rendezvous handlers that users have registered.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};
use rpc_core::store::{DEFAULT_TIMEOUT, Store, StoreError};

use crate::interpreter;

/// A wait in torch's store cannot be given up and holds up all other requests, so this one polls.
const PAUSES: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(1)..=Duration::from_millis(100);

pub(crate) struct TorchStore {
    store: Arc<Py<PyAny>>,
    timeout: Mutex<Duration>,
}

impl TorchStore {
    pub(crate) fn new(store: Py<PyAny>) -> Self {
        Self {
            store: Arc::new(store),
            timeout: Mutex::new(DEFAULT_TIMEOUT),
        }
    }

    /// Calls a method on a thread that may wait for the GIL.
    async fn ask<T>(
        &self,
        method: &'static str,
        arguments: impl for<'py> FnOnce(Python<'py>) -> PyResult<Bound<'py, PyTuple>> + Send + 'static,
    ) -> Result<T, StoreError>
    where
        T: for<'py> FromPyObjectOwned<'py> + Send + 'static,
    {
        let store = self.store.clone();
        let ask = move |py: Python<'_>| {
            let answer = store.bind(py).call_method1(method, arguments(py)?)?;
            answer.extract::<T>().map_err(Into::<PyErr>::into)
        };
        // As text, since showing a Python error takes the GIL.
        let ask = || interpreter::attach(|py| ask(py).map_err(|error| error.to_string()));
        let answer = tokio::task::spawn_blocking(ask).await.ok().flatten();
        let answer = answer.unwrap_or_else(|| Err("the interpreter is exiting".to_owned()));
        answer.map_err(|cause| StoreError::Other(cause.into()))
    }
}

#[async_trait]
impl Store for TorchStore {
    async fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        let (key, value) = (key.to_owned(), value.to_vec());
        let set = self.ask::<Py<PyAny>>("set", move |py| {
            (key, PyBytes::new(py, &value)).into_pyobject(py)
        });
        set.await.map(drop)
    }

    async fn get(&self, key: &str) -> Result<Vec<u8>, StoreError> {
        self.wait(&[key], None).await?;
        let key = key.to_owned();
        self.ask("get", move |py| (key,).into_pyobject(py)).await
    }

    async fn add(&self, key: &str, amount: i64) -> Result<i64, StoreError> {
        let key = key.to_owned();
        self.ask("add", move |py| (key, amount).into_pyobject(py))
            .await
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Vec<u8>, StoreError> {
        let arguments = (key.to_owned(), expected.to_vec(), desired.to_vec());
        self.ask("compare_set", move |py| arguments.into_pyobject(py))
            .await
    }

    async fn check(&self, keys: &[&str]) -> Result<bool, StoreError> {
        let keys: Vec<_> = keys.iter().map(|&key| key.to_owned()).collect();
        self.ask("check", move |py| (keys,).into_pyobject(py)).await
    }

    async fn wait(&self, keys: &[&str], timeout: Option<Duration>) -> Result<(), StoreError> {
        let (timeout, start) = (
            timeout.unwrap_or_else(|| self.timeout()),
            std::time::Instant::now(),
        );
        let mut pause = *PAUSES.start();
        while !self.check(keys).await? {
            if !timeout.is_zero() && start.elapsed() >= timeout {
                let keys = keys.iter().map(|&key| key.to_owned()).collect();
                return Err(StoreError::TimedOut { keys, timeout });
            }
            tokio::time::sleep(pause).await;
            pause = (2 * pause).min(*PAUSES.end());
        }
        Ok(())
    }

    async fn delete_key(&self, key: &str) -> Result<bool, StoreError> {
        let key = key.to_owned();
        self.ask("delete_key", move |py| (key,).into_pyobject(py))
            .await
    }

    async fn num_keys(&self) -> Result<u64, StoreError> {
        self.ask("num_keys", |py| Ok(PyTuple::empty(py))).await
    }

    fn timeout(&self) -> Duration {
        *self.timeout.lock()
    }

    fn set_timeout(&self, timeout: Duration) {
        *self.timeout.lock() = timeout;
    }
}
