//! The forms of function that `#[function]` accepts.

use std::sync::Arc;

use rpc_core::store::{MemoryStore, Secret};
use rpc_core::{Agent, Call, CallContext, CallErrorKind, function};

#[function]
fn nothing() {}

/// Patterns, names that the expansion also uses, and a raw identifier.
#[function]
fn r#match((a, b): (u8, u8), mut cx: u8, message: u8, _: bool) -> u8 {
    cx += a * b;
    cx + message
}

#[function(name = "math.factorial")]
async fn factorial(cx: CallContext, n: u64) -> Result<u64, rpc_core::CallError> {
    Ok(if n == 0 {
        1
    } else {
        n * cx.call(cx.info(), factorial(n - 1)).await?
    })
}

#[function]
fn refuse() -> Result<(), String> {
    Err("no".to_owned())
}

#[function]
fn aliased() -> std::fmt::Result {
    Ok(())
}

#[test]
fn functions_of_every_form_can_be_called() {
    let builder = Agent::builder("solo")
        .world_size(1)
        .rank(0)
        .store(Arc::new(MemoryStore::new()));
    let agent = builder
        .secret(Secret::new("test").unwrap())
        .join_blocking()
        .unwrap();
    assert_eq!(agent.call_blocking(0, nothing()), Ok(()));
    assert_eq!(agent.call_blocking(0, aliased()), Ok(()));
    assert_eq!(agent.call_blocking(0, r#match((2, 3), 1, 10, true)), Ok(17));
    assert_eq!(
        agent.call_blocking(0, Call::by_name("match", ((2, 3), 1, 10, true))),
        Ok(17)
    );
    assert_eq!(
        agent.call_blocking(0, Call::by_name("math.factorial", (5,))),
        Ok(120)
    );
    assert_eq!(
        agent.call_blocking(0, refuse()).unwrap_err().kind(),
        &CallErrorKind::Failed("no".to_owned())
    );
    let untupled = agent.call_blocking(0, Call::<u64>::by_name("math.factorial", 5));
    assert!(untupled.unwrap_err().to_string().contains("`(x,)`"));
    let mistyped = agent.call_blocking(0, Call::<u64>::by_name("math.factorial", ("x",)));
    assert!(
        mistyped
            .unwrap_err()
            .to_string()
            .ends_with("found a string")
    );
    agent.shutdown_blocking().unwrap();
}
