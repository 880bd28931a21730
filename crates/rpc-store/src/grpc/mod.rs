//! The store as an authenticated gRPC service, and its client.

mod channel;
mod client;
mod dial;
mod pop;
mod server;
mod service;
mod wire;

pub use self::client::GrpcStore;
pub(crate) use self::server::{admit, serve};

type Stream = crate::cipher::Secured<crate::CloseOnFork<tokio::net::TcpStream>>;

/// Opens the [`Challenge`](crate::Challenge) that comes before HTTP/2 on every connection.
const BANNER: &[u8] = b"tensor-rpc store 2\r\n\r\n";

/// The largest that HTTP/2 allows. h2 ends a connection once too many small messages lie unread, and
/// derives that number from this window: by default it is about 2,000.
const CONNECTION_WINDOW: u32 = i32::MAX as u32;
