//! The cases of a group's start, against PyTorch: joining, and the store under load.

mod child;
pub(crate) mod join;
pub(crate) mod store;

use anyhow::Result;
use clap::ValueEnum;

use crate::scoreboard::Scoreboard;
use crate::target::Verdict;

/// What a process that one of these cases starts is for.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum Part {
    Joiner,
    StoreHost,
}

pub(crate) fn play(part: Part) -> Result<()> {
    match part {
        Part::Joiner => runtime()?.block_on(join::take_part()),
        Part::StoreHost => runtime()?.block_on(store::host()),
    }
}

fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_all().build()
}

/// `values` must not be empty.
fn median(mut values: Vec<f64>) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Records and prints how `speedup` over PyTorch, if that was run, stands to its target.
fn judge(what: &str, speedup: Option<f64>, target: f64, scoreboard: &mut Scoreboard) {
    let verdict = speedup.map_or(Verdict::NotJudged, |ratio| Verdict::of(ratio >= target));
    scoreboard.record(verdict);
    let ratio = speedup.map_or("no --python given".into(), |ratio| format!("{ratio:.1}x"));
    let word = verdict.word();
    println!("{what}, against PyTorch: {ratio} (at least {target}x): {word}.\n");
}
