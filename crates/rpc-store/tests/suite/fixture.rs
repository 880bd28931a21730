//! Servers, claims and waits that the tests share.

use std::{net::SocketAddr, process::Command, time::Duration};

use futures::future::join_all;
use proptest::test_runner::{Config, RngSeed};
use rpc_store::{
    Claim, Encryption, GrpcStore, Roster, RosterError, Secret, Store, StoreError, StoreServer,
    Trust, nonce,
};
use socket2::{Domain, Socket, Type};

/// Longer than any test should take.
pub(crate) const LONG: Duration = Duration::from_secs(60);
pub(crate) const SHORT: Duration = Duration::from_millis(50);

pub(crate) type Joined = Result<Roster, RosterError>;

pub(crate) fn secret() -> Secret {
    Secret::new("the tests' secret").unwrap()
}

pub(crate) fn trust(encryption: Encryption) -> Trust {
    let secret = secret();
    Trust { secret, encryption }
}

pub(crate) fn any_port() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

/// Holds a port that refuses connections, and that a server can still bind.
pub(crate) fn reserve_port() -> (Socket, u16) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&any_port().into()).unwrap();
    let port = socket.local_addr().unwrap().as_socket().unwrap().port();
    (socket, port)
}

pub(crate) async fn serve() -> StoreServer {
    StoreServer::bind(any_port(), &secret()).await.unwrap()
}

pub(crate) async fn connect(server: &StoreServer) -> GrpcStore {
    let port = server.local_addr().port();
    let connected = GrpcStore::connect("127.0.0.1", port, &secret(), LONG).await;
    connected.unwrap()
}

/// Fails the test unless `work` ends well before the timeouts that the tests give.
pub(crate) async fn promptly<T>(work: impl Future<Output = T>) -> T {
    let ended = tokio::time::timeout(Duration::from_secs(8), work).await;
    ended.expect("it should not have waited")
}

pub(crate) async fn until(mut condition: impl AsyncFnMut() -> bool) {
    promptly(async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    })
    .await;
}

pub(crate) fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    }
}

/// A process that runs one test of this binary.
pub(crate) fn rerun(test: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", test, "--nocapture"]);
    command
}

pub(crate) fn claim(name: &str, id: Option<u32>, world_size: u32) -> Claim {
    Claim {
        name: name.into(),
        id,
        world_size,
        incarnation: nonce(),
        contact: format!("address of {name}").into(),
    }
}

/// A full group's claims, without ids.
pub(crate) fn group(size: u32) -> Vec<Claim> {
    let worker = |n| claim(&format!("w{n}"), None, size);
    (0..size).map(worker).collect()
}

pub(crate) async fn join(store: &dyn Store, claim: Claim) -> Joined {
    Roster::join(store, &secret(), claim, LONG).await
}

pub(crate) async fn join_together(store: &dyn Store, claims: &[Claim]) -> Vec<Joined> {
    promptly(join_all(claims.iter().map(|c| join(store, c.clone())))).await
}

/// Checks that exactly these claims make one group, and returns the first worker's view of it.
pub(crate) fn assert_formed(claims: &[Claim], results: Vec<Joined>) -> Roster {
    let rosters: Vec<Roster> = results.into_iter().map(Result::unwrap).collect();
    assert_eq!(rosters.len(), claims.len());
    for (claim, roster) in claims.iter().zip(&rosters) {
        assert_eq!(roster.run, rosters[0].run);
        assert_eq!(roster.members, rosters[0].members);
        assert_eq!(roster.members.len(), claims.len());
        let me = &roster.members[roster.own_id as usize];
        assert_eq!(me.id, roster.own_id);
        assert_eq!(me.id, claim.id.unwrap_or(me.id));
        assert_eq!((&me.name, &me.contact), (&claim.name, &claim.contact));
        assert_eq!(me.incarnation, claim.incarnation);
    }
    rosters[0].clone()
}

pub(crate) async fn form(store: &dyn Store, claims: &[Claim]) -> Roster {
    assert_formed(claims, join_together(store, claims).await)
}

#[track_caller]
pub(crate) fn assert_mentions(error: &impl ToString, words: &[&str]) {
    let text = error.to_string();
    for word in words {
        assert!(text.contains(word), "{word:?} is not in: {text}");
    }
}

/// Drops `server` under `client`, whose blocked and later operations must then fail at once.
pub(crate) async fn assert_loss_is_prompt(server: StoreServer, client: impl Store) {
    let address = server.local_addr().to_string();
    let ending = async move {
        until(async || server.store().num_waiters() == 1).await;
        drop(server);
    };
    let (blocked, ()) = promptly(async { tokio::join!(client.get("k"), ending) }).await;
    let later = promptly(client.queue_pop("q", true)).await;
    for error in [blocked.unwrap_err(), later.unwrap_err()] {
        assert!(matches!(error, StoreError::Disconnected { .. }));
        assert_mentions(&error, &[&address]);
    }
}
