//! PyTorch's TCPStore protocol, as client and as server.
//!
//! A request is a command byte and its arguments. Numbers are little-endian, and a string is a
//! 64-bit length and its bytes. Replies come in order and carry no tag; writes get none, and no
//! reply can tell of an error.

mod client;
mod connection;
#[cfg(any(test, fuzzing))]
#[cfg_attr(test, expect(unreachable_pub, reason = "only the fuzzer needs it"))]
pub mod fuzz;
mod reply;
mod request;
mod server;

pub(crate) use self::{
    client::TcpBackend,
    request::{LIMITS, Request},
    server::{admit, serve},
};

/// What every connection begins with: the `VALIDATE` command and its magic number.
const GREETING: [u8; 5] = [0, 0xCE, 0xF7, 0x85, 0x3C];
