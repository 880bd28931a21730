//! A worker's line to the benchmark process that started it.

use std::io::{Write, stdin, stdout};

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

/// The worker's end of the [protocol](crate::protocol).
pub(crate) struct Parent(UnboundedReceiver<String>);

impl Parent {
    /// Starts the thread that reads the parent's lines, and ends the process after the last.
    pub(super) fn attach() -> Self {
        let (sender, receiver) = unbounded_channel();
        std::thread::spawn(move || {
            for line in stdin().lines().map_while(Result::ok) {
                // With no receiver, the worker is already on its way out with an error.
                let _ = sender.send(line);
            }
            std::process::exit(0);
        });
        Self(receiver)
    }

    /// Returns every worker's port, by rank.
    pub(crate) async fn exchange_ports(&mut self, own: u16) -> Result<Vec<u16>> {
        self.tell(&own)?;
        self.hear().await
    }

    /// Waits until every worker with a job has come this far, and the parent has read its meters.
    pub(super) async fn checkpoint(&mut self) -> Result<()> {
        self.tell(&())?;
        self.hear().await
    }

    pub(super) fn tell(&self, message: &impl Serialize) -> Result<()> {
        Ok(writeln!(stdout(), "{}", serde_json::to_string(message)?)?)
    }

    pub(super) async fn hear<T: DeserializeOwned>(&mut self) -> Result<T> {
        let line = self.0.recv().await.context("the benchmark hung up")?;
        Ok(serde_json::from_str(&line)?)
    }
}
