//! Trains a linear model on a parameter server with several trainers, each in a process of its own.
//! The server applies one update for each batch of gradients. It fails unless the weights equal those of
//! the same training in one process.

mod launch;

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use rpc_core::{Agent, Tensor, object};
use tokio::sync::watch;

const WORKERS: [&str; 4] = ["server", "trainer0", "trainer1", "trainer2"];
const TRAINERS: usize = WORKERS.len() - 1;
const FEATURES: usize = 32;
const BATCH: usize = 64;
const STEPS: usize = 300;
const RATE: f32 = 0.3;

struct ParameterServer {
    weights: watch::Sender<Tensor>,
    /// Those of the current step, by trainer, so that they add up in the same order every time.
    gradients: Mutex<BTreeMap<usize, Tensor>>,
}

#[object]
impl ParameterServer {
    fn weights(&self) -> Tensor {
        self.weights.borrow().clone()
    }

    /// Gives the new weights once every trainer has called. It takes `&self`, so these calls can wait
    /// side by side.
    async fn update(&self, trainer: usize, gradient: Tensor) -> Result<Tensor> {
        let mut weights = self.weights.subscribe();
        let batch = {
            let mut gradients = self.gradients.lock();
            gradients.insert(trainer, gradient);
            (gradients.len() == TRAINERS).then(|| std::mem::take(&mut *gradients))
        };
        if let Some(batch) = batch {
            self.weights
                .send_replace(descend(self.weights(), batch.into_values())?);
        }
        weights.changed().await?;
        Ok(weights.borrow().clone())
    }
}

fn main() -> Result<ExitCode> {
    launch::run(&WORKERS, work)
}

#[tokio::main]
async fn work(name: &str) -> Result<()> {
    let agent = launch::builder(name).join().await?;
    match agent.info().id().0 as usize {
        0 => serve(&agent).await?,
        rank => train(&agent, rank - 1).await?,
    }
    Ok(agent.shutdown().await?)
}

async fn serve(agent: &Agent) -> Result<()> {
    let server = agent.opaque_rref(ParameterServer {
        weights: watch::Sender::new(initial_weights()?),
        gradients: Mutex::default(),
    });
    agent.publish("parameters", &server);

    let losses = agent.everyone().all_gather(None::<[f32; 2]>).await?;
    for (trainer, [first, last]) in losses
        .into_iter()
        .filter_map(|(name, loss)| Some((name, loss?)))
    {
        println!("{trainer}: loss {first:.4} -> {last:.1e} in {STEPS} steps");
        ensure!(last < first / 1000.0, "{trainer} has not learnt");
    }
    let weights = server.local().await?.weights();
    ensure!(
        weights == train_in_one_process()?,
        "the weights differ from those of one process"
    );
    println!("the weights match those of one process, bit for bit");
    Ok(())
}

async fn train(agent: &Agent, trainer: usize) -> Result<()> {
    let server = agent
        .lookup::<ParameterServer>("server", "parameters")
        .await?;
    let (mut weights, mut losses) = (server.weights().await?, Vec::new());
    for step in 0..STEPS {
        let (loss, gradient) = gradient(&weights, trainer, step)?;
        losses.push(loss);
        weights = server.update(trainer, gradient).await?;
    }
    agent
        .everyone()
        .all_gather(Some([losses[0], losses[STEPS - 1]]))
        .await?;
    Ok(())
}

fn train_in_one_process() -> Result<Tensor> {
    (0..STEPS).try_fold(initial_weights()?, |weights, step| {
        let gradients = (0..TRAINERS).map(|trainer| Ok(gradient(&weights, trainer, step)?.1));
        descend(weights.clone(), gradients.collect::<Result<Vec<_>>>()?)
    })
}

fn initial_weights() -> Result<Tensor> {
    Ok(Tensor::from_vec(vec![0.0f32; FEATURES], &[FEATURES])?)
}

fn descend(mut weights: Tensor, gradients: impl IntoIterator<Item = Tensor>) -> Result<Tensor> {
    for gradient in gradients {
        let pairs = weights
            .as_mut_slice::<f32>()?
            .iter_mut()
            .zip(gradient.as_slice::<f32>()?);
        pairs.for_each(|(weight, slope)| *weight -= RATE * slope / TRAINERS as f32);
    }
    Ok(weights)
}

/// The mean squared error on one trainer's batch of made-up data, and its gradient.
fn gradient(weights: &Tensor, trainer: usize, step: usize) -> Result<(f32, Tensor)> {
    let (weights, mut random) = (
        weights.as_slice::<f32>()?,
        fastrand::Rng::with_seed((step * TRAINERS + trainer) as u64),
    );
    let (mut loss, mut gradient) = (0.0, vec![0.0; FEATURES]);
    for _ in 0..BATCH {
        let x: [f32; FEATURES] = std::array::from_fn(|_| 2.0 * random.f32() - 1.0);
        let error: f32 = (0..FEATURES)
            .map(|i| (weights[i] - (i as f32).sin()) * x[i])
            .sum();
        loss += error * error / BATCH as f32;
        (0..FEATURES).for_each(|i| gradient[i] += 2.0 * error * x[i] / BATCH as f32);
    }
    Ok((loss, Tensor::from_vec(gradient, &[FEATURES])?))
}
