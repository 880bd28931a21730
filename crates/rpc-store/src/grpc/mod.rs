//! The store as an authenticated gRPC service, and its client.

mod channel;
mod client;
mod dial;
mod handshake;
mod pop;
mod server;
mod service;
mod wire;

pub use self::{client::GrpcStore, server::StoreServer};
