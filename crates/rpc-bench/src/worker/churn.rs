//! Traffic of ever-changing sizes, for measuring memory.

use std::collections::VecDeque;

use anyhow::Result;

use super::Parent;
use super::input::Input;
use crate::contender::Contender;
use crate::payload::{self, Buffer, SMALLEST};
use crate::protocol::Outcome;

/// Every input is a view of one buffer of this size. Inputs allocated one by one would leave
/// memory behind in the heap, which could not be told apart from the contender's own.
pub(crate) const SOURCE_SIZE: usize = 64 << 20;
/// Sizes are spread evenly over this many doublings, up to the source's: from 16 KiB.
const DOUBLINGS: f64 = 12.0;
const CALLS: u64 = 600;
/// How many of the latest replies are kept.
const KEPT: usize = 3;

pub(super) async fn run<C: Contender>(contender: &C, parent: &mut Parent) -> Result<Outcome> {
    let mut greeting = Input::new(contender, SMALLEST, 0).await?;
    greeting.prove_echo(contender, 0).await?;

    parent.checkpoint().await?;
    let most_held = churn(contender).await?;
    parent.checkpoint().await?;
    Ok(Outcome {
        most_held,
        ..Outcome::default()
    })
}

/// Returns the most bytes that were in flight or kept at once. A call's bytes count once.
async fn churn<C: Contender>(contender: &C) -> Result<u64> {
    let mut source = contender.allocate(SOURCE_SIZE).await?;
    source.edit(payload::fill);
    let mut random = fastrand::Rng::with_seed(2);
    let mut kept = VecDeque::new();
    let mut most_held = 0;
    for stamp in 0..CALLS {
        let size = (SOURCE_SIZE as f64 / (DOUBLINGS * random.f64()).exp2()) as usize;
        source.edit(|bytes| payload::stamp(&mut bytes[..size], stamp));
        kept.push_back((contender.echo(0, source.prefix(size)).await?, size, stamp));
        let mut held = 0;
        for (reply, size, stamp) in &kept {
            payload::check_stamped(reply.bytes(), *size, *stamp)?;
            held += *size as u64;
        }
        most_held = most_held.max(held);
        if kept.len() > KEPT {
            kept.pop_front();
        }
    }
    Ok(most_held)
}
