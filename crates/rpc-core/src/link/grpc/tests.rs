//! A tunnel against the limits of the HTTP/2 library under it.

use std::net::Ipv4Addr;

use rpc_store::net;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;

use super::{Server, open};

#[tokio::test]
async fn small_writes_pile_up_for_a_slow_reader_and_all_arrive() {
    let listener = net::listen((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let address = listener.local_addr().unwrap().to_string().parse().unwrap();
    let (door, mut arrivals) = mpsc::unbounded_channel();
    let accepting = async {
        let (stream, _) = net::accept(&listener).await.unwrap();
        Server { door }.admit(stream).await;
        arrivals.recv().await.unwrap()
    };
    let (writer, mut reader) = tokio::join!(open(&address), accepting);
    let mut writer = writer.unwrap();

    let sent: Vec<_> = (0..12_000).map(|number| number as u8).collect();
    for &byte in &sent {
        writer.write_u8(byte).await.unwrap();
        // So that each leaves in a frame of its own.
        tokio::task::yield_now().await;
    }
    let mut received = vec![0; sent.len()];
    reader.read_exact(&mut received).await.unwrap();
    assert!(received == sent);
}
