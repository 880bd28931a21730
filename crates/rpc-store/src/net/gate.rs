//! Accepting connections so that strangers can neither pile up nor keep members out.

use std::{
    collections::VecDeque,
    fmt::Display,
    future::poll_fn,
    io,
    task::{Context, Poll},
    time::Duration,
};

use tokio::time;
use tokio_util::task::AbortOnDropHandle;

use crate::HandshakeError;

/// Past this many unproven connections the oldest is dropped, so a newcomer always gets a turn.
const MAX_UNPROVEN: usize = 128;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Runs `admit` on every connection that `accept` yields with its origin, and logs those that fail.
///
/// It never ends. Dropping it also ends the handshakes under way.
pub async fn admit_all<S, A, F>(
    mut accept: impl FnMut(&mut Context<'_>) -> Poll<io::Result<(S, A)>>,
    admit: impl Fn(S) -> F,
) where
    A: Display + Send + 'static,
    F: Future<Output = Result<(), HandshakeError>> + Send + 'static,
{
    let mut unproven: VecDeque<AbortOnDropHandle<()>> = VecDeque::new();
    loop {
        let accepted = poll_fn(&mut accept).await;
        unproven.retain(|handshake| !handshake.is_finished());
        match accepted.map(|(stream, from)| logged(admit(stream), from)) {
            Ok(handshake) => {
                if unproven.len() == MAX_UNPROVEN {
                    unproven.pop_front();
                }
                unproven.push_back(AbortOnDropHandle::new(tokio::spawn(handshake)));
                // Lets the handshakes run before a burst of connections can push them out.
                tokio::task::yield_now().await;
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection (see `ulimit -n`)");
                unproven.pop_front();
                time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

async fn logged(handshake: impl Future<Output = Result<(), HandshakeError>>, from: impl Display) {
    match time::timeout(HANDSHAKE_LIMIT, handshake).await {
        Ok(Ok(())) => {}
        Ok(Err(reason @ HandshakeError::HungUp(_))) => {
            tracing::debug!(%from, %reason, "lost a connection");
        }
        Ok(Err(reason)) => tracing::warn!(%from, %reason, "refused a connection"),
        Err(_) => tracing::debug!(%from, "dropped a silent connection"),
    }
}
