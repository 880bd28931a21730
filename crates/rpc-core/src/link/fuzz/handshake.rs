//! A real dialler and a real acceptor, with their bytes changed on the way. Neither waits once the other
//! has gone, and neither accepts a wrong secret, a wrong seat, a changed greeting or less encryption than
//! was asked for. An encrypted offer arrives as it was sent, or not at all.
//!
//! An input is a byte for the cast, one for the number of edits, the edits, and what each end sends once it
//! has proved the secret.

use std::io;
use std::pin::pin;

use futures_util::FutureExt;
use futures_util::future::{MaybeDone, maybe_done};
use prost::Message;
use rpc_store::cipher::Secured;
use rpc_store::{Encryption, HandshakeError, Member, Secret};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

use crate::id::Seat;
use crate::link::handshake::{self, Answer, Credentials, ONLOOKER, Offer, Verdict};

/// With the banner.
const GREETING: usize = 21 + 49;
const ROOM: usize = 1 << 20;
const MODES: [Encryption; 3] = [Encryption::Auto, Encryption::Always, Encryption::Off];

/// Its direction and kind, a position in the stream as `u16`, and a byte.
type Edit = [u8; 4];

struct Cast {
    /// The dialler's and the acceptor's.
    encryption: [Encryption; 2],
    is_onlooker: bool,
    has_secret: bool,
}

impl Cast {
    fn new(byte: u8) -> Self {
        Self {
            encryption: [byte % 3, byte / 3 % 3].map(|mode| MODES[usize::from(mode)]),
            is_onlooker: byte / 9 % 2 == 1,
            has_secret: byte % 36 < 18,
        }
    }
}

/// Valid inputs.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut offer = Offer::new(7);
    offer.skipped.insert("shm".to_owned(), "why".to_owned());
    let sent = |message: Vec<u8>| [&(message.len() as u32).to_le_bytes()[..], &message].concat();
    let offer = sent(offer.encode_to_vec());
    let answer = sent(Answer::new(Verdict::Failed, "why".to_owned()).encode_to_vec());
    // They flip no bits.
    let edits = [[0, 30, 0, 0], [1, 80, 0, 0], [0, 200, 0, 0]];
    let input = |cast: u8, message: &[u8]| [&[cast, 3], edits.as_flattened(), message].concat();
    let offers = [0, 1, 2, 8, 9, 13].map(|cast| input(cast, &offer));
    offers.into_iter().chain([input(0, &answer)]).collect()
}

/// Whether both ends accepted the other, and one could read its message.
pub fn check(input: &[u8]) -> bool {
    let [cast, count, rest @ ..] = input else {
        return false;
    };
    let Some((edits, message)) = rest.split_at_checked(4 * usize::from(*count)) else {
        return false;
    };
    let (cast, edits) = (Cast::new(*cast), edits.as_chunks().0);
    let _entered = super::RUNTIME.enter();
    let ((near, near_wire), (far, far_wire)) = (duplex(ROOM), duplex(ROOM));
    let mut dialler = pin!(maybe_done(dial(near, &cast, message)));
    let mut acceptor = pin!(maybe_done(accept(far, &cast, message)));
    let mut poll = || {
        let ended = [
            dialler.as_mut().now_or_never(),
            acceptor.as_mut().now_or_never(),
        ];
        ended == [Some(()); 2]
    };
    let (mut wires, mut ways) = (
        [near_wire, far_wire],
        [0, 1].map(|way| Way::new(way, edits)),
    );
    loop {
        poll();
        let [near, far] = &mut wires;
        if ways[0].carry(near, far) + ways[1].carry(far, near) == 0 {
            break;
        }
    }
    drop(wires);
    assert!(poll(), "an end waits on a closed connection");

    let dialled = MaybeDone::take_output(dialler).unwrap().ok();
    let accepted = MaybeDone::take_output(acceptor).unwrap().ok();
    let [must_encrypt, cannot] =
        [Encryption::Always, Encryption::Off].map(|mode| cast.encryption.contains(&mode));
    let (may_meet, is_untouched) = (
        cast.has_secret && !(must_encrypt && cannot),
        ways.iter().all(Way::is_untouched),
    );
    if is_untouched {
        assert_eq!([dialled.is_some(), accepted.is_some()], [may_meet; 2]);
    }
    if dialled.is_some() || accepted.is_some() {
        assert!(may_meet, "a stranger was accepted");
        assert!(
            ways.iter()
                .all(|way| way.sent[..GREETING] == way.delivered[..GREETING])
        );
    }
    let is_protected = must_encrypt || is_untouched;
    let mut is_read = false;
    if let Some((is_encrypted, answer)) = &dialled {
        assert_eq!(*is_encrypted, must_encrypt);
        is_read |= is_as_sent(answer, message, is_protected);
    }
    if let Some((seat, is_encrypted, offer)) = &accepted {
        assert_eq!(*seat, if cast.is_onlooker { ONLOOKER } else { Seat(0) });
        assert_eq!(*is_encrypted, must_encrypt);
        is_read |= is_as_sent(offer, message, is_protected);
    }
    dialled.is_some() && accepted.is_some() && is_read
}

