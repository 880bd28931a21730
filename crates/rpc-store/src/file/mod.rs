//! A store in a file that all its users can reach and lock.

mod journal;
mod presence;

use std::{
    io,
    path::Path,
    sync::{Arc, OnceLock, mpsc},
    thread,
    time::Duration,
};

use async_trait::async_trait;
use tokio::sync::oneshot;

pub(crate) use self::presence::is_in_use;
use self::{journal::Journal, presence::Presence};
use crate::{
    StoreClient, StoreError,
    client::Backend,
    limits::Limits,
    memory::{Answer, Op},
    store::within,
    tcp::{LIMITS, Request},
};

/// A network file system tells nobody of a change, so waiting is polling. It slows when idle.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

type Reply = oneshot::Sender<Result<Answer, StoreError>>;

enum Order {
    Perform(Vec<u8>, Reply),
    Watch(String, oneshot::Sender<()>),
}

/// A handle on the thread that does the file's I/O, any of which may block.
struct FileBackend {
    path: String,
    orders: mpsc::Sender<Order>,
    /// Set before the thread lets go of any order.
    failure: Arc<OnceLock<io::Error>>,
    _presence: Presence,
}

impl StoreClient {
    /// Opens the store in the file at `path`, waiting up to `timeout` for its lock.
    ///
    /// The store lasts while anybody has it open. It starts empty, whatever an earlier run left in
    /// the file, and the last to close it deletes the file.
    pub async fn file(path: impl AsRef<Path>, timeout: Duration) -> Result<Self, StoreError> {
        let shown = path.as_ref().display().to_string();
        let failed = |cause: io::Error| StoreError::File {
            path: shown.clone(),
            cause: cause.to_string(),
        };
        let path = std::path::absolute(path).map_err(failed)?;
        let ((orders, inbox), (greeter, opened)) = (mpsc::channel(), oneshot::channel());
        let failure = Arc::new(OnceLock::new());
        let report = failure.clone();
        let work = move || match Journal::open(&path) {
            Err(error) => drop(greeter.send(Err(error))),
            Ok((journal, presence)) => {
                drop(greeter.send(Ok(presence)));
                Clerk::default().work(journal, &inbox, &report);
            }
        };
        let builder = thread::Builder::new().name("rpc-file-store".into());
        builder.spawn(work).map_err(failed)?;
        let locked = || format!("another process has kept it locked for {timeout:?}");
        let opened = within(timeout, opened).await.and_then(Result::ok);
        let presence = opened.unwrap_or_else(|| Err(io::Error::other(locked())));
        Ok(Self::new(Arc::new(FileBackend {
            _presence: presence.map_err(failed)?,
            path: shown,
            orders,
            failure,
        })))
    }
}

impl FileBackend {
    async fn order<T>(
        &self,
        order: impl FnOnce(oneshot::Sender<T>) -> Order,
    ) -> Result<T, StoreError> {
        let (sender, outcome) = oneshot::channel();
        let _ = self.orders.send(order(sender));
        outcome.await.map_err(|_| StoreError::File {
            path: self.path.clone(),
            cause: (self.failure.get()).map_or("its thread has ended".into(), ToString::to_string),
        })
    }
}

#[async_trait]
impl Backend for FileBackend {
    fn address(&self) -> &str {
        &self.path
    }

    fn limits(&self) -> Limits {
        LIMITS
    }

    async fn perform(&self, op: &Op<'_>) -> Result<Answer, StoreError> {
        let mut request = Vec::new();
        Request::Op(op.clone()).encode("", &mut request);
        self.order(|reply| Order::Perform(request, reply)).await?
    }

    async fn appears(&self, key: &str) -> Result<(), StoreError> {
        self.order(|woken| Order::Watch(key.into(), woken)).await
    }
}

#[derive(Default)]
struct Clerk {
    requests: Vec<Vec<u8>>,
    replies: Vec<Reply>,
    watches: Vec<(String, oneshot::Sender<()>)>,
}

impl Clerk {
    fn work(
        mut self,
        mut journal: Journal,
        inbox: &mpsc::Receiver<Order>,
        failure: &OnceLock<io::Error>,
    ) {
        let mut pause = FIRST_PAUSE;
        loop {
            let first = match self.watches.is_empty() {
                true => inbox.recv().map_err(Into::into),
                false => inbox.recv_timeout(pause),
            };
            pause = match first {
                Ok(_) => FIRST_PAUSE,
                Err(mpsc::RecvTimeoutError::Timeout) => LONGEST_PAUSE.min(pause + pause / 4),
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            };
            for order in first.into_iter().chain(inbox.try_iter()) {
                match order {
                    Order::Perform(request, reply) => {
                        self.requests.push(request);
                        self.replies.push(reply);
                    }
                    Order::Watch(key, woken) => self.watches.push((key, woken)),
                }
            }
            let answers = match journal.perform(&std::mem::take(&mut self.requests)) {
                Ok(answers) => answers,
                Err(error) => return drop(failure.set(error)),
            };
            for (reply, answer) in self.replies.drain(..).zip(answers) {
                let _ = reply.send(answer);
            }
            let over = |(key, woken): &mut (String, oneshot::Sender<()>)| {
                woken.is_closed() || journal.has(key)
            };
            for (_, woken) in self.watches.extract_if(.., over) {
                let _ = woken.send(());
            }
        }
    }
}
