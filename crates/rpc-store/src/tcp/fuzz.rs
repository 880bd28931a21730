//! The check that the `c10d` fuzz target runs, and that the tests run on a few inputs.
//!
//! A request that is accepted survives another trip, and no part of it passes for the whole. The client
//! reads from the server's replies just what a second store answers, and no wait outlives its connection.
//!
//! An input is a byte and a stream: of requests if the byte is zero, and otherwise of replies.

use futures::FutureExt;
use tokio::io::AsyncReadExt;

use super::{
    reply::{STOP_WAITING, Shape},
    request::{Request, Undecoded},
    server::serve,
};
use crate::{
    MemoryStore,
    memory::{Answer, Op},
};

const SHAPES: [Shape; 7] = [
    Shape::Echo(7),
    Shape::Readiness,
    Shape::Number,
    Shape::Values(2),
    Shape::List,
    Shape::Item,
    Shape::Cancellation,
];
/// The server takes this much in one read, and so answers it before any wait ends.
const ONE_READ: usize = 16 << 10;

/// Valid inputs.
pub fn seeds() -> Vec<Vec<u8>> {
    let (op, wait) = (Request::Op, Request::Wait);
    let set = || op(Op::Set(vec![("a", b"1"), ("b", b"text")]));
    let (push, pop) = (op(Op::Push("q", b"item")), op(Op::Pop("q")));
    let arrive = || op(Op::Arrive("c", 2));
    let scripts = [
        vec![set(), op(Op::Add("a", 2)), op(Op::Get(vec!["a", "c"]))],
        vec![set(), op(Op::CompareSet("a", b"1", b"2")), op(Op::List)],
        vec![
            op(Op::Append("a", b"x")),
            op(Op::Delete("a")),
            op(Op::Count),
        ],
        vec![push, op(Op::Len("q")), pop, op(Op::Check(vec!["q"]))],
        vec![
            wait(vec!["a", "b"]),
            set(),
            wait(vec!["a"]),
            wait(vec!["z"]),
        ],
        vec![arrive(), arrive(), Request::CancelWait, Request::Ping(7)],
    ];
    let requests = scripts.map(|script| {
        let mut input = vec![0];
        (script.iter()).for_each(|request| request.encode("/", &mut input));
        input
    });
    let replies = (1..).zip(SHAPES).map(|(which, shape)| {
        let count = match shape {
            Shape::Values(_) | Shape::List => 2,
            Shape::Item => 1,
            _ => 0,
        };
        let (mut input, items) = (vec![which], vec![b"item".to_vec(); count]);
        shape.write(&Answer { number: 1, items }, &mut input);
        input
    });
    requests.into_iter().chain(replies).collect()
}

/// Panics if a promise is broken, and says whether the whole stream was accepted.
pub fn check(input: &[u8]) -> bool {
    match input.split_first() {
        Some((0, requests)) => check_requests(&requests[..requests.len().min(ONE_READ)]),
        Some((&which, replies)) => {
            check_replies(SHAPES[usize::from(which - 1) % SHAPES.len()], replies)
        }
        None => false,
    }
}

fn read(shape: Shape, from: &mut &[u8]) -> Option<Answer> {
    shape.read(from).now_or_never().unwrap().ok()
}

fn check_replies(shape: Shape, mut replies: &[u8]) -> bool {
    while !replies.is_empty() {
        let (before, mut again) = (replies, Vec::new());
        let Some(mut answer) = read(shape, &mut replies) else {
            return false;
        };
        let used = &before[..before.len() - replies.len()];
        assert_eq!(read(shape, &mut &used[..used.len() - 1]), None);
        if let Shape::Item = shape {
            answer.number = answer.items.len() as i64;
        }
        shape.write(&answer, &mut again);
        assert_eq!(read(shape, &mut &again[..]).unwrap().items, answer.items);
    }
    true
}

/// The server's replies to a client that sends `first`, then `second`, and leaves.
fn replies_to(first: &[u8], second: &[u8]) -> Vec<u8> {
    let (store, mut replies) = (MemoryStore::new(), Vec::new());
    let stream = tokio::io::join(first.chain(second), &mut replies);
    let serving = serve(store.clone(), ([127, 0, 0, 1], 0).into(), stream);
    futures::executor::block_on(serving);
    assert_eq!(store.num_waiters(), 0);
    replies
}

fn check_requests(bytes: &[u8]) -> bool {
    let (first, second) = bytes.split_at(bytes.len() / 2);
    replies_to(first, second);

    let (model, mut used, mut expected) = (MemoryStore::new(), 0, Vec::new());
    while let Ok((request, len)) = Request::decode(&bytes[used..]) {
        assert_travels_on(&request, &bytes[used..][..len]);
        let Some(reply) = reply_of(&model, &request) else {
            break;
        };
        expected.push(reply);
        used += len;
    }
    let replies = replies_to(&bytes[..used], &[]);
    let mut replies = &replies[..];
    for (shape, mut answer) in expected {
        let mut given = read(shape, &mut replies).expect("the client can read the reply");
        if let Shape::List = shape {
            given.items.sort();
            answer.items.sort();
        }
        assert_eq!(given.items, answer.items);
        if let Shape::Number | Shape::Readiness = shape {
            assert_eq!(given.number, answer.number);
        }
    }
    assert!(replies.iter().all(|&byte| byte == STOP_WAITING));
    used == bytes.len()
}

fn assert_travels_on(request: &Request<'_>, bytes: &[u8]) {
    let mut again = Vec::new();
    request.encode("", &mut again);
    assert_eq!(Request::decode(&again), Ok((request.clone(), again.len())));
    for cut in [bytes.len() / 2, bytes.len() - 1] {
        assert_eq!(Request::decode(&bytes[..cut]), Err(Undecoded::Short));
    }
}

/// What comes back at once, or `None` if the server hangs up.
fn reply_of(model: &MemoryStore, request: &Request<'_>) -> Option<(Shape, Answer)> {
    // The end of a wait is the same byte as a yes.
    let waited = |is_over| match is_over {
        true => (Shape::Readiness, Answer::number(true)),
        false => (Shape::Nothing, Answer::default()),
    };
    Some(match request {
        Request::Wait(keys) => waited(model.has_all(keys)),
        Request::Op(op @ Op::Arrive(_, size)) => waited(model.apply(op).ok()?.number >= *size),
        Request::Op(op) => (Shape::of(request), model.apply(op).ok()?),
        Request::CancelWait | Request::Ping(_) => (Shape::of(request), Answer::default()),
    })
}

#[test]
fn seeds_are_accepted_whole_and_do_no_harm_damaged() {
    for seed in seeds() {
        assert!(check(&seed), "{} is refused", seed.escape_ascii());
        let is_refused = |&place: &usize| {
            let mut input = seed.clone();
            input[place] ^= 0x43;
            !check(&input)
        };
        assert!((0..seed.len()).filter(is_refused).count() > 0);
    }
}
