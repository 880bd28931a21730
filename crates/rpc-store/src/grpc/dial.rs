//! Reaching a store, and proving the secret to it.

use std::time::Duration;

use super::{BANNER, Stream};
use crate::{Challenge, Role, StoreError, Trust, dial::judge, url::host_and_port};

/// An authenticated connection to the store.
pub(super) async fn dial(
    host: &str,
    port: u16,
    trust: &Trust,
    timeout: Duration,
) -> Result<Stream, StoreError> {
    let address = &host_and_port(host, port);
    crate::dial::dial(host, port, timeout, |stream| async move {
        let proving = async {
            let encryption = trust.encryption.on(&stream);
            let challenge = Challenge::exchange(stream, Role::Client, BANNER, encryption).await?;
            challenge.prove(&trust.secret, &[]).await
        };
        judge(address, proving.await)
    })
    .await
}
