//! The inside of a worker process: it joins, takes orders on stdin and reports on stdout.

use std::error::Error;
use std::net::SocketAddr;
use std::{env, io, iter, process, thread};

use parking_lot::Mutex;
use rpc_core::{Agent, Call, Reply, ShutdownError};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::mpsc;

/// The variable that holds a worker's [`Plan`].
pub(crate) const PLAN: &str = "RPC_TESTKIT_PLAN";
/// Sets reports apart from whatever else reaches stdout.
pub(crate) const REPORT: &str = "rpc-testkit report: ";

static AGENT: Mutex<Option<Agent>> = Mutex::new(None);

/// The agent of the worker that this process is, for calls that are nested in no handler.
pub fn own_agent() -> Agent {
    AGENT.lock().clone().expect("a worker that has joined")
}

/// The tokio runtime from which a worker joins.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Flavor {
    /// A multi-thread runtime with two threads.
    TwoThreads,
    /// A current-thread runtime.
    OneThread,
    /// None: the worker joins and shuts down through the blocking forms.
    NoRuntime,
}

/// An error that arose in another process.
#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    /// Its `Debug` form, which names its variants.
    pub variant: String,
    /// Its `Display` form, followed by those of its sources.
    pub message: String,
}

impl Failure {
    /// Describes `error`.
    pub fn of(error: impl Error) -> Self {
        let chain = iter::successors(Some(&error as &dyn Error), |&error| error.source());
        let texts: Vec<_> = chain.map(ToString::to_string).collect();
        Self {
            variant: format!("{error:?}"),
            message: texts.join(": "),
        }
    }

    /// Panics unless the error has this variant and its message holds each of `words`.
    #[track_caller]
    pub fn assert_names(&self, variant: &str, words: &[&str]) {
        assert!(self.variant.contains(variant), "not {variant}: {self:?}");
        for word in words {
            assert!(self.message.contains(word), "no {word:?} in {self:?}");
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(crate) name: String,
    pub(crate) flavor: Flavor,
    pub(crate) runs: usize,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    Call {
        to: String,
        function: String,
        text: String,
    },
    Ask {
        function: String,
        arguments: Value,
    },
    Link {
        to: String,
    },
    Shutdown,
    ShutdownNow,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    Joined(Result<Option<SocketAddr>, Failure>),
    Called(Result<(), Failure>),
    Answered(Result<Value, Failure>),
    Link(String),
    Left { lost: Vec<String> },
}

pub(crate) fn two_thread_runtime() -> Runtime {
    let runtime = Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build();
    runtime.expect("a runtime")
}

/// The one shape of call that a worker can be ordered to make.
pub(crate) fn call_with_text(agent: &Agent, to: &str, function: &str, text: &str) -> Reply<()> {
    agent.call(to, Call::by_name(function, (text,)))
}

/// The names of the workers that a graceful shutdown reports as dead.
pub(crate) fn lost_in(outcome: Result<(), ShutdownError>) -> Vec<String> {
    match outcome {
        Ok(()) => Vec::new(),
        Err(ShutdownError::Lost { workers, .. }) => {
            workers.iter().map(|w| w.name().to_owned()).collect()
        }
        Err(other) => panic!("shutdown failed: {other}"),
    }
}

pub(crate) fn exit_after_serving_if_worker() {
    let Ok(plan) = env::var(PLAN) else { return };
    let plan: Plan = serde_json::from_str(&plan).expect("a plan");
    match plan.flavor {
        Flavor::TwoThreads => two_thread_runtime().block_on(serve(plan)),
        Flavor::OneThread => {
            let runtime = Builder::new_current_thread().enable_all().build();
            runtime.expect("a runtime").block_on(serve(plan));
        }
        Flavor::NoRuntime => futures::executor::block_on(serve(plan)),
    }
    process::exit(0);
}

async fn serve(plan: Plan) {
    let blocking = plan.flavor == Flavor::NoRuntime;
    let mut orders = read_orders();
    for _ in 0..plan.runs {
        let builder = Agent::builder(&plan.name);
        let joined = if blocking {
            builder.join_blocking()
        } else {
            builder.join().await
        };
        let agent = match joined {
            Ok(agent) => agent,
            Err(error) => return report(Report::Joined(Err(Failure::of(error)))),
        };
        *AGENT.lock() = Some(agent.clone());
        report(Report::Joined(Ok(agent.address())));
        let outcome = loop {
            match orders.recv().await {
                Some(Order::Call { to, function, text }) => {
                    let outcome = call_with_text(&agent, &to, &function, &text).await;
                    report(Report::Called(outcome.map_err(Failure::of)));
                }
                Some(Order::Ask {
                    function,
                    arguments,
                }) => {
                    let outcome = agent.call(agent.info(), Call::by_name(&function, arguments));
                    report(Report::Answered(outcome.await.map_err(Failure::of)));
                }
                Some(Order::Link { to }) => report(Report::Link(format!("{:?}", agent.link(&to)))),
                Some(Order::Shutdown) if blocking => break agent.shutdown_blocking(),
                Some(Order::Shutdown) => break agent.shutdown().await,
                Some(Order::ShutdownNow) => {
                    agent.shutdown_now().await;
                    break Ok(());
                }
                None => return drop(AGENT.lock().take()),
            }
        };
        AGENT.lock().take();
        report(Report::Left {
            lost: lost_in(outcome),
        });
    }
}

fn read_orders() -> mpsc::UnboundedReceiver<Order> {
    let (sender, orders) = mpsc::unbounded_channel();
    thread::spawn(move || {
        let mut lines = io::stdin().lines().map_while(Result::ok);
        lines.try_for_each(|line| sender.send(serde_json::from_str(&line).expect("an order")))
    });
    orders
}

fn report(report: Report) {
    println!("{REPORT}{}", serde_json::to_string(&report).expect("JSON"));
}
