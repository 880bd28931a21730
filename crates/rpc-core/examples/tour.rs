//! Starts three worker processes on an embedded store, makes nested calls with tensors between them,
//! checks the results, and prints the link used and its speed.

mod launch;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rpc_core::{Agent, CallContext, DType, Tensor, function};

const WORKERS: [&str; 3] = ["trainer", "router", "server"];

/// What a worker's handlers share.
struct Bias(f32);

/// A plain function may compute or block: it runs on a pool of threads.
#[function]
fn scale(cx: CallContext, mut x: Tensor, by: f32) -> Result<Tensor> {
    let Bias(bias) = cx.state()?;
    x.as_mut_slice::<f32>()?
        .iter_mut()
        .for_each(|value| *value = *value * by + bias);
    Ok(x)
}

/// Goes on to the server, and then back to whoever called.
#[function]
async fn route(cx: CallContext, x: Tensor) -> Result<Tensor> {
    let x = cx.call("server", scale(x, 2.0)).await?;
    Ok(cx.call(cx.caller(), scale(x, 10.0)).await?)
}

#[function]
async fn echo(x: Tensor) -> Tensor {
    x
}

fn main() -> Result<ExitCode> {
    launch::run(&WORKERS, work)
}

#[tokio::main]
async fn work(name: &str) -> Result<()> {
    let bias = Bias(if name == "server" { 1.0 } else { 0.5 });
    let agent = launch::builder(name).state(bias).join().await?;
    if name == "trainer" {
        train(&agent).await?;
    }
    agent.shutdown().await?; // serves until every worker is done
    Ok(())
}

async fn train(agent: &Agent) -> Result<()> {
    let workers: Vec<_> = agent.workers().iter().map(ToString::to_string).collect();
    println!("workers: {}", workers.join(", "));

    let values: Vec<f32> = (0..1 << 18).map(|value| (value % 100) as f32).collect();
    let y = agent
        .call("router", route(Tensor::from_slice(&values, &[512, 512])?))
        .await?;
    let expected = values.iter().map(|value| (value * 2.0 + 1.0) * 10.0 + 0.5);
    ensure!(
        y.shape() == [512, 512] && expected.eq(y.to_vec::<f32>()?),
        "a wrong result"
    );
    println!("trainer -> router -> server, and back through trainer: {y:?} is right");

    agent.ready("server").await?;
    println!(
        "link: {}",
        agent.link("server").context("no link")?.transport
    );
    for (label, bytes, calls) in [
        ("8 B", 8, 20_000),
        ("1 MiB", 1 << 20, 500),
        ("64 MiB", 64 << 20, 15),
    ] {
        let time = median_echo(agent, bytes, calls).await?;
        let rate = bytes as f64 / time.as_secs_f64() / 1e9;
        let rate = if bytes > 8 {
            format!(", {rate:.1} GB/s")
        } else {
            String::new()
        };
        println!("echo of {label:>6}: {time:>8.1?}{rate}");
    }
    Ok(())
}

async fn median_echo(agent: &Agent, bytes: usize, calls: usize) -> Result<Duration> {
    let mut x = Tensor::zeros(DType::U8, &[bytes])?;
    x.as_bytes_mut()?.fill(1);
    let mut times = Vec::new();
    for call in 0..calls {
        x.as_bytes_mut()?[bytes - 1] = call as u8;
        let start = Instant::now();
        let y = agent.call("server", echo(x.clone())).await?;
        times.push(start.elapsed());
        ensure!(
            y.as_bytes()?[bytes - 1] == call as u8 && (call > 0 || y == x),
            "a wrong echo"
        );
    }
    times.sort();
    Ok(times[calls / 2])
}
