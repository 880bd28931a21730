//! Finding running groups and asking their workers how they are, without joining.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use futures_util::future::OptionFuture;
use futures_util::{StreamExt, stream};
use rpc_store::{Member, Secret, StoreError, StoreUrl, Survey};
use thiserror::Error;
use tokio::time::timeout;

use super::venue::Venue;
use crate::error::JoinError;
use crate::link::{DialError, Directory, Inquiry, Route, workers_on_this_host};
use crate::settings::{Overrides, Settings};
use crate::status::{Liveness, Statement, Status, WorkerStatus};

/// How long a store or a worker has to answer.
const PATIENCE: Duration = Duration::from_secs(3);
/// How many workers are asked at once. Each takes a descriptor.
const AT_ONCE: usize = 128;

/// Why no group was found.
#[derive(Debug, Error)]
#[non_exhaustive]
pub enum StatusError {
    /// The store cannot be read.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The store has taken the connection, and then did not answer.
    #[error("the store did not answer within {PATIENCE:?}; the worker that hosts it may be frozen")]
    SilentStore,
    /// The store has workers, and they have another secret.
    #[error("the workers of that store have a different secret: set TENSOR_RPC_SECRET to theirs")]
    WrongSecret,
    /// A group was named, or `env://`, and no variable says where its store is.
    #[error("no store is known: name the group's, or set MASTER_ADDR and MASTER_PORT")]
    NoStore,
    /// The store has no workers.
    #[error("that store has no group; if the group has a name, give that too")]
    EmptyStore,
    /// No store was named, and this host has no worker that can be found without one.
    #[error(
        "no worker on this host has this secret and takes links by shared memory: set \
         TENSOR_RPC_SECRET to the group's, or name its store. A group that is still forming shows only there"
    )]
    NoneHere,
    /// No store was named, and this host's workers do not answer.
    #[error(
        "this host's workers do not answer, and may be frozen: name their store to see the others"
    )]
    SilentHere,
    /// This host's sockets cannot be listed.
    #[error("cannot list this host's sockets: {0}")]
    System(#[from] io::Error),
}

/// Looks at running groups. It needs their secret, and is no worker: it takes no name, id or link.
///
/// It reads the variables that a worker would. Its futures need a tokio runtime.
#[derive(Debug)]
pub struct Onlooker {
    settings: Settings,
    secret: Secret,
    /// Whether these were given, and do not only stand in variables.
    has_store: bool,
    has_name: bool,
}

impl Onlooker {
    /// With no `store` it looks among this host's workers, and then on the store of the variables.
    /// `group` is the name of a group that has one.
    pub fn new(store: Option<StoreUrl>, group: Option<String>) -> Result<Self, JoinError> {
        let (has_store, has_name) = (store.is_some(), group.is_some());
        let overrides = Overrides {
            store_url: store,
            group,
            join_timeout: Some(PATIENCE),
            ..Overrides::default()
        };
        Ok(Self {
            settings: overrides.resolve(std::env::var_os)?,
            secret: Secret::load()?,
            has_store,
            has_name,
        })
    }

    /// Asks every worker that it finds. One that does not answer within 3 s counts as silent.
    pub async fn look(&self) -> Result<Status, StatusError> {
        // Only its store knows a group by its name.
        if self.has_store || self.has_name || self.knows_store() && !self.settings.group.is_empty()
        {
            return self
                .look_at_store()
                .await
                .unwrap_or(Err(StatusError::NoStore));
        }
        let (here, mut status) = (workers_on_this_host(&self.secret)?, Status::default());
        let has_workers = !here.is_empty();
        for directory in self.directories_of(here).await {
            status.groups.push(self.ask_all(directory).await);
        }
        match () {
            () if !status.groups.is_empty() => Ok(status),
            () if self.knows_store() => self.ask_store().await,
            () if has_workers => Err(StatusError::SilentHere),
            () => Err(StatusError::NoneHere),
        }
    }

    /// As [`Self::look`], only on the store. `None` if nothing names one.
    pub async fn look_at_store(&self) -> Option<Result<Status, StatusError>> {
        OptionFuture::from(self.knows_store().then(|| self.ask_store())).await
    }

