//! Two workers whose metrics Prometheus can scrape, while one calls the other.
//!
//! `cargo run --example prometheus -- 127.0.0.1:9464 60` serves there for that many seconds. With no
//! arguments it makes a few calls, and prints what a scrape gives.

use std::env;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use metrics_exporter_prometheus::PrometheusBuilder;
use rpc_core::store::MemoryStore;
use rpc_core::{Agent, Tensor, Transport, function};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

#[function]
async fn mean(x: Tensor) -> Result<f32> {
    let values = x.as_slice::<f32>()?;
    ensure!(!values.is_empty(), "it has no elements");
    Ok(values.iter().sum::<f32>() / values.len() as f32)
}

#[tokio::main]
async fn main() -> Result<()> {
    let address: SocketAddr = match env::args().nth(1) {
        Some(address) => address.parse().context("expected IP:PORT")?,
        None => TcpListener::bind("127.0.0.1:0")?.local_addr()?,
    };
    let seconds = env::args().nth(2).map_or(Ok(2), |text| text.parse());
    let end = Instant::now() + Duration::from_secs(seconds.context("expected seconds")?);

    // These two steps are all that a program needs: a recorder, and then `metrics(true)`.
    PrometheusBuilder::new()
        .with_http_listener(address)
        .install()?;
    let store = Arc::new(MemoryStore::new());
    let join = |name| {
        let builder = Agent::builder(name).metrics(true).world_size(2);
        builder
            .store(store.clone())
            .transports([Transport::Tcp])
            .join()
    };
    let (trainer, server) = tokio::try_join!(join("trainer"), join("server"))?;

    println!("Serving metrics at http://{address}/metrics");
    for len in (0..10).cycle().take_while(|_| Instant::now() < end) {
        let x = Tensor::from_vec(vec![1.0f32; len << 14], &[len << 14])?;
        // One call in ten fails, so that there are errors to count.
        ensure!(trainer.call("server", mean(x)).await.is_ok() == (len > 0));
        tokio::time::sleep(Duration::from_millis(10)).await;
    }

    let (mut scraper, mut page) = (TcpStream::connect(address).await?, String::new());
    scraper.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await?;
    scraper.read_to_string(&mut page).await?;
    let mut series: Vec<_> = page
        .lines()
        .filter(|line| line.starts_with("tensor_rpc_"))
        .collect();
    series.sort_unstable();
    println!("{}", series.join("\n"));
    ensure!(!series.is_empty(), "the scrape has no metrics: {page}");

    tokio::try_join!(trainer.shutdown(), server.shutdown())?;
    Ok(())
}
