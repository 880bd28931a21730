//! Reaching a store: trying again while it may yet come up, and failing at once when it cannot.

use std::{net::SocketAddr, time::Duration};

use tokio::{net::lookup_host, time};

use super::{BANNER, Stream};
use crate::{Challenge, HandshakeError, Role, StoreError, Trust, net, url::host_and_port};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// After this, one silent address gives way to the name's next.
const ATTEMPT_LIMIT: Duration = Duration::from_secs(10);

struct Dialler<'a> {
    host: &'a str,
    port: u16,
    trust: &'a Trust,
    /// What to blame if time runs out now.
    cause: String,
}

/// An authenticated connection to the store.
pub(super) async fn dial(
    host: &str,
    port: u16,
    trust: &Trust,
    timeout: Duration,
) -> Result<Stream, StoreError> {
    let mut dialler = Dialler {
        host,
        port,
        trust,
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
        let stream = match net::connect(address).await {
            Ok(stream) => stream,
            Err(error) => {
                self.cause = error.to_string();
                return Ok(None);
            }
        };
        self.cause = "something there takes connections, but does not answer as a store".into();
        let address = host_and_port(self.host, self.port);
        let proving = async {
            let encryption = self.trust.encryption.on(&stream);
            let challenge = Challenge::exchange(stream, Role::Client, BANNER, encryption).await?;
            challenge.prove(&self.trust.secret, &[]).await
        };
        match proving.await {
            Ok(stream) => Ok(Some(stream)),
            // A store that is closing or crowded hangs up too, as does a proxy in front of none.
            Err(HandshakeError::HungUp(_)) => Ok(None),
            Err(HandshakeError::WrongSecret) => Err(StoreError::WrongSecret { address }),
            Err(mismatch @ HandshakeError::Mismatch { .. }) => {
                let cause = mismatch.to_string();
                Err(StoreError::Encryption { address, cause })
            }
            Err(stranger @ HandshakeError::Stranger(_)) => {
                let cause = stranger.to_string();
                Err(StoreError::NotAStore { address, cause })
            }
        }
    }
}