    fn knows_store(&self) -> bool {
        self.settings.store_url != StoreUrl::Env || !self.settings.master_addr.is_empty()
    }

    async fn ask_store(&self) -> Result<Status, StatusError> {
        let (survey, route) = self.survey().await?;
        let mut status = Status {
            groups: Vec::new(),
            forming: survey.forming.map(|attendance| attendance.to_string()),
        };
        for members in survey.groups {
            let directory = self.complete(members, route.clone()).await;
            status.groups.push(self.ask_all(directory).await);
        }
        match status.groups.is_empty() && status.forming.is_none() {
            true if survey.is_foreign => Err(StatusError::WrongSecret),
            true => Err(StatusError::EmptyStore),
            false => Ok(status),
        }
    }

    fn inquiry(&self, wants_directory: bool) -> Inquiry<'_> {
        Inquiry {
            secret: &self.secret,
            encryption: self.settings.encryption,
            wants_directory,
        }
    }

    async fn survey(&self) -> Result<(Survey, Route), StatusError> {
        let venue = Venue::new(&self.settings, &self.secret, None);
        let open = venue.look().await?;
        let survey = timeout(PATIENCE, Survey::of(open.store, &self.secret)).await;
        let route = Route {
            local_ip: open.local_ip,
            store_host: venue.host(),
        };
        Ok((survey.map_err(|_| StatusError::SilentStore)??, route))
    }

    /// One for each group that has any of these workers of this host.
    async fn directories_of(&self, workers: Vec<[u8; 16]>) -> Vec<Directory> {
        let ask = |worker| timeout(PATIENCE, self.inquiry(true).nearby::<Statement>(worker));
        let mut unplaced = BTreeSet::from_iter(workers.iter().copied());
        let (mut answers, mut directories) = (
            stream::iter(workers).map(ask).buffer_unordered(16),
            Vec::new(),
        );
        while !unplaced.is_empty()
            && let Some(answer) = answers.next().await
        {
            if let Ok(Ok(Statement {
                directory: Some(directory),
                ..
            })) = answer
            {
                let before = unplaced.len();
                for member in &directory.members {
                    unplaced.remove(&member.incarnation);
                }
                directories.extend((unplaced.len() < before).then_some(directory));
            }
        }
        // So that several groups keep their order from one look to the next.
        directories.sort_by_key(|it| it.members.first().map(|member| member.incarnation));
        directories
    }

    /// The store lists only the living of an elastic group. Its members know of the dead too.
    async fn complete(&self, members: Vec<Member>, route: Route) -> Directory {
        let ask = |member| timeout(PATIENCE, self.inquiry(true).of::<Statement>(member, &route));
        let answers = stream::iter(members.iter().take(4))
            .map(ask)
            .buffer_unordered(4);
        let mut directories = answers
            .filter_map(|answer| std::future::ready(answer.ok().and_then(|it| it.ok()?.directory)));
        let theirs = directories.next().await;
        drop(directories);
        let members = theirs.map_or(members, |directory| directory.members);
        Directory { route, members }
    }

    async fn ask_all(&self, Directory { route, members }: Directory) -> Vec<WorkerStatus> {
        let asked = stream::iter(&members).map(|member| self.ask(member, &route));
        let mut workers: Vec<_> = asked.buffer_unordered(AT_ONCE).collect().await;
        workers.sort_by_key(|worker| worker.id);
        workers
    }

    async fn ask(&self, member: &Member, route: &Route) -> WorkerStatus {
        let answer = timeout(PATIENCE, self.inquiry(false).of(member, route)).await;
        let silent = |reason| Liveness::Silent { reason };
        let liveness = match answer {
            Ok(Ok(Statement { report, .. })) => Liveness::Alive(Box::new(report)),
            Ok(Err(DialError::Absent(_))) => Liveness::Gone {
                reason: "nothing listens where it did".to_owned(),
            },
            Ok(Err(DialError::Interrupted(reason) | DialError::Unusable(reason))) => silent(reason),
            Ok(Err(DialError::Crossed | DialError::Shunned)) => unreachable!("no link was offered"),
            Err(_) => silent(format!("no answer within {PATIENCE:?}")),
        };
        WorkerStatus {
            name: member.name.clone(),
            id: member.id,
            liveness,
        }
    }
}
