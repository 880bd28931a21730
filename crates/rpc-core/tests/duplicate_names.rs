//! Two functions of one name keep a program from joining, so they need a program of their own.

use rpc_core::{Agent, JoinError, function};

#[function]
fn step() {}

mod other {
    #[rpc_core::function(name = "step")]
    fn advance() {}
}

#[test]
fn two_functions_of_one_name_are_an_error_at_join() {
    let error = Agent::builder("worker").join_blocking().unwrap_err();
    assert!(matches!(
        error,
        JoinError::DuplicateFunction { name: "step", .. }
    ));
    assert!(
        error.to_string().contains("duplicate_names::other"),
        "{error}"
    );
}
