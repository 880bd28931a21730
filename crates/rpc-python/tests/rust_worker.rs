//! A Rust worker for the Python tests to call, and to be called by.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use rpc_core::{Agent, Call, CallContext, Tensor, function};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Sample {
    name: String,
    weight: f32,
    tags: Vec<i64>,
    parent: Option<u64>,
    cells: BTreeMap<(u8, u8), bool>,
    values: Tensor,
}

#[function]
fn echo_sample(sample: Sample) -> Sample {
    sample
}

#[function]
fn echo_pair(a: Tensor, b: Tensor) -> (Tensor, Tensor, bool) {
    let shared = a.shares_storage(&b);
    (a, b, shared)
}

#[function]
fn nothing() {}

#[function]
fn refuse() -> Result<()> {
    bail!("not today")
}

/// Calls a function of its caller's.
#[function]
async fn call_back(cx: CallContext, function: String, sample: Sample) -> Result<Sample> {
    Ok(cx
        .call(cx.caller(), Call::by_name(&function, (sample,)))
        .await?)
}

fn main() -> Result<()> {
    Ok(Agent::builder("rust")
        .join_blocking()?
        .shutdown_blocking()?)
}
