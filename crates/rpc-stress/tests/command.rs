//! The command, from outside.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

use std::process::Command;

#[test]
fn a_run_in_which_nothing_happens_fails() {
    let mut stress = Command::new(env!("CARGO_BIN_EXE_stress"));
    let output = stress.args(["chaos", "--faults", "0"]).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(!output.status.success(), "{printed}");
    for missing in ["killed", "returned", "tcp, encrypted"] {
        let complaint = format!("this never happened: {missing}\n");
        assert!(printed.contains(&complaint), "{printed}");
    }
}
