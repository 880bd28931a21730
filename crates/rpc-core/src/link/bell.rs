//! How a sleeping link gets the attention of the agent's I/O thread.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use crossbeam_queue::SegQueue;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token, Waker};

const BY_HAND: Token = Token(usize::MAX);

/// Makes the bells that one [`Listener`] hears.
pub(crate) struct Tower {
    registry: Registry,
    waker: Waker,
    rung: SegQueue<usize>,
    /// In place of `waker`, in a simulation.
    #[cfg(test)]
    woken: tokio::sync::Notify,
}

impl Tower {
    pub(crate) fn new() -> io::Result<(Arc<Self>, Listener)> {
        let poll = Poll::new()?;
        let (registry, waker) = (
            poll.registry().try_clone()?,
            Waker::new(poll.registry(), BY_HAND)?,
        );
        let tower = Arc::new(Self {
            registry,
            waker,
            rung: SegQueue::new(),
            #[cfg(test)]
            woken: Default::default(),
        });
        Ok((
            tower.clone(),
            Listener {
                tower,
                poll,
                events: Events::with_capacity(256),
            },
        ))
    }

    pub(crate) fn bell(self: &Arc<Self>, number: usize) -> Bell {
        Bell {
            tower: self.clone(),
            number,
        }
    }

    /// Ends the listener's wait.
    pub(crate) fn wake(&self) {
        #[cfg(test)]
        if crate::simulation::is_on() {
            return self.woken.notify_one();
        }
        self.waker.wake().expect("an event can be posted");
    }
}

#[derive(Clone)]
pub(crate) struct Bell {
    tower: Arc<Tower>,
    number: usize,
}

impl Bell {
    pub(super) fn ring(&self) {
        self.tower.rung.push(self.number);
        self.tower.wake();
    }

    /// Rings now if `socket` is readable, and again each time that more comes in.
    pub(super) fn tie(&self, socket: BorrowedFd<'_>) -> io::Result<()> {
        let source = &mut SourceFd(&socket.as_raw_fd());
        self.tower
            .registry
            .register(source, Token(self.number), Interest::READABLE)
    }

    pub(super) fn untie(&self, socket: BorrowedFd<'_>) -> io::Result<()> {
        self.tower
            .registry
            .deregister(&mut SourceFd(&socket.as_raw_fd()))
    }
}

pub(crate) struct Listener {
    tower: Arc<Tower>,
    poll: Poll,
    events: Events,
}

impl Listener {
    /// Waits, and then yields the numbers of the bells that have rung.
    pub(crate) fn wait(&mut self, timeout: Duration) -> impl Iterator<Item = usize> {
        if let Err(error) = self.poll.poll(&mut self.events, Some(timeout)) {
            assert_eq!(error.kind(), io::ErrorKind::Interrupted, "{error}");
        }
        let tokens = self
            .events
            .iter()
            .map(|event| event.token())
            .filter(|&token| token != BY_HAND);
        tokens.map(|token| token.0).chain(self.rung_by_hand())
    }

    pub(crate) fn rung_by_hand(&self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(|| self.tower.rung.pop()).take(self.tower.rung.len())
    }

    #[cfg(test)]
    pub(crate) async fn woken(&self) {
        self.tower.woken.notified().await;
    }
}
