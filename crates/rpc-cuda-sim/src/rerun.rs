//! Runs a test's body in a new process that has the stand-in for its driver.

use std::fs::{self, File};
use std::process::{self, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Signal, set_parent_process_death_signal};

use crate::{Setup, Sim};

const INSIDE: &str = "RPC_CUDA_SIM_INSIDE";
const LIMIT: Duration = Duration::from_secs(300);
/// The exit code on success. Zero would not do: a filter that matches no test gives it too.
const PASSED: i32 = 43;

/// Executes the current test again on the stand-in, where this call runs `body`.
///
/// The test fails if `body` panics or takes five minutes, or if any process has a violation. This
/// must be the first thing that the test does. `body` may start a scenario of rpc-testkit.
pub fn with_stand_in(setup: Setup, body: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        set_parent_process_death_signal(Some(Signal::KILL)).expect("a parent-death signal");
        body();
        process::exit(PASSED);
    }
    let sim = Sim::new();
    let log = sim.folder().join("output");
    let output = File::options().create(true).append(true).open(&log);
    let output = output.expect("a file for the output");
    let mut child = Command::new(env::current_exe().expect("the test binary's path"))
        .arg(thread::current().name().expect("a test's thread"))
        .args(["--exact", "--nocapture", "--include-ignored", "-q"])
        .envs(sim.env(&setup))
        .env(INSIDE, "1")
        .stdin(Stdio::null())
        .stdout(output.try_clone().expect("a second descriptor"))
        .stderr(output)
        .spawn()
        .expect("the test starts again");

    let deadline = Instant::now() + LIMIT;
    while child.try_wait().expect("a child").is_none() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(5));
    }
    let in_time = child.try_wait().expect("a child").is_some();
    child.kill().expect("the child ends");
    let status = child.wait().expect("the child's status");

    let output = fs::read(log).expect("the test's output");
    print!("{}", String::from_utf8_lossy(&output));
    sim.assert_clean();
    assert!(in_time, "the test was still running after {LIMIT:?}");
    assert!(status.code() == Some(PASSED), "the test failed: {status}");
}
