//! tensor-rpc, with its default settings, in each of its calling forms.

use std::marker::PhantomData;
use std::time::Duration;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use rpc_core::store::{Secret, StoreServer, StoreUrl};
use rpc_core::{Agent, CallError, DType, Encryption, Tensor, function};
use tokio::runtime::Builder;

use super::{Contender, loopback};
use crate::lineup::{Driver, Link, Stack};
use crate::payload::{self, Buffer};
use crate::protocol::Seat;
use crate::worker::Parent;

#[function]
async fn echo(x: Tensor) -> Tensor {
    x
}

#[function]
fn echo_plain(x: Tensor) -> Tensor {
    x
}

/// Answers with a heap tensor of its own, which equals `x` once it has the same stamps.
#[function]
async fn imitate(x: Tensor) -> Tensor {
    static KEPT: Mutex<Option<Tensor>> = Mutex::new(None);
    let x = x.bytes();
    let mut kept = KEPT.lock();
    let answer = kept.get_or_insert_with(|| {
        let mut answer = Tensor::zeroed(x.len());
        answer.edit(payload::fill);
        answer
    });
    answer.edit(|bytes| {
        for place in payload::stamp_places(x.len()) {
            bytes[place.clone()].copy_from_slice(&x[place]);
        }
    });
    answer.clone()
}

/// A [`Form`](crate::lineup::Form) as a type, so that the timed loops do not branch on it.
pub(crate) trait Calling: Send + Sync + 'static {
    const IN_SHARED_MEMORY: bool = false;

    fn call(agent: &Agent, to: u32, x: Tensor) -> impl Future<Output = Answer> + Send {
        agent.call(to, echo(x))
    }
}

type Answer = Result<Tensor, CallError>;

pub(crate) struct Async;
pub(crate) struct Blocking;
pub(crate) struct OtherTensor;
pub(crate) struct SharedTensor;

impl Calling for Async {}

impl Calling for Blocking {
    async fn call(agent: &Agent, to: u32, x: Tensor) -> Answer {
        agent.call_blocking(to, echo_plain(x))
    }
}

impl Calling for OtherTensor {
    fn call(agent: &Agent, to: u32, x: Tensor) -> impl Future<Output = Answer> + Send {
        agent.call(to, imitate(x))
    }
}

impl Calling for SharedTensor {
    const IN_SHARED_MEMORY: bool = true;
}

pub(crate) struct TensorRpc<F> {
    agent: Agent,
    callees: Vec<u32>,
    stack: Stack,
    _store: Option<StoreServer>,
    _form: PhantomData<F>,
}

impl<F: Calling> Contender for TensorRpc<F> {
    type Buffer = Tensor;
    type Error = CallError;

    // A shared tensor moves with no copy only if the call gets its only handle.
    const GIVES_INPUT: bool = F::IN_SHARED_MEMORY;

    async fn join(seat: &Seat, parent: &mut Parent) -> Result<Self> {
        let store = match seat.rank {
            0 => Some(host_store().await?),
            _ => None,
        };
        let port = store.as_ref().map_or(0, |store| store.local_addr().port());
        let store_address = loopback(parent.exchange_ports(port).await?[0]);
        let builder = Agent::builder(&format!("worker{}", seat.rank))
            .rank(seat.rank)
            .world_size(seat.workers)
            .encryption(match seat.stack {
                Stack::TensorRpc(Link::Encrypted, _) => Encryption::Always,
                _ => Encryption::Auto,
            })
            .join_timeout(Duration::from_secs(30))
            .store_url(StoreUrl::Grpc {
                host: store_address.ip().to_string(),
                port: store_address.port(),
            });
        let agent = match seat.driver {
            Driver::Thread => builder.join_blocking()?,
            _ => builder.join().await?,
        };
        Ok(Self {
            agent,
            callees: seat.callees(),
            stack: seat.stack,
            _store: store,
            _form: PhantomData,
        })
    }

    fn echo(&self, callee: usize, input: Tensor) -> impl Future<Output = Answer> + Send {
        F::call(&self.agent, self.callees[callee], input)
    }

    async fn allocate(&self, size: usize) -> Result<Tensor> {
        if !F::IN_SHARED_MEMORY {
            return Ok(Tensor::zeroed(size));
        }
        let (to, shape) = (self.callees[0], [size]);
        Ok(self.agent.shared_zeros(to, DType::U8, &shape).await?)
    }

    fn agent(&self) -> Option<&Agent> {
        Some(&self.agent)
    }

    fn check_path(&self) -> Result<()> {
        for &callee in &self.callees {
            let used = self.agent.link(callee);
            let used = used.map(|link| (link.transport.to_string(), link.encrypted));
            ensure!(
                matches!(self.stack, Stack::TensorRpc(link, _) if used == Some((link.name().to_owned(), link == Link::Encrypted))),
                "{:?} reached worker {callee} over {used:?}",
                self.stack
            );
        }
        Ok(())
    }
}

/// Serves the store from a runtime of its own, as the blocking form has none.
async fn host_store() -> Result<StoreServer> {
    let secret = Secret::load()?;
    let runtime = Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()?;
    let runtime = Box::leak(Box::new(runtime));
    let bind = async move { StoreServer::bind(loopback(0), &secret).await };
    Ok(runtime.spawn(bind).await??)
}

impl Buffer for Tensor {
    fn zeroed(size: usize) -> Self {
        Tensor::from_vec(vec![0u8; size], &[size]).expect("the shape fits the data")
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        self.as_bytes().expect("it is contiguous, on the CPU")
    }

    #[inline]
    fn edit(&mut self, change: impl FnOnce(&mut [u8])) {
        change(self.as_bytes_mut().expect("it is contiguous, on the CPU"));
    }

    fn prefix(&self, size: usize) -> Self {
        self.narrow(0, 0, size).expect("a prefix is within bounds")
    }
}
