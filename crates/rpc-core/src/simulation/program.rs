//! What workers do, in their programs and their handlers alike: calls of every kind, and references.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::Host;
use super::journal::{self, Serving};
use super::world::{below, millis, now, one_in, one_of, tell};
use crate::call::{Hub, Origin};
use crate::id::{Seat, WorkerKey};
use crate::{Call, CallContext, RRef, Reply, Tensor, function, object};

/// The arguments of every call.
#[derive(Serialize, Deserialize)]
struct Errand {
    number: usize,
    /// Whether its handler waits until it is cancelled.
    stalls: bool,
    load: Load,
}

/// What travels, either way.
#[derive(Serialize, Deserialize)]
struct Load {
    /// Its first byte is that of the call's number.
    tensor: Tensor,
    reference: Option<(usize, RRef<Value>)>,
}

/// It has its number in the journal.
struct Value(usize);

impl Drop for Value {
    fn drop(&mut self) {
        tell(format_args!("value {} is freed", self.0));
        journal::with(|journal| journal.values[self.0].freed = Some(now()));
    }
}

#[object]
impl Value {
    async fn touch(&mut self, cx: CallContext, errand: Errand) -> Load {
        let target = journal::with(|journal| journal.calls[errand.number].target);
        assert_eq!(target, Some(self.0), "a method has reached another value");
        Actor::serve(&cx, errand, false).await
    }
}

#[function(name = "simulation.work")]
async fn work(cx: CallContext, errand: Errand) -> Load {
    Actor::serve(&cx, errand, true).await
}

#[function(name = "simulation.make")]
async fn make(cx: CallContext, value: usize, errand: Errand) -> Value {
    Actor::serve(&cx, errand, false).await;
    Value(value)
}

/// The references that a worker keeps. `None` once it takes no more.
pub(super) struct Pocket(Mutex<Option<Vec<Held>>>);

impl Pocket {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Some(Vec::new())))
    }

    pub(super) fn close(hub: &Hub) {
        let held = Self::of(hub).0.lock().take();
        drop(held);
    }

    fn of(hub: &Hub) -> &Self {
        hub.state().expect("every worker has one")
    }
}

struct Held {
    holder: Host,
    value: usize,
    rref: RRef<Value>,
}

impl Drop for Held {
    fn drop(&mut self) {
        journal::with(|journal| {
            journal.values[self.value]
                .holders
                .insert(self.holder, now())
        });
    }
}

/// How a caller deals with its call.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Manner {
    Waits,
    TimesOut(Duration),
    Drops(Duration),
    Detaches(Duration),
    SendsDetached,
}

/// A worker's program, or one of its handlers.
#[derive(Clone)]
pub(super) struct Actor {
    hub: Arc<Hub>,
    host: Host,
    serves: Option<usize>,
}

impl Actor {
    pub(super) fn new(hub: &Arc<Hub>, serves: Option<usize>) -> Self {
        let (hub, host) = (hub.clone(), Host::of(hub));
        Self { hub, host, serves }
    }

    async fn serve(cx: &CallContext, errand: Errand, may_nest: bool) -> Load {
        let (number, serving) = (errand.number, Serving::begin(errand.number));
        let actor = Self::new(cx.origin().hub, Some(number));
        let callee = journal::with(|journal| journal.calls[number].callee);
        assert_eq!(callee, actor.host, "call {number} has gone astray");
        actor.unload(number, errand.load);
        if one_in(2) {
            let most = one_of(&[10, 300]);
            actor.host.pause(millis(0..most)).await;
        }
        let nested = if may_nest { one_of(&[0, 0, 1, 2]) } else { 0 };
        join_all((0..nested).map(|_| actor.act())).await;
        if errand.stalls {
            std::future::pending::<()>().await;
        }
        serving.end();
        actor.load(number)
    }

