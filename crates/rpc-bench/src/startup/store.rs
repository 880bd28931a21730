//! Operations a second of a TCPStore server, ours or PyTorch's, under the same raw clients.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use rpc_core::store::{Protocol, StoreServer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::child::{self, Child};
use super::{Part, median, runtime};
use crate::options::Options;
use crate::scoreboard::Scoreboard;
use crate::table::{self, Table};

const CLIENTS: usize = 64;
/// How many requests each client has in flight. The target holds for each server's best depth.
const DEPTHS: [usize; 3] = [4, 32, 256];
const SPEEDUP: f64 = 2.0;

const GREETING: [u8; 5] = [0, 0xCE, 0xF7, 0x85, 0x3C];
const SET: u8 = 1;
const GET: u8 = 3;
const ADD: u8 = 4;
const CHECK: u8 = 5;
const READY: u8 = 0;

pub(super) async fn host() -> Result<()> {
    let server = StoreServer::host("127.0.0.1", 0, Protocol::Tcp).await?;
    println!("{}", server.local_addr().port());
    tokio::task::spawn_blocking(child::await_cue).await?;
    Ok(())
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// Equal numbers of `set`, `get`, `add` and `check`, and the replies that they must get.
fn script(client: usize, depth: usize) -> (Vec<u8>, Vec<u8>) {
    let (mut requests, mut replies) = (Vec::new(), Vec::new());
    for step in 0..depth / 4 {
        let key = string(&format!("/client{client}/key{step}"));
        let (value, one) = (string(&format!("{step:032}")), 1u64.to_le_bytes());
        let counter = string(&format!("/client{client}/count{step}"));
        requests.extend([&[SET][..], &key, &value, &[GET], &key].concat());
        requests.extend([&[ADD][..], &counter, &[0; 8], &[CHECK], &one, &key].concat());
        replies.extend([&value[..], &[0; 8], &[READY]].concat());
    }
    (requests, replies)
}

async fn rate(port: u16, depth: usize, span: Duration) -> Result<f64> {
    let mut clients = Vec::new();
    for client in 0..CLIENTS {
        let mut stream = TcpStream::connect(("127.0.0.1", port)).await?;
        stream.set_nodelay(true)?;
        stream.write_all(&GREETING).await?;
        clients.push((stream, script(client, depth)));
    }
    let began = Instant::now();
    let load = |(mut stream, (requests, expected)): (TcpStream, (Vec<u8>, Vec<u8>))| {
        tokio::spawn(async move {
            let (mut replies, mut done) = (vec![0; expected.len()], 0);
            while done == 0 || began.elapsed() < span {
                stream.write_all(&requests).await?;
                stream.read_exact(&mut replies).await?;
                ensure!(replies == expected, "the store gave a wrong reply");
                done += depth;
            }
            Ok(done)
        })
    };
    let done = try_join_all(clients.into_iter().map(load)).await?;
    let done = done.into_iter().sum::<Result<usize>>()?;
    Ok(done as f64 / began.elapsed().as_secs_f64())
}

pub(crate) fn run(options: &Options, scoreboard: &mut Scoreboard) -> Result<()> {
    let theirs = (options.python.as_deref()).map(|python| child::pytorch(python, &["store"]));
    let commands = [("tensor-rpc", child::ours(Part::StoreHost)?)];
    let mut servers = Vec::new();
    for (name, mut command) in commands.into_iter().chain(theirs.map(|c| ("PyTorch", c))) {
        let mut process = Child::start(&mut command)?;
        let port: u16 = process.report()?.parse()?;
        servers.push((name, port, DEPTHS.map(|_| Vec::new()), process));
    }
    let runtime = runtime()?;
    for _ in 0..options.rounds() {
        for (_, port, rates, _) in &mut servers {
            for (depth, rates) in DEPTHS.into_iter().zip(rates) {
                rates.push(runtime.block_on(rate(*port, depth, options.turn() * 8))?);
            }
        }
    }

    let headings = DEPTHS.map(|depth| format!("{depth} in flight"));
    let mut table = Table::new(["operations/s".to_owned()].into_iter().chain(headings));
    let mut best = Vec::new();
    for (name, _, rates, _) in servers {
        let rates = rates.map(median);
        best.push(rates.into_iter().fold(0.0, f64::max));
        let cells = rates.map(table::number);
        table.push([name.to_owned()].into_iter().chain(cells).collect());
    }
    println!("### A tcp:// store under {CLIENTS} pipelined clients\n\n{table}");
    let speedup = best.get(1).map(|theirs| best[0] / theirs);
    super::judge("The store's best rate", speedup, SPEEDUP, scoreboard);
    Ok(())
}
