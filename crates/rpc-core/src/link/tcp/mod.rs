//! The TCP link: one connection for frames in both directions, and bulk lanes beside it.
//! A carrier's link is the same, over its streams.
//!
//! On the connection each record follows its length as four bytes. Attachments of moderate size come
//! right after their record, and then one byte that says whether they still count.

mod cipher;
#[cfg(all(memfd, any(test, fuzzing)))]
pub(crate) mod fuzz;
mod reader;
mod writer;

use std::io;
use std::sync::Arc;

use rpc_store::cipher::Secured;

use self::cipher::{Inlet, Outlet};
use self::reader::TcpReader;
use self::writer::TcpLink;
use super::Ends;
use super::lanes::Setup;
use super::pipe::Pipe;
use crate::id::Transport;

/// The most bytes of attachments that follow a record on the connection itself. Up to here, waking
/// the lanes' threads would cost more than it saves.
const MAX_FOLLOWING: usize = 2 << 20;

pub(super) fn open(
    transport: Transport,
    stream: Secured<Box<dyn Pipe>>,
    setup: Setup,
) -> io::Result<Ends> {
    let (pipe, keys) = stream.into_parts();
    let (sealer, opener) = keys.unzip();
    let socket = Arc::new(pipe.into_socket(&setup.runtime)?);
    let link = TcpLink::new(transport, socket, Outlet(sealer.map(Box::new)), setup);
    Ok(Ends {
        reader: Box::new(TcpReader::new(link.clone(), Inlet(opener.map(Box::new)))),
        link,
    })
}
