//! `tensor-rpc run`: a group of workers on this host, from its start to its end.

mod keeper;
mod output;
mod worker;

use std::{ffi::OsString, process::ExitCode, time::Duration};

use anyhow::Result;
use futures::{StreamExt, future::OptionFuture, stream::FuturesUnordered};
use nix::sys::signal::Signal;
use rpc_store::{MAX_WORLD_SIZE, Protocol, StoreServer};
use tokio::time::{Instant, sleep_until};

pub(crate) use self::keeper::keep;
use self::{
    keeper::Keeper,
    output::Output,
    worker::{Ending, Job},
};
use crate::{
    parse_time, say,
    signals::{ENDING, Signals},
};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How many workers to start
    #[arg(short = 'n', long, value_name = "COUNT", value_parser = parse_count)]
    workers: u32,
    /// How long workers have to end once they are told to, before they are killed
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_time)]
    grace: Duration,
    /// The program and its arguments, in which {rank} stands for the worker's rank
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

fn parse_count(text: &str) -> Result<u32, String> {
    let count = text.trim().parse().ok();
    let count = count.filter(|count| (1..=MAX_WORLD_SIZE).contains(count));
    count.ok_or(format!("expected a number from 1 to {MAX_WORLD_SIZE}"))
}

/// The signals that go on to the workers.
fn catch_signals() -> std::io::Result<Signals> {
    Signals::catch(ENDING.into_iter().chain([Signal::SIGUSR1, Signal::SIGUSR2]))
}

pub(crate) async fn run(options: Options) -> Result<ExitCode> {
    let mut signals = catch_signals()?;
    let server = StoreServer::host("127.0.0.1", 0, Protocol::Tcp).await?;
    let keeper = Keeper::start().await?;
    let job = Job::new(&options, server.local_addr(), &keeper);
    let (mut workers, mut output) = (FuturesUnordered::new(), Output::default());
    for rank in 0..options.workers {
        workers.push(job.start(rank, &mut output)?);
    }

    let (mut failure, mut interrupted) = (None::<Ending>, false);
    let mut deadline = None;
    let after_grace = || Instant::now().checked_add(options.grace);
    loop {
        tokio::select! {
            ending = workers.next() => match ending.transpose()? {
                None => break,
                Some(ending) if ending.status.success() || failure.is_some() => {}
                Some(ending) => {
                    failure = Some(ending);
                    if !interrupted {
                        keeper.signal(Signal::SIGTERM);
                        deadline = after_grace();
                    }
                }
            },
            signal = signals.next() => {
                let ends = ENDING.contains(&signal);
                keeper.signal(if ends && interrupted { Signal::SIGKILL } else { signal });
                if ends {
                    interrupted = true;
                    deadline = deadline.or_else(after_grace);
                }
            }
            Some(()) = OptionFuture::from(deadline.map(sleep_until)) => {
                keeper.signal(Signal::SIGKILL);
                deadline = None;
            }
        }
    }

    drop(keeper);
    output.finish().await;
    // Last, so that it is not lost among what the others print as they are stopped.
    Ok(failure.map_or(ExitCode::SUCCESS, |first| {
        say(format_args!("{first}"));
        first.exit_code()
    }))
}
