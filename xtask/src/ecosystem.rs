//! Keeps other tensor libraries out of the default build, and checks the example that downloads a model.

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{throwaway_secret, workspace};

/// The example's downloads. They are linted, and left out of the tests, whose build they would slow.
pub(crate) const HUB: &str = "--features=rpc-gpt2/hub";

/// dlpark is not among them: the Python package always needs it.
const OPTIONAL: [&str; 3] = ["candle-core", "ndarray", "safetensors"];

/// With no arguments, `cargo tree` joins features as `cargo run --example tour` does: those of every crate
/// in the workspace, with their dev-dependencies. That covers `cargo build` too.
pub(crate) fn stays_optional(sh: &Shell) -> Result<()> {
    let workspace = &workspace();
    let default = cmd!(sh, "cargo tree --prefix none").read()?;
    let tested = cmd!(sh, "cargo tree --prefix none {workspace...}").read()?;
    compare(&default, &tested)
}

/// A crate's name starts each line of a tree.
fn compare(default: &str, tested: &str) -> Result<()> {
    for name in OPTIONAL {
        let is_in = |tree: &str| tree.lines().any(|it| it.split(' ').next() == Some(name));
        ensure!(
            !is_in(default),
            "the default build and the README's first command need {name}; `cargo tree --invert {name} --edges features` shows how"
        );
        ensure!(is_in(tested), "the tests do not build {name}");
    }
    Ok(())
}

pub(crate) fn gpt2(sh: &Shell) -> Result<()> {
    let example = cmd!(sh, "cargo run --release --example pipeline_gpt2");
    Ok(example.envs([throwaway_secret()]).run()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEAN: &str = "rpc-core v0.1.0 (/home/candle-core/tensor-rpc)\nhalf v2.7.1\n";
    const FULL: &str = "candle-core v0.11.1\nndarray v0.17.2\nsafetensors v0.8.0 (*)\n";

    #[test]
    fn a_library_must_be_in_the_tests_and_out_of_the_default_build() {
        compare(LEAN, FULL).unwrap();
        let error = compare(&format!("{LEAN}candle-core v0.11.1\n"), FULL).unwrap_err();
        assert!(error.to_string().contains("need candle-core"), "{error}");
        compare(LEAN, LEAN).unwrap_err();
    }
}
