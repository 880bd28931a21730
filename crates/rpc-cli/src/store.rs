//! `tensor-rpc store`: a store that outlives groups.

use std::process::ExitCode;

use anyhow::{Result, bail};
use rpc_store::{Encryption, Protocol, Secret, StoreServer, StoreUrl, Trust};

use crate::signals::{ENDING, Signals};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// grpc://HOST:PORT, which asks clients for the secret, or tcp://HOST:PORT, which speaks
    /// PyTorch's TCPStore protocol to anyone. The host 0.0.0.0 means every interface
    #[arg(long, value_name = "URL")]
    listen: StoreUrl,
}

pub(crate) async fn serve(options: Options) -> Result<ExitCode> {
    let mut signals = Signals::catch(ENDING)?;
    let (host, port, protocol) = match options.listen {
        StoreUrl::Tcp { host, port } => (host, port, Protocol::Tcp),
        StoreUrl::Grpc { host, port } => {
            let encryption = Encryption::from_env().map_err(anyhow::Error::msg)?;
            let secret = Secret::load()?;
            (host, port, Protocol::Grpc(Trust { secret, encryption }))
        }
        other => bail!("cannot serve {other}: listen on grpc://HOST:PORT or tcp://HOST:PORT"),
    };
    let server = StoreServer::host(&host, port, protocol).await?;
    println!("serving {}", server.url());
    signals.next().await;
    Ok(ExitCode::SUCCESS)
}
