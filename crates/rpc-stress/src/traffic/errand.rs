//! The things that a worker does of its own accord, each drawn at random.

use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use rpc_core::{Agent, Call};
use rpc_testkit::KIB;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::functions::{deposit, entrust, relay, trade};
use super::label::{LARGEST, Label};
use super::life::{Excuse, Held, LIFE};
use crate::journal::{CallId, Entry};

/// Enough calls at once for the library to batch them.
const BURST: usize = 40;

pub(super) struct Errand {
    pub(super) agent: Agent,
    pub(super) random: Rng,
}

/// How a call is waited for.
#[derive(Clone, Copy)]
enum Manner {
    Patient,
    Detached,
    Timed(Duration),
    DroppedAfter(Duration),
}

impl Errand {
    pub(super) async fn any(mut self) {
        let held = LIFE.held(self.random.usize(..));
        match (self.random.u8(..100), held) {
            (0..2, _) => self.burst().await,
            (2..25, _) => self.relay().await,
            (25..35, _) => self.deposit().await,
            (35..45, Some(held)) => self.entrust(held).await,
            (45..50, Some(held)) => held.read().await,
            (50..55, Some(held)) => held.renew().await,
            _ => {
                let labels = [(); 2].map(|()| Label::random(&mut self.random));
                let (to, manner) = (self.anyone(), self.manner());
                self.trade(&to, labels, manner).await;
            }
        }
    }

    /// Sends one large tensor and fetches another, so that a fault can come in the middle of both.
    pub(super) async fn surge(mut self) {
        let [small, large] = [0, LARGEST].map(|len| Label::of_len(len, &mut self.random));
        let (first, second) = (self.anyone(), self.anyone());
        tokio::join!(
            self.trade(&first, [large, small], Manner::Patient),
            self.trade(&second, [small, large], Manner::Patient),
        );
    }

    /// This worker is among the candidates.
    fn anyone(&mut self) -> String {
        let worker = self.random.choice(self.agent.workers());
        worker.as_ref().unwrap_or(self.agent.info()).name().into()
    }

    fn manner(&mut self) -> Manner {
        let soon = Duration::from_micros(1 << self.random.u8(6..15));
        match self.random.u8(..20) {
            0 => Manner::Detached,
            1 => Manner::Timed(soon),
            2 => Manner::DroppedAfter(soon),
            _ => Manner::Patient,
        }
    }

    async fn call<T: DeserializeOwned>(
        &self,
        to: &str,
        bytes: usize,
        manner: Manner,
        call: impl FnOnce(CallId) -> Call<T>,
    ) -> Option<T> {
        let send = |id| {
            let call = match manner {
                Manner::Detached => call(id).detached(),
                Manner::Timed(limit) => call(id).timeout(limit),
                Manner::Patient | Manner::DroppedAfter(_) => call(id).no_timeout(),
            };
            self.agent.call(to, call)
        };
        let result = match manner {
            Manner::Timed(_) => LIFE.track(bytes, Excuse::Deadline, send).await,
            Manner::Patient | Manner::Detached => LIFE.track(bytes, Excuse::None, send).await,
            Manner::DroppedAfter(limit) => {
                let tracked = LIFE.track(bytes, Excuse::None, send);
                timeout(limit, tracked).await.ok().flatten()
            }
        };
        if let (Some(_), Some(link)) = (&result, self.agent.link(to)) {
            let secrecy = if link.encrypted { ", encrypted" } else { "" };
            let kind = format!("{}{secrecy}", link.transport);
            LIFE.journal.write(&Entry::Crossed(kind));
        }
        result
    }

    async fn trade(&self, to: &str, [label, wanted]: [Label; 2], manner: Manner) {
        let call = |id| trade(id, label, label.tensor(), wanted);
        if let Some(x) = self.call(to, label.len, manner, call).await {
            LIFE.keep(wanted, x, "a result");
        }
    }

    async fn burst(mut self) {
        let to = self.anyone();
        let mut small = |()| Label::of_len(self.random.usize(..4 * KIB), &mut self.random);
        let labels: [_; BURST] = std::array::from_fn(|_| [(); 2].map(&mut small));
        join_all(labels.map(|labels| self.trade(&to, labels, Manner::Patient))).await;
    }

    async fn relay(mut self) {
        let (to, manner) = (self.anyone(), self.manner());
        let path = (0..self.random.u8(..4)).map(|_| self.anyone()).collect();
        let label = Label::random(&mut self.random);
        let call = |id| relay(id, label, label.tensor(), path);
        if let Some(Some(x)) = self.call(&to, label.len, manner, call).await {
            LIFE.keep(label, x, "a relayed result");
        }
    }

    async fn deposit(mut self) {
        let (to, label) = (self.anyone(), Label::random(&mut self.random));
        let make = |id| {
            let call = deposit(id, label, label.tensor()).no_timeout();
            let vault = self.agent.remote(&to, call);
            // Before it is made, so that other errands use it and pass it on meanwhile.
            LIFE.hold(Held {
                vault: vault.clone(),
                label,
                is_first_hand: true,
            });
            vault.with().no_timeout().made()
        };
        LIFE.track(label.len, Excuse::Making, make).await;
    }

    async fn entrust(mut self, held: Held) {
        let to = self.anyone();
        let call = |id| entrust(id, held.label, held.vault);
        self.call(&to, 0, Manner::Patient, call).await;
    }
}
