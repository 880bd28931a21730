//! Generates text with GPT-2, whose layers are split over three worker processes as remote objects. It
//! fails unless the tokens equal those of the same model in one process.

mod files;
#[cfg(feature = "hub")]
mod hub;
#[path = "../../rpc-core/examples/launch/mod.rs"]
mod launch;
mod model;
mod pipeline;

use std::io::{self, Write};
use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Error, Result, ensure};
use clap::Parser;
use rpc_core::Agent;
use tokenizers::{DecodeOptions, EncodeOptions};

use crate::files::{Config, Files};
use crate::model::Part;
use crate::pipeline::Pipeline;

/// The first feeds tokens to the others, which hold the model.
const WORKERS: [&str; 4] = ["driver", "stage0", "stage1", "stage2"];

/// Generates text with GPT-2, split over three worker processes.
#[derive(Parser)]
#[command(bin_name = "cargo run --release --example pipeline_gpt2 --")]
struct Options {
    /// The text to continue
    #[arg(default_value = "The three workers looked at each other, and")]
    prompt: String,
    /// A folder with config.json, model.safetensors and tokenizer.json [default: openai-community/gpt2, from Hugging Face]
    #[arg(long, value_name = "FOLDER")]
    model: Option<PathBuf>,
    /// The most tokens to generate
    #[arg(long, default_value = "64")]
    tokens: NonZero<usize>,
}

fn main() -> Result<ExitCode> {
    // Here too, so that help and mistakes are printed once.
    Options::parse();
    launch::run(&WORKERS, work)
}

fn work(name: &str) -> Result<()> {
    let agent = launch::builder(name).join_blocking()?;
    let outcome = match name == WORKERS[0] {
        true => drive(&agent, &Options::parse()),
        false => Ok(()),
    };
    let shutdown = agent.shutdown_blocking(); // serves until the driver is done
    outcome.and(shutdown.map_err(Error::from))
}

fn drive(agent: &Agent, options: &Options) -> Result<()> {
    let files = match &options.model {
        Some(folder) => Files::in_folder(folder)?,
        #[cfg(feature = "hub")]
        None => hub::download()?,
        #[cfg(not(feature = "hub"))]
        None => anyhow::bail!("built without the `hub` feature: name a folder with --model"),
    };
    let (config, tokenizer) = (files.config()?, files.tokenizer()?);
    let encoded = tokenizer.encode(options.prompt.as_str(), &EncodeOptions::default());
    let prompt = encoded.wait().map_err(Error::from_boxed)?[0].ids().to_vec();
    let (count, places) = (options.tokens.get(), config.n_positions);
    ensure!(!prompt.is_empty(), "the prompt is empty");
    ensure!(
        prompt.len().saturating_add(count) <= places,
        "the prompt's {} tokens and {count} more do not fit in the model's {places} positions",
        prompt.len()
    );

    let mut pipeline = Pipeline::load(agent, &WORKERS[1..], &files)?;
    let mut text = tokenizer.decode_stream(prompt.clone(), DecodeOptions::default());
    show(&format!("\n{}", options.prompt))?;
    let tokens = generate(&config, &prompt, count, |input| {
        let token = pipeline.next_token(input)?;
        let piece = text.step(&[token]).map_err(Error::from_boxed)?;
        show(&piece.unwrap_or_default())?;
        Ok(token)
    })?;
    show("\n\n")?;
    let (total, in_rpc) = (pipeline.elapsed(), pipeline.time_in_rpc()?);
    drop(pipeline);

    let mut whole = Part::load(&files, 0, 1)?;
    let expected = generate(&config, &prompt, count, |input| {
        let input = candle_core::Tensor::new(input, &candle_core::Device::Cpu)?;
        Ok(whole.forward(input)?.to_scalar()?)
    })?;
    ensure!(
        tokens == expected,
        "the pipeline gave the tokens {tokens:?}, and one process gives {expected:?}"
    );
    println!("the {} tokens match those of one process", tokens.len());
    let share = 100.0 * in_rpc.div_duration_f64(total);
    println!("time in RPC: {share:.2}%, or {in_rpc:.1?} of {total:.2?}");
    Ok(())
}

/// Gives `next_token` the prompt and then each of its own answers, until the text ends or has `count` more.
fn generate(
    config: &Config,
    prompt: &[u32],
    count: usize,
    mut next_token: impl FnMut(&[u32]) -> Result<u32>,
) -> Result<Vec<u32>> {
    let mut tokens = vec![next_token(prompt)?];
    while let Some(&last) = tokens.last()
        && tokens.len() < count
        && Some(last) != config.eos_token_id
    {
        tokens.push(next_token(&[last])?);
    }
    Ok(tokens)
}

fn show(text: &str) -> Result<()> {
    let mut out = io::stdout();
    let written = out.write_all(text.as_bytes()).and_then(|()| out.flush());
    written.context("cannot print the text")
}
