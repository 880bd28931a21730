//! The driver's handle on one life of a busy worker.

use std::time::Duration;

use futures::future::join_all;
use rpc_testkit::{Failure, Process, event, within};
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use crate::site::{Role, Site};
use crate::traffic;

/// How long joining, or freeing values, may take before it counts as hung.
const HANG: Duration = Duration::from_secs(60);

pub(crate) struct Member {
    pub(crate) name: &'static str,
    pub(crate) process: Process,
    life: u32,
    /// How often its traffic has been started.
    spells: usize,
}

impl Member {
    pub(crate) async fn join(
        site: &Site,
        role: Role,
        heartbeat_timeout: &str,
    ) -> Result<Self, Failure> {
        let (name, (life, process)) = (role.name, site.spawn(role, heartbeat_timeout));
        within(HANG, &format!("{name} to join"), process.joined()).await?;
        Ok(Self {
            name,
            process,
            life,
            spells: 0,
        })
    }

    /// `None` if its agent has stopped, as it does when the group has declared it dead.
    pub(crate) async fn ask<T: DeserializeOwned>(&self, function: &str) -> Option<T> {
        self.unless_stopped(self.process.ask(function, ()).await)
    }

    fn unless_stopped<T>(&self, answer: Result<T, Failure>) -> Option<T> {
        let has_stopped = |failure: &Failure| failure.variant.contains("ShutDown");
        let fail = |failure: &Failure| assert!(has_stopped(failure), "{}: {failure:?}", self.name);
        answer.inspect_err(fail).ok()
    }

    /// Starts its traffic. False if its agent has stopped.
    pub(crate) async fn begin(&mut self, seed: u64, rate: u32) -> bool {
        let answer = self.process.ask::<()>("begin", (seed, rate)).await;
        let has_begun = self.unless_stopped(answer).is_some();
        self.spells += usize::from(has_begun);
        has_begun
    }

    /// Ends its traffic, and waits for each of its calls.
    async fn rest(&self) {
        self.ask::<()>("rest").await;
        self.quiet().await;
    }

    /// Waits for its traffic to end, which takes an order or the agent's stop.
    pub(crate) async fn quiet(&self) {
        event::seen_times(&traffic::quiet(self.life), self.spells).await;
    }

    /// Shuts it down gracefully, unless its agent has stopped.
    pub(crate) async fn leave(&self) {
        if self.ask::<()>("leave").await.is_some() {
            event::seen(&traffic::left(self.life)).await;
        }
        self.quiet().await;
    }
}

/// Brings all traffic to an end, and checks that no call and no value is left.
pub(crate) async fn calm<'a>(members: impl Iterator<Item = &'a Member> + Clone) {
    join_all(members.clone().map(Member::rest)).await;
    // All let go each time: a call that outlives its caller can still bring one a reference.
    let freed = async {
        let owned = || join_all(members.clone().map(|member| member.ask::<usize>("let_go")));
        while owned().await.into_iter().flatten().sum::<usize>() > 0 {
            sleep(Duration::from_millis(20)).await;
        }
    };
    within(HANG, "every value to be freed", freed).await;
}