fn is_as_sent<M: Message + Default + PartialEq>(
    read: &io::Result<M>,
    sent: &[u8],
    must_be: bool,
) -> bool {
    let expected = sent
        .split_first_chunk()
        .and_then(|(&len, rest)| M::decode(rest.get(..u32::from_le_bytes(len) as usize)?).ok());
    let is_same = read.is_ok() && read.as_ref().ok() == expected.as_ref();
    assert!(
        is_same || read.is_err() || !must_be,
        "a message was changed"
    );
    is_same
}

fn credentials(own: u32, secret: &str) -> Credentials {
    let member = |id: u32| Member {
        name: format!("worker{id}"),
        id,
        incarnation: [id as u8; 16],
        contact: Vec::new(),
    };
    Credentials {
        secret: Secret::new(secret).unwrap(),
        run: [7; 16],
        own: Seat(own),
        members: (0..3).map(member).collect(),
        grown: None,
    }
}

async fn dial(
    stream: DuplexStream,
    cast: &Cast,
    message: &[u8],
) -> Result<(bool, io::Result<Answer>), HandshakeError> {
    let ours = credentials(0, if cast.has_secret { "right" } else { "wrong" });
    let encryption = cast.encryption[0];
    let stream = match cast.is_onlooker {
        true => handshake::as_onlooker(stream, encryption, &ours.secret, &[1; 16]).await?,
        false => ours.as_dialler(stream, encryption, Seat(1)).await?,
    };
    Ok((stream.is_encrypted(), converse(stream, message).await))
}

async fn accept(
    stream: DuplexStream,
    cast: &Cast,
    message: &[u8],
) -> Result<(Seat, bool, io::Result<Offer>), HandshakeError> {
    let ours = credentials(1, "right");
    let (seat, stream) = ours.as_acceptor(stream, cast.encryption[1]).await?;
    Ok((seat, stream.is_encrypted(), converse(stream, message).await))
}

async fn converse<M: Message + Default>(
    mut stream: Secured<DuplexStream>,
    message: &[u8],
) -> io::Result<M> {
    stream.send(message).await?;
    handshake::read(&mut stream).await
}

/// One direction of the connection.
struct Way {
    edits: Vec<Edit>,
    sent: Vec<u8>,
    delivered: Vec<u8>,
}

impl Way {
    fn new(way: u8, edits: &[Edit]) -> Self {
        Self {
            edits: Vec::from_iter(edits.iter().copied().filter(|edit| edit[0] % 2 == way)),
            sent: Vec::new(),
            delivered: Vec::new(),
        }
    }

    fn is_untouched(&self) -> bool {
        self.sent == self.delivered
    }

    /// Passes on what has been written, and says how much that was.
    fn carry(&mut self, from: &mut DuplexStream, to: &mut DuplexStream) -> usize {
        let (start, done) = (self.sent.len(), self.delivered.len());
        drop(from.read_to_end(&mut self.sent).now_or_never());
        for (position, &byte) in self.sent.iter().enumerate().skip(start) {
            let mut kept = Some(byte);
            for &[kind, low, high, given] in &self.edits {
                match kind / 2 % 3 {
                    _ if usize::from(u16::from_le_bytes([low, high])) != position => {}
                    0 => kept = kept.map(|byte| byte ^ given),
                    1 => self.delivered.push(given),
                    _ => kept = None,
                }
            }
            self.delivered.extend(kept);
        }
        // The other end may have hung up.
        drop(to.write_all(&self.delivered[done..]).now_or_never());
        self.sent.len() - start
    }
}
