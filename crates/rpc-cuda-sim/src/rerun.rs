//! Runs a test's body in a new process that has the stand-in for its driver.

use std::time::Duration;
use std::{env, process, thread};

use crate::child::{self, PASSED};
use crate::{Setup, Sim};

const INSIDE: &str = "RPC_CUDA_SIM_INSIDE";
const LIMIT: Duration = Duration::from_secs(300);

/// Executes the current test again on the stand-in, where this call runs `body`.
///
/// The test fails if `body` panics or takes five minutes, or if any process has a violation. This
/// must be the first thing that the test does. `body` may start a scenario of rpc-testkit.
pub fn with_stand_in(setup: Setup, body: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        child::die_with_parent();
        body();
        process::exit(PASSED);
    }
    let (sim, mut command) = (Sim::new(), child::this_executable());
    command
        .arg(thread::current().name().expect("a test's thread"))
        .args(["--exact", "--nocapture", "--include-ignored", "-q"])
        .envs(sim.env(&setup))
        .env(INSIDE, "1");
    let ending = child::supervise(&mut command, LIMIT).expect("the test runs again");
    print!("{}", ending.output);
    sim.assert_clean();
    assert_eq!(ending.code, Ok(PASSED), "the test failed");
}
