//! Describes a worker before it starts.

use std::net::SocketAddr;
use std::process::Command;

use crate::process::Process;
use crate::scenario::child_command;
use crate::serve::{Flavor, PLAN, Plan};

/// A worker's name, runtime and variables.
#[must_use]
pub struct Worker {
    pub(crate) plan: Plan,
    pub(crate) variables: Vec<(String, Option<String>)>,
    pub(crate) proxied: bool,
    launcher: Vec<String>,
}

impl Worker {
    /// A worker with default settings, on a two-thread runtime.
    pub fn named(name: &str) -> Self {
        let plan = Plan {
            name: name.to_owned(),
            flavor: Flavor::TwoThreads,
            runs: 1,
        };
        Self {
            plan,
            variables: Vec::new(),
            proxied: false,
            launcher: Vec::new(),
        }
    }

    /// Sets a variable in the worker's environment. The last value wins.
    pub fn set(mut self, variable: &str, value: impl ToString) -> Self {
        self.variables
            .push((variable.to_owned(), Some(value.to_string())));
        self
    }

    /// Removes a variable from the worker's environment.
    pub fn unset(mut self, variable: &str) -> Self {
        self.variables.push((variable.to_owned(), None));
        self
    }

    /// Sets the four variables of `env://`, as torchrun does.
    pub fn ranked(self, rank: u32, world_size: u32, master: SocketAddr) -> Self {
        self.set("RANK", rank)
            .set("WORLD_SIZE", world_size)
            .set("MASTER_ADDR", master.ip())
            .set("MASTER_PORT", master.port())
    }

    /// Chooses the runtime.
    pub fn flavor(mut self, flavor: Flavor) -> Self {
        self.plan.flavor = flavor;
        self
    }

    /// Makes the process join this many times, each straight after the previous shutdown.
    pub fn runs(mut self, runs: usize) -> Self {
        self.plan.runs = runs;
        self
    }

    /// Puts its group's [`Proxy`](crate::Proxy) in front of this worker, and of the driver.
    pub fn proxied(mut self) -> Self {
        self.proxied = true;
        self
    }

    /// Starts it through this command line, which must end by executing its further arguments.
    pub fn through(mut self, launcher: impl IntoIterator<Item = String>) -> Self {
        self.launcher = launcher.into_iter().collect();
        self
    }

    /// Starts the process outside any [`Group`](crate::Group). It dies with the calling thread.
    pub fn spawn(self) -> Process {
        let mut command = child_command();
        if let [program, arguments @ ..] = &self.launcher[..] {
            let inner = std::mem::replace(&mut command, Command::new(program));
            command
                .args(arguments)
                .arg(inner.get_program())
                .args(inner.get_args())
                .envs(
                    inner
                        .get_envs()
                        .filter_map(|(name, value)| Some((name, value?))),
                );
        }
        command.env(PLAN, serde_json::to_string(&self.plan).expect("JSON"));
        for (variable, value) in self.variables {
            match value {
                Some(value) => command.env(variable, value),
                None => command.env_remove(variable),
            };
        }
        Process::start(self.plan.name, command)
    }
}
