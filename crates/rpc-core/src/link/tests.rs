//! One suite for what every link promises, on two ends in this process with real sockets between.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rpc_store::cipher::Secured;
use rpc_store::{Challenge, CloseOnFork, Encryption, Role, net};
use tokio::runtime::Runtime;

use super::lanes::Setup;
use super::pipe::Pipe;
use super::record::{Kind, Record, span};
use super::*;
use crate::wire::Attachment;

const PATIENCE: Duration = Duration::from_secs(60);

/// One side, read only when its bell rings, as the I/O thread would.
struct End {
    link: Arc<dyn Link>,
    handoff: Handoff,
    bells: BellListener,
    inbox: VecDeque<(Vec<u8>, Attachments)>,
}

impl End {
    fn new(ends: Ends) -> Self {
        let (tower, bells) = Tower::new().unwrap();
        let handoff = Handoff::new(ends.reader, tower.bell(0));
        let mut end = Self {
            link: ends.link,
            handoff,
            bells,
            inbox: VecDeque::new(),
        };
        end.read(Handoff::rest).unwrap();
        end
    }

    fn read(
        &mut self,
        how: fn(&Handoff, &mut Sink<'_>) -> Result<bool, LinkError>,
    ) -> Result<bool, LinkError> {
        how(&self.handoff, &mut |frame, attachments| {
            self.inbox.push_back((frame.to_vec(), attachments));
            Ok(())
        })
    }

    fn serve(&mut self) -> Result<(), LinkError> {
        if self.bells.wait(Duration::from_millis(1)).count() > 0 {
            self.read(Handoff::answer)?;
        }
        Ok(())
    }

    fn until_it_ends(&mut self) -> LinkError {
        let start = Instant::now();
        loop {
            assert!(start.elapsed() < PATIENCE);
            if let Err(error) = self.serve() {
                return error;
            }
        }
    }
}

struct Pair {
    a: End,
    b: End,
}

impl Pair {
    fn until<T>(&mut self, mut done: impl FnMut(&mut End) -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(value) = done(&mut self.b) {
                return value;
            }
            assert!(start.elapsed() < PATIENCE);
            self.a.serve().and(self.b.serve()).unwrap();
        }
    }

    /// The next frame from `a` to `b`, with its attachments unless they were withdrawn.
    fn next(&mut self) -> (Vec<u8>, Option<Vec<Storage>>) {
        use tokio::sync::oneshot::error::TryRecvError::Empty;
        match self.until(|b| b.inbox.pop_front()) {
            (frame, Attachments::Here(storages)) => (frame, Some(storages)),
            (frame, Attachments::Coming(mut coming)) => (
                frame,
                self.until(|_| Some(coming.try_recv()).filter(|it| !matches!(it, Err(Empty))))
                    .ok(),
            ),
        }
    }
}

fn setup(runtime: &Runtime) -> Setup {
    Setup {
        runtime: runtime.handle().clone(),
        max_message_size: 1 << 30,
        dials: Vec::new(),
    }
}

fn tcp_streams(runtime: &Runtime) -> [CloseOnFork<tokio::net::TcpStream>; 2] {
    runtime.block_on(async {
        let listener = net::listen(([127, 0, 0, 1], 0).into()).unwrap();
        let dialled = net::connect(listener.local_addr().unwrap()).await.unwrap();
        [dialled, net::accept(&listener).await.unwrap().0]
    })
}

fn grpc_streams(runtime: &Runtime) -> [Box<dyn ByteStream>; 2] {
    use futures_util::StreamExt;
    runtime.block_on(async {
        let listener = net::listen(([127, 0, 0, 1], 0).into()).unwrap();
        let address = listener.local_addr().unwrap();
        let route = Route {
            local_ip: address.ip(),
            store_host: None,
        };
        let (carrier, server) = grpc::Grpc::new(route, address.to_string());
        let mut listening = carrier.listen(address.ip()).await.unwrap();
        let serve = async { server.admit(net::accept(&listener).await.unwrap().0).await };
        let (dialled, ()) = tokio::join!(carrier.connect(&listening.address), serve);
        [dialled, listening.streams.next().await.unwrap()].map(Result::unwrap)
    })
}

