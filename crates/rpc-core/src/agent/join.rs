//! Joining a group: open the store, listen, meet the others on the roster, and start serving.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use rpc_store::{Claim, OpenStore, Rendezvous, Roster, Secret, Store, Trust};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::life::{Duties, Life};
use super::runtime::OwnRuntime;
use super::{Agent, AgentBuilder, Inner, devices};
use crate::call::{self, Hub, Parts, States};
use crate::clock::Moment;
use crate::device::Wishes;
use crate::error::JoinError;
use crate::id::{WorkerId, WorkerInfo};
use crate::link::{Carrier, Endpoint, Listeners, Route};
use crate::rref;
use crate::settings::Settings;

/// A builder's contents, checked.
struct Applicant {
    name: String,
    world_size: u32,
    settings: Settings,
    secret: Secret,
    store: Option<Arc<dyn Store>>,
    states: States,
    carriers: Vec<Arc<dyn Carrier>>,
    user_runtime: Handle,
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
    } = builder;
    rref::add_states(&mut states);
    call::check_functions()?;
    rpc_store::check_name(&name)?;
    let settings = overrides.resolve(std::env::var_os)?;
    let world_size = settings.world_size.ok_or_else(|| JoinError::Setting {
        name: "WORLD_SIZE",
        problem: "is not set: set it to the number of workers, or call world_size()".to_owned(),
    })?;
    let secret = secret.map_or_else(Secret::load, Ok)?;

    // Everything of ours runs on a runtime of our own, so that user code cannot hold it up.
    let mut runtimes = vec![OwnRuntime::new("rpc-link").map_err(JoinError::System)?];
    if user_runtime.is_none() {
        runtimes.push(OwnRuntime::new("rpc-task").map_err(JoinError::System)?);
    }
    let user_runtime = user_runtime.unwrap_or_else(|| runtimes[1].handle());
    let applicant = Applicant {
        name,
        world_size,
        settings,
        secret,
        store,
        states,
        carriers,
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

impl Applicant {
    async fn join(self) -> Result<(Duties, Option<std::net::SocketAddr>), JoinError> {
        let deadline = Moment::now() + self.settings.join_timeout;
        let (
            OpenStore {
                store,
                server,
                local_ip,
            },
            store_host,
        ) = self.open_store().await?;
        let met = async {
            let settings = &self.settings;
            let route = Route {
                local_ip,
                store_host,
            };
            let mut listeners = Listeners::bind(settings, route, &self.carriers).await?;
            let wishes = Wishes::new(&settings.devices, &settings.device_maps);
            listeners.contact.devices = rmp_serde::to_vec(&wishes).expect("names can be encoded");
            // In whole milliseconds, since an error prints it.
            let time_left = || {
                let left = deadline.since(Moment::now());
                Duration::from_millis(left.as_nanos().div_ceil(1_000_000) as u64)
            };
            let claim = Claim {
                name: self.name.clone(),
                id: self.settings.rank,
                world_size: self.world_size,
                incarnation: listeners.incarnation,
                contact: prost::Message::encode_to_vec(&listeners.contact),
            };
            let roster = Roster::join(&*store, &self.secret, claim, time_left()).await?;
            let endpoint = Endpoint::new(
                settings.clone(),
                listeners.reach.clone(),
                self.secret.clone(),
                roster.clone(),
            );
            let endpoint = endpoint.map_err(JoinError::System)?;
            let agreed =
                devices::agree(&roster, &endpoint, store.clone(), &self.secret, time_left());
            let assignments = agreed.await?;
            Ok((roster, listeners, endpoint, assignments))
        };
        let (roster, listeners, endpoint, assignments) = match met.await {
            Ok(met) => met,
            Err(error) => {
                if let Some(server) = server {
                    // It waits for the others to read why.
                    server.close().await;
                }
                return Err(error);
            }
        };

        let mut doorman = JoinSet::new();
        if roster.own_id == 0 && server.is_none() {
            let (roster, secret) = (roster.clone(), self.secret.clone());
            doorman.spawn(async move {
                let error = roster.refuse_latecomers(&*store, &secret).await;
                tracing::debug!(%error, "the store is gone; calls go on without it");
            });
        }
        let workers = roster
            .members
            .iter()
            .map(|member| WorkerInfo::new(WorkerId(member.id), &member.name));
        let (workers, own_id) = (workers.zip(assignments).collect(), WorkerId(roster.own_id));
        let Self {
            settings,
            states,
            user_runtime,
            ..
        } = self;
        let address = listeners.address;
        let (mut listening, visitors) = listeners.serve(&endpoint);
        let (note_sender, notes) = mpsc::unbounded_channel();
        let parts = Parts {
            settings,
            workers,
            own_id,
            group: u128::from_le_bytes(roster.run) as u64,
            endpoint,
            states,
            user_runtime,
            notes: note_sender,
        };
        let hub = Hub::start(parts).map_err(JoinError::System)?;
        listening.spawn(hub.clone().receive_visitors(visitors));
        Ok((
            Duties {
                hub,
                notes,
                listening,
                doorman,
                server,
            },
            address,
        ))
    }

    /// Also gives the host at which the store was sought.
    async fn open_store(&self) -> Result<(OpenStore, Option<String>), JoinError> {
        if let Some(store) = self.store.clone() {
            return Ok((
                OpenStore {
                    store,
                    server: None,
                    local_ip: Ipv4Addr::LOCALHOST.into(),
                },
                None,
            ));
        }
        let settings = &self.settings;
        let rendezvous = Rendezvous {
            url: settings.store_url.clone(),
            master_addr: Some(settings.master_addr.clone()),
            master_port: settings.master_port,
            rank: settings.rank,
            launcher_hosts: settings.launcher_hosts_store,
            timeout: settings.join_timeout,
        };
        let trust = Trust {
            secret: self.secret.clone(),
            encryption: settings.encryption,
        };
        let host = rendezvous.host().map(str::to_owned);
        Ok((rendezvous.open(trust).await?, host))
    }
}
