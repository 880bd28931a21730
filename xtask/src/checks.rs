//! The checks that run inside the checkout.

use std::env;

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::ecosystem::{self, HUB};
use crate::{python, throwaway_secret, workspace};

pub(crate) fn lint(sh: &Shell) -> Result<()> {
    let workspace = &workspace();
    cmd!(sh, "cargo fmt --all --check").run()?;
    licences_and_duplicates(sh)?;
    ecosystem::stays_optional(sh)?;
    cmd!(
        sh,
        "cargo clippy {workspace...} {HUB} --all-targets -- -D warnings"
    )
    .run()?;
    let doc = cmd!(sh, "cargo doc {workspace...} {HUB} --no-deps");
    let users = env::var("RUSTDOCFLAGS").unwrap_or_default();
    Ok(doc.env("RUSTDOCFLAGS", users + " -D warnings").run()?)
}

fn licences_and_duplicates(sh: &Shell) -> Result<()> {
    let version = cmd!(sh, "cargo deny --version").ignore_stderr().read();
    version.context("the lint needs cargo-deny: run `cargo install --locked cargo-deny`")?;
    // It finds deny.toml beside the manifest. The option that names the file differs between versions.
    let graph = [
        "--manifest-path=xtask/Cargo.toml",
        "--workspace",
        "--locked",
    ];
    let check = cmd!(
        sh,
        "cargo deny {graph...} check --deny warnings licenses bans"
    );
    Ok(check.run()?)
}

pub(crate) fn test(sh: &Shell) -> Result<()> {
    let workspace = &workspace();
    cmd!(sh, "cargo test {workspace...}").run()?;
    python::test(sh)?;
    let models = cmd!(sh, "cargo test --package rpc-core --lib loom");
    let report = show_and_read(in_test_variant(models))?;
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
    let report = show_and_read(in_test_variant(tour))?;
    ensure!(
        report.contains("link: tcp"),
        "built without memfd, the example did not print \"link: tcp\""
    );
    Ok(())
}

/// One build serves the loom models and the portable example. Neither bears on the other's check.
fn in_test_variant(cargo: Cmd<'_>) -> Cmd<'_> {
    // A profile that differs keeps this build of rpc-core from evicting the ordinary one.
    let apart = ["--config", "profile.dev.package.rpc-core.debug=1"];
    cargo.args(apart).env("TENSOR_RPC_BUILD_TEST_VARIANT", "1")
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
