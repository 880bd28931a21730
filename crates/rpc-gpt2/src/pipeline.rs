//! Parts of the model as remote objects, and the calls that pass a step through them.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rpc_core::{Agent, RRef, Tensor, function, object};

use crate::files::Files;
use crate::model::Part;

/// It stays on its worker, with its weights and its cache of keys and values.
struct Stage {
    part: Part,
    computing: Duration,
}

#[function]
fn load_stage(files: Files, index: usize, count: usize) -> Result<Stage> {
    Ok(Stage {
        part: Part::load(&files, index, count)?,
        computing: Duration::ZERO,
    })
}

#[object]
impl Stage {
    fn forward(&mut self, input: Tensor) -> Result<Tensor> {
        let input = input.into_candle()?;
        let start = Instant::now();
        let output = self.part.forward(input)?;
        self.computing += start.elapsed();
        Ok(Tensor::from_candle(&output)?)
    }

    fn layers(&self) -> Range<usize> {
        self.part.layers.clone()
    }

    fn computing(&self) -> Duration {
        self.computing
    }
}

pub(crate) struct Pipeline {
    stages: Vec<RRef<Stage>>,
    elapsed: Duration,
}

impl Pipeline {
    /// Has all `workers` load their parts at once.
    pub(crate) fn load(agent: &Agent, workers: &[&str], files: &Files) -> Result<Self> {
        let load = |index| load_stage(files.clone(), index, workers.len()).no_timeout();
        let stages: Vec<_> = (workers.iter().enumerate())
            .map(|(index, &worker)| agent.remote(worker, load(index)))
            .collect();
        for (stage, &worker) in stages.iter().zip(workers) {
            let layers = stage.with().no_timeout().layers().wait()?;
            let link = agent.link(worker).context("no link")?.transport;
            println!("{worker}: layers {layers:?}, link: {link}");
        }
        let elapsed = Duration::ZERO;
        Ok(Self { stages, elapsed })
    }

    /// The likeliest token after all earlier ones and these.
    pub(crate) fn next_token(&mut self, tokens: &[u32]) -> Result<u32> {
        let start = Instant::now();
        let mut x = Tensor::from_slice(tokens, &[tokens.len()])?;
        for stage in &self.stages {
            x = stage.forward(x).wait()?;
        }
        self.elapsed += start.elapsed();
        Ok(x.item()?)
    }

    /// The time that all steps have taken.
    pub(crate) fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// All of that time in which no stage was computing: conversions, messages and waking threads.
    pub(crate) fn time_in_rpc(&self) -> Result<Duration> {
        let computing = self.stages.iter().map(|stage| stage.computing().wait());
        let computing = computing.sum::<Result<_, _>>()?;
        Ok(self.elapsed.saturating_sub(computing))
    }
}
