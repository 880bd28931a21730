//! A wrapper for descriptors that a forked child must not keep open.

use std::{
    io::{self, IoSlice},
    ops::{Deref, DerefMut},
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    pin::Pin,
    task::{Context, Poll},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::fork;

const PRESENT: &str = "the descriptor is taken only when its wrapper ends";

/// A descriptor that a forked child does not keep open: there, it refers to `/dev/null`.
///
/// A child that kept a socket would hide its parent's death from the peers, and hold its port.
///
/// The closures given here, and the drop of `S`, run under a lock that `fork` also takes. They
/// must not block, fork, or make or drop another `CloseOnFork`.
#[derive(Debug)]
pub struct CloseOnFork<S: AsFd>(Option<S>);

impl<S: AsFd> CloseOnFork<S> {
    /// Makes a descriptor and registers it, with no `fork` in between.
    pub fn open(make: impl FnOnce() -> io::Result<S>) -> io::Result<Self> {
        Self::open_all(|| Ok([make()?])).map(|[one]| one)
    }

    /// As [`Self::open`], for descriptors that are made together.
    pub fn open_all<const N: usize>(
        make: impl FnOnce() -> io::Result<[S; N]>,
    ) -> io::Result<[Self; N]> {
        let mut listed = fork::listed();
        Ok(make()?.map(|inner| {
            listed.insert(inner.as_fd().as_raw_fd());
            Self(Some(inner))
        }))
    }

    /// As [`Self::open`], for a listener's poll that yields a connection and its origin.
    pub fn poll_accept<A>(
        accept: impl FnOnce() -> Poll<io::Result<(S, A)>>,
    ) -> Poll<io::Result<(Self, A)>> {
        let mut listed = fork::listed();
        accept().map_ok(|(inner, origin)| {
            listed.insert(inner.as_fd().as_raw_fd());
            (Self(Some(inner)), origin)
        })
    }

    /// Gives the descriptor another type, as `from_std` and `into_std` do.
    pub fn try_map<T: AsFd>(
        mut self,
        f: impl FnOnce(S) -> io::Result<T>,
    ) -> io::Result<CloseOnFork<T>> {
        let mut listed = fork::listed();
        let inner = self.0.take().expect(PRESENT);
        listed.remove(&inner.as_fd().as_raw_fd());
        let mapped = f(inner)?;
        listed.insert(mapped.as_fd().as_raw_fd());
        Ok(CloseOnFork(Some(mapped)))
    }
}

impl<S: AsFd> Drop for CloseOnFork<S> {
    fn drop(&mut self) {
        if let Some(inner) = self.0.take() {
            let mut listed = fork::listed();
            listed.remove(&inner.as_fd().as_raw_fd());
            drop(inner); // under the lock, or a child could get it open and unlisted
        }
    }
}

impl<S: AsFd> Deref for CloseOnFork<S> {
    type Target = S;

    fn deref(&self) -> &S {
        self.0.as_ref().expect(PRESENT)
    }
}

impl<S: AsFd> DerefMut for CloseOnFork<S> {
    fn deref_mut(&mut self) -> &mut S {
        self.0.as_mut().expect(PRESENT)
    }
}

impl<S: AsFd> AsFd for CloseOnFork<S> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        S::as_fd(self)
    }
}

impl<S: AsFd> AsRawFd for CloseOnFork<S> {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl<S: AsFd + Unpin> CloseOnFork<S> {
    fn pinned(self: Pin<&mut Self>) -> Pin<&mut S> {
        Pin::new(&mut **self.get_mut())
    }
}

impl<S: AsFd + AsyncRead + Unpin> AsyncRead for CloseOnFork<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.pinned().poll_read(cx, buf)
    }
}

impl<S: AsFd + AsyncWrite + Unpin> AsyncWrite for CloseOnFork<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.pinned().poll_write(cx, buf)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.pinned().poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        S::is_write_vectored(self)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.pinned().poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.pinned().poll_shutdown(cx)
    }
}
