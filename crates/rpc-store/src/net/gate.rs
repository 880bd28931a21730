//! Accepting connections so that strangers can neither pile up nor keep members out.

use std::{
    collections::VecDeque,
    fmt::Display,
    fs::File,
    future::poll_fn,
    io,
    task::{Context, Poll},
    time::Duration,
};

use futures::future::poll_immediate;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    time::{self, Instant},
};
use tokio_util::task::AbortOnDropHandle;

use crate::HandshakeError;

/// Past this many unproven connections the oldest is dropped, so a newcomer always gets a turn.
const MAX_UNPROVEN: usize = 128;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// With no descriptor left, a connection that has been unproven for this long makes way.
const IDLE: Duration = Duration::from_secs(1);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Runs `admit` on every connection that `accept` yields with its origin, and logs those that fail.
///
/// It never ends. Dropping it also ends the handshakes under way.
pub async fn admit_all<S, A, F>(
    mut accept: impl FnMut(&mut Context<'_>) -> Poll<io::Result<(S, A)>>,
    admit: impl Fn(S) -> F,
) where
    S: AsyncRead + AsyncWrite + Unpin,
    A: Display + Send + 'static,
    F: Future<Output = Result<(), HandshakeError>> + Send + 'static,
{
    let mut unproven: VecDeque<(Instant, AbortOnDropHandle<()>)> = VecDeque::new();
    // Given up when no descriptor is left, to tell the next dialler so.
    let mut spare = None;
    loop {
        spare = spare.or_else(|| File::open("/dev/null").ok());
        let mut accepted = poll_fn(&mut accept).await;
        let is_crowded = accepted.as_ref().is_err_and(is_out_of_descriptors) && spare.is_some();
        if is_crowded {
            spare = None;
            // The system gives that error even if nobody is waiting.
            let Some(waiting) = poll_immediate(poll_fn(&mut accept)).await else {
                continue;
            };
            accepted = waiting;
        }
        unproven.retain(|(_, handshake)| !handshake.is_finished());
        match accepted {
            Ok((stream, from)) => {
                let is_idle = |(since, _): &(Instant, _)| since.elapsed() > IDLE;
                if is_crowded && !unproven.front().is_some_and(is_idle) {
                    tracing::warn!(%from, "refused a connection for want of descriptors: raise `ulimit -n`");
                    _ = time::timeout(IDLE, turn_away(stream)).await;
                    continue;
                }
                if is_crowded || unproven.len() == MAX_UNPROVEN {
                    unproven.pop_front();
                }
                let handshake = tokio::spawn(logged(admit(stream), from));
                unproven.push_back((Instant::now(), AbortOnDropHandle::new(handshake)));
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

fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

async fn turn_away(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
    // Its greeting must not meet a closed socket, or it would not read on.
    _ = stream.read(&mut [0; 256]).await?;
    stream.write_all(HandshakeError::NO_DESCRIPTORS).await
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
