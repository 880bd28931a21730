//! The README's first program: its source, and a run of its two workers.

use std::io::read_to_string;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::throwaway_secret;

const EXPECTED: &str = "[2.0, 4.0]";
const PATIENCE: Duration = Duration::from_secs(60);

/// The first Rust block of `readme`.
pub(crate) fn source(readme: &str) -> Result<String> {
    let mut lines = readme.lines();
    lines
        .find(|line| line.trim_end() == "```rust")
        .context("README.md has no ```rust block")?;
    let block = lines.take_while(|line| !line.starts_with("```"));
    Ok(block.flat_map(|line| [line, "\n"]).collect())
}

/// Runs `program` as "trainer" and "server", and checks what the trainer prints.
pub(crate) fn run(program: &Path) -> Result<()> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?
        .local_addr()?
        .port();
    let secret = throwaway_secret();
    let start = |name, rank, output| {
        let process = Command::new(program)
            .arg(name)
            .env("RANK", rank)
            .env("WORLD_SIZE", "2")
            .env("MASTER_ADDR", Ipv4Addr::LOCALHOST.to_string())
            .env("MASTER_PORT", port.to_string())
            .envs([secret.clone()])
            .stdout(output)
            .spawn()?;
        anyhow::Ok(Worker { name, process })
    };
    let mut trainer = start("trainer", "0", Stdio::piped())?;
    let mut server = start("server", "1", Stdio::inherit())?;

    let deadline = Instant::now() + PATIENCE;
    // Both are asked each time, so that either one's failure ends the wait.
    while !(trainer.has_succeeded()? & server.has_succeeded()?) {
        ensure!(
            Instant::now() < deadline,
            "the workers did not finish in {PATIENCE:?}"
        );
        sleep(Duration::from_millis(20));
    }
    let printed = read_to_string(trainer.process.stdout.take().expect("it is piped"))?;
    ensure!(
        printed.trim() == EXPECTED,
        "the trainer printed {printed:?} instead of {EXPECTED}"
    );
    Ok(())
}

/// A process that is killed when it is dropped.
struct Worker {
    name: &'static str,
    process: Child,
}

impl Worker {
    /// False while it runs, and an error if it has failed.
    fn has_succeeded(&mut self) -> Result<bool> {
        let Some(status) = self.process.try_wait()? else {
            return Ok(false);
        };
        ensure!(status.success(), "the {} failed: {status}", self.name);
        Ok(true)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // These fail only if the worker has ended already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_source_is_the_first_rust_block() {
        let readme = "```sh\nls\n```\n```rust\nfn main() {\n}\n```\n```rust\nlater\n```\n";
        assert_eq!(source(readme).unwrap(), "fn main() {\n}\n");
        source("```sh\nls\n```\n").unwrap_err();
    }

    #[cfg(unix)]
    #[test]
    fn a_program_that_fails_or_prints_something_else_fails_the_check() {
        let complaint = |program| run(Path::new(program)).unwrap_err().to_string();
        assert!(complaint("false").contains("failed"));
        assert!(complaint("echo").contains(r#"printed "trainer\n""#));
    }
}
