//! Where a call is made from, and the values that it is aimed at or makes.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::context::{self, Served};
use super::hub::Hub;
use super::outgoing::{Aim, WhenFull};
use super::refs::{Encoder, Hold, Value};
use super::slot::Slot;
use super::{Call, CallContext, Reply};
use crate::device::Device;
use crate::error::{CallErrorKind, Cause, Failure};
use crate::id::WorkerKey;

/// An agent, and the call that its calls are nested in. With none, that is the one whose handler this
/// thread is running.
#[derive(Clone, Copy)]
pub(crate) struct Origin<'a> {
    pub(crate) hub: &'a Arc<Hub>,
    pub(crate) parent: Option<&'a CallContext>,
}

/// A call that makes a value. It keeps that value's first reference until it has ended.
pub(super) struct Making {
    hold: Arc<Hold>,
    function: Cow<'static, str>,
    is_bound: bool,
}

impl Making {
    pub(super) fn fail(&self, failure: Failure) {
        let Cause { kind, may_have_run } = *failure.0;
        if self.is_bound && may_have_run && kind == CallErrorKind::TimedOut {
            return self.hold.is_late.store(true, Relaxed);
        }
        let why = kind.in_making(&self.function, self.hold.owner().name());
        self.hold.hub.give_up_making(&self.hold, why);
    }
}

impl Origin<'_> {
    #[inline]
    pub(super) fn with_parent<T>(self, act: impl FnOnce(Option<&Served>) -> T) -> T {
        context::with_current(|current| act(self.parent.map(|parent| &*parent.0).or(current)))
    }

    #[inline]
    pub(crate) fn call<T>(self, to: WorkerKey<'_>, call: Call<T>) -> Reply<T> {
        self.send(to, call, Aim::default())
    }

    /// As [`Self::call`], however full the queue is.
    pub(crate) fn call_patiently<T>(self, to: WorkerKey<'_>, call: Call<T>) -> Reply<T> {
        let when_full = WhenFull::Wait;
        self.send(
            to,
            call,
            Aim {
                when_full,
                ..Aim::default()
            },
        )
    }

    /// Calls a function whose result stays on `to`. A name may end in a slash and a device.
    pub(crate) fn remote<T>(self, to: WorkerKey<'_>, mut call: Call<T>) -> Arc<Hold> {
        let WorkerKey::Name(name) = to else {
            return self.make(to, call, None);
        };
        let (name, device) = name.split_once('/').unwrap_or((name, "cpu"));
        match device.parse::<Device>() {
            Ok(Device::CPU) => {}
            Ok(device) => call.options.metadata.set_placement(device),
            Err(error) => call.arguments = Err(CallErrorKind::Device(error.to_string()).not_run()),
        }
        self.make(WorkerKey::Name(name.trim()), call, None)
    }

    fn make<T>(
        self,
        to: WorkerKey<'_>,
        mut call: Call<T>,
        target: Option<&Arc<Hold>>,
    ) -> Arc<Hold> {
        let Some(peer) = self.hub.peer(to) else {
            // It is a value all the same, so that its failure reaches every reader.
            let why = CallErrorKind::UnknownWorker.in_making(&call.function, &to.to_string());
            return self.own(Err(why));
        };
        let hold = Hold::new(self.hub, peer.seat);
        let making = || Making {
            hold: hold.clone(),
            function: call.function.clone(),
            is_bound: call.options.is_bound,
        };
        let aim = Aim {
            target,
            makes: Some(hold.key),
            when_full: WhenFull::Fail,
        };
        let (to, slot) = (
            WorkerKey::Seat(hold.owner),
            Slot::Making(Box::new(making())),
        );
        let started = self.with_parent(|parent| {
            let options = &mut call.options;
            (self.hub).start_call(
                to,
                (&call.function, call.arguments),
                options,
                parent,
                aim,
                slot,
            )
        });
        if let Err(why) = started {
            let (hold, function, is_bound) = (hold.clone(), call.function, call.options.is_bound);
            Making {
                hold,
                function,
                is_bound,
            }
            .fail(why.not_run());
        }
        hold
    }

    /// A reference to a value that is here already.
    pub(crate) fn wrap<T: Send + Sync + 'static>(self, value: T, encoder: Encoder) -> Arc<Hold> {
        let device = self.with_parent(|parent| parent?.placement());
        self.own(Ok(Value::new(self.hub, value, encoder, device)))
    }

    fn own(self, outcome: Result<Value, CallErrorKind>) -> Arc<Hold> {
        let (hub, own) = (self.hub, self.hub.own_seat);
        let hold = Hold::new(hub, own);
        if hub.is_inherited() {
            // Its reaper's lock may be held for ever.
            std::mem::forget(outcome);
        } else if let Some(cell) = hub.cell(hold.key, own) {
            cell.finish(outcome);
        }
        hold
    }
}

impl Hold {
    fn origin(&self) -> Origin<'_> {
        let (hub, parent) = (&self.hub, None);
        Origin { hub, parent }
    }

    /// Calls a method of the value.
    #[inline]
    pub(crate) fn call<T>(self: &Arc<Self>, call: Call<T>) -> Reply<T> {
        let target = Some(self);
        (self.origin()).send(
            WorkerKey::Seat(self.owner),
            call,
            Aim {
                target,
                ..Aim::default()
            },
        )
    }

    /// Calls a method of the value, whose result stays beside it.
    pub(crate) fn remote<T>(self: &Arc<Self>, call: Call<T>) -> Arc<Self> {
        self.origin()
            .make(WorkerKey::Seat(self.owner), call, Some(self))
    }
}
