//! tarpc, with bincode over TCP.

use anyhow::Result;
use bytes::Bytes;
use futures::StreamExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tarpc::context::{self, Context};
use tarpc::serde_transport::{self, Transport};
use tarpc::server::Channel;
use tarpc::tokio_serde::formats::Bincode;
use tarpc::tokio_util::codec::LengthDelimitedCodec;
use tarpc::{client, server};
use tokio::net::{TcpListener, TcpStream};

use super::{Contender, find_callees, loopback};
use crate::protocol::Seat;
use crate::worker::Parent;

/// More calls than any case keeps in flight.
const IN_FLIGHT: usize = 4096;

#[tarpc::service]
trait Echo {
    async fn echo(data: Bytes) -> Bytes;
}

#[derive(Clone)]
struct Server;

impl Echo for Server {
    async fn echo(self, _: Context, data: Bytes) -> Bytes {
        data
    }
}

pub(crate) struct Tarpc(Vec<EchoClient>);

impl Contender for Tarpc {
    type Buffer = Bytes;
    type Error = client::RpcError;

    async fn join(seat: &Seat, parent: &mut Parent) -> Result<Self> {
        let listener = TcpListener::bind(loopback(0)).await?;
        let port = listener.local_addr()?.port();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(serve(stream));
            }
        });
        let mut config = client::Config::default();
        config.max_in_flight_requests = IN_FLIGHT;
        config.pending_request_buffer = IN_FLIGHT;
        let mut clients = Vec::new();
        for address in find_callees(seat, parent, port).await? {
            let transport = transport(TcpStream::connect(address).await?)?;
            clients.push(EchoClient::new(config.clone(), transport).spawn());
        }
        Ok(Self(clients))
    }

    async fn echo(&self, callee: usize, input: Bytes) -> Result<Bytes, Self::Error> {
        self.0[callee].echo(context::current(), input).await
    }
}

async fn serve(stream: TcpStream) -> Result<()> {
    let config = server::Config {
        pending_response_buffer: IN_FLIGHT,
    };
    let calls = config.channel(transport(stream)?).execute(Server.serve());
    // Running each call in place is as quick as spawning it, and gives half again the call rate.
    calls.for_each(|call| call).await;
    Ok(())
}

fn transport<In: DeserializeOwned, Out: Serialize>(
    stream: TcpStream,
) -> Result<Transport<TcpStream, In, Out, Bincode<In, Out>>> {
    stream.set_nodelay(true)?;
    let framed = LengthDelimitedCodec::builder()
        .max_frame_length(usize::MAX)
        .new_framed(stream);
    Ok(serde_transport::new(framed, Bincode::default()))
}
