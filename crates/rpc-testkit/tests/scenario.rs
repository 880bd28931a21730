//! The kit's own promises: a failure, a race or a hang fails the test, and workers do not outlive it.
#![cfg(target_os = "linux")]

use std::time::Duration;
use std::{future, thread};

use rpc_testkit::sim::{Stream, sim};
use rpc_testkit::{Worker, pattern, reserve_port, scenario, scenario_within, until};

#[test]
#[should_panic(expected = "the scenario failed")]
fn a_panic_in_the_body_fails_the_test() {
    scenario(async { panic!("on purpose") });
}

#[test]
#[should_panic(expected = "still running")]
fn a_hang_fails_the_test() {
    scenario_within(Duration::from_millis(200), future::pending());
}

#[test]
#[should_panic(expected = "race on the simulated device")]
fn a_race_on_the_simulated_device_fails_the_test() {
    scenario(async {
        let x = pattern::tensor(8, 0).to_device(sim(0)).unwrap();
        // Nothing makes this stream follow the upload.
        Stream::new().fill_untracked(&x, 1);
    });
}

#[test]
fn a_frozen_worker_dies_with_whoever_started_it() {
    scenario(async {
        let starter = thread::spawn(|| {
            let worker = Worker::named("alone").ranked(0, 1, reserve_port()).spawn();
            futures::executor::block_on(worker.joined()).unwrap();
            worker.freeze();
            worker
        });
        let worker = starter.join().unwrap();
        let process = procfs::process::Process::new(worker.pid() as i32).unwrap();
        until("the worker to die", || process.stat().unwrap().state == 'Z').await;
    });
}
