//! Joining a group: open the store, listen, meet the others on the roster, and start serving.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rpc_store::{Claim, Member, OpenStore, Roster, Secret, Store};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tracing::Span;

use super::elastic::{Arrived, CONTEST, Membership};
use super::life::{Duties, Life};
use super::runtime::OwnRuntime;
use super::venue::Venue;
use super::{Agent, AgentBuilder, Inner, Introduction};
use crate::call::{self, Hub, Parts, States};
use crate::clock::Moment;
use crate::device::{self, Assignment, Device, Wishes};
use crate::error::JoinError;
use crate::id::{Seat, WorkerId, WorkerInfo};
use crate::link::{Carrier, Contact, Endpoint, Listeners, Route};
use crate::settings::Settings;
use crate::{observe, rref};

/// A builder's contents, checked.
pub(super) struct Applicant {
    pub(super) name: String,
    deadline: Moment,
    pub(super) settings: Settings,
    pub(super) secret: Secret,
    pub(super) store: Option<Arc<dyn Store>>,
    states: States,
    carriers: Vec<Arc<dyn Carrier>>,
    introduction: Introduction,
    span: Span,
    user_runtime: Handle,
}

/// The group as this worker found it.
pub(super) struct Seating {
    /// Its members are by seat, and `own_id` is this worker's.
    pub(super) roster: Roster,
    pub(super) assignments: Vec<Assignment>,
    pub(super) doorman: JoinSet<()>,
    pub(super) elastic: Option<Arrived>,
}

pub(super) async fn join(
    builder: AgentBuilder,
    user_runtime: Option<Handle>,
) -> Result<Agent, JoinError> {
    let AgentBuilder {
        name,
        overrides,
        store,
        secret,
        mut states,
        carriers,
        introduction,
    } = builder;
    rref::add_states(&mut states);
    call::check_functions()?;
    rpc_store::check_name(&name)?;
    let settings = overrides.resolve(std::env::var_os)?;
    let secret = secret.map_or_else(Secret::load, Ok)?;
    observe::log_if_asked()?;
    settings
        .trace_folder()
        .map_or(Ok(()), observe::check_folder)?;
    let span = observe::worker_span(&name);

    // Everything of ours runs on a runtime of our own, so that user code cannot hold it up.
    let mut runtimes = vec![OwnRuntime::new("rpc-link", &span).map_err(JoinError::System)?];
    if user_runtime.is_none() {
        runtimes.push(OwnRuntime::new("rpc-task", &span).map_err(JoinError::System)?);
    }
    let user_runtime = user_runtime.unwrap_or_else(|| runtimes[1].handle());
    let applicant = Applicant {
        name,
        deadline: Moment::now() + settings.join_timeout,
        settings,
        secret,
        store,
        states,
        carriers,
        introduction,
        span,
        user_runtime,
    };
    let own = runtimes[0].handle();
    let joined = own.spawn(applicant.join()).await;
    let (duties, address) =
        joined.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))?;
    let hub = duties.hub.clone();
    Ok(Agent(Arc::new(Inner {
        hub,
        address,
        life: Life::start(duties, &own, runtimes),
    })))
}

pub(super) fn info_of(member: &Member) -> WorkerInfo {
    WorkerInfo::new(WorkerId(member.id), &member.name)
}

pub(super) fn wishes_of(member: &Member) -> Wishes {
    Contact::of(member).wishes()
}

/// What is wrong with the first of them that cannot be used, if any.
pub(super) async fn open_devices(devices: BTreeSet<Device>) -> Option<String> {
    if devices.is_empty() {
        return None;
    }
    let problem = |device| Some(format!("{device}: {}", device::open(device).err()?));
    let problem = tokio::task::spawn_blocking(move || devices.into_iter().find_map(problem));
    (problem.await).unwrap_or_else(|panic| Some(panic.to_string()))
}

impl Applicant {
    /// In whole milliseconds, since an error prints it.
    pub(super) fn time_left(&self) -> Duration {
        let left = self.deadline.since(Moment::now());
        Duration::from_millis(left.as_nanos().div_ceil(1_000_000) as u64)
    }

    pub(super) fn wishes(&self) -> Wishes {
        Wishes::new(&self.settings.devices, &self.settings.device_maps)
    }

