//! The one interface through which every stack is timed.

pub(crate) mod memcpy;
pub(crate) mod socket;
pub(crate) mod tarpc;
pub(crate) mod tensor_rpc;
pub(crate) mod tonic;

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;

use crate::payload::Buffer;
use crate::protocol::Seat;
use crate::worker::Parent;

/// A worker that echoes buffers, and has its own echoed by the others.
///
/// The timed loops are generic over this trait, so it adds no dispatch or allocation to a call.
pub(crate) trait Contender: Sized + Send + Sync + 'static {
    type Buffer: Buffer;
    type Error: std::error::Error + Send + Sync + 'static;

    /// Whether a call gives its input away and the reply becomes the next input. Otherwise the
    /// caller keeps its input and sends a clone.
    const GIVES_INPUT: bool = false;

    /// Starts serving, and connects to the seat's callees.
    fn join(seat: &Seat, parent: &mut Parent) -> impl Future<Output = Result<Self>> + Send;

    /// Calls the seat's `callee`th callee.
    fn echo(
        &self,
        callee: usize,
        input: Self::Buffer,
    ) -> impl Future<Output = Result<Self::Buffer, Self::Error>> + Send;

    /// Makes a buffer to send.
    fn allocate(&self, size: usize) -> impl Future<Output = Result<Self::Buffer>> + Send {
        async move { Ok(Self::Buffer::zeroed(size)) }
    }

    /// The agent, if this is tensor-rpc.
    fn agent(&self) -> Option<&rpc_core::Agent> {
        None
    }

    /// Fails if the calls did not take the path that their row claims.
    fn check_path(&self) -> Result<()> {
        Ok(())
    }
}

/// The only kind of address that workers listen on or dial.
fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

/// Tells the group our port, and returns the addresses of the seat's callees.
async fn find_callees(seat: &Seat, parent: &mut Parent, port: u16) -> Result<Vec<SocketAddr>> {
    let ports = parent.exchange_ports(port).await?;
    let address = |rank| loopback(ports[rank as usize]);
    Ok(seat.callees().into_iter().map(address).collect())
}
