//! Reaching a store: trying again while it may yet come up, and failing at once when it cannot.

use std::{net::SocketAddr, time::Duration};

use tokio::{
    net::{TcpStream, lookup_host},
    time,
};

use crate::{CloseOnFork, HandshakeError, StoreError, net, reminder::Reminder, url::host_and_port};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// After this, one silent address gives way to the name's next.
const ATTEMPT_LIMIT: Duration = Duration::from_secs(10);

/// How an attempt ended. `None` calls for another.
type Attempt<T> = Result<Option<T>, StoreError>;

struct Dialler<'a, G> {
    host: &'a str,
    port: u16,
    greet: G,
    /// What to blame if time runs out now.
    cause: String,
}

/// Connects until `greet` makes something of a connection, or fails for good.
pub(crate) async fn dial<T, F: Future<Output = Attempt<T>>>(
    host: &str,
    port: u16,
    timeout: Duration,
    greet: impl Fn(CloseOnFork<TcpStream>) -> F,
) -> Result<T, StoreError> {
    let mut dialler = Dialler {
        host,
        port,
        greet,
        cause: "nothing answered".into(),
    };
    let dialled = time::timeout(timeout, dialler.keep_trying(Reminder::new(timeout))).await;
    dialled.unwrap_or_else(|_| {
        Err(StoreError::Unreachable {
            address: host_and_port(host, port),
            timeout,
            cause: dialler.cause,
        })
    })
}

/// What a handshake with the store at `address` means for the dialling.
pub(crate) fn judge<T>(address: &str, handshake: Result<T, HandshakeError>) -> Attempt<T> {
    let error = match handshake {
        Ok(greeted) => return Ok(Some(greeted)),
        Err(error) => error,
    };
    let (address, cause) = (address.to_owned(), error.to_string());
    match error {
        // A store that is closing or crowded hangs up too, as does a proxy in front of none.
        HandshakeError::HungUp(_) => Ok(None),
        HandshakeError::WrongSecret => Err(StoreError::WrongSecret { address }),
        HandshakeError::Mismatch { .. } => Err(StoreError::Encryption { address, cause }),
        HandshakeError::NoDescriptors => Err(StoreError::Refused { address, cause }),
        HandshakeError::Stranger(_) => Err(StoreError::NotAStore { address, cause }),
    }
}

impl<T, F, G> Dialler<'_, G>
where
    F: Future<Output = Attempt<T>>,
    G: Fn(CloseOnFork<TcpStream>) -> F,
{
    async fn keep_trying(&mut self, mut reminder: Reminder) -> Result<T, StoreError> {
        let mut pause = FIRST_PAUSE;
        loop {
            match lookup_host((self.host, self.port)).await {
                Ok(addresses) => {
                    if let Some(greeted) = self.try_each(addresses.collect()).await? {
                        return Ok(greeted);
                    }
                }
                // A scheduler may publish the name only once its host has started.
                Err(error) => self.cause = error.to_string(),
            }
            if reminder.is_due() {
                let address = host_and_port(self.host, self.port);
                tracing::warn!("still waiting for the store at {address}: {}", self.cause);
            }
            time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    async fn try_each(&mut self, addresses: Vec<SocketAddr>) -> Attempt<T> {
        let mut outcome = Ok(());
        for address in addresses {
            match time::timeout(ATTEMPT_LIMIT, self.try_one(address)).await {
                Ok(Ok(Some(greeted))) => return Ok(Some(greeted)),
                Ok(Err(certain)) => outcome = Err(certain),
                Ok(Ok(None)) | Err(_) => {}
            }
        }
        outcome.map(|()| None)
    }

    async fn try_one(&mut self, address: SocketAddr) -> Attempt<T> {
        let stream = match net::connect(address).await {
            Ok(stream) => stream,
            Err(error) => {
                self.cause = error.to_string();
                return Ok(None);
            }
        };
        self.cause = "something there takes connections, but does not answer as a store".into();
        (self.greet)(stream).await
    }
}