    async fn join(self) -> Result<(Duties, Option<SocketAddr>), JoinError> {
        let venue = Venue::new(&self.settings, &self.secret, self.store.clone());
        let OpenStore {
            store,
            server,
            local_ip,
        } = venue.open().await?;
        let route = Route {
            local_ip,
            store_host: venue.host(),
        };
        match self.meet(store, venue, route, server.is_some()).await {
            Ok((mut duties, address)) => {
                duties.server = server;
                Ok((duties, address))
            }
            Err(error) => {
                if let Some(server) = server {
                    // It waits for the others to read why.
                    server.close().await;
                }
                Err(error)
            }
        }
    }

    async fn meet(
        self,
        store: Arc<dyn Store>,
        venue: Venue,
        route: Route,
        is_host: bool,
    ) -> Result<(Duties, Option<SocketAddr>), JoinError> {
        if let Some((key, ours)) = &self.introduction.agreement {
            let theirs = store.compare_set(key, b"", ours.as_bytes()).await?;
            if theirs != ours.as_bytes() {
                return Err(JoinError::Disagreement { key: key.clone() });
            }
        }
        let mut listeners =
            Listeners::bind(&self.settings, &self.secret, route, &self.carriers).await?;
        listeners.contact.language = self.introduction.language.clone();
        let claim = Claim {
            name: self.name.clone(),
            id: self.settings.rank,
            world_size: self.settings.world_size.unwrap_or_default(),
            incarnation: listeners.incarnation,
            contact: listeners.contact.encode_with(&self.wishes()),
        };
        let (time_left, timeout) = (self.time_left(), self.settings.join_timeout);
        let silent = |_| JoinError::SilentStore { timeout };
        let seating = match self.settings.world_size {
            // A hosted store turns latecomers away by itself, but only those of the unnamed group.
            Some(_) => {
                self.meet_all(store, claim, is_host && !venue.is_named())
                    .await?
            }
            None => {
                if is_host {
                    tracing::warn!(
                        "WORLD_SIZE is not set, so the group is elastic, and its store ends with this worker"
                    );
                }
                let seated = self.take_a_seat(store, claim, &listeners.contact);
                tokio::time::timeout(time_left, seated)
                    .await
                    .map_err(silent)??
            }
        };
        let time_left = self.time_left();
        // A rival that is frozen or cut off counts as dead by then.
        let patience = time_left.min(self.settings.heartbeat_timeout);
        let way_back = venue.way_back().filter(|_| !is_host);
        let (address, mut duties) = (listeners.address, self.serve(seating, listeners)?);
        if let Some(membership) = &mut duties.membership {
            membership.way_back = way_back;
            let admitted = tokio::time::timeout(time_left + patience + 3 * CONTEST, async {
                membership.call_the_roll(time_left).await?;
                membership.be_admitted(patience).await
            });
            admitted.await.map_err(silent)??;
        }
        Ok((duties, address))
    }

    fn serve(self, seating: Seating, listeners: Listeners) -> Result<Duties, JoinError> {
        let Seating {
            roster,
            assignments,
            doorman,
            elastic,
        } = seating;
        let workers = roster
            .members
            .iter()
            .map(info_of)
            .zip(assignments)
            .collect();
        let (own_seat, group) = (Seat(roster.own_id), u128::from_le_bytes(roster.run) as u64);
        let (reach, is_elastic) = (listeners.reach.clone(), elastic.is_some());
        let endpoint = Endpoint::new(
            self.settings.clone(),
            reach,
            self.secret,
            roster,
            is_elastic,
        );
        let (mut listening, visitors) = listeners.serve(&endpoint);
        let (note_sender, notes) = mpsc::unbounded_channel();
        let parts = Parts {
            settings: self.settings,
            workers,
            own_seat,
            group,
            is_elastic,
            endpoint: endpoint.clone(),
            states: self.states,
            span: self.span,
            user_runtime: self.user_runtime,
            notes: note_sender,
        };
        let hub = Hub::start(parts).map_err(JoinError::System)?;
        let membership = elastic.map(|arrived| Membership::new(arrived, hub.clone(), endpoint));
        listening.spawn(hub.clone().receive_visitors(visitors));
        Ok(Duties {
            hub,
            notes,
            listening,
            doorman,
            server: None,
            membership,
        })
    }
}
