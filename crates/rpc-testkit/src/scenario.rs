//! Runs a test's body in a process of its own, under a time limit.
//!
//! The test's thread only supervises. It executes the test binary again, filtered to the same
//! test, and that process (the driver) reaches the same call and runs the body. Workers enter the
//! same way. So a body may measure or fork its own process whatever other tests are running.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::{CommandExt, parent_id};
use std::path::{Path, PathBuf};
use std::process::{self, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process_group, set_parent_process_death_signal, waitid,
};

use crate::wait::POLL;
use crate::{scale, serve, sim};

const TEST: &str = "RPC_TESTKIT_TEST";
const FOLDER: &str = "RPC_TESTKIT_FOLDER";
const PARENT: &str = "RPC_TESTKIT_PARENT";
const LIMIT: Duration = Duration::from_secs(120);
const FULL_SCALE_LIMIT: Duration = Duration::from_hours(2);
/// The driver's exit code on success. Zero would not do: a filter that matches no test gives it too.
const PASSED: i32 = 42;

/// Runs `body` as the driver, on a two-thread runtime, and fails the test after two minutes.
///
/// This must be the first thing the test does, since the driver and every worker repeat what
/// comes before it.
pub fn scenario(body: impl Future<Output = ()>) {
    scenario_within(LIMIT, body);
}

/// [`scenario`] with another time limit.
pub fn scenario_within(limit: Duration, body: impl Future<Output = ()>) {
    enter(limit, &[], || run(body));
}

/// [`scenario`] in which every TCP link and store connection is encrypted.
pub fn scenario_encrypted(body: impl Future<Output = ()>) {
    let variable = ("TENSOR_RPC_ENCRYPTION".to_owned(), "always".into());
    enter(LIMIT, &[variable], || run(body));
}

fn run(body: impl Future<Output = ()>) {
    let runtime = serve::two_thread_runtime();
    runtime.block_on(body);
    runtime.shutdown_background();
}

/// [`scenario`] with no tokio runtime in the driver.
pub fn scenario_blocking(body: impl FnOnce()) {
    enter(LIMIT, &[], body);
}

/// The temporary folder that stands in for the user's home and configuration folder.
pub fn config_folder() -> PathBuf {
    folder().join("config")
}

/// The temporary folder that this scenario's processes share.
pub fn folder() -> PathBuf {
    env::var_os(FOLDER).expect("not inside a scenario").into()
}

/// A command that enters the current scenario in a new process, which dies with the calling thread.
pub(crate) fn child_command() -> Command {
    test_command(&env::var(TEST).expect("not inside a scenario"))
}

fn test_command(test: &str) -> Command {
    let mut command = Command::new(env::current_exe().expect("the test binary's path"));
    command
        .args([test, "--exact", "--nocapture", "--include-ignored", "-q"])
        .env(TEST, test)
        .env(PARENT, process::id().to_string());
    command
}

fn enter(limit: Duration, variables: &[(String, OsString)], body: impl FnOnce()) {
    let Ok(parent) = env::var(PARENT) else {
        return supervise_test(scale(limit, FULL_SCALE_LIMIT), variables);
    };
    // A signal from the kernel also ends a frozen process, which could not watch a pipe.
    set_parent_process_death_signal(Some(Signal::KILL)).expect("a parent-death signal");
    assert_eq!(parent, parent_id().to_string(), "the parent is gone");
    rpc_core::log_to_stderr().expect("a log level");
    serve::exit_after_serving_if_worker();
    body();
    process::exit(PASSED);
}

fn supervise_test(limit: Duration, variables: &[(String, OsString)]) {
    let ending = supervise(
        thread::current().name().expect("a test's thread"),
        variables,
        limit,
    );
    print!("{}", ending.output);
    assert!(
        ending.in_time,
        "the scenario was still running after {limit:?}"
    );
    assert!(ending.passed(), "the scenario failed: {}", ending.status);
    if let Some(fault) = background_fault(&ending.output) {
        panic!("in the background: {fault}");
    }
}

