//! The loop that times one call at a time.

use std::time::Instant;

use anyhow::Result;

use super::Parent;
use super::input::Input;
use crate::contender::Contender;
use crate::protocol::{Outcome, Serial};
use crate::stats;

/// The most times reported, so that a fast turn weighs no more than a slow one when they are pooled.
const MOST_TIMES: usize = 1000;

pub(super) async fn run<C: Contender>(
    contender: &C,
    job: Serial,
    callees: usize,
    parent: &mut Parent,
) -> Result<Outcome> {
    let mut input = Input::new(contender, job.size, 0).await?;
    for callee in 0..callees {
        input.prove_echo(contender, callee).await?;
    }
    let warm_up = Serial {
        pause: None,
        span: job.span / 3,
        ..job
    };
    time_calls(contender, &mut input, callees, warm_up).await?;

    parent.checkpoint().await?;
    let times = time_calls(contender, &mut input, callees, job).await?;
    parent.checkpoint().await?;
    Ok(Outcome {
        calls: times.len() as u64,
        times: stats::thin(times, MOST_TIMES),
        ..Outcome::default()
    })
}

/// Makes at least one call, however long it takes.
async fn time_calls<C: Contender>(
    contender: &C,
    input: &mut Input<C>,
    callees: usize,
    job: Serial,
) -> Result<Vec<u64>> {
    let mut times = Vec::new();
    let deadline = Instant::now() + job.span;
    for callee in (0..callees).cycle() {
        if let Some(pause) = job.pause {
            tokio::time::sleep(pause).await;
        }
        let request = input.request();
        let sent = Instant::now();
        let reply = contender.echo(callee, request).await;
        let answered = Instant::now();
        input.accept(reply?)?;
        times.push((answered - sent).as_nanos() as u64);
        if answered >= deadline {
            break;
        }
    }
    Ok(times)
}
