//! Operations on several workers at once.

use std::collections::BTreeMap;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{MaybeDone, maybe_done};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::gathering::{Absence, Rounds, Verdict, gather};
use super::state;
use crate::call::{Call, CallContext, Hub, Origin, Reply};
use crate::error::{CallError, CallErrorKind, GroupError};
use crate::id::{Seat, ToWorker, WorkerInfo, WorkerKey};
use crate::wire::Sealed;

/// How much longer than a round's timeout its members wait for their leader to name who is missing.
const LEADERS_GRACE: Duration = Duration::from_secs(2);

/// Some workers, from [`Agent::everyone`](crate::Agent::everyone) or [`Agent::group`](crate::Agent::group).
///
/// Barriers and gatherings are *rounds*, which the member with the lowest id leads. Each worker counts
/// its rounds with one set of members, so all must start them in the same order.
#[derive(Clone)]
pub struct Group {
    hub: Arc<Hub>,
    parent: Option<CallContext>,
    /// By id.
    members: Arc<[WorkerInfo]>,
    seats: Arc<[Seat]>,
    /// Whether other workers may see other members, and so could end a round with only some of them.
    is_snapshot: bool,
    timeout: Option<Duration>,
}

impl Group {
    pub(crate) fn of_all(origin: Origin<'_>) -> Self {
        Self::new(origin, origin.hub.members(), origin.hub.is_elastic())
    }

    pub(crate) fn of(
        origin: Origin<'_>,
        workers: impl IntoIterator<Item: ToWorker>,
    ) -> Result<Self, GroupError> {
        let (hub, mut members) = (origin.hub, Vec::new());
        for worker in workers {
            let key = worker.to_worker();
            let found = hub
                .seat_of(key)
                .and_then(|seat| Some((seat, hub.worker(WorkerKey::Seat(seat))?.clone())));
            members.push(found.ok_or_else(|| GroupError::UnknownWorker(key.to_string()))?);
        }
        members.sort_by_key(|(seat, info)| (info.id(), *seat));
        members.dedup();
        Ok(Self::new(origin, members, false))
    }

    fn new(origin: Origin<'_>, members: Vec<(Seat, WorkerInfo)>, is_snapshot: bool) -> Self {
        let (seats, members): (Vec<_>, Vec<_>) = members.into_iter().unzip();
        Self {
            hub: origin.hub.clone(),
            parent: origin.parent.cloned(),
            members: members.into(),
            seats: seats.into(),
            is_snapshot,
            timeout: None,
        }
    }

    /// Its workers, by id.
    pub fn members(&self) -> &[WorkerInfo] {
        &self.members
    }

    /// Gives each operation this long, in place of the agent's `call_timeout`.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Waits for live members however long they take.
    #[must_use]
    pub fn no_timeout(self) -> Self {
        self.timeout(Duration::MAX)
    }

    fn origin(&self) -> Origin<'_> {
        let (hub, parent) = (&self.hub, self.parent.as_ref());
        Origin { hub, parent }
    }

    /// Sends each member the call that `make` builds for it. This worker need not be a member.
    pub fn call<T: DeserializeOwned>(
        &self,
        mut make: impl FnMut(&WorkerInfo) -> Call<T>,
    ) -> Replies<T> {
        let send = |(member, &seat): (&WorkerInfo, &Seat)| {
            let mut call = make(member);
            call.options.timeout = call.options.timeout.or(self.timeout);
            maybe_done(self.origin().call(WorkerKey::Seat(seat), call))
        };
        Replies {
            replies: self.members.iter().zip(&*self.seats).map(send).collect(),
            ended: 0,
        }
    }

    /// Starts a round that ends once every member has started it.
    pub fn barrier(&self) -> Gathering<()> {
        self.start(None::<&()>, |_, _| Ok(()))
    }

    /// Starts a round that gives every member the `value` of each, by name.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        value: T,
    ) -> Gathering<BTreeMap<String, T>> {
        self.start(Some(&value), |members, values| {
            let open = |(member, value): (&WorkerInfo, &Sealed)| match value.clone().open() {
                Ok(value) => Ok((member.name().to_owned(), value)),
                Err(cause) => Err(CallErrorKind::BadReply(cause)
                    .ran(true)
                    .of_call(member.name(), "all_gather")),
            };
            members.iter().zip(values).map(open).collect()
        })
    }

    /// A barrier has no value.
    fn start<R>(&self, value: Option<&impl Serialize>, read: Read<R>) -> Gathering<R> {
        let (own, members) = (self.hub.info(), self.members.clone());
        let send = || {
            if self.is_snapshot {
                return Err(GroupError::Elastic);
            }
            let leader = members
                .first()
                .filter(|_| self.seats.contains(&self.hub.own_seat()));
            let leader = leader.ok_or_else(|| GroupError::NotAMember(own.clone()))?;
            let failed = |kind: CallErrorKind| {
                GroupError::Calls(vec![kind.not_run().of_call(leader.name(), "all_gather")])
            };
            if self.hub.is_inherited() {
                return Err(failed(CallErrorKind::Forked));
            }
            let number = state::<Rounds>(&self.hub).next_number(&self.seats);
            // After the count, or this worker would be a round behind the others for good.
            let (round, value) = ((number, value.is_none()), Sealed::new(&value));
            let value = value.map_err(|failure| failed(failure.0.kind))?;
            let timeout = self.timeout.unwrap_or(self.hub.call_timeout());
            let call = gather(
                self.seats.to_vec(),
                round,
                (timeout != Duration::MAX).then_some(timeout),
                value,
            );
            let call = call.timeout(timeout.saturating_add(LEADERS_GRACE));
            Ok(self
                .origin()
                .call_patiently(WorkerKey::Seat(self.seats[0]), call))
        };
        Gathering {
            reply: send(),
            members,
            read,
        }
    }
}

