//! Where a group meets: its store, and the group's own part of that.

use std::net::Ipv4Addr;
use std::sync::Arc;

use rpc_store::{OpenStore, PrefixStore, Rendezvous, Secret, Store, StoreError, Trust};

use crate::settings::Settings;

pub(super) struct Venue {
    /// The store, if it was passed as a value.
    given: Option<Arc<dyn Store>>,
    rendezvous: Rendezvous,
    trust: Trust,
    group: Option<String>,
}

impl Venue {
    pub(super) fn new(settings: &Settings, secret: &Secret, given: Option<Arc<dyn Store>>) -> Self {
        Self {
            given,
            rendezvous: Rendezvous {
                url: settings.store_url.clone(),
                master_addr: Some(settings.master_addr.clone()),
                master_port: settings.master_port,
                rank: settings.rank,
                launcher_hosts: settings.launcher_hosts_store,
                timeout: settings.join_timeout,
            },
            trust: Trust {
                secret: secret.clone(),
                encryption: settings.encryption,
            },
            group: Some(settings.group.trim().to_lowercase()).filter(|name| !name.is_empty()),
        }
    }

    /// The host at which the store is sought.
    pub(super) fn host(&self) -> Option<String> {
        let host = self.rendezvous.host().filter(|_| self.given.is_none());
        host.map(str::to_owned)
    }

    pub(super) fn is_named(&self) -> bool {
        self.group.is_some()
    }

    pub(super) async fn open(&self) -> Result<OpenStore, StoreError> {
        let open = match self.given.clone() {
            Some(store) => OpenStore {
                store,
                server: None,
                local_ip: Ipv4Addr::LOCALHOST.into(),
            },
            None => self.rendezvous.open(&self.trust).await?,
        };
        Ok(self.narrow(open))
    }

    /// As [`Self::open`], without hosting the store or counting as a worker.
    pub(super) async fn look(&self) -> Result<OpenStore, StoreError> {
        Ok(self.narrow(self.rendezvous.look(&self.trust).await?))
    }

    fn narrow(&self, mut open: OpenStore) -> OpenStore {
        if let Some(name) = &self.group {
            open.store = Arc::new(PrefixStore::new(format!("group/{name}"), open.store));
        }
        open
    }

    /// How to connect again, unless the store was passed as a value.
    pub(super) fn way_back(mut self) -> Option<Self> {
        // Any rank but 0, which would host a new store.
        self.rendezvous.rank = Some(1);
        self.given.is_none().then_some(self)
    }
}
