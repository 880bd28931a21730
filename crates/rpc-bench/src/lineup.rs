//! Who takes part: each contender, with each of the ways in which it is run.

use serde::{Deserialize, Serialize};

/// The link that tensor-rpc is told to use.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Link {
    Shm,
    Tcp,
    /// TCP as it runs between hosts.
    Encrypted,
}

impl Link {
    /// The link's name in `TENSOR_RPC_TRANSPORTS`.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Link::Shm => "shm",
            Link::Tcp | Link::Encrypted => "tcp",
        }
    }
}

/// How tensor-rpc is called.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Form {
    /// A heap tensor, echoed by an `async fn`. The targets are about this form.
    Async,
    /// A heap tensor, sent by the blocking call and echoed by a plain `fn`.
    Blocking,
    /// A heap tensor, answered with another heap tensor, so that both directions copy.
    OtherTensor,
    /// A tensor from `shared_zeros`, given away with each call.
    SharedTensor,
}

/// The code that carries the calls.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Stack {
    TensorRpc(Link, Form),
    Tarpc,
    Tonic,
    Memcpy,
    Socket,
    SpinningSocket,
}

/// Where the calling code runs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Driver {
    /// In a task of a current-thread runtime.
    Single,
    /// In a task of a multi-thread runtime.
    Task,
    /// In `block_on` of a multi-thread runtime, which is what `#[tokio::main]` expands to.
    Main,
    /// On the main thread, with no runtime.
    Thread,
}

/// A stack and a way of driving it.
#[derive(Debug)]
pub(crate) struct Entrant {
    /// The name in `--contenders`.
    pub(crate) name: &'static str,
    /// The name in tables. Of entrants with the same one, only the best is shown.
    pub(crate) row: &'static str,
    pub(crate) stack: Stack,
    pub(crate) driver: Driver,
}

#[rustfmt::skip]
pub(crate) static LINEUP: [Entrant; 18] = {
    use {Driver::*, Form::*, Link::*, Stack::*};
    const fn entrant(name: &'static str, row: &'static str, stack: Stack, driver: Driver) -> Entrant {
        Entrant { name, row, stack, driver }
    }
    [
        entrant("shm-task",     "shm, from a task",           TensorRpc(Shm, Async),        Task),
        entrant("shm-main",     "shm, from main",             TensorRpc(Shm, Async),        Main),
        entrant("tcp-task",     "tcp, from a task",           TensorRpc(Tcp, Async),        Task),
        entrant("tcp-main",     "tcp, from main",             TensorRpc(Tcp, Async),        Main),
        entrant("tarpc-single", "tarpc",                      Tarpc,                        Single),
        entrant("tarpc-multi",  "tarpc",                      Tarpc,                        Task),
        entrant("tonic-single", "tonic",                      Tonic,                        Single),
        entrant("tonic-multi",  "tonic",                      Tonic,                        Task),
        entrant("shm-blocking", "shm, blocking, plain fn",    TensorRpc(Shm, Blocking),     Thread),
        entrant("shm-copy",     "shm, another tensor back",   TensorRpc(Shm, OtherTensor),  Task),
        entrant("shm-shared",   "shm, from `shared_zeros`",   TensorRpc(Shm, SharedTensor), Task),
        entrant("tcp-blocking", "tcp, blocking, plain fn",    TensorRpc(Tcp, Blocking),     Thread),
        entrant("tcp-copy",     "tcp, another tensor back",   TensorRpc(Tcp, OtherTensor),  Task),
        entrant("tcp-shared",   "tcp, from `shared_zeros`",   TensorRpc(Tcp, SharedTensor), Task),
        entrant("tcp-encrypted", "tcp, encrypted",            TensorRpc(Encrypted, Async),  Task),
        entrant("bare-memcpy",  "one memcpy",                 Memcpy,                       Thread),
        entrant("bare-socket",  "raw TCP socket, sleeping",   Socket,                       Thread),
        entrant("bare-spinning", "raw TCP socket, spinning",  SpinningSocket,               Thread),
    ]
};

impl Entrant {
    pub(crate) fn answers_to(&self, name: &str) -> bool {
        self.name == name || self.name.split('-').next() == Some(name)
    }

    /// The link whose targets this entrant must meet, if it has targets.
    pub(crate) fn judged_link(&self) -> Option<Link> {
        match self.stack {
            Stack::TensorRpc(Link::Encrypted, _) => None,
            Stack::TensorRpc(link, Form::Async) => Some(link),
            _ => None,
        }
    }

    /// Whether this is one of the libraries that tensor-rpc is held against.
    pub(crate) fn is_rival(&self) -> bool {
        matches!(self.stack, Stack::Tarpc | Stack::Tonic)
    }
}
