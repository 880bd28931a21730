//! The encryption of a connection.
//!
//! rustls runs a TLS 1.3 handshake, and hands out a key for each direction. It does so through the
//! interface that it offers to QUIC, because its ordinary connection is one object that copies what it
//! reads three times. With these keys, two threads can send and receive at once, in place.

mod handshake;
mod records;
mod stream;
mod suite;

pub(crate) use self::handshake::agree_on_keys;
pub use self::{
    records::{Opener, Sealer},
    stream::Secured,
};

/// The two directions of an encrypted connection.
pub type Keys = (Sealer, Opener);
