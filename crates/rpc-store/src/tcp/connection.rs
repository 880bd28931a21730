//! The client's one connection, shared by any number of requests and waits.
//!
//! The end of a wait is one byte that names no key, and could be taken for part of another reply.
//! So waits stand at the server only while the connection is otherwise idle: each batch of
//! requests cancels them first, and sends them again afterwards. With one `WAIT` for each key, the
//! server speaks up when any of them appears, and the next batch asks which.

use std::{
    io,
    sync::{Arc, OnceLock},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader},
    net::{
        TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::{mpsc, oneshot},
};

use super::{
    reply::{STOP_WAITING, Shape, out_of_turn},
    request::Request,
};
use crate::{
    CloseOnFork, StoreError,
    memory::{Answer, Op},
};

/// PyTorch's client puts this before each key, to keep its own keys apart.
pub(super) const KEY_PREFIX: &str = "/";

/// Requests that go out together.
#[derive(Default)]
struct Batch {
    bytes: Vec<u8>,
    shapes: Vec<Shape>,
}

impl Batch {
    fn push(&mut self, prefix: &str, request: &Request<'_>) {
        request.encode(prefix, &mut self.bytes);
        self.shapes.push(Shape::of(request));
    }
}

enum Order {
    Exchange(Batch, oneshot::Sender<Vec<Answer>>),
    Watch(String, oneshot::Sender<()>),
    /// Some watch has been dropped.
    Review,
}

/// A handle on the task that owns the socket. Dropping it closes the connection.
pub(super) struct Connection {
    pub(super) address: String,
    orders: mpsc::UnboundedSender<Order>,
    /// Set before the task lets go of any order.
    failure: Arc<OnceLock<io::Error>>,
}

/// A wait left at PyTorch's server would take the wake-up that a queue's item owes another client.
struct Watch<'a> {
    woken: oneshot::Receiver<()>,
    orders: &'a mpsc::UnboundedSender<Order>,
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        if !self.woken.is_terminated() {
            self.woken.close();
            let _ = self.orders.send(Order::Review);
        }
    }
}

impl Connection {
    pub(super) fn start(mut stream: CloseOnFork<TcpStream>, address: String) -> Self {
        let (orders, inbox) = mpsc::unbounded_channel();
        let failure = Arc::new(OnceLock::new());
        let report = failure.clone();
        tokio::spawn(async move {
            let (reader, writer) = stream.split();
            let mut driver = Driver {
                reader: BufReader::new(reader),
                writer,
                inbox,
                exchanges: Vec::new(),
                watches: Vec::new(),
            };
            if let Err(error) = driver.run().await {
                report.get_or_init(|| error);
            }
        });
        Self {
            address,
            orders,
            failure,
        }
    }

    /// Sends the requests back to back, with `prefix` before their keys, and gives their answers.
    pub(super) async fn exchange<const N: usize>(
        &self,
        prefix: &str,
        requests: [Request<'_>; N],
    ) -> Result<[Answer; N], StoreError> {
        let (mut batch, (sender, answers)) = (Batch::default(), oneshot::channel());
        requests.iter().for_each(|each| batch.push(prefix, each));
        let _ = self.orders.send(Order::Exchange(batch, sender));
        let answers = answers.await.map_err(|_| self.lost())?;
        Ok(answers.try_into().expect("an answer for each request"))
    }

    pub(super) async fn appears(&self, key: &str) -> Result<(), StoreError> {
        let ((sender, woken), orders) = (oneshot::channel(), &self.orders);
        let _ = orders.send(Order::Watch(key.to_owned(), sender));
        let mut watch = Watch { woken, orders };
        (&mut watch.woken).await.map_err(|_| self.lost())
    }

    fn lost(&self) -> StoreError {
        StoreError::Disconnected {
            address: self.address.clone(),
            cause: match self.failure.get() {
                Some(error) => format!("the connection ended ({error})"),
                None => "its client's runtime is shutting down".to_owned(),
            },
        }
    }
}

struct Driver<'a> {
    reader: BufReader<ReadHalf<'a>>,
    writer: WriteHalf<'a>,
    inbox: mpsc::UnboundedReceiver<Order>,
    exchanges: Vec<(usize, oneshot::Sender<Vec<Answer>>)>,
    watches: Vec<(String, oneshot::Sender<()>)>,
}

impl Driver<'_> {
    async fn run(&mut self) -> io::Result<()> {
        let (mut waiting, mut woken) = (false, false);
        loop {
            let first = tokio::select! {
                biased;
                order = self.inbox.recv() => match order {
                    None => return Ok(()),
                    order => order,
                },
                () = async {}, if woken => None,
                byte = self.reader.read_u8() => match byte? {
                    STOP_WAITING if waiting => {
                        woken = true;
                        None
                    }
                    _ => return Err(out_of_turn()),
                },
            };
            let mut batch = Batch::default();
            if waiting {
                batch.push("", &Request::CancelWait);
            }
            self.take_orders(first, &mut batch);
            for (key, _) in self.watches.iter().filter(|_| woken) {
                batch.push(KEY_PREFIX, &Request::Op(Op::Check(vec![key])));
            }

            let mut answers = self.exchange(batch).await?.into_iter();
            woken = waiting && answers.next().is_some_and(|cancel| cancel.is_yes());
            for (count, sender) in self.exchanges.drain(..) {
                let _ = sender.send(answers.by_ref().take(count).collect());
            }
            let appeared = |_: &mut _| answers.next().is_some_and(|check| check.is_yes());
            for (_, sender) in self.watches.extract_if(.., appeared) {
                let _ = sender.send(());
            }

            waiting = !woken && !self.watches.is_empty();
            if waiting {
                let mut waits = Batch::default();
                for (key, _) in &self.watches {
                    waits.push(KEY_PREFIX, &Request::Wait(vec![key]));
                }
                self.writer.write_all(&waits.bytes).await?;
            }
        }
    }

    fn take_orders(&mut self, first: Option<Order>, batch: &mut Batch) {
        let queued = self.inbox.len();
        let rest = std::iter::from_fn(|| self.inbox.try_recv().ok()).take(queued);
        for order in first.into_iter().chain(rest) {
            match order {
                Order::Exchange(requests, sender) => {
                    self.exchanges.push((requests.shapes.len(), sender));
                    batch.bytes.extend(requests.bytes);
                    batch.shapes.extend(requests.shapes);
                }
                Order::Watch(key, sender) => self.watches.push((key, sender)),
                Order::Review => {}
            }
        }
        self.watches.retain(|(_, sender)| !sender.is_closed());
    }

    /// Reads while it writes, since the server may not read on until its replies are taken.
    async fn exchange(&mut self, batch: Batch) -> io::Result<Vec<Answer>> {
        let reading = async {
            let mut answers = Vec::new();
            for shape in batch.shapes {
                answers.push(shape.read(&mut self.reader).await?);
            }
            Ok(answers)
        };
        Ok(tokio::try_join!(self.writer.write_all(&batch.bytes), reading)?.1)
    }
}
