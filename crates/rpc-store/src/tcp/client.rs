//! The store's operations in terms of the protocol's, on our server and on PyTorch's.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::OnceCell,
    time,
};

use super::{
    GREETING, LIMITS, Request,
    connection::{Connection, KEY_PREFIX},
};
use crate::{
    HandshakeError, StoreClient, StoreError,
    client::Backend,
    dial::{dial, judge},
    limits::Limits,
    memory::{Answer, Op},
    net, nonce,
    url::host_and_port,
};

/// Where PyTorch's clients count themselves in, for a host that waits for its whole group.
const ROLL_KEY: &str = "init/";
/// How long an error may be held back to find its cause.
const DIAGNOSIS_LIMIT: Duration = Duration::from_secs(1);

impl StoreClient {
    /// Connects to a server of PyTorch's TCPStore protocol, trying for up to `timeout` while it
    /// is not up. A broken connection is not dialled again, since a restarted store would be empty.
    pub async fn tcp(host: &str, port: u16, timeout: Duration) -> Result<Self, StoreError> {
        let backend = TcpBackend::connect(host, port, timeout).await?;
        Ok(Self::new(Arc::new(backend)))
    }
}

pub(crate) struct TcpBackend {
    connection: Connection,
    pub(crate) local_addr: SocketAddr,
    server_addr: SocketAddr,
    /// PyTorch 2.11 does.
    lacks_barriers: OnceCell<bool>,
}

/// Greets the server, checks that it echoes a ping, and gives our end's address and its own.
async fn greet(stream: &mut TcpStream) -> Result<[SocketAddr; 2], HandshakeError> {
    let (mut bytes, id) = (GREETING.to_vec(), std::process::id());
    Request::Ping(id).encode("", &mut bytes);
    stream.write_all(&bytes).await?;
    let mut reply = vec![0; 4];
    stream.read_exact(&mut reply).await?;
    if reply == id.to_le_bytes() {
        return Ok([stream.local_addr()?, stream.peer_addr()?]);
    }
    let mut rest = [0; 14];
    let more = stream.try_read(&mut rest).unwrap_or(0);
    reply.extend(&rest[..more]);
    Err(HandshakeError::unexpected(reply))
}

impl TcpBackend {
    pub(crate) async fn connect(
        host: &str,
        port: u16,
        timeout: Duration,
    ) -> Result<Self, StoreError> {
        let address = &host_and_port(host, port);
        dial(host, port, timeout, |mut stream| async move {
            let ends = judge(address, greet(&mut stream).await)?;
            Ok(ends.map(|[local_addr, server_addr]| Self {
                connection: Connection::start(stream, address.clone()),
                local_addr,
                server_addr,
                lacks_barriers: OnceCell::new(),
            }))
        })
        .await
    }

    /// Tells a PyTorch host that one more of its group has come.
    pub(crate) async fn answer_roll(&self) -> Result<(), StoreError> {
        let arrival = [Request::Op(Op::Add(ROLL_KEY, 1))];
        self.connection.exchange("", arrival).await.map(drop)
    }

    /// Sends `op`, and then `next`. Returns their answers.
    async fn send(&self, op: Op<'_>, next: Request<'_>) -> Result<[Answer; 2], StoreError> {
        let requests = [Request::Op(op), next];
        self.connection.exchange(KEY_PREFIX, requests).await
    }

    async fn ask(&self, op: Op<'_>) -> Result<Answer, StoreError> {
        let request = [Request::Op(op)];
        let [answer] = self.connection.exchange(KEY_PREFIX, request).await?;
        Ok(answer)
    }

