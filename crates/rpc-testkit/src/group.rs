//! Starts a group on loopback: an agent named "driver" in this process, and its workers.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Deref;

use futures::FutureExt;
use futures::future::{LocalBoxFuture, join_all};
use rpc_core::store::{Secret, StoreServer};
use rpc_core::{Agent, AgentBuilder, Transport};

use crate::port::reserve_port;
use crate::process::Process;
use crate::proxy::{Direction, Proxy};
use crate::serve::{Failure, call_with_text, lost_in};
use crate::worker::Worker;

/// A driver and one worker named "server", linked by `transport`.
pub async fn pair(transport: Transport) -> Group {
    Group::on(transport).workers(["server"]).linked().await
}

/// How a group's members get their ids.
#[derive(Clone, Copy, PartialEq)]
pub enum Ids {
    /// The driver has id 0, and the workers follow in the order given.
    DriverFirst,
    /// The workers start at id 0, and the driver follows.
    DriverLast,
    /// The roster assigns them.
    Assigned,
}

/// Describes a [`Group`].
#[must_use]
pub struct GroupBuilder {
    transport: Option<Transport>,
    driver: AgentBuilder,
    workers: Vec<Worker>,
    ids: Ids,
    device_maps: Option<String>,
}

impl GroupBuilder {
    /// Changes the driver's settings.
    pub fn driver(mut self, change: impl FnOnce(AgentBuilder) -> AgentBuilder) -> Self {
        self.driver = change(self.driver);
        self
    }

    /// Gives every member these device maps, in the form of `TENSOR_RPC_DEVICE_MAPS`.
    pub fn device_maps(mut self, maps: &str) -> Self {
        self.device_maps = Some(maps.to_owned());
        self
    }

    /// Adds a worker.
    pub fn worker(mut self, worker: Worker) -> Self {
        self.workers.push(worker);
        self
    }

    /// Adds workers with default settings.
    pub fn workers(self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let workers = names.into_iter().map(|name| Worker::named(name.as_ref()));
        workers.fold(self, Self::worker)
    }

    /// Chooses how ids are given. The default is [`Ids::DriverFirst`].
    pub fn ids(mut self, ids: Ids) -> Self {
        self.ids = ids;
        self
    }

    /// Starts the group, links the driver to every worker, and checks which link that took.
    pub async fn linked(self) -> Group {
        let transport = self.transport.expect("a group on one transport");
        let group = self.start().await;
        for name in group.members.keys() {
            group.ready(name).await.expect("a link");
            assert_eq!(group.link(name).expect("a link").transport, transport);
        }
        group
    }

    /// Starts the group and waits until all have joined. No link is open yet, and the store is gone.
    pub async fn start(self) -> Group {
        let secret = Secret::load().expect("the scenario's secret");
        let store = StoreServer::bind((Ipv4Addr::LOCALHOST, 0).into(), &secret).await;
        let store = store.expect("a store");
        let size = self.workers.len() as u32 + 1;
        let proxy = Proxy::default();
        let seat = |index: u32, proxied: bool| {
            let bind = reserve_port();
            let inward = match index {
                0 => Direction::ToDriver,
                _ => Direction::ToWorker,
            };
            Seat {
                store: &store,
                transport: self.transport,
                device_maps: self.device_maps.as_deref(),
                size,
                rank: match self.ids {
                    Ids::DriverFirst => Some(index),
                    Ids::DriverLast => Some((index + size - 1) % size),
                    Ids::Assigned => None,
                },
                bind,
                advertise: proxied.then(|| proxy.front(bind, inward)),
            }
        };

        let driver = seat(0, self.workers.iter().any(|w| w.proxied)).builder(self.driver);
        let members = self.workers.into_iter().zip(1..);
        let members = members.map(|(worker, index)| seat(index, worker.proxied).take(worker));
        let (agent, members) = tokio::join!(driver.join(), join_all(members));
        Group {
            agent: agent.expect("the driver joins"),
            members: members.into_iter().collect(),
            proxy,
        }
    }
}

/// The settings that place one member in its group.
struct Seat<'a> {
    store: &'a StoreServer,
    transport: Option<Transport>,
    device_maps: Option<&'a str>,
    size: u32,
    rank: Option<u32>,
    bind: SocketAddr,
    advertise: Option<SocketAddr>,
}

