//! Reaching a store: trying again while it may yet come up, and failing at once when it cannot.

use std::{net::SocketAddr, time::Duration};

use tokio::{
    net::{TcpStream, lookup_host},
    time,
};

use super::BANNER;
use crate::{Challenge, CloseOnFork, HandshakeError, Secret, StoreError, net, url::host_and_port};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// After this, one silent address gives way to the name's next.
const ATTEMPT_LIMIT: Duration = Duration::from_secs(10);

type Stream = CloseOnFork<TcpStream>;

struct Dialler<'a> {
    host: &'a str,
    port: u16,
    secret: &'a Secret,
    /// What to blame if time runs out now.
    cause: String,
}

/// An authenticated connection to the store.
pub(super) async fn dial(
    host: &str,
    port: u16,
    secret: &Secret,
    timeout: Duration,
) -> Result<Stream, StoreError> {
    let mut dialler = Dialler {
        host,
        port,
        secret,
        cause: "nothing answered".into(),
    };
    let dialled = time::timeout(timeout, dialler.keep_trying()).await;
    dialled.unwrap_or_else(|_| {
        Err(StoreError::Unreachable {
            address: host_and_port(host, port),
            timeout,
            cause: dialler.cause,
        })
    })
}

impl Dialler<'_> {
    async fn keep_trying(&mut self) -> Result<Stream, StoreError> {
        let mut pause = FIRST_PAUSE;
        loop {
            match lookup_host((self.host, self.port)).await {
                Ok(addresses) => {
                    if let Some(stream) = self.try_each(addresses.collect()).await? {
                        return Ok(stream);
                    }
                }
                // A scheduler may publish the name only once its host has started.
                Err(error) => self.cause = error.to_string(),
            }
            time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    async fn try_each(&mut self, addresses: Vec<SocketAddr>) -> Result<Option<Stream>, StoreError> {
        let mut outcome = Ok(None);
        for address in addresses {
            match time::timeout(ATTEMPT_LIMIT, self.try_one(address)).await {
                Ok(Ok(Some(stream))) => return Ok(Some(stream)),
                Ok(Err(certain)) => outcome = Err(certain),
                Ok(Ok(None)) | Err(_) => {}
            }
        }
        outcome
    }

    async fn try_one(&mut self, address: SocketAddr) -> Result<Option<Stream>, StoreError> {
        let mut stream = match net::connect(address).await {
            Ok(stream) => stream,
            Err(error) => {
                self.cause = error.to_string();
                return Ok(None);
            }
        };
        self.cause = "something there takes connections, but does not answer as a store".into();
        let address = host_and_port(self.host, self.port);
        let proving = async {
            let challenge = Challenge::exchange(&mut stream, BANNER).await?;
            challenge.as_client(&mut stream, self.secret, &[]).await
        };
        match proving.await {
            Ok(()) => Ok(Some(stream)),
            // A store that is closing or crowded hangs up too, as does a proxy in front of none.
            Err(HandshakeError::HungUp(_)) => Ok(None),
            Err(HandshakeError::WrongSecret) => Err(StoreError::WrongSecret { address }),
            Err(stranger @ HandshakeError::Stranger(_)) => {
                let cause = stranger.to_string();
                Err(StoreError::NotAStore { address, cause })
            }
        }
    }
}
