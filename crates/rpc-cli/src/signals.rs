//! Catching signals.

use std::{future::poll_fn, io, mem, ptr, task::Poll};

use nix::sys::signal::Signal;
use tokio::signal::unix::{self, SignalKind};

/// The signals that ask a program to end.
pub(crate) const ENDING: [Signal; 4] = [
    Signal::SIGINT,
    Signal::SIGTERM,
    Signal::SIGHUP,
    Signal::SIGQUIT,
];

/// Whether the process was started to outlive its terminal, as `nohup` starts it.
#[allow(unsafe_code)]
fn ignores_hangups() -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only reads the current one.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGHUP, ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// From its making on, its signals no longer end the process.
pub(crate) struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    pub(crate) fn catch(signals: impl IntoIterator<Item = Signal>) -> io::Result<Self> {
        let catch = |signal| Ok((signal, unix::signal(SignalKind::from_raw(signal as i32))?));
        let is_wanted = |signal: &Signal| *signal != Signal::SIGHUP || !ignores_hangups();
        let caught: io::Result<_> = signals.into_iter().filter(is_wanted).map(catch).collect();
        caught.map(Self)
    }

    /// Cancel-safe.
    pub(crate) async fn next(&mut self) -> Signal {
        poll_fn(|cx| {
            let mut streams = self.0.iter_mut();
            let ready =
                streams.find_map(|(signal, s)| s.poll_recv(cx).is_ready().then_some(*signal));
            ready.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
