//! What the workers of these tests do.

use anyhow::{Result, bail};
use rpc_core::{CallContext, Tensor, function};
use rpc_testkit::event;

#[function]
pub(crate) async fn relay(cx: CallContext, to: String, x: Tensor, millis: u64) -> Result<Tensor> {
    tracing::info!("relaying");
    Ok(cx.call(&to, nap(x, millis)).await?)
}

#[function]
pub(crate) fn nap(x: Tensor, millis: u64) -> Tensor {
    tracing::info!("napping");
    std::thread::sleep(std::time::Duration::from_millis(millis));
    x
}

#[function]
pub(crate) async fn refuse(why: String) -> Result<()> {
    bail!(why)
}

/// Waits for `to`, which holds its thread for ever.
#[function]
pub(crate) async fn wait_for(cx: CallContext, to: String) -> Result<()> {
    Ok(cx.call(&to, hang()).await?)
}

#[function]
pub(crate) fn hang() {
    event::record("hanging");
    loop {
        std::thread::park();
    }
}

/// For the test kit's workers, which call with one text.
#[function]
async fn hang_on(_text: String) {
    event::record("hanging");
    std::future::pending().await
}
