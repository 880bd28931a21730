//! The loops that keep many tiny calls in flight.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use futures::TryStreamExt;
use futures::stream::FuturesUnordered;

use super::Parent;
use super::input::Input;
use crate::contender::Contender;
use crate::payload::SMALLEST;
use crate::protocol::{Outcome, Pipeline, Style};

pub(super) async fn run<C: Contender>(
    contender: &Arc<C>,
    job: Pipeline,
    parent: &mut Parent,
) -> Result<Outcome> {
    let warm_up = inputs(&**contender, job.depth).await?;
    count_calls(contender, warm_up, job.style, job.span / 3).await?;

    let inputs = inputs(&**contender, job.depth).await?;
    parent.checkpoint().await?;
    let calls = count_calls(contender, inputs, job.style, job.span).await?;
    parent.checkpoint().await?;
    Ok(Outcome {
        calls,
        ..Outcome::default()
    })
}

async fn inputs<C: Contender>(contender: &C, depth: usize) -> Result<Vec<Input<C>>> {
    let mut inputs = Vec::new();
    for lane in 0..depth {
        inputs.push(Input::new(contender, SMALLEST, lane).await?);
    }
    Ok(inputs)
}

/// Keeps one call in flight for each input, and returns how many were answered.
async fn count_calls<C: Contender>(
    contender: &Arc<C>,
    inputs: Vec<Input<C>>,
    style: Style,
    span: Duration,
) -> Result<u64> {
    let alarm = Alarm::after(span);
    let lane = |input| lane(Arc::clone(contender), input, alarm.clone());
    match style {
        Style::Queue => queue(&**contender, inputs, &alarm).await,
        Style::Futures => {
            let lanes: FuturesUnordered<_> = inputs.into_iter().map(lane).collect();
            Ok(lanes.try_collect::<Vec<_>>().await?.iter().sum())
        }
        Style::Tasks => {
            let tasks: Vec<_> = inputs.into_iter().map(lane).map(tokio::spawn).collect();
            let mut calls = 0;
            for task in tasks {
                calls += task.await??;
            }
            Ok(calls)
        }
    }
}

async fn lane<C: Contender>(contender: Arc<C>, mut input: Input<C>, alarm: Alarm) -> Result<u64> {
    let mut calls = 0;
    while !alarm.has_rung() {
        let reply = contender.echo(0, input.request()).await?;
        input.accept(reply)?;
        calls += 1;
    }
    Ok(calls)
}

async fn queue<C: Contender>(
    contender: &C,
    mut inputs: Vec<Input<C>>,
    alarm: &Alarm,
) -> Result<u64> {
    let mut window = VecDeque::with_capacity(inputs.len());
    for input in &mut inputs {
        window.push_back((contender.echo(0, input.request()), input));
    }
    let mut calls = 0;
    while let Some((reply, input)) = window.pop_front() {
        input.accept(reply.await?)?;
        calls += 1;
        if !alarm.has_rung() {
            window.push_back((contender.echo(0, input.request()), input));
        }
    }
    Ok(calls)
}

/// Ends a turn. At millions of calls a second, reading the clock for each would show in the rate.
#[derive(Clone, Default)]
struct Alarm(Arc<AtomicBool>);

impl Alarm {
    fn after(span: Duration) -> Self {
        let alarm = Self::default();
        let bell = Arc::clone(&alarm.0);
        std::thread::spawn(move || {
            std::thread::sleep(span);
            bell.store(true, Ordering::Relaxed);
        });
        alarm
    }

    #[inline]
    fn has_rung(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
