//! The checks that run inside the checkout.

use std::env;

use anyhow::{Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::{target_subfolder, throwaway_secret};

pub(crate) fn lint(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo fmt --all --check").run()?;
    cmd!(sh, "cargo clippy --workspace --all-targets -- -D warnings").run()?;
    let doc = cmd!(sh, "cargo doc --workspace --no-deps");
    Ok(with_flags(doc, "RUSTDOCFLAGS", "-D warnings").run()?)
}

pub(crate) fn test(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo test --workspace").run()?;
    let models = cmd!(sh, "cargo test --package rpc-core --lib loom");
    let report = show_and_read(with_test_cfgs(models))?;
    ensure!(
        tests_passed(&report) > 0,
        "no loom model ran: rpc-core has no test with \"loom\" in its path"
    );
    Ok(())
}

pub(crate) fn portable(sh: &Shell) -> Result<()> {
    let tour = cmd!(sh, "cargo run --package rpc-core --example tour")
        .envs([throwaway_secret()])
        // With the links limited to TCP, the example would pass with or without the fallback.
        .env_remove("TENSOR_RPC_TRANSPORTS");
    let report = show_and_read(with_test_cfgs(tour))?;
    ensure!(
        report.contains("link: tcp"),
        "built without memfd, the example did not print \"link: tcp\""
    );
    Ok(())
}

/// Each set of flags builds every dependency anew, so these two share one. Neither bears on the other's check.
fn with_test_cfgs(cargo: Cmd<'_>) -> Cmd<'_> {
    let cargo = cargo.env("CARGO_TARGET_DIR", target_subfolder("cfgs"));
    with_flags(
        cargo,
        "RUSTFLAGS",
        "--cfg tensor_rpc_loom --cfg tensor_rpc_no_memfd",
    )
}

/// Adds to the flags that the user has set.
fn with_flags<'a>(cargo: Cmd<'a>, variable: &str, flags: &str) -> Cmd<'a> {
    let users = env::var(variable).unwrap_or_default();
    cargo.env(variable, format!("{users} {flags}"))
}

/// Runs a command that must succeed, and returns its standard output after printing it.
fn show_and_read(command: Cmd<'_>) -> Result<String> {
    let line = command.to_string();
    eprintln!("$ {line}");
    let mut command = std::process::Command::from(command);
    let output = command.stderr(std::process::Stdio::inherit()).output()?;
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    print!("{text}");
    ensure!(
        output.status.success(),
        "`{line}` failed: {}",
        output.status
    );
    Ok(text)
}

/// Adds up the closing lines of `cargo test`.
fn tests_passed(report: &str) -> usize {
    let passed = |line: &str| {
        let (count, _) = line.strip_prefix("test result: ok. ")?.split_once(' ')?;
        count.parse::<usize>().ok()
    };
    report.lines().filter_map(passed).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filtered_and_ignored_tests_do_not_count_as_passed() {
        let none = "test result: ok. 0 passed; 0 failed; 2 ignored; 0 measured; 90 filtered out";
        assert_eq!(tests_passed(none), 0);
        let some = "running 12 tests\ntest result: ok. 12 passed; 0 failed; 0 ignored\n";
        assert_eq!(tests_passed(some), 12);
    }
}
