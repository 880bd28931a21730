//! A worker process: runs one contender where its seat says, and does the seat's job.

mod churn;
mod input;
mod parent;
mod pipeline;
mod references;
mod serial;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use tokio::runtime::{Builder, Runtime};

pub(crate) use self::churn::SOURCE_SIZE;
pub(crate) use self::parent::Parent;
use crate::contender::Contender;
use crate::contender::memcpy::Memcpy;
use crate::contender::socket::Socket;
use crate::contender::tarpc::Tarpc;
use crate::contender::tensor_rpc::{self, TensorRpc};
use crate::contender::tonic::Tonic;
use crate::lineup::{Driver, Form, Stack};
use crate::machine;
use crate::protocol::{Job, Seat};

/// Returns only on failure: a worker ends when its parent hangs up.
pub(crate) fn run(seat: Seat) -> Result<()> {
    if let Some(cores) = seat.cores {
        machine::confine_to(cores)?;
    }
    age_the_allocator();
    let rank = seat.rank;
    match seat.stack {
        Stack::TensorRpc(_, form) => match form {
            Form::Async => drive::<TensorRpc<tensor_rpc::Async>>(seat),
            Form::Blocking => drive::<TensorRpc<tensor_rpc::Blocking>>(seat),
            Form::OtherTensor => drive::<TensorRpc<tensor_rpc::OtherTensor>>(seat),
            Form::SharedTensor => drive::<TensorRpc<tensor_rpc::SharedTensor>>(seat),
        },
        Stack::Tarpc => drive::<Tarpc>(seat),
        Stack::Tonic => drive::<Tonic>(seat),
        Stack::Memcpy => drive::<Memcpy>(seat),
        Stack::Socket => drive::<Socket<false>>(seat),
        Stack::SpinningSocket => drive::<Socket<true>>(seat),
    }
    .with_context(|| format!("worker {rank} failed"))
}

/// A new process's glibc gives freed memory straight back, so that a contender which allocates for
/// each call keeps faulting in fresh pages. It stops once it has seen a large block (under 32 MiB)
/// freed, as it has in any long-running program.
fn age_the_allocator() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(31 << 20)));
}

fn drive<C: Contender>(seat: Seat) -> Result<()> {
    let driver = seat.driver;
    let work = work::<C>(seat);
    let in_task = |runtime: Runtime, work| runtime.block_on(runtime.spawn(work))?;
    match driver {
        Driver::Single => in_task(Builder::new_current_thread().enable_all().build()?, work),
        Driver::Task => in_task(Runtime::new()?, work),
        Driver::Main => Runtime::new()?.block_on(work),
        Driver::Thread => futures::executor::block_on(work),
    }
}

async fn work<C: Contender>(seat: Seat) -> Result<()> {
    let mut parent = Parent::attach();
    let contender = Arc::new(C::join(&seat, &mut parent).await?);
    if let Some(job) = seat.job {
        let callees = seat.callees().len();
        let agent = || contender.agent().context("only tensor-rpc has references");
        let outcome = match job {
            Job::References(span) => references::compare(agent()?, span, &mut parent).await?,
            Job::Hoard(count) => references::hoard(agent()?, count, &mut parent).await?,
            Job::Serial(job) => serial::run(&*contender, job, callees, &mut parent).await?,
            Job::Pipeline(job) => pipeline::run(&contender, job, &mut parent).await?,
            Job::Churn => churn::run(&*contender, &mut parent).await?,
        };
        contender.check_path()?;
        parent.tell(&outcome)?;
    }
    loop {
        parent.hear::<()>().await?;
        parent.tell(&references::LIVE.load(Relaxed))?;
    }
}
