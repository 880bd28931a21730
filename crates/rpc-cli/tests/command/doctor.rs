//! `tensor-rpc doctor`.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::launch::{assert_has, printed, tensor_rpc};

#[test]
fn a_sound_host_passes_and_its_secret_is_not_shown() {
    let secret = "0123456789abcdef0123456789abcdef";
    let mut command = tensor_rpc(&["doctor"]);
    let (code, text) = printed(
        command
            .env("TENSOR_RPC_SECRET", secret)
            .env("CUDA_VISIBLE_DEVICES", ""),
    );
    assert_eq!(code, Some(0), "{text}");
    assert_has(&text, &["ok", "secret", "fingerprint"]);
    assert_has(&text, &["ok", "shared memory"]);
    assert_has(&text, &["ok", "TCP", "127.0.0.1"]);
    assert_has(&text, &["note", "CUDA", "stay on the CPU"]);
    assert!(!text.contains(secret));
}

#[test]
fn each_fault_comes_with_its_fix() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    for (variable, value, code, words) in [
        (
            "TENSOR_RPC_SECRET",
            "abc",
            0,
            ["note", "secret", "openssl rand"],
        ),
        (
            "TENSOR_RPC_TRANSPORTS",
            "TCP",
            0,
            ["note", "shared memory", "add shm"],
        ),
        (
            "TENSOR_RPC_LOG",
            "loud",
            1,
            ["FAIL", "TENSOR_RPC_LOG", "debug"],
        ),
        (
            "TENSOR_RPC_CALL_WINDOW",
            "lots",
            1,
            ["FAIL", "TENSOR_RPC_CALL_WINDOW", "64MiB"],
        ),
        (
            "TENSOR_RPC_BIND",
            &taken,
            1,
            ["FAIL", &taken, "TENSOR_RPC_BIND"],
        ),
        (
            "TENSOR_RPC_TRACE",
            "/dev/null/x",
            1,
            ["FAIL", "TENSOR_RPC_TRACE", "folder"],
        ),
        (
            "TENSOR_RPC_TRANSPORT",
            "tcp",
            0,
            ["note", "TENSOR_RPC_TRANSPORT", "spelling"],
        ),
        (
            "TENSOR_RPC_MAX_MESSAGE_SIZE",
            "64KiB",
            0,
            ["ok", "TCP", "a call went"],
        ),
        (
            "MASTER_ADDR",
            "127.0.0.1",
            1,
            ["FAIL", "store", "MASTER_PORT"],
        ),
    ] {
        let ended = printed(tensor_rpc(&["doctor"]).env(variable, value));
        assert_has(&ended.1, &words);
        assert_eq!(ended.0, Some(code), "{}", ended.1);
    }
}

#[test]
fn a_secret_file_that_others_can_read_fails() {
    let home = tempfile::tempdir().unwrap();
    let mut command = tensor_rpc(&["doctor"]);
    command
        .env_remove("TENSOR_RPC_SECRET")
        .env("XDG_CONFIG_HOME", home.path());
    assert_has(&printed(&mut command).1, &["ok", "secret file"]);
    let file = home.path().join("tensor-rpc/secret");
    fs::set_permissions(file, fs::Permissions::from_mode(0o644)).unwrap();
    let (code, text) = printed(&mut command);
    assert_has(&text, &["FAIL", "chmod 600"]);
    assert_eq!(code, Some(1));
}

#[test]
fn low_limits_are_found_by_really_using_shared_memory() {
    let mut command = Command::new("sh");
    command.args(["-c", "ulimit -n 200; ulimit -v 8000000; exec \"$0\" doctor"]);
    let text = printed(
        command
            .arg(env!("CARGO_BIN_EXE_tensor-rpc"))
            .env("TENSOR_RPC_SECRET", "the tests'"),
    )
    .1;
    assert_has(&text, &["note", "descriptors", "200", "ulimit -n"]);
    assert_has(
        &text,
        &[
            "note",
            "shared memory",
            "would use TCP",
            "TENSOR_RPC_SHARED_MEMORY_SIZE",
        ],
    );
    assert_has(&text, &["note", "memory", "ulimit -v"]);
}
