//! `tensor-rpc status`: how a running group is.

mod calls;
mod tables;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use rpc_core::inspect::{Liveness, Onlooker, Status};
use rpc_store::StoreUrl;

use crate::parse_time;
use crate::text::plain;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The group's store: HOST:PORT for MASTER_ADDR and MASTER_PORT, or any store's URL. By default
    /// the group is sought among this host's workers, and then by the variables that a worker reads
    #[arg(value_parser = parse_store)]
    store: Option<StoreUrl>,
    /// The group's name on that store, if it has one [default: TENSOR_RPC_GROUP]
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Look again and again, until interrupted
    #[arg(long)]
    watch: bool,
    /// The pause between two looks
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_time, requires = "watch")]
    every: Duration,
    /// Print one line of JSON for each look
    #[arg(long)]
    json: bool,
}

fn parse_store(text: &str) -> Result<StoreUrl, rpc_store::UrlError> {
    match text.contains("://") {
        true => text.parse(),
        false => format!("tcp://{}", text.trim()).parse(),
    }
}

pub(crate) async fn show(options: Options) -> Result<ExitCode> {
    ensure!(!options.every.is_zero(), "--every must be above zero");
    let onlooker = Onlooker::new(options.store, options.group)?;
    let print = |status: &Status| match options.json {
        true => serde_json::to_string(status).map(|line| line + "\n"),
        false => Ok(tables::of(status).trim_end().to_owned() + "\n"),
    };
    if !options.watch {
        let status = onlooker.look().await?;
        io::stdout().write_all(print(&status)?.as_bytes())?;
        let mut workers = status.groups.iter().flatten();
        let all_answer = workers.all(|worker| matches!(worker.liveness, Liveness::Alive(_)));
        return Ok(ExitCode::from(u8::from(!all_answer)));
    }
    let between = match (options.json, io::stdout().is_terminal()) {
        (true, _) => "",
        (false, true) => CLEAR_SCREEN,
        (false, false) => "\n",
    };
    loop {
        // The group may be yet to start, or between two runs.
        let look = match onlooker.look().await {
            Ok(status) => print(&status)?,
            Err(error) if options.json => {
                serde_json::json!({ "error": error.to_string() }).to_string() + "\n"
            }
            Err(error) => plain(&error.to_string()) + "\n",
        };
        write!(io::stdout(), "{between}{look}")?;
        tokio::time::sleep(options.every).await;
    }
}
