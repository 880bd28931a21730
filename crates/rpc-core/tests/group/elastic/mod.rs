//! Elastic groups: workers that join, leave, die and come back at any time.

mod joining;
mod life;

use std::net::Ipv4Addr;
use std::time::Duration;

use rpc_core::store::{Secret, StoreServer};
use rpc_core::{Agent, AgentBuilder, Transport, WorkerEvent, WorkerEvents};
use rpc_testkit::{Process, Worker, within};

/// A store, and the settings of the workers that meet on it.
struct Venue(StoreServer, Transport);

impl Venue {
    async fn new(transport: Transport) -> Self {
        let (address, secret) = ((Ipv4Addr::LOCALHOST, 0).into(), Secret::load().unwrap());
        Self(
            StoreServer::bind(address, &secret).await.unwrap(),
            transport,
        )
    }

    fn builder(&self, name: &str) -> AgentBuilder {
        Agent::builder(name)
            .store_url(self.0.url())
            .transports([self.1])
    }

    async fn driver(&self) -> (Agent, WorkerEvents) {
        let driver = self.builder("driver").join().await.unwrap();
        let mut events = driver.events();
        expect(&mut events, "joined driver 0").await;
        (driver, events)
    }

    fn spawn(&self, worker: Worker) -> Process {
        let worker = worker.set("TENSOR_RPC_STORE", self.0.url());
        worker.set("TENSOR_RPC_TRANSPORTS", self.1).spawn()
    }

    async fn start(&self, worker: Worker) -> Process {
        let process = self.spawn(worker);
        process.joined().await.unwrap();
        process
    }
}

async fn expect(events: &mut WorkerEvents, expected: &str) {
    let (what, worker) = match within(Duration::from_secs(30), expected, events.next()).await {
        Some(WorkerEvent::Joined(worker)) => ("joined", worker),
        Some(WorkerEvent::Left(worker)) => ("left", worker),
        Some(WorkerEvent::Died(worker, _)) => ("died", worker),
        other => panic!("expected {expected:?}, got {other:?}"),
    };
    assert_eq!(
        format!("{what} {} {}", worker.name(), worker.id()),
        expected
    );
}

fn names(agent: &Agent) -> Vec<String> {
    agent
        .workers()
        .iter()
        .map(|worker| worker.name().to_owned())
        .collect()
}