    /// Whether the server greets a new connection, and then drops it for `requests`. The protocol has no
    /// version, so nothing else shows what a server knows.
    async fn hangs_up_on<const N: usize>(&self, requests: [Request<'_>; N]) -> bool {
        let Ok(mut stream) = net::connect(self.server_addr).await else {
            return false;
        };
        if greet(&mut stream).await.is_err() {
            return false;
        }
        let trial = Connection::start(stream, self.connection.address.clone());
        trial.exchange("", requests).await.is_err()
    }

    async fn lacks_barriers(&self) -> bool {
        let try_one = async || {
            let key = hex::encode(nonce());
            let [arrive, delete] = [Op::Arrive(&key, 1), Op::Delete(&key)].map(Request::Op);
            (self.hangs_up_on([arrive, Request::CancelWait, delete])).await
        };
        *self.lacks_barriers.get_or_init(try_one).await
    }

    /// PyTorch's older server drops a client that reads a missing value. It also wakes nobody for a swap,
    /// so the roster could not use it anyway.
    async fn explain_failed_read(&self, error: StoreError) -> StoreError {
        let key = hex::encode(nonce());
        let is_older = self.hangs_up_on([Request::Op(Op::Get(vec![&key]))]);
        match time::timeout(DIAGNOSIS_LIMIT, is_older).await {
            Ok(true) => StoreError::NotAStore {
                address: self.connection.address.clone(),
                cause:
                    "it is PyTorch's server without libuv, so start its host without USE_LIBUV=0"
                        .to_owned(),
            },
            _ => error,
        }
    }

    /// The protocol reads a missing value as an empty one.
    async fn get(&self, keys: &[&str]) -> Result<Answer, StoreError> {
        let check = Request::Op(Op::Check(keys.to_vec()));
        let [mut values, all_exist] = match self.send(Op::Get(keys.to_vec()), check).await {
            Ok(answers) => answers,
            Err(error) => return Err(self.explain_failed_read(error).await),
        };
        values.number = 1;
        for (key, value) in keys.iter().zip(&mut values.items) {
            if !value.is_empty() {
                continue;
            }
            // A swap that can match nothing returns what it expected only if the value is missing.
            // It is the last resort, since PyTorch's server then wakes the key's waiters.
            let unheard_of = nonce();
            if all_exist.is_yes() {
                let probe = Op::CompareSet(key, &unheard_of, &unheard_of);
                *value = self.ask(probe).await?.items.remove(0);
            }
            if !all_exist.is_yes() || *value == unheard_of {
                value.clear();
                values.number = 0;
            }
        }
        Ok(values)
    }

    /// A server that cannot add hangs up, so the value is tried here first.
    async fn rehearse(&self, op: &Op<'_>, key: &str) -> Result<(), StoreError> {
        let mut current = self.get(&[key]).await?;
        let value = current.items.pop().filter(|_| current.is_yes());
        op.rehearse(key, value).map(drop)
    }
}

#[async_trait]
impl Backend for TcpBackend {
    fn address(&self) -> &str {
        &self.connection.address
    }

    fn limits(&self) -> Limits {
        LIMITS
    }

    async fn perform(&self, op: &Op<'_>) -> Result<Answer, StoreError> {
        match op {
            Op::Get(keys) => self.get(keys).await,
            // These get no reply, so the ping's tells that they have taken effect.
            Op::Set(_) | Op::Append(..) | Op::Push(..) => {
                self.send(op.clone(), Request::Ping(0)).await?;
                Ok(Answer::default())
            }
            Op::Add(key, _) => {
                self.rehearse(op, key).await?;
                self.ask(op.clone()).await
            }
            // An `Add` would release those who wait at a barrier of PyTorch's server, if it has any.
            Op::Arrive(key, _) => {
                self.rehearse(op, key).await?;
                let arrival = match self.lacks_barriers().await {
                    true => Op::Add(key, 1),
                    false => op.clone(),
                };
                self.send(arrival, Request::CancelWait).await?;
                Ok(Answer::default())
            }
            Op::List => {
                let all = self.ask(Op::List).await?.items;
                let ours = (all.iter()).filter_map(|key| key.strip_prefix(KEY_PREFIX.as_bytes()));
                Ok(Answer::items(ours.map(<[u8]>::to_vec).collect()))
            }
            _ => self.ask(op.clone()).await,
        }
    }

    async fn appears(&self, key: &str) -> Result<(), StoreError> {
        self.connection.appears(key).await
    }
}
