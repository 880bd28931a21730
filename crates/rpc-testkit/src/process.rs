//! The driver's handle on a worker process.

use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::process::{Child, Command, Stdio};
use std::thread;

use rustix::net::{self, Shutdown};
use rustix::process::{
    Pid, PidfdFlags, PidfdGetfdFlags, Signal, kill_process, pidfd_getfd, pidfd_open,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Mutex, mpsc};

use crate::serve::{Failure, Order, REPORT, Report};
use crate::usage::Usage;
use crate::wait::until_blocking;

/// A running worker. Dropping it kills the process.
///
/// The async methods need no tokio runtime.
pub struct Process {
    name: String,
    child: Child,
    reports: Mutex<mpsc::UnboundedReceiver<Report>>,
}

impl Process {
    pub(crate) fn start(name: String, mut command: Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().expect("the worker starts");
        let stdout = BufReader::new(child.stdout.take().expect("a pipe"));
        let (sender, reports) = mpsc::unbounded_channel();
        let speaker = name.clone();
        thread::spawn(move || {
            for line in stdout.lines().map_while(Result::ok) {
                match line.split_once(REPORT) {
                    Some((_, json)) => drop(sender.send(serde_json::from_str(json).expect("JSON"))),
                    None if line.is_empty() || line == "running 1 test" => {}
                    None => println!("{speaker}: {line}"),
                }
            }
        });
        Self {
            name,
            child,
            reports: Mutex::new(reports),
        }
    }

    /// Waits for the worker's `join`, and gives the address that it listens on.
    pub async fn joined(&self) -> Result<Option<SocketAddr>, Failure> {
        match self.report().await {
            Report::Joined(outcome) => outcome,
            other => panic!("{:?} did not join, but reported {other:?}", self.name),
        }
    }

    /// Makes the worker call a `function` that takes one string and returns nothing.
    ///
    /// The order goes out at once, and not over a link.
    pub fn call(
        &self,
        to: &str,
        function: &str,
        text: &str,
    ) -> impl Future<Output = Result<(), Failure>> + use<'_> {
        self.order(&Order::Call {
            to: to.to_owned(),
            function: function.to_owned(),
            text: text.to_owned(),
        });
        async {
            match self.report().await {
                Report::Called(outcome) => outcome,
                other => panic!("{:?} did not call, but reported {other:?}", self.name),
            }
        }
    }

    /// Makes the worker call a `function` of its own with a tuple of plain data, and gives the result.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        function: &str,
        arguments: impl Serialize,
    ) -> Result<T, Failure> {
        self.order(&Order::Ask {
            function: function.to_owned(),
            arguments: serde_json::to_value(arguments).expect("plain data"),
        });
        match self.report().await {
            Report::Answered(outcome) => {
                Ok(serde_json::from_value(outcome?).expect("a result of that type"))
            }
            other => panic!("{:?} did not answer, but reported {other:?}", self.name),
        }
    }

    /// The `Debug` form of the status of the worker's link to `to`.
    pub async fn link(&self, to: &str) -> String {
        self.order(&Order::Link { to: to.to_owned() });
        match self.report().await {
            Report::Link(status) => status,
            other => panic!("{:?} gave no status, but reported {other:?}", self.name),
        }
    }

    /// Makes the worker enter graceful shutdown, after which it exits.
    pub fn begin_shutdown(&self) {
        self.order(&Order::Shutdown);
    }

    /// Makes the worker shut down immediately, after which it exits.
    pub fn begin_shutdown_now(&self) {
        self.order(&Order::ShutdownNow);
    }

    /// Waits for the worker's shutdown to end, and gives the names of the workers it found dead.
    pub async fn left(&self) -> Vec<String> {
        match self.report().await {
            Report::Left { lost } => lost,
            other => panic!("{:?} did not leave, but reported {other:?}", self.name),
        }
    }

    /// Kills the process, and returns once it is dead.
    pub fn kill(&self) {
        self.signal(Signal::KILL);
        until_blocking("the process to die", || self.usage().all_threads_are('Z'));
    }

    /// Suspends the process, and returns once none of its threads runs.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        until_blocking("the process to stop", || self.usage().all_threads_are('T'));
    }

    /// Resumes a frozen process.
    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    /// Ends one of the process's connections: a link, a lane or that to its store. Any number is a
    /// `choice`. False if it has none, or the system does not let us reach them.
    pub fn sever(&self, choice: usize) -> bool {
        let Ok(process) = pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty()) else {
            return false;
        };
        let sockets = self.usage().sockets_by_descriptor();
        let copy = |(number, _)| pidfd_getfd(&process, number, PidfdGetfdFlags::empty()).ok();
        let connections: Vec<_> = sockets.filter_map(copy).filter(is_connection).collect();
        let chosen = choice.checked_rem(connections.len());
        chosen.is_some_and(|index| net::shutdown(&connections[index], Shutdown::Both).is_ok())
    }

    /// The process's id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// What the process takes from the system.
    pub fn usage(&self) -> Usage {
        Usage::of(self.pid())
    }

    /// The child is reaped only on drop, so its id cannot have passed to another process.
    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("the signal is sent");
    }

    fn order(&self, order: &Order) {
        let mut stdin = self.child.stdin.as_ref().expect("a pipe");
        writeln!(stdin, "{}", serde_json::to_string(order).expect("JSON"))
            .unwrap_or_else(|error| panic!("{:?} takes no orders: {error}", self.name));
    }

    async fn report(&self) -> Report {
        let report = self.reports.lock().await.recv().await;
        report.unwrap_or_else(|| panic!("{:?} ended without a report", self.name))
    }
}

/// A listener has no peer, and neither end of a socket pair has more of an address than its family.
fn is_connection(socket: &OwnedFd) -> bool {
    let (Ok(own), Ok(Some(peer))) = (net::getsockname(socket), net::getpeername(socket)) else {
        return false;
    };
    own.addr_len().max(peer.addr_len()) as usize > size_of::<libc::sa_family_t>()
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        if let Ok(status) = self.child.wait()
            && thread::panicking()
        {
            eprintln!("worker {:?} ended with {status}", self.name);
        }
    }
}