    /// Does something at once, and gives what is left to wait for.
    pub(super) fn act(&self) -> BoxFuture<'static, ()> {
        let origin = Origin {
            hub: &self.hub,
            parent: None,
        };
        let seat = self.some_member();
        let to = WorkerKey::Seat(seat);
        match below(10) {
            0 | 1 => {
                let (owner, manner) = (Host::at(&self.hub, seat), Manner::Waits);
                let value = journal::with(|journal| journal.add_value(owner));
                let errand = self.errand(owner, None, manner);
                tell(format_args!("call {} makes value {value}", errand.number));
                self.keep(value, RRef::new(origin.remote(to, make(value, errand))));
                async {}.boxed()
            }
            2..5 if let Some((value, rref)) = self.some_reference() => {
                let owner = journal::with(|journal| journal.values[value].owner);
                let touch = |errand| Call::by_name("Value.touch", (errand,));
                self.call(owner, Some(value), touch, |call| rref.call(call))
            }
            _ => self.call(Host::at(&self.hub, seat), None, work, |call| {
                origin.call(to, call)
            }),
        }
    }

    fn call(
        &self,
        callee: Host,
        target: Option<usize>,
        build: impl FnOnce(Errand) -> Call<Load>,
        send: impl FnOnce(Call<Load>) -> Reply<Load>,
    ) -> BoxFuture<'static, ()> {
        let most = one_of(&[20, 400]);
        let manner = match (below(10), millis(1..most)) {
            (0, time) => Manner::TimesOut(time),
            (1, time) => Manner::Drops(time),
            (2, time) => Manner::Detaches(time),
            (3, _) => Manner::SendsDetached,
            _ => Manner::Waits,
        };
        let errand = self.errand(callee, target, manner);
        let (actor, number, call) = (self.clone(), errand.number, build(errand));
        // With no deadline, a deadlock cannot pass for a timeout.
        let mut reply = send(match manner {
            Manner::TimesOut(time) => call.timeout(time),
            Manner::SendsDetached => call.detached(),
            _ => call.no_timeout(),
        });
        let patience = match manner {
            Manner::Drops(time) | Manner::Detaches(time) => time,
            Manner::SendsDetached if one_in(2) => Duration::ZERO,
            _ => Duration::MAX,
        };
        async move {
            match timeout(patience, &mut reply).await {
                Ok(outcome) => {
                    let outcome = outcome.map(|load| actor.unload(number, load));
                    tell(format_args!("call {number} ends: {outcome:?}"));
                    journal::with(|journal| journal.calls[number].ended = Some((now(), outcome)));
                }
                Err(_) if matches!(manner, Manner::Detaches(_)) => reply.detach(),
                Err(_) => tell(format_args!("call {number} is dropped")),
            }
        }
        .boxed()
    }

    fn errand(&self, callee: Host, target: Option<usize>, manner: Manner) -> Errand {
        let number = journal::with(|journal| journal.calls.len());
        let call = journal::Call {
            number,
            caller: self.host,
            callee,
            parent: self.serves,
            target,
            sent: now(),
            timeout: match manner {
                Manner::TimesOut(time) => Some(time),
                _ => None,
            },
            is_detached: manner == Manner::SendsDetached,
            ended: None,
            served: None,
        };
        journal::with(|journal| journal.calls.push(call));
        let stalls = matches!(manner, Manner::TimesOut(_) | Manner::Drops(_)) && one_in(2);
        let (host, parent, load) = (self.host, self.serves, self.load(number));
        tell(format_args!(
            "call {number} from {host:?} to {callee:?}: {manner:?}, in {parent:?}, on {target:?}, \
             with {:?}, stalls {stalls}",
            load.reference.as_ref().map(|(value, _)| value),
        ));
        Errand {
            number,
            stalls,
            load,
        }
    }

    /// The sizes are those of a frame, an attachment and the next class of credit.
    fn load(&self, number: usize) -> Load {
        let mut bytes = vec![0u8; one_of(&[1, 1, 1, 1, 20_000, 70_000])];
        let len = bytes.len();
        bytes[0] = number as u8;
        Load {
            tensor: Tensor::from_vec(bytes, &[len]).expect("the shape fits"),
            reference: self.some_reference().filter(|_| one_in(2)),
        }
    }

    fn unload(&self, number: usize, load: Load) {
        let bytes = load.tensor.as_bytes().expect("it is contiguous");
        assert_eq!(bytes[0], number as u8, "call {number} has another's tensor");
        if let Some((value, rref)) = load.reference {
            self.keep(value, rref);
        }
    }

    fn some_member(&self) -> Seat {
        let seats = self.hub.members().into_iter().map(|(seat, _)| seat);
        one_of(&seats.chain([self.hub.own_seat()]).collect::<Vec<_>>())
    }

    fn keep(&self, value: usize, rref: RRef<Value>) {
        let holder = self.host;
        let held = Held {
            holder,
            value,
            rref,
        };
        if let Some(pocket) = &mut *Pocket::of(&self.hub).0.lock() {
            pocket.push(held);
        }
    }

    fn some_reference(&self) -> Option<(usize, RRef<Value>)> {
        let mut pocket = Pocket::of(&self.hub).0.lock();
        let pocket = pocket.as_mut().filter(|pocket| !pocket.is_empty())?;
        let index = below(pocket.len());
        let reference = (pocket[index].value, pocket[index].rref.clone());
        // So the one in transit is often the last.
        if one_in(2) {
            pocket.swap_remove(index);
        }
        Some(reference)
    }
}
