//! `tensor-rpc doctor`: what this host and these variables would do to a worker, and how to mend that.

use std::net::{IpAddr, Ipv4Addr, ToSocketAddrs};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use rpc_core::inspect::{Onlooker, StatusError};
use rpc_core::{Agent, Device, JoinError, Tensor, Transport, function};
use rpc_store::{MemoryStore, Secret, StoreError};
use rustix::process::{Resource, getrlimit};

use crate::text::plain;

/// A link takes up to 4 of them, and groups have hundreds of workers.
const ENOUGH_DESCRIPTORS: u64 = 4096;
/// The default of `TENSOR_RPC_MAX_THREADS`, twice.
const ENOUGH_THREADS: u64 = 2048;
const SHORTEST_SECRET: usize = 16;
const CUDA_VARIABLES: [&str; 2] = ["TENSOR_RPC_CUDA_IPC", "TENSOR_RPC_CUDA_ARENA_SIZE"];

/// What a check has found, unless that would stop a worker.
enum Finding {
    Fine(String),
    /// It works, and would work better so.
    Advice(String),
}

use Finding::{Advice, Fine};

pub(crate) async fn examine() -> Result<ExitCode> {
    let mut is_well = true;
    let mut report = |subject: &str, finding: Result<Finding>| {
        let (verdict, text) = match finding {
            Ok(Fine(text)) => ("ok", text),
            Ok(Advice(text)) => ("note", text),
            Err(error) => ("FAIL", format!("{error:#}")),
        };
        is_well &= verdict != "FAIL";
        let line = format!("{verdict:<6}{subject:<15}{}\n", plain(&text));
        io::Write::write_all(&mut io::stdout(), line.as_bytes())
    };
    report("secret", secret())?;
    let settings = variables();
    let can_join = settings.is_ok();
    report("variables", settings)?;
    if can_join {
        report("shared memory", shared_memory().await)?;
        report("TCP", tcp().await)?;
    }
    report("host name", host_name())?;
    if let Ok(onlooker) = Onlooker::new(None, None) {
        report("store", store(&onlooker).await)?;
    }
    report(
        "descriptors",
        Ok(limit(
            Resource::Nofile,
            ENOUGH_DESCRIPTORS,
            "-n",
            "a link takes up to 4",
        )),
    )?;
    report(
        "threads",
        Ok(limit(
            Resource::Nproc,
            ENOUGH_THREADS,
            "-u",
            "each handler that blocks takes one",
        )),
    )?;
    report("memory", Ok(memory()))?;
    report("CUDA", cuda())?;
    Ok(ExitCode::from(u8::from(!is_well)))
}

fn secret() -> Result<Finding> {
    let secret = Secret::load()?;
    // By this, users can compare two hosts' secrets without showing either.
    let print = hex::encode(&secret.prove("fingerprint", &[])[..2]);
    Ok(match env::var("TENSOR_RPC_SECRET") {
        Ok(text) if text.trim().len() < SHORTEST_SECRET => Advice(format!(
            "TENSOR_RPC_SECRET (fingerprint {print}) is short enough to guess: use `openssl rand -hex 32`"
        )),
        Ok(_) => Fine(format!("from TENSOR_RPC_SECRET, with fingerprint {print}")),
        Err(_) => Fine(format!(
            "from the user's secret file, with fingerprint {print}; hosts that share no home folder need TENSOR_RPC_SECRET"
        )),
    })
}

fn variables() -> Result<Finding> {
    let mut unknown = rpc_core::inspect::check_variables()?;
    unknown.retain(|name| !CUDA_VARIABLES.contains(&&**name));
    Ok(match unknown.join(", ") {
        none if none.is_empty() => Fine("every variable that is set can be read".to_owned()),
        names => Advice(format!(
            "nothing reads {names}: check the spelling in docs/settings.md"
        )),
    })
}

#[function(name = "doctor.echo")]
async fn echo(x: Tensor) -> Tensor {
    x
}

/// Two workers of this process really use the link, with all else as the variables say.
async fn try_link(transport: Transport) -> Result<Agent> {
    let (store, secret) = (
        Arc::new(MemoryStore::new()),
        Secret::new(&hex::encode(rpc_store::nonce()))?,
    );
    let join = |name, rank| {
        let builder = Agent::builder(name).rank(rank).world_size(2).elastic(false);
        let builder = builder
            .store(store.clone())
            .secret(secret.clone())
            .trace("");
        let builder = builder
            .device_maps(Default::default())
            .devices([])
            .max_message_size(1 << 20);
        // Both would take a port that the variable gives, and the address that it advertises is not theirs.
        let builder = match (transport, rank) {
            (Transport::Tcp, 0) => builder,
            _ => builder.bind((Ipv4Addr::LOCALHOST, 0).into()),
        };
        let builder = builder.advertise(rpc_core::Address::default());
        builder
            .transports([transport])
            .join_timeout(Duration::from_secs(10))
            .join()
    };
    let (server, caller) = tokio::try_join!(join("server", 0), join("caller", 1))?;
    let sent: Vec<u32> = (0..1 << 16).collect();
    let call =
        echo(Tensor::from_vec(sent.clone(), &[sent.len()])?).timeout(Duration::from_secs(10));
    let back = caller.call("server", call).await?;
    ensure!(
        back.as_slice::<u32>()? == sent,
        "a tensor came back changed"
    );
    tokio::try_join!(server.shutdown(), caller.shutdown())?;
    Ok(server)
}