fn pipes(
    runtime: &Runtime,
    transport: Transport,
    encryption: Encryption,
) -> [Secured<Box<dyn Pipe>>; 2] {
    let [a, b] = match transport {
        Transport::Grpc => grpc_streams(runtime).map(|it| Box::new(it) as Box<dyn Pipe>),
        _ => tcp_streams(runtime).map(|it| Box::new(it) as Box<dyn Pipe>),
    };
    let meet = |pipe, role| Challenge::exchange(pipe, role, b"test", encryption);
    let met =
        runtime.block_on(async { tokio::join!(meet(a, Role::Client), meet(b, Role::Server)) });
    [met.0, met.1].map(|challenge| challenge.unwrap().stream)
}

#[cfg(memfd)]
fn shm_ends(runtime: &Runtime, half: usize) -> [Ends; 2] {
    use crate::memory::Side;
    let _entered = runtime.enter();
    let (ours, (a, b)) = (
        shm::create_segment(half).unwrap(),
        tokio::net::UnixStream::pair().unwrap(),
    );
    let theirs = shm::map_segment(ours.file().try_clone_to_owned().unwrap()).unwrap();
    [(a, ours, Side::Creator), (b, theirs, Side::Guest)].map(|(stream, segment, side)| {
        shm::open(
            CloseOnFork::open(|| Ok(stream)).unwrap(),
            segment,
            side,
            setup(runtime),
        )
        .unwrap()
    })
}

fn on_every_link(test: impl Fn(Pair)) {
    let runtime = Runtime::new().unwrap();
    let piped = |transport, encryption| {
        let open = |pipe| tcp::open(transport, pipe, setup(&runtime)).unwrap();
        pipes(&runtime, transport, encryption).map(open)
    };
    for (name, [a, b]) in [
        ("local", local::pair().into()),
        ("tcp", piped(Transport::Tcp, Encryption::Off)),
        ("encrypted tcp", piped(Transport::Tcp, Encryption::Always)),
        ("grpc", piped(Transport::Grpc, Encryption::Off)),
        ("encrypted grpc", piped(Transport::Grpc, Encryption::Always)),
        #[cfg(memfd)]
        ("shm", shm_ends(&runtime, 1 << 30)),
        #[cfg(memfd)]
        ("shm with no room", shm_ends(&runtime, 0)),
    ] {
        println!("on {name}");
        assert_eq!(a.link.is_encrypted(), name.starts_with("encrypted"));
        let encryption = match a.link.is_encrypted() {
            true => Encryption::Always,
            false => Encryption::Off,
        };
        for _ in 0..2 {
            let [ours, theirs] = pipes(&runtime, a.link.transport(), encryption);
            a.link.add_lane(Box::new(ours));
            b.link.add_lane(Box::new(theirs));
        }
        test(Pair {
            a: End::new(a),
            b: End::new(b),
        });
    }
}

fn contents(len: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter(0..251).repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}

fn frame(bytes: &[u8], lengths: &[usize]) -> Frame {
    let attachments = lengths
        .iter()
        .map(|&len| Attachment::whole(Buffer::from_vec(contents(len))));
    let mut frame = Frame::default();
    frame.bytes.extend(bytes);
    frame.attachments.extend(attachments);
    frame
}

#[test]
fn frames_arrive_in_order_however_far_the_reader_is_behind() {
    on_every_link(|mut pair| {
        let lengths = (0..1500).map(|number| 1 + number * 7919 % 20_000);
        for len in lengths.clone() {
            pair.a
                .link
                .send(frame(&contents(len), &[]), Pace::Batched)
                .unwrap();
        }
        pair.a.link.flush();
        lengths.for_each(|len| assert!(pair.next().0 == contents(len)));
    });
}

