//! The server's side of one connection.

use std::{error::Error, io, net::SocketAddr, time::Duration};

use futures::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
};

use super::{
    GREETING,
    reply::{STOP_WAITING, Shape},
    request::{Request, Undecoded},
};
use crate::{
    HandshakeError, MemoryStore, StoreError, limits,
    memory::{Answer, Op},
};

/// How much is read at once, and how much of the replies gathers before it is sent.
const CHUNK: usize = 16 << 10;
/// The memory that one connection's waits may hold.
const MAX_WAIT_BYTES: usize = 64 << 20;
/// About what a wait, and each of its keys, takes beside the keys' text.
const WAIT_OVERHEAD: usize = 512;
const KEY_OVERHEAD: usize = 32;
/// Lets a client of another protocol fail at once, and say what it met.
const REFUSAL: &[u8] = b"tcp:// store here\r\n";

/// Reads the greeting. It is compared as it arrives, so that short junk is not waited on.
pub(crate) async fn admit(stream: &mut TcpStream) -> Result<(), HandshakeError> {
    let (mut seen, mut filled) = ([0; GREETING.len()], 0);
    while filled < seen.len() {
        match stream.read(&mut seen[filled..]).await? {
            0 => return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
            read => filled += read,
        }
        if !GREETING.starts_with(&seen[..filled]) {
            stream.write_all(REFUSAL).await?;
            return Err(HandshakeError::Stranger(seen[..filled].to_vec()));
        }
    }
    Ok(())
}

/// Serves a client until it leaves. Hanging up is the protocol's only way to refuse a request.
pub(crate) async fn serve(
    store: MemoryStore,
    from: SocketAddr,
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
) {
    let mut client = Client {
        store: &store,
        replies: Vec::new(),
        waits: FuturesUnordered::new(),
        wait_bytes: 0,
    };
    match client.serve(&mut stream).await {
        Ok(()) => {}
        Err(error) if error.is::<io::Error>() => {
            tracing::debug!(%from, %error, "a store connection broke");
        }
        Err(reason) => tracing::warn!(%from, %reason, "dropped a client of the store"),
    }
}

struct Client<'a> {
    store: &'a MemoryStore,
    replies: Vec<u8>,
    /// Each resolves to its share of `wait_bytes`.
    waits: FuturesUnordered<BoxFuture<'a, Result<usize, StoreError>>>,
    wait_bytes: usize,
}

impl<'a> Client<'a> {
    async fn serve(
        &mut self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        let mut input = Vec::new();
        loop {
            input.reserve(CHUNK);
            tokio::select! {
                biased;
                Some(ended) = self.waits.next() => {
                    self.wait_bytes -= ended?;
                    self.replies.push(STOP_WAITING);
                }
                read = stream.read_buf(&mut input) => if read? == 0 {
                    return Ok(());
                },
            }
            let mut used = 0;
            loop {
                match Request::decode(&input[used..]) {
                    Ok((request, len)) => {
                        self.answer(request)?;
                        used += len;
                    }
                    Err(Undecoded::Short) => break,
                    Err(junk) => return Err(junk.into()),
                }
                // A client that reads no replies stalls here, and they do not pile up.
                if self.replies.len() >= CHUNK {
                    self.flush(stream).await?;
                }
            }
            self.flush(stream).await?;
            input.drain(..used);
            if input.is_empty() {
                input.shrink_to(CHUNK);
            }
        }
    }

    async fn flush(&mut self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        stream.write_all(&self.replies).await?;
        self.replies.clear();
        self.replies.shrink_to(2 * CHUNK);
        Ok(())
    }

    fn answer(&mut self, request: Request<'_>) -> Result<(), StoreError> {
        let (store, shape) = (self.store, Shape::of(&request));
        let answer = match request {
            Request::Op(op @ Op::Arrive(key, size)) => {
                let over = store.apply(&op)?.number >= size;
                return self.wait(over, &[key], async move |keys| {
                    store.until_count(&keys[0], size, Duration::ZERO).await
                });
            }
            Request::Wait(keys) => {
                let over = store.has_all(&keys);
                return self.wait(over, &keys, async move |keys| {
                    let keys = crate::store::borrow_keys(&keys);
                    store.until_all_exist(&keys, Duration::ZERO).await
                });
            }
            Request::Op(op) => store.apply(&op)?,
            Request::CancelWait => {
                self.waits.clear();
                self.wait_bytes = 0;
                Answer::default()
            }
            Request::Ping(_) => Answer::default(),
        };
        shape.write(&answer, &mut self.replies);
        Ok(())
    }

    /// A wait that is `over` already is answered in its turn, before any later request.
    fn wait<F: Future<Output = Result<(), StoreError>> + Send + 'a>(
        &mut self,
        over: bool,
        keys: &[&str],
        start: impl FnOnce(Vec<String>) -> F,
    ) -> Result<(), StoreError> {
        if over {
            self.replies.push(STOP_WAITING);
            return Ok(());
        }
        let key_bytes = keys.iter().map(|key| key.len() + KEY_OVERHEAD);
        let bytes = WAIT_OVERHEAD + key_bytes.sum::<usize>();
        self.wait_bytes += bytes;
        let what = "the size of one connection's waits";
        limits::at_most(what, self.wait_bytes, MAX_WAIT_BYTES)?;
        let waiting = start(keys.iter().map(|&key| key.to_owned()).collect());
        self.waits
            .push(Box::pin(async move { waiting.await.map(|()| bytes) }));
        Ok(())
    }
}