async fn shared_memory() -> Result<Finding> {
    let links = env::var("TENSOR_RPC_TRANSPORTS")
        .unwrap_or_default()
        .to_lowercase();
    Ok(match try_link(Transport::SharedMemory).await {
        Ok(_) if links.trim().is_empty() || links.contains("shm") => {
            Fine("a call went through it".to_owned())
        }
        Ok(_) => Advice("it works, and is not used: add shm to TENSOR_RPC_TRANSPORTS".to_owned()),
        Err(error) => Advice(format!(
            "workers on this host would use TCP, which is slower: {error:#}"
        )),
    })
}

async fn tcp() -> Result<Finding> {
    let hint = "TENSOR_RPC_BIND must be an address of this host, with a free port or none";
    let server = try_link(Transport::Tcp)
        .await
        .map_err(|error| match error.downcast_ref() {
            Some(JoinError::Listen { .. }) => anyhow!("{error}; {hint}"),
            _ => error,
        })?;
    let address = server.address().context("it did not listen")?;
    Ok(Fine(format!("a call went through {}", address.ip())))
}

fn host_name() -> Result<Finding> {
    let system = rustix::system::uname();
    let name = system.nodename().to_string_lossy();
    let addresses = (&*name, 0).to_socket_addrs().into_iter().flatten();
    let outward: Option<IpAddr> = addresses.map(|it| it.ip()).find(|ip| !ip.is_loopback());
    Ok(match outward {
        Some(ip) => Fine(format!("{name} is {ip}")),
        None => Advice(format!(
            "{name} leads to no address that other hosts can reach. That matters only with a file:// \
             store on several hosts: set TENSOR_RPC_BIND there"
        )),
    })
}

async fn store(onlooker: &Onlooker) -> Result<Finding> {
    let Some(look) = onlooker.look_at_store().await else {
        return Ok(Fine(
            "none is named; a launcher will, or set MASTER_ADDR and MASTER_PORT".to_owned(),
        ));
    };
    match look {
        Ok(_) | Err(StatusError::EmptyStore) => Ok(Fine("it answers".to_owned())),
        // Rank 0 or a launcher starts it later.
        Err(
            error @ StatusError::Store(StoreError::Unreachable { .. } | StoreError::File { .. }),
        ) => Ok(Advice(format!(
            "{error}. If the job has started, check that address and any firewall"
        ))),
        Err(error) => bail!(error),
    }
}

fn limit(resource: Resource, enough: u64, flag: &str, why: &str) -> Finding {
    match getrlimit(resource).current {
        None => Fine("no limit".to_owned()),
        Some(limit) if limit >= enough => Fine(format!("up to {limit}")),
        Some(limit) => Advice(format!(
            "only {limit}, and {why}: run `ulimit {flag} {enough}`"
        )),
    }
}

fn memory() -> Finding {
    let overcommit = fs::read_to_string("/proc/sys/vm/overcommit_memory").unwrap_or_default();
    match getrlimit(Resource::As).current {
        Some(limit) => Advice(format!(
            "address space is limited to {}, and each peer on this host takes twice \
             TENSOR_RPC_SHARED_MEMORY_SIZE: lower that, or run `ulimit -v unlimited`",
            ByteSize(limit)
        )),
        None if overcommit.trim() == "2" => Advice(
            "vm.overcommit_memory is 2, so the pool's unused address space counts as memory: set it to 0".to_owned(),
        ),
        None => Fine("address space is not limited".to_owned()),
    }
}

fn cuda() -> Result<Finding> {
    let count = match rpc_cuda::device_count() {
        Ok(count) => count,
        Err(why) => return Ok(Advice(format!("tensors must stay on the CPU: {why}"))),
    };
    for gpu in (0..count).map(rpc_cuda::cuda) {
        let there_and_back = || -> Result<_> {
            let back = Tensor::scalar(7u32)
                .to_device(gpu)?
                .to_device(Device::CPU)?;
            ensure!(back.to_vec::<u32>()? == [7], "a tensor came back changed");
            Ok(())
        };
        there_and_back()
            .with_context(|| format!("{gpu} cannot be used (hide it with CUDA_VISIBLE_DEVICES)"))?;
    }
    Ok(Fine(format!(
        "a tensor went to each GPU and back, of which there are {count}"
    )))
}
