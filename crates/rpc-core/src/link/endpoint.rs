//! What a worker knows of how to reach the others.

use std::collections::BTreeMap;
use std::sync::Arc;

use rpc_store::{Member, Roster, Secret};
use tokio::runtime::Handle;
use tokio::sync::Notify;

use super::carrier::Carrier;
use super::handshake::{Credentials, Offer};
use super::lanes::Setup;
use super::route::Route;
use super::{Ends, local};
use crate::device::Wishes;
use crate::error::JoinError;
use crate::id::{Seat, Transport};
use crate::settings::Settings;

/// What a worker publishes in the roster.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Contact {
    /// Whether it listens on the Unix socket that is named after its incarnation.
    #[prost(bool, tag = "1")]
    pub(super) shared_memory: bool,
    /// Where it listens for the other kinds of link, by their names.
    #[prost(btree_map = "string, string", tag = "2")]
    pub(super) addresses: BTreeMap<String, String>,
    #[prost(uint64, tag = "3")]
    pub(crate) max_message_size: u64,
    #[prost(uint64, tag = "4")]
    pub(super) shared_memory_size: u64,
    /// Its device list and maps, as MessagePack.
    #[prost(bytes, tag = "5")]
    pub(super) devices: Vec<u8>,
    /// That of its binding, if it has one.
    #[prost(string, tag = "6")]
    pub(crate) language: String,
}

impl Contact {
    /// One that cannot be read offers no link.
    pub(crate) fn of(member: &Member) -> Self {
        prost::Message::decode(&member.contact[..]).unwrap_or_default()
    }

    pub(crate) fn wishes(&self) -> Wishes {
        rmp_serde::from_slice(&self.devices).unwrap_or_default()
    }

    pub(crate) fn encode_with(&self, wishes: &Wishes) -> Vec<u8> {
        let devices = rmp_serde::to_vec(wishes).expect("names can be encoded");
        prost::Message::encode_to_vec(&Self {
            devices,
            ..self.clone()
        })
    }
}

/// The ways in which a worker can dial.
#[derive(Clone)]
pub(crate) struct Reach {
    pub(super) route: Route,
    /// Best first.
    pub(super) transports: Vec<Transport>,
    pub(super) carriers: Vec<(Transport, Arc<dyn Carrier>)>,
}

impl Reach {
    pub(super) fn new(
        settings: &Settings,
        route: Route,
        custom: &[Arc<dyn Carrier>],
    ) -> Result<Self, JoinError> {
        let mut carriers: Vec<(Transport, _)> = Vec::new();
        for carrier in custom {
            let (name, transport) = (carrier.name(), Transport::Custom(carrier.name()));
            if name.parse::<Transport>().is_ok() || carriers.iter().any(|it| it.0 == transport) {
                return Err(JoinError::Setting {
                    name: "a carrier",
                    problem: format!("cannot be named {name:?}: another link has that name"),
                });
            }
            carriers.push((transport, carrier.clone()));
        }
        let transports = Transport::in_order(carriers.iter().map(|&(transport, _)| transport))
            .filter(|&it| matches!(it, Transport::Custom(_)) || settings.transports.contains(it));
        Ok(Self {
            route,
            transports: transports.collect(),
            carriers,
        })
    }
}

/// A worker's means to open links, once it knows its group.
pub(crate) struct Endpoint {
    pub(super) credentials: Credentials,
    /// By seat.
    contacts: boxcar::Vec<Contact>,
    pub(super) settings: Settings,
    pub(super) reach: Reach,
    pub(super) runtime: Handle,
}

impl Endpoint {
    /// Call it on the agent's own runtime.
    pub(crate) fn new(
        settings: Settings,
        reach: Reach,
        secret: Secret,
        roster: Roster,
        is_elastic: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            contacts: roster.members.iter().map(Contact::of).collect(),
            credentials: Credentials {
                secret,
                run: roster.run,
                own: Seat(roster.own_id),
                members: roster.members.into_iter().collect(),
                grown: is_elastic.then(Notify::new),
            },
            settings,
            reach,
            runtime: Handle::current(),
        })
    }

    /// Gives the next seat of an elastic group to `member`.
    pub(crate) fn add(&self, member: Member) {
        self.contacts.push(Contact::of(&member));
        self.credentials.members.push(member);
        self.credentials
            .grown
            .iter()
            .for_each(Notify::notify_waiters);
    }

    /// Whether this worker listens where another did, which therefore no longer does.
    pub(crate) fn has_taken_the_port_of(&self, other: Seat) -> bool {
        let tcp = |seat| {
            self.contact(seat)
                .addresses
                .get(&Transport::Tcp.to_string())
        };
        tcp(other).is_some() && tcp(other) == tcp(self.credentials.own)
    }

    pub(crate) fn contact(&self, worker: Seat) -> &Contact {
        &self.contacts[worker.index()]
    }

    pub(crate) fn loopback() -> Ends {
        local::loopback()
    }

    /// For a link on which the other side opens the lanes.
    pub(super) fn setup(&self) -> Setup {
        let max_message_size = self.settings.max_message_size;
        Setup {
            runtime: self.runtime.clone(),
            max_message_size,
            dials: Vec::new(),
        }
    }

    /// The better transports that the dialler tried, and why each failed.
    pub(crate) fn fallbacks(&self, offer: &Offer) -> Vec<(Transport, String)> {
        let custom = self.reach.carriers.iter().map(|&(transport, _)| transport);
        let custom = custom.filter(|transport| matches!(transport, Transport::Custom(_)));
        let reason = |it: Transport| Some((it, offer.skipped.get(&it.to_string())?.clone()));
        Transport::in_order(custom).filter_map(reason).collect()
    }
}
