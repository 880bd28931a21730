//! A link added from outside the crate, the gRPC link's port, and falling back from one link to the next.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use async_trait::async_trait;
use rpc_core::store::MemoryStore;
use rpc_core::{Agent, AgentBuilder, ByteStream, Carrier, Listening, Transport};
use rpc_testkit::{Group, MIB, Worker, pair, reserve_port, scenario};
use tokio::io::BufStream;
use tokio::net::{TcpListener, UnixListener, UnixStream};

use crate::bad_input::assert_hangs_up_on;
use crate::functions::{assert_answers, exchange};

#[derive(Clone, Copy, Default)]
enum Fault {
    #[default]
    None,
    Fails,
    Hangs,
    HangsUp,
}

/// Unix sockets in the scenario's folder. They are buffered, so a missing flush would show.
#[derive(Clone, Default)]
struct Files {
    fault: Fault,
    dials: Arc<AtomicUsize>,
}

#[async_trait]
impl Carrier for Files {
    fn name(&self) -> &'static str {
        "files"
    }

    async fn listen(&self, _: IpAddr) -> io::Result<Listening> {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let path = rpc_testkit::config_folder().join(COUNT.fetch_add(1, Relaxed).to_string());
        let listener = UnixListener::bind(&path)?;
        let streams = futures::stream::poll_fn(move |cx| {
            let accepted = listener.poll_accept(cx);
            accepted.map_ok(|it| BufStream::new(it.0)).map(Some)
        });
        Ok(Listening::new(path.to_string_lossy(), streams))
    }

    async fn connect(&self, address: &str) -> io::Result<Box<dyn ByteStream>> {
        self.dials.fetch_add(1, Relaxed);
        let stream = match self.fault {
            Fault::None => UnixStream::connect(address).await?,
            Fault::Fails => return Err(io::Error::other("the fabric is down")),
            Fault::Hangs => std::future::pending().await,
            Fault::HangsUp => UnixStream::pair()?.0,
        };
        Ok(Box::new(BufStream::new(stream)))
    }
}

fn member(store: &MemoryStore, name: &str) -> AgentBuilder {
    let builder = Agent::builder(name).store(Arc::new(store.clone()));
    builder.world_size(2).transports([Transport::Tcp])
}

#[test]
fn a_carrier_from_outside_carries_calls_and_lanes_both_ways() {
    scenario(async {
        let (store, files) = (MemoryStore::new(), Files::default());
        let join = |name| member(&store, name).carrier(files.clone()).join();
        let (left, right) = tokio::try_join!(join("left"), join("right")).unwrap();
        for len in [0, 100, MIB, 20 * MIB] {
            exchange(&left, "right", len, 0).await;
            exchange(&right, "left", len, 1).await;
        }
        for link in [left.link("right").unwrap(), right.link("left").unwrap()] {
            assert_eq!(link.transport, Transport::Custom("files"));
            assert!(link.encrypted && link.fallbacks.is_empty());
        }
        assert_eq!(files.dials.load(Relaxed), 3, "one link and two lanes");
        tokio::try_join!(left.shutdown(), right.shutdown()).unwrap();
    });
}

#[test]
fn a_link_that_fails_on_first_use_gives_way_and_both_sides_know_why() {
    scenario(async {
        for (fault, why) in [
            (Some(Fault::Fails), "the fabric is down"),
            (Some(Fault::Hangs), "does not answer"),
            (Some(Fault::HangsUp), ""),
            (None, "do not both offer it"),
        ] {
            let store = MemoryStore::new();
            let left = member(&store, "left").carrier(Files {
                fault: fault.unwrap_or_default(),
                ..Files::default()
            });
            let right = match fault {
                Some(_) => member(&store, "right").carrier(Files::default()),
                None => member(&store, "right"),
            };
            let (left, right) = tokio::try_join!(left.join(), right.join()).unwrap();
            exchange(&left, "right", MIB, 0).await;
            let link = left.link("right").unwrap();
            assert_eq!(link.transport, Transport::Tcp);
            let [(Transport::Custom("files"), reason)] = &link.fallbacks[..] else {
                panic!("{link:?}")
            };
            assert!(reason.contains(why), "{reason}");
            if fault.is_some() {
                assert_eq!(right.link("left").unwrap().fallbacks, link.fallbacks);
            }
        }
    });
}

#[test]
fn two_carriers_of_one_name_are_an_error() {
    scenario(async {
        let builder = member(&MemoryStore::new(), "alone").carrier(Files::default());
        let error = builder.carrier(Files::default()).join().await.unwrap_err();
        assert!(error.to_string().contains("named \"files\""), "{error}");
    });
}

#[test]
fn tcp_and_grpc_share_one_port() {
    scenario(async {
        let group = Group::builder()
            .driver(|driver| driver.transports([Transport::Tcp, Transport::Grpc]))
            .worker(Worker::named("tcp").set("TENSOR_RPC_TRANSPORTS", "tcp"))
            .worker(Worker::named("grpc").set("TENSOR_RPC_TRANSPORTS", "grpc"))
            .start()
            .await;
        for name in ["tcp", "grpc"] {
            group.call_from(name, "driver", "note", name).await.unwrap();
            assert_eq!(group.link(name).unwrap().transport.to_string(), name);
        }
        group.finish().await;
    });
}

#[test]
fn junk_on_a_grpc_port_costs_only_that_connection() {
    scenario(async {
        let group = pair(Transport::Grpc).await;
        let preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
        for junk in [
            &b"POST / HTTP/1.1\r\nHost: localhost\r\n\r\n"[..],
            &[0xFF; 4096],
            &[&preface[..], &[0xFF; 4096]].concat(),
        ] {
            assert_hangs_up_on(group.address_of("server").unwrap(), junk).await;
            assert_answers(&group, "server").await;
        }
    });
}

#[test]
fn a_worker_is_dialled_by_the_name_that_it_advertises() {
    scenario(async {
        for transport in [Transport::Tcp, Transport::Grpc] {
            let (bound, forwarded) = (reserve_port(), reserve_port());
            let server = Worker::named("server").set("TENSOR_RPC_BIND", bound);
            let server = server.set(
                "TENSOR_RPC_ADVERTISE",
                format!("LocalHost:{}", forwarded.port()),
            );
            let listener = TcpListener::bind(forwarded).await.unwrap();
            let forward = tokio::spawn(async move {
                let mut outer = listener.accept().await?.0;
                let mut inner = tokio::net::TcpStream::connect(bound).await?;
                tokio::io::copy_bidirectional(&mut outer, &mut inner).await
            });
            let group = Group::on(transport).worker(server).linked().await;
            assert_answers(&group, "server").await;
            forward.abort();
            rpc_testkit::until("the link to go with the forwarder", || {
                group.link("server").is_none()
            })
            .await;
        }
    });
}
