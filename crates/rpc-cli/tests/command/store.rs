//! `tensor-rpc store`.

use nix::sys::signal::Signal;
use rpc_core::{Agent, store::Secret};
use rpc_testkit::reserve_port;

use crate::launch::{Launch, assert_refused, tensor_rpc};

#[tokio::test]
async fn groups_follow_each_other_on_it_until_it_is_told_to_stop() {
    for scheme in ["grpc", "tcp"] {
        let url = format!("{scheme}://{}", reserve_port());
        let typed = format!(" {}\n", url.to_uppercase());
        let mut store = Launch::of(&mut tensor_rpc(&["store", "--listen", &typed]));
        assert_eq!(store.line(), format!("serving {url}"));
        for _ in 0..2 {
            let join = |name, rank| {
                let builder = Agent::builder(name).rank(rank).world_size(2);
                let builder = builder.secret(Secret::new("the tests'").unwrap());
                builder.store_url(url.parse().unwrap()).join()
            };
            let (a, b) = tokio::try_join!(join("a", 0), join("b", 1)).unwrap();
            tokio::try_join!(a.shutdown(), b.shutdown()).unwrap();
        }
        store.signal(Signal::SIGTERM);
        assert_eq!(store.end().code, Some(0));
    }
}

#[test]
fn a_url_that_cannot_be_served_is_named_with_the_fix() {
    let listen = |url| ["store", "--listen", url];
    assert_refused(&listen("localhost:1"), &["no scheme", "grpc://HOST:PORT"]);
    assert_refused(&listen("file:///a"), &["file:///a", "tcp://HOST:PORT"]);
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    assert_refused(&listen(&format!("tcp://{address}")), &[&address, "in use"]);
}
