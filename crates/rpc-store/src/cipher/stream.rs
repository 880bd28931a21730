//! An async connection that is encrypted if its two ends agreed on that.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

use super::Keys;

/// What a [`Challenge`](crate::Challenge) makes of a connection. Writes need a flush.
#[derive(Debug)]
pub struct Secured<S> {
    inner: S,
    keys: Option<Keys>,
}

impl<S> Secured<S> {
    pub(crate) fn new(inner: S, keys: Option<Keys>) -> Self {
        Self { inner, keys }
    }

    /// The connection underneath.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// Whether it is encrypted.
    pub fn is_encrypted(&self) -> bool {
        self.keys.is_some()
    }

    /// Takes it apart, for a user that does its own I/O. The opener may hold what has been read ahead.
    pub fn into_parts(self) -> (S, Option<Keys>) {
        (self.inner, self.keys)
    }
}

impl<S: AsyncWrite + Unpin> Secured<S> {
    /// Writes all of `bytes`, and flushes.
    pub async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write_all(bytes).await?;
        self.flush().await
    }

    fn poll_unsent(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let Some((sealer, _)) = &mut self.keys
            && !sealer.unsent().is_empty()
        {
            match ready!(Pin::new(&mut self.inner).poll_write(cx, sealer.unsent()))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                len => sealer.sent(len),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Secured<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { inner, keys } = self.get_mut();
        let Some((_, opener)) = keys else {
            return Pin::new(inner).poll_read(cx, buf);
        };
        while opener.plain()?.is_empty() {
            let mut room = ReadBuf::new(opener.room());
            ready!(Pin::new(&mut *inner).poll_read(cx, &mut room))?;
            match room.filled().len() {
                0 => return Poll::Ready(Ok(())),
                len => opener.received(len),
            }
        }
        let plain = opener.plain()?;
        let len = plain.len().min(buf.remaining());
        buf.put_slice(&plain[..len]);
        opener.consume(len);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Secured<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        match self.keys {
            None => Pin::new(&mut self.inner).poll_write(cx, buf),
            Some(_) => self.poll_write_vectored(cx, &[IoSlice::new(buf)]),
        }
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        ready!(this.poll_unsent(cx))?;
        match &mut this.keys {
            None => Pin::new(&mut this.inner).poll_write_vectored(cx, bufs),
            Some((sealer, _)) => Poll::Ready(Ok(sealer.seal(bufs))),
        }
    }

    fn is_write_vectored(&self) -> bool {
        self.keys.is_some() || self.inner.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_unsent(cx))?;
        Pin::new(&mut self.inner).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_unsent(cx))?;
        Pin::new(&mut self.inner).poll_shutdown(cx)
    }
}
