//! Where the workers run: two hosts and a store if there can be hosts, and otherwise loopback.

use std::cell::Cell;
use std::fs;
use std::net::Ipv4Addr;
use std::path::PathBuf;

use rpc_core::Encryption;
use rpc_core::store::{Secret, StoreServer};
use rpc_testkit::{Host, Process, Worker, config_folder};

use crate::audit::Audit;
use crate::verdict::wrong;
use crate::{journal, traffic};

const ANY_LINK: &str = "shm,tcp,grpc";

/// A worker's place in the group, which passes from one life to the next.
#[derive(Clone, Copy)]
pub(crate) struct Role {
    pub(crate) name: &'static str,
    transports: &'static str,
    is_far: bool,
}

const fn role(name: &'static str, transports: &'static str, is_far: bool) -> Role {
    Role {
        name,
        transports,
        is_far,
    }
}

/// The workers that suffer no fault themselves, so that what the others' faults leave behind adds up.
pub(crate) const WITNESSES: [Role; 2] = [
    role("witness0", ANY_LINK, false),
    role("witness1", ANY_LINK, false),
];

pub(crate) const OTHERS: [Role; 7] = [
    role("near0", ANY_LINK, false),
    role("near1", ANY_LINK, false),
    role("near-tcp", "tcp,grpc", false),
    role("near-grpc", "grpc", false),
    role("far0", ANY_LINK, true),
    role("far1", ANY_LINK, true),
    role("far-tcp", "tcp,grpc", true),
];

pub(crate) struct Site {
    store: StoreServer,
    /// The store's host, and the one at the other end of the cable.
    hosts: Option<[Host; 2]>,
    lives: Cell<u32>,
}

/// Stands in for the folder of temporary files, and on the hosts for `/dev/shm`.
fn scratch() -> PathBuf {
    rpc_testkit::folder().join("scratch")
}

impl Site {
    pub(crate) async fn new() -> Self {
        fs::create_dir_all(scratch()).expect("a folder");
        let hosts = Host::can_be_made().then(|| ["", ""].map(Host::new));
        let store = if let Some([near, far]) = &hosts {
            near.connect(&["10.77.0.1/24"], far, &["10.77.0.2/24"]);
            let mount = format!("mount --no-mtab --bind {} /dev/shm", scratch().display());
            [near, far].iter().for_each(|host| host.run(&mount));
            near.store("10.77.0.1:29500", Encryption::Auto)
        } else {
            println!(
                "Namespaces need root and iproute2, so this uses loopback and SKIPS all cuts."
            );
            let secret = Secret::load().expect("the scenario's secret");
            let store = StoreServer::bind((Ipv4Addr::LOCALHOST, 0).into(), &secret).await;
            store.expect("a store")
        };
        let lives = Cell::new(0);
        Self {
            store,
            hosts,
            lives,
        }
    }

    pub(crate) fn far_host(&self) -> Option<&Host> {
        self.hosts.as_ref().map(|[_, far]| far)
    }

    /// How many workers have been started.
    pub(crate) fn lives(&self) -> u32 {
        self.lives.get()
    }

    /// Starts a worker, and gives the number of its life.
    pub(crate) fn spawn(&self, role: Role, heartbeat_timeout: &str) -> (u32, Process) {
        let worker = match &self.hosts {
            Some(hosts) => hosts[usize::from(role.is_far)].worker(role.name),
            None if role.is_far => Worker::named(role.name).set("TENSOR_RPC_ENCRYPTION", "always"),
            None => Worker::named(role.name),
        };
        let life = self.lives.replace(self.lives() + 1);
        // Each death would otherwise be a warning from every worker.
        let log_level = std::env::var("TENSOR_RPC_LOG").unwrap_or("off".to_owned());
        let worker = worker
            .set("TENSOR_RPC_LOG", log_level)
            .set(traffic::NUMBER, life)
            .set("TMPDIR", scratch().display())
            .set("TENSOR_RPC_STORE", self.store.url())
            .set("TENSOR_RPC_TRANSPORTS", role.transports)
            .set("TENSOR_RPC_HEARTBEAT_TIMEOUT", heartbeat_timeout);
        (life, worker.spawn())
    }

    /// Takes the site down once its workers are gone, and checks their journals and what they have left.
    pub(crate) fn close(self) -> Audit {
        let audit = Audit::of((0..self.lives()).flat_map(journal::read));
        drop(self);
        println!("{audit}");
        audit.breaches.iter().for_each(wrong);
        let links = ["local", "shm", "tcp", "tcp, encrypted", "grpc, encrypted"];
        audit.links.lacks(links).iter().for_each(wrong);
        for folder in [scratch(), config_folder()] {
            for file in fs::read_dir(folder).expect("a folder").flatten() {
                wrong(format_args!("a file is left: {:?}", file.file_name()));
            }
        }
        // The namespaces have no names, so they go with their last process.
        let driver = std::process::id() as i32;
        let processes = procfs::process::all_processes().expect("/proc").flatten();
        for process in processes.flat_map(|process| process.stat()) {
            if process.pgrp == driver && process.pid != driver {
                wrong(format_args!("a process is left: {}", process.comm));
            }
        }
        audit
    }
}