/// How a scenario's driver ended.
pub struct Ending {
    /// What its processes printed.
    pub output: String,
    /// False if it was killed at its time limit.
    pub in_time: bool,
    /// Its exit status.
    pub status: ExitStatus,
}

impl Ending {
    /// Whether its body ran to the end.
    pub fn passed(&self) -> bool {
        self.status.code() == Some(PASSED)
    }
}

/// The first line of a scenario's output that tells of a library's panic, or of a simulated race.
pub fn background_fault(output: &str) -> Option<&str> {
    let libraries = ["rpc-core", "rpc-store", "rpc-cuda"];
    let signs = libraries.map(|library| format!("panicked at crates/{library}/src"));
    let tells = |line: &&str| line.contains(sim::RACE) || signs.iter().any(|it| line.contains(it));
    output.lines().find(tells)
}

/// The name given to [`supervise`], if this process is one of that scenario's.
pub fn entered() -> Option<String> {
    env::var(TEST).ok()
}

/// Runs a scenario of a program that is not a test, with these variables added.
///
/// The program is executed again. It must first ask [`entered`], and then call [`scenario`].
pub fn supervise(name: &str, variables: &[(String, OsString)], limit: Duration) -> Ending {
    watch_over(name, variables, limit, io::sink())
}

/// [`supervise`] for a long scenario, whose output is also printed as it comes.
pub fn supervise_aloud(name: &str, limit: Duration) -> Ending {
    watch_over(name, &[], limit, io::stdout())
}

fn watch_over(
    name: &str,
    variables: &[(String, OsString)],
    limit: Duration,
    mut echo: impl Write,
) -> Ending {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let log = folder.path().join("output");
    let mut driver = driver_command(name, folder.path(), &log)
        .and_then(|mut command| command.envs(variables.iter().cloned()).spawn())
        .expect("the driver starts");
    let pid = Pid::from_child(&driver);
    let mut unread = File::open(&log).expect("the scenario's output");
    // A reader that has gone, as `head` does, must not cut the scenario's end short.
    let mut pass_on = || drop(io::copy(&mut unread, &mut echo));

    // The driver is reaped only after the kill, so that its id still names our process group.
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let ended = || waitid(WaitId::Pid(pid), peek).expect("a child").is_some();
    let deadline = Instant::now() + limit;
    while !ended() && Instant::now() < deadline {
        pass_on();
        thread::sleep(POLL);
    }
    let in_time = ended();
    kill_process_group(pid, Signal::KILL).expect("the scenario's processes end");
    let status = driver.wait().expect("the driver's status");

    pass_on();
    let output = fs::read(log).expect("the scenario's output");
    let output = String::from_utf8_lossy(&output).into_owned();
    Ending {
        output,
        in_time,
        status,
    }
}

/// The driver leads a process group, has its own secret and sees none of the user's settings.
fn driver_command(test: &str, folder: &Path, log: &Path) -> io::Result<Command> {
    let mut command = test_command(test);
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        let ours = [
            "TENSOR_RPC_",
            "MASTER_",
            "RANK",
            "WORLD_SIZE",
            "TORCHELASTIC_",
            "OMPI_",
            "SLURM_",
        ];
        if text != "TENSOR_RPC_LOG" && ours.iter().any(|prefix| text.starts_with(prefix)) {
            command.env_remove(&name);
        }
    }
    let config = folder.join("config");
    fs::create_dir(&config)?;
    let log = File::options().create(true).append(true).open(log)?;
    command
        .env(FOLDER, folder)
        .env("HOME", &config)
        .env("XDG_CONFIG_HOME", &config)
        .env(
            "TENSOR_RPC_SECRET",
            format!("{:032x}", u128::from_le_bytes(rpc_core::store::nonce())),
        )
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log)
        .process_group(0);
    Ok(command)
}
