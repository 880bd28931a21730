//! Starting one worker, and how it ended.

use std::{
    env,
    ffi::{OsStr, OsString},
    fmt, io,
    net::SocketAddr,
    os::unix::process::ExitStatusExt,
    process::{ExitCode, ExitStatus, Stdio},
};

use anyhow::{Result, anyhow};
use tokio::process::Command;

use super::{Options, keeper::Keeper, output::Output};

const SECRET: &str = "TENSOR_RPC_SECRET";

/// What all the workers have in common.
pub(super) struct Job<'a> {
    command: &'a [OsString],
    variables: Vec<(&'static str, String)>,
    group: i32,
}

impl<'a> Job<'a> {
    /// The variables are torchrun's, so that PyTorch programs find the store too.
    pub(super) fn new(options: &'a Options, store: SocketAddr, keeper: &Keeper) -> Self {
        let mut variables = vec![
            ("WORLD_SIZE", options.workers.to_string()),
            ("LOCAL_WORLD_SIZE", options.workers.to_string()),
            ("MASTER_ADDR", store.ip().to_string()),
            ("MASTER_PORT", store.port().to_string()),
            ("TORCHELASTIC_USE_AGENT_STORE", "True".into()),
            ("TENSOR_RPC_STORE", "env://".into()),
        ];
        // With the user's own secret, `status` can see the group. Without a home there is none.
        if env::var_os(SECRET).is_none() && rpc_store::Secret::load().is_err() {
            let secret = [rpc_store::nonce(), rpc_store::nonce()].concat();
            variables.push((SECRET, hex::encode(secret)));
        }
        Self {
            command: &options.command,
            variables,
            group: keeper.group(),
        }
    }

    /// Starts a worker, and returns the wait for its end.
    pub(super) fn start(
        &self,
        rank: u32,
        output: &mut Output,
    ) -> Result<impl Future<Output = io::Result<Ending>> + use<>> {
        let (program, arguments) = self.command.split_first().expect("clap requires one");
        let rank_text = rank.to_string();
        let fill = |argument: &OsString| match argument.to_str() {
            Some(text) => text.replace("{rank}", &rank_text).into(),
            None => OsStr::to_owned(argument),
        };
        let mut command = Command::new(program);
        command.args(arguments.iter().map(fill));
        command.envs(self.variables.iter().cloned());
        command.envs(["RANK", "LOCAL_RANK"].map(|name| (name, &rank_text)));
        // Outside the terminal's foreground group, reading from it would suspend them all.
        command.process_group(self.group).stdin(Stdio::null());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().map_err(|error| {
            let hint = match error.raw_os_error() {
                Some(libc::EMFILE) => "; each worker takes three descriptors, so raise `ulimit -n`",
                _ => "",
            };
            anyhow!("cannot start {program:?} as rank {rank}: {error}{hint}")
        })?;
        output.relay(rank, child.stdout.take().expect("a pipe"), io::stdout);
        output.relay(rank, child.stderr.take().expect("a pipe"), io::stderr);
        let pid = child.id().expect("it has not been waited for");
        Ok(async move {
            let status = child.wait().await?;
            Ok(Ending { rank, pid, status })
        })
    }
}

pub(super) struct Ending {
    rank: u32,
    pid: u32,
    pub(super) status: ExitStatus,
}

impl Ending {
    /// As a shell reports it.
    pub(super) fn exit_code(&self) -> ExitCode {
        let by_signal = self.status.signal().map(|signal| 128 + signal);
        ExitCode::from(self.status.code().or(by_signal).unwrap_or(1) as u8)
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, pid, status } = self;
        write!(f, "rank {rank} (pid {pid}) failed first, with {status}")
    }
}
