//! A link's main socket, used without blocking from any thread.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use rpc_store::CloseOnFork;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;

use super::LinkError;

#[cfg(not(target_vendor = "apple"))]
pub(super) const NO_SIGNAL: SendFlags = SendFlags::NOSIGNAL;
#[cfg(target_vendor = "apple")]
pub(super) const NO_SIGNAL: SendFlags = SendFlags::empty();

pub(super) struct Socket {
    fd: CloseOnFork<OwnedFd>,
    lane_failure: OnceLock<String>,
    _in_use: Option<oneshot::Sender<()>>,
}

impl Socket {
    /// `fd` must be non-blocking.
    pub(super) fn new(fd: CloseOnFork<OwnedFd>) -> Self {
        Self {
            fd,
            lane_failure: OnceLock::new(),
            _in_use: None,
        }
    }

    /// Has the socket drop `in_use` when it goes.
    pub(super) fn holding(mut self, in_use: oneshot::Sender<()>) -> Self {
        self._in_use = Some(in_use);
        self
    }

    /// How many bytes the system took: none if it has no room.
    #[inline]
    pub(super) fn send(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let sent = match parts {
            [bytes] => net::send(self, bytes, NO_SIGNAL),
            _ => net::sendmsg(self, parts, &mut SendAncillaryBuffer::default(), NO_SIGNAL),
        };
        match sent {
            Err(Errno::AGAIN) => Ok(0),
            sent => Ok(sent?),
        }
    }

    /// Fills `first` and then `second` with what has come in, and says how much that was.
    #[inline]
    pub(super) fn receive(&self, first: &mut [u8], second: &mut [u8]) -> Result<usize, LinkError> {
        let received = match first {
            [] => net::recv(self, second, RecvFlags::empty()).map(|(len, _)| len),
            _ => rustix::io::readv(self, &mut [IoSliceMut::new(first), IoSliceMut::new(second)]),
        };
        match received {
            Ok(0) => Err(self
                .lane_failure
                .get()
                .cloned()
                .map_or(LinkError::Closed, LinkError::Lane)),
            Ok(len) => Ok(len),
            Err(Errno::AGAIN) => Ok(0),
            Err(error) => Err(LinkError::Io(error.into())),
        }
    }

    /// Registers the socket with the current runtime, for writing alone.
    #[allow(unsafe_code)]
    pub(super) fn watch_for_room(&self) -> io::Result<AsyncFd<BorrowedFd<'_>>> {
        // SAFETY: a borrowed descriptor stays open and the same.
        Ok(unsafe { AsyncFd::register_with_interest(self.as_fd(), Interest::WRITABLE) }?)
    }

    /// Ends the connection. The readers on both sides see that, after what came before.
    pub(super) fn shut_down(&self) {
        // It fails only if the connection has ended already.
        let _ = net::shutdown(self, Shutdown::Both);
    }

    pub(super) fn fail_with_lane(&self, reason: String) {
        self.lane_failure.get_or_init(|| reason);
        self.shut_down();
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
