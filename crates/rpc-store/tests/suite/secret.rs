//! Where the secret comes from, and what its proofs cover.

use std::{
    env,
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    process::Stdio,
};

use rpc_store::{Secret, SecretError};

use crate::fixture::{assert_mentions, rerun, secret};

fn fingerprint(secret: &Secret) -> String {
    format!("{:?}", secret.prove("test", &[]))
}

#[test]
fn a_proof_covers_the_secret_the_purpose_and_the_split_of_its_parts() {
    let proof = secret().prove("a", &[b"b", b"c"]);
    assert!(secret().verify("a", &[b"b", b"c"], &proof));
    assert!(!secret().verify("x", &[b"b", b"c"], &proof));
    assert!(!secret().verify("a", &[b"bc", b""], &proof));
    assert!(!secret().verify("a", &[b"b", b"c"], &proof[..31]));
    let other = Secret::new("another").unwrap();
    assert!(!other.verify("a", &[b"b", b"c"], &proof));
}

#[test]
fn text_is_trimmed_must_not_be_blank_and_is_never_shown() {
    let [typed, clean] = ["\u{feff} word\r\n", "word"].map(|text| Secret::new(text).unwrap());
    assert_eq!(fingerprint(&typed), fingerprint(&clean));
    assert!(matches!(Secret::new(" \n"), Err(SecretError::Empty)));
    assert_eq!(format!("{clean:?}"), "Secret(..)");
}

#[test]
fn a_file_that_is_exposed_or_empty_is_refused_with_the_fix() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("secret");
    Secret::load_in(folder.path()).unwrap();
    fs::write(&path, "\n").unwrap();
    assert_mentions(&Secret::load_in(folder.path()).unwrap_err(), &["delete it"]);
    fs::set_permissions(&path, Permissions::from_mode(0o640)).unwrap();
    let error = Secret::load_in(folder.path()).unwrap_err();
    assert_mentions(&error, &["chmod 600", path.to_str().unwrap()]);
}

#[test]
fn racing_processes_share_one_private_file_unless_the_variable_is_set() {
    if env::var_os("TEST_LOADS_SECRET").is_some() {
        io::read_to_string(io::stdin()).unwrap(); // the starting signal
        return eprint!("{}", fingerprint(&Secret::load().unwrap()));
    }
    let home = tempfile::tempdir().unwrap();
    let start = |variable: Option<&str>| {
        rerun("secret::racing_processes_share_one_private_file_unless_the_variable_is_set")
            .env("TEST_LOADS_SECRET", "1")
            .env("HOME", home.path())
            .env_remove("XDG_CONFIG_HOME")
            .env_remove("TENSOR_RPC_SECRET")
            .envs(variable.map(|text| ("TENSOR_RPC_SECRET", text)))
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
    };
    let variables = [None; 16].into_iter().chain([Some("given")]);
    let mut racers: Vec<_> = variables.map(|given| start(given).unwrap()).collect();
    racers.iter_mut().for_each(|racer| racer.stdin = None);
    let outputs = racers.into_iter().map(|r| r.wait_with_output().unwrap());
    let seen: Vec<_> = outputs
        .map(|o| String::from_utf8(o.stderr).unwrap())
        .collect();

    let folder = home.path().join(".config/tensor-rpc");
    let text = fs::read_to_string(folder.join("secret")).unwrap();
    let mut expected = vec![fingerprint(&Secret::new(&text).unwrap()); 16];
    expected.push(fingerprint(&Secret::new("given").unwrap()));
    assert_eq!(seen, expected);
    assert_eq!(text.trim().len(), 64);
    let metadata = fs::metadata(folder.join("secret")).unwrap();
    assert_eq!(metadata.permissions().mode() & 0o777, 0o600);
    assert_eq!(fs::read_dir(folder).unwrap().count(), 1);
}