#[test]
fn attachments_arrive_whole_and_outlive_the_link() {
    on_every_link(|mut pair| {
        let cases: [&[usize]; 5] = [
            &[16 << 10],
            &[20_001; 40],
            &[2 << 20],
            &[(5 << 20) + 1, 70_000],
            &[40 << 20],
        ];
        let mut kept = Vec::new();
        for (lengths, pace) in cases
            .into_iter()
            .flat_map(|case| [(case, Pace::Alone), (case, Pace::Crowded)])
        {
            pair.a.link.send(frame(b"with", lengths), pace).unwrap();
            let storages = pair.next().1.unwrap();
            assert!(
                storages
                    .iter()
                    .map(Storage::len)
                    .eq(lengths.iter().copied())
            );
            kept.extend(storages);
        }
        assert_eq!(pair.a.link.backlog(), 0);
        [pair.a, pair.b].iter().for_each(|end| end.link.close());
        assert!(
            kept.iter()
                .all(|storage| storage.as_bytes().unwrap() == contents(storage.len()))
        );
    });
}

#[test]
fn a_withdrawn_transfer_never_arrives_and_the_link_goes_on() {
    on_every_link(|mut pair| {
        let ticket = pair
            .a
            .link
            .send(frame(b"large", &[256 << 20]), Pace::Alone)
            .unwrap();
        let withdrawn = ticket.is_some_and(|ticket| pair.a.link.withdraw(ticket));
        // Over a socket it cannot have left, since the reader has not even seen its announcement.
        assert!(withdrawn || pair.a.link.transport() != Transport::Tcp);
        pair.a
            .link
            .send(frame(b"next", &[9 << 20]), Pace::Alone)
            .unwrap();
        assert_eq!(pair.next().1.is_none(), withdrawn);
        assert!(pair.next().1.unwrap()[0].as_bytes().unwrap() == contents(9 << 20));
    });
}

#[test]
fn a_close_shows_after_the_frames_sent_before_it() {
    on_every_link(|Pair { a, mut b }| {
        a.link.send(frame(b"last", &[]), Pace::Alone).unwrap();
        a.link.close();
        assert!(matches!(b.until_it_ends(), LinkError::Closed));
        assert_eq!(b.inbox.pop_front().unwrap().0, b"last");
    });
}

#[cfg(memfd)]
#[test]
fn a_block_with_one_owner_moves_and_a_shared_one_is_copied() {
    let runtime = Runtime::new().unwrap();
    let [a, b] = shm_ends(&runtime, 1 << 30).map(End::new);
    let mut pair = Pair { a, b };
    let mut storage = Storage::host(pair.a.link.allocate(1 << 20).unwrap());
    let address = |storage: &Storage| storage.as_bytes().unwrap().as_ptr();
    let mut there_and_back = |mut storage: Storage| {
        for _ in 0..2 {
            let mut frame = frame(b"block", &[]);
            frame.attachments.push(Attachment::new(storage, 0..1 << 20));
            pair.a.link.send(frame, Pace::Alone).unwrap();
            storage = pair.next().1.unwrap().remove(0);
            std::mem::swap(&mut pair.a, &mut pair.b);
        }
        storage
    };
    let first = address(&storage);
    storage = there_and_back(storage);
    assert_eq!(address(&storage), first);
    assert_ne!(address(&there_and_back(storage.clone())), first);
}

#[test]
fn a_bad_record_ends_a_tcp_link_before_memory_is_taken() {
    let runtime = Runtime::new().unwrap();
    let record = |kind, len| {
        let bytes = Record::new(kind, 1, &[span(0, len)], b"frame")
            .parts()
            .concat();
        [&(bytes.len() as u32).to_le_bytes()[..], &bytes].concat()
    };
    for junk in [
        vec![0xff; 8],
        [&[16, 0, 0, 0][..], &[9; 16]].concat(),
        record(Kind::Frame, 3 << 20),
        record(Kind::Laned, usize::MAX),
        record(Kind::Returned, 4096),
    ] {
        let [ours, mut theirs] = pipes(&runtime, Transport::Tcp, Encryption::Off);
        let mut end = End::new(tcp::open(Transport::Tcp, ours, setup(&runtime)).unwrap());
        runtime.block_on(theirs.send(&junk)).unwrap();
        assert!(matches!(end.until_it_ends(), LinkError::Malformed(_)));
        assert!(end.inbox.is_empty());
    }
}
