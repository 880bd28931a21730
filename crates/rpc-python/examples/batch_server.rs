//! Serves batches to a PyTorch trainer, and calls it back. `batch_trainer.py` starts it.

use anyhow::{Result, ensure};
use rpc_core::{Agent, Call, Tensor, function};

/// Points, and the heights of a plane above them.
#[function]
fn batch(step: u32, size: usize) -> Result<(Tensor, Tensor)> {
    ensure!(size > 0, "a batch cannot be empty");
    let first = step as usize * size;
    let point = |index: usize| [(index as f32).sin(), (index as f32 * 0.37).cos()];
    let points: Vec<_> = (first..first + size).map(point).collect();
    let heights = points
        .iter()
        .map(|[x, y]| 3.0 * x - 2.0 * y + 0.5)
        .collect();
    Ok((
        Tensor::from_slice(points.as_flattened(), &[size, 2])?,
        Tensor::from_vec::<f32>(heights, &[size, 1])?,
    ))
}

/// Asks the trainer for its model's height at one point.
#[function]
async fn quiz(cx: rpc_core::CallContext) -> Result<String> {
    let point = Tensor::from_vec(vec![1.0f32, 1.0], &[1, 2])?;
    let height: Tensor = cx
        .call(cx.caller(), Call::by_name("predict", (point,)))
        .await?;
    Ok(format!(
        "Rust was told {:.2}, and expected 1.50",
        height.item::<f32>()?
    ))
}

fn main() -> Result<()> {
    Ok(Agent::builder("server")
        .join_blocking()?
        .shutdown_blocking()?)
}