type Read<R> = fn(&[WorkerInfo], &[Sealed]) -> Result<R, CallError>;

/// A round that this worker has started. Await it, or [`wait`](Self::wait) for it.
///
/// If it is dropped, the other members may or may not count this worker as having come.
#[must_use = "dropping it gives up the round"]
pub struct Gathering<R> {
    reply: Result<Reply<Verdict>, GroupError>,
    members: Arc<[WorkerInfo]>,
    read: Read<R>,
}

impl<R> Gathering<R> {
    /// Blocks this thread until the round has ended. It needs no async runtime.
    pub fn wait(self) -> Result<R, GroupError> {
        conclude(self.reply?.wait(), &self.members, self.read)
    }
}

impl<R> Future for Gathering<R> {
    type Output = Result<R, GroupError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let verdict = ready!(
            self.reply
                .as_mut()
                .map_err(|error| error.clone())?
                .poll_unpin(cx)
        );
        Poll::Ready(conclude(verdict, &self.members, self.read))
    }
}

fn conclude<R>(
    verdict: Result<Verdict, CallError>,
    members: &[WorkerInfo],
    read: Read<R>,
) -> Result<R, GroupError> {
    use CallErrorKind::{PeerDead, PeerLeft, TimedOut};
    let mut absences = match verdict {
        Ok(Ok(values)) => {
            return read(members, &values).map_err(|error| GroupError::Calls(vec![error]));
        }
        Ok(Err(absences)) => absences,
        Err(error) if matches!(error.kind(), PeerDead(_) | PeerLeft | TimedOut) => {
            vec![Absence(
                0,
                format!("it leads the round, and {}", error.kind()),
            )]
        }
        Err(error) => return Err(GroupError::Calls(vec![error])),
    };
    absences.sort();
    let named = |Absence(place, cause)| Some((members.get(place)?.clone(), cause));
    let (workers, causes) = absences.into_iter().filter_map(named).unzip();
    Err(GroupError::Missing { workers, causes })
}

/// The results of calls to all members of a [`Group`], by id. It ends once all calls have, and fails
/// with the errors of all that failed. To keep the other results too, iterate over it instead.
#[must_use = "dropping it cancels the calls"]
pub struct Replies<T: DeserializeOwned> {
    replies: Vec<MaybeDone<Reply<T>>>,
    /// How many of the first have ended.
    ended: usize,
}

impl<T: DeserializeOwned> Unpin for Replies<T> {}

impl<T: DeserializeOwned> Replies<T> {
    /// Blocks this thread until all calls have ended. It needs no async runtime.
    pub fn wait(self) -> Result<Vec<T>, GroupError> {
        all_or_errors(self.into_iter().map(Reply::wait))
    }
}

impl<T: DeserializeOwned> IntoIterator for Replies<T> {
    type Item = Reply<T>;
    type IntoIter = std::vec::IntoIter<Reply<T>>;

    /// # Panics
    /// If it has been polled.
    fn into_iter(self) -> Self::IntoIter {
        let unpolled = |reply| match reply {
            MaybeDone::Future(reply) => reply,
            _ => panic!("these replies have been polled"),
        };
        self.replies
            .into_iter()
            .map(unpolled)
            .collect::<Vec<_>>()
            .into_iter()
    }
}

impl<T: DeserializeOwned> Future for Replies<T> {
    type Output = Result<Vec<T>, GroupError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { replies, ended } = self.get_mut();
        while let Some(reply) = replies.get_mut(*ended) {
            ready!(reply.poll_unpin(cx));
            *ended += 1;
        }
        let results = replies
            .iter_mut()
            .filter_map(|reply| Pin::new(reply).take_output());
        Poll::Ready(all_or_errors(results))
    }
}

fn all_or_errors<T>(
    results: impl Iterator<Item = Result<T, CallError>>,
) -> Result<Vec<T>, GroupError> {
    let mut errors = Vec::new();
    let values = results.filter_map(|result| result.map_err(|error| errors.push(error)).ok());
    let values = values.collect();
    if errors.is_empty() {
        Ok(values)
    } else {
        Err(GroupError::Calls(errors))
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Group").field(&self.members).finish()
    }
}

impl<R> fmt::Debug for Gathering<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gathering").field(&self.members).finish()
    }
}

impl<T: DeserializeOwned> fmt::Debug for Replies<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Replies({})", self.replies.len())
    }
}