impl Seat<'_> {
    fn builder(&self, builder: AgentBuilder) -> AgentBuilder {
        let mut builder = builder
            .store_url(self.store.url())
            .world_size(self.size)
            .bind(self.bind);
        if let Some(transport) = self.transport {
            builder = builder.transports([transport]);
        }
        if let Some(maps) = self.device_maps {
            builder = builder.device_maps(maps.parse().expect("device maps"));
        }
        if let Some(rank) = self.rank {
            builder = builder.rank(rank);
        }
        if let Some(address) = self.advertise {
            builder = builder.advertise(address);
        }
        builder
    }

    fn variables(&self) -> [(String, Option<String>); 7] {
        [
            ("TENSOR_RPC_STORE", Some(self.store.url().to_string())),
            (
                "TENSOR_RPC_TRANSPORTS",
                self.transport.map(|t| t.to_string()),
            ),
            (
                "TENSOR_RPC_DEVICE_MAPS",
                self.device_maps.map(str::to_owned),
            ),
            ("WORLD_SIZE", Some(self.size.to_string())),
            ("RANK", self.rank.map(|rank| rank.to_string())),
            ("TENSOR_RPC_BIND", Some(self.bind.to_string())),
            (
                "TENSOR_RPC_ADVERTISE",
                self.advertise.map(|a| a.to_string()),
            ),
        ]
        .map(|(variable, value)| (variable.to_owned(), value))
    }

    async fn take(self, mut worker: Worker) -> (String, Member) {
        let name = worker.plan.name.clone();
        if self.transport == Some(Transport::Local) {
            assert!(worker.variables.is_empty(), "variables need a process");
            let agent = self.builder(Agent::builder(&name)).join().await;
            return (name, Member::Local(agent.expect("the worker joins")));
        }
        // The worker's own variables come later, so they win.
        worker.variables.splice(..0, self.variables());
        let process = worker.spawn();
        let address = process.joined().await.expect("the worker joins");
        (name, Member::Process(process, address))
    }
}

enum Member {
    Local(Agent),
    Process(Process, Option<SocketAddr>),
}

/// A group that has joined. It dereferences to the driver's agent, and dropping it ends the workers.
pub struct Group {
    /// The driver's agent.
    pub agent: Agent,
    /// The proxy in front of the [`proxied`](Worker::proxied) workers.
    pub proxy: Proxy,
    members: BTreeMap<String, Member>,
}

impl Group {
    /// A group of processes that choose their own links.
    pub fn builder() -> GroupBuilder {
        GroupBuilder {
            transport: None,
            driver: Agent::builder("driver"),
            workers: Vec::new(),
            ids: Ids::DriverFirst,
            device_maps: None,
        }
    }

    /// A group limited to one transport. On [`Transport::Local`] the workers are agents in the
    /// driver's process; on the others each is a process.
    pub fn on(transport: Transport) -> GroupBuilder {
        GroupBuilder {
            transport: Some(transport),
            ..Self::builder()
        }
    }

    /// The process of the worker `name`.
    pub fn process(&self, name: &str) -> &Process {
        match &self.members[name] {
            Member::Process(process, _) => process,
            Member::Local(_) => panic!("{name:?} has no process of its own"),
        }
    }

    /// The agent of the worker `name`, if it is in this process.
    pub fn local(&self, name: &str) -> Option<&Agent> {
        match &self.members[name] {
            Member::Process(..) => None,
            Member::Local(agent) => Some(agent),
        }
    }

    /// The TCP address that the worker `name` is bound to, behind any proxy.
    pub fn address_of(&self, name: &str) -> Option<SocketAddr> {
        match &self.members[name] {
            Member::Process(_, address) => *address,
            Member::Local(agent) => agent.address(),
        }
    }

    /// [`Process::call`] for a worker on any transport.
    pub fn call_from(
        &self,
        from: &str,
        to: &str,
        function: &str,
        text: &str,
    ) -> LocalBoxFuture<'_, Result<(), Failure>> {
        match &self.members[from] {
            Member::Process(process, _) => process.call(to, function, text).boxed_local(),
            Member::Local(agent) => call_with_text(agent, to, function, text)
                .map(|outcome| outcome.map_err(Failure::of))
                .boxed_local(),
        }
    }

    /// Shuts every member down gracefully, and panics if any reports a loss.
    pub async fn finish(&self) {
        let workers = self.members.values().map(async |member| match member {
            Member::Local(agent) => lost_in(agent.shutdown().await),
            Member::Process(process, _) => {
                process.begin_shutdown();
                process.left().await
            }
        });
        let (driver, workers) = tokio::join!(self.agent.shutdown(), join_all(workers));
        driver.expect("the driver shuts down");
        assert!(workers.concat().is_empty(), "lost: {workers:?}");
    }
}

impl Deref for Group {
    type Target = Agent;

    fn deref(&self) -> &Agent {
        &self.agent
    }
}
