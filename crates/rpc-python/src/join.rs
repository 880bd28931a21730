//! Joining a group with the options of `init_rpc`.

use std::env;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rpc_core::binding::{self, Introduction};
use rpc_core::{AgentBuilder, Device};

use crate::agent::Agent;
use crate::interpreter::check_signals;
use crate::store::TorchStore;
use crate::worker::{Door, LANGUAGE, Worker};
use crate::{errors, serve};

/// A `Plan` of the `_rendezvous` module.
#[derive(FromPyObject)]
pub(crate) struct Plan {
    rank: u32,
    world_size: Option<u32>,
    /// One of these three is given. `master` is a store of PyTorch's protocol that the worker does not host.
    url: Option<String>,
    master: Option<(String, u16)>,
    store: Option<Py<PyAny>>,
    /// The key under which the workers agree on whether the group has a size.
    kind_key: Option<String>,
    bind: Option<String>,
}

fn bad(error: impl ToString) -> PyErr {
    PyValueError::new_err(error.to_string())
}

fn device(name: &str) -> PyResult<Device> {
    name.parse().map_err(bad)
}

impl Plan {
    fn apply(self, mut builder: AgentBuilder) -> PyResult<AgentBuilder> {
        builder = builder.rank(self.rank).elastic(self.world_size.is_none());
        if let Some(size) = self.world_size {
            builder = builder.world_size(size);
        }
        if let Some(url) = self.url {
            builder = builder.store_url(url.parse().map_err(bad)?);
        }
        if let Some((host, port)) = self.master {
            builder = builder
                .master_addr(host)
                .master_port(port)
                .launcher_hosts_store(true);
        }
        if let Some(store) = self.store {
            builder = builder.store(Arc::new(TorchStore::new(store)));
        }
        if let Some(address) = self.bind {
            builder = builder.bind(SocketAddr::new(address.parse().map_err(bad)?, 0));
        }
        let kind = if self.world_size.is_some() {
            "static"
        } else {
            "dynamic"
        };
        let introduction = Introduction {
            language: LANGUAGE.to_owned(),
            agreement: self.kind_key.map(|key| (key, kind.to_owned())),
        };
        Ok(binding::introduce(builder, introduction))
    }
}

/// `maps` has a worker, a source and a target for each entry. No handler runs before `Agent.open`.
#[pyfunction]
pub(crate) fn join(
    py: Python<'_>,
    name: &str,
    plan: Plan,
    threads: usize,
    maps: Vec<(String, String, String)>,
    devices: Vec<String>,
) -> PyResult<Agent> {
    rpc_core::log_to_stderr().map_err(errors::of_join)?;
    serve::register();

    let door = Door::default();
    // Each call has its own timeout, and a wait for a value has none.
    let mut builder = (plan.apply(rpc_core::Agent::builder(name))?)
        .state(door.0.clone())
        .handler_threads(threads)
        .call_timeout(Duration::MAX);
    // These defaults leave room for all that works in PyTorch.
    let is_unset = |variable| env::var(variable).unwrap_or_default().trim().is_empty();
    if is_unset("TENSOR_RPC_MAX_THREADS") {
        builder = builder.max_threads(threads.saturating_mul(8).max(1024));
    }
    if is_unset("TENSOR_RPC_JOIN_TIMEOUT") {
        builder = builder.join_timeout(Duration::from_mins(30));
    }
    for (to, source, target) in maps {
        builder = builder.device_map(&to, [(device(&source)?, device(&target)?)]);
    }
    if !devices.is_empty() {
        let devices = devices.iter().map(|name| device(name));
        builder = builder.devices(devices.collect::<PyResult<Vec<_>>>()?);
    }
    let joined = py.detach(|| binding::block_on_while(builder.join(), &mut check_signals))?;
    Ok(Agent(Arc::new(Worker::new(
        joined.map_err(errors::of_join)?,
        door,
    ))))
}

/// Whether a worker may have this name.
#[pyfunction]
pub(crate) fn check_name(name: &str) -> bool {
    rpc_core::store::check_name(name).is_ok()
}

/// An address of a network interface: of IPv4, if it has one.
#[pyfunction]
pub(crate) fn interface_address(name: &str) -> PyResult<Option<String>> {
    let interfaces = if_addrs::get_if_addrs()?;
    let named = interfaces.iter().filter(|interface| interface.name == name);
    Ok(named
        .map(|interface| interface.ip())
        .min_by_key(IpAddr::is_ipv6)
        .map(|ip| ip.to_string()))
}
