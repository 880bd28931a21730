//! Reaching an etcd cluster through whichever of its members answers.

use std::{
    error::Error,
    net::IpAddr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use etcd_client::{Client, ConnectOptions, KvClient, Txn, TxnResponse};
use futures::future::{FutureExt, select_ok};
use tokio::time;
use tonic::Code;

use crate::{StoreError, dial::dial, limits::MAX_BATCH_BYTES, url::host_and_port};

/// How long a member may be silent before the next is tried.
const SILENCE: Duration = Duration::from_secs(5);
/// How long a request is repeated while no member takes it, which covers an election.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// What a member says of a request that it has not run, and that another member or a later try may. The
/// status codes do not tell these from refusals for good, and some differ between versions.
const NOT_NOW: [&str; 4] = [
    "etcdserver: no leader",
    "etcdserver: too many requests",
    "etcdserver: rpc not supported for learner",
    "etcdserver: mvcc: required revision has been compacted",
];

pub(super) struct Members {
    pub(super) address: String,
    clients: Vec<Client>,
    current: AtomicUsize,
}

/// Whether the member is to blame, and not the request.
fn is_outage(error: &etcd_client::Error) -> bool {
    let etcd_client::Error::GRpcStatus(status) = error else {
        return true;
    };
    let codes = [Code::Unavailable, Code::Unknown, Code::Cancelled];
    codes.contains(&status.code()) || status.source().is_some() || never_ran(error)
}

/// Whether the request is known to have had no effect.
fn never_ran(error: &etcd_client::Error) -> bool {
    let etcd_client::Error::GRpcStatus(status) = error else {
        return false;
    };
    let mut causes = std::iter::successors(status.source(), |&cause| cause.source());
    NOT_NOW.contains(&status.message()) || causes.any(|cause| cause.is::<tonic::ConnectError>())
}

fn describe(error: &etcd_client::Error) -> String {
    match error {
        etcd_client::Error::GRpcStatus(status) => status.message().to_owned(),
        other => other.to_string(),
    }
}

pub(super) fn keys_of(client: &Client) -> KvClient {
    (client.kv_client()).max_decoding_message_size(MAX_BATCH_BYTES)
}

impl Members {
    /// Waits for one member to answer. Also gives our address that reached it.
    pub(super) async fn connect(
        members: &[(String, u16)],
        timeout: Duration,
    ) -> Result<(Self, IpAddr), StoreError> {
        let addresses = members
            .iter()
            .map(|(host, port)| host_and_port(host, *port));
        let addresses: Vec<_> = addresses.collect();
        let address = addresses.join(",");
        let unusable = |cause| StoreError::NotAStore {
            address: address.clone(),
            cause,
        };
        if members.is_empty() {
            return Err(unusable("no member of the etcd cluster is named".into()));
        }
        let options = ConnectOptions::new()
            .with_connect_timeout(SILENCE)
            // etcd hangs up on clients that ping more often than every five seconds.
            .with_keep_alive(2 * SILENCE, SILENCE)
            .with_keep_alive_while_idle(false)
            .with_require_leader(true);
        let mut clients = Vec::new();
        for member in &addresses {
            let client = Client::connect([format!("http://{member}")], Some(options.clone()));
            clients.push(client.await.map_err(|error| unusable(describe(&error)))?);
        }
        let attempts = members.iter().enumerate().map(|(index, (host, port))| {
            let (client, unusable) = (&clients[index], &unusable);
            let answered = dial(host, *port, timeout, move |stream| async move {
                match client.kv_client().get("tensor-rpc", None).await {
                    Ok(_) => Ok(stream.local_addr().ok().map(|ours| (index, ours.ip()))),
                    Err(error) if is_outage(&error) => Ok(None),
                    Err(error) => Err(unusable(describe(&error))),
                }
            });
            answered.boxed()
        });
        let (index, local_ip) = select_ok(attempts).await?.0;
        let current = AtomicUsize::new(index);
        let members = Self {
            address,
            clients,
            current,
        };
        Ok((members, local_ip))
    }

    /// Runs `request` on one member after another. Unless it is `repeatable`, a failure that leaves
    /// its effect unknown is final, though later requests go to the next member.
    pub(super) async fn ask<T, F: Future<Output = Result<T, etcd_client::Error>>>(
        &self,
        repeatable: bool,
        request: impl Fn(Client) -> F,
    ) -> Result<T, StoreError> {
        let mut first_failure = None;
        loop {
            let index = self.current.load(Relaxed);
            let error = match request(self.clients[index].clone()).await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            let (address, cause) = (self.address.clone(), describe(&error));
            if !is_outage(&error) {
                let refusal = format!("etcd at {address} refused a request: {cause}");
                return Err(StoreError::Other(refusal.into()));
            }
            let next = (index + 1) % self.clients.len();
            let _ = self.current.compare_exchange(index, next, Relaxed, Relaxed);
            let failing = first_failure.get_or_insert_with(time::Instant::now);
            if failing.elapsed() > PATIENCE || !(repeatable || never_ran(&error)) {
                return Err(StoreError::Disconnected { address, cause });
            }
            time::sleep(RETRY_PAUSE).await;
        }
    }

    pub(super) async fn write(&self, txn: Txn) -> Result<TxnResponse, StoreError> {
        self.ask(false, |client| {
            let txn = txn.clone();
            async move { keys_of(&client).txn(txn).await }
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_is_repeated_only_if_its_member_turned_it_away() {
        let verdict = |code, text: &str| {
            let status = tonic::Status::new(code, format!("etcdserver: {text}"));
            let error = etcd_client::Error::GRpcStatus(status);
            (is_outage(&error), never_ran(&error))
        };
        let (repeated, unknown, refused) = ((true, true), (true, false), (false, false));
        for (code, text, expected) in [
            (Code::ResourceExhausted, "too many requests", repeated),
            (
                Code::FailedPrecondition,
                "rpc not supported for learner",
                repeated,
            ),
            (Code::Unavailable, "request timed out", unknown),
            (
                Code::ResourceExhausted,
                "mvcc: database space exceeded",
                refused,
            ),
        ] {
            assert_eq!(verdict(code, text), expected, "{text}");
        }
    }
}
