//! The TCP link: one connection for frames in both directions, and bulk lanes beside it.
//!
//! On the connection each record follows its length as four bytes. Attachments of moderate size come
//! right after their record, and then one byte that says whether they still count.

mod reader;
mod writer;

use std::io;
use std::sync::Arc;

use rpc_store::CloseOnFork;
use tokio::net::TcpStream;

use self::reader::TcpReader;
use self::writer::TcpLink;
use super::Ends;
use super::lanes::Setup;
use super::socket::Socket;

/// The most bytes of attachments that follow a record on the connection itself. Up to here, waking
/// the lanes' threads would cost more than it saves.
const MAX_FOLLOWING: usize = 2 << 20;

pub(super) fn open(stream: CloseOnFork<TcpStream>, setup: Setup) -> io::Result<Ends> {
    let socket = Socket::new(stream.try_map(|stream| Ok(stream.into_std()?.into()))?);
    let link = TcpLink::new(Arc::new(socket), setup);
    Ok(Ends {
        reader: Box::new(TcpReader::new(link.clone())),
        link,
    })
}
