//! Replies, and their bytes. Only the request tells how to read one.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt};

use super::request::Request;
use crate::{
    limits::{MAX_BATCH_BYTES, MAX_BATCH_KEYS, MAX_VALUE_BYTES},
    memory::{Answer, Op},
};

const READY: u8 = 0;
const NOT_READY: u8 = 1;
pub(super) const STOP_WAITING: u8 = 0;
const WAIT_CANCELED: u8 = 1;

/// The form of the reply that a request gets at once.
#[derive(Clone, Copy, Debug)]
pub(super) enum Shape {
    Nothing,
    Echo(u32),
    Readiness,
    Number,
    Values(usize),
    /// A count, and that many strings.
    List,
    /// A queue's length, and an item unless that is zero.
    Item,
    /// Follows the ends of any waits that were quicker. The answer says whether there was one.
    Cancellation,
}

impl Shape {
    pub(super) fn of(request: &Request<'_>) -> Self {
        match request {
            Request::Wait(_) => Self::Nothing,
            Request::CancelWait => Self::Cancellation,
            Request::Ping(nonce) => Self::Echo(*nonce),
            Request::Op(op) => match op {
                Op::Set(_) | Op::Append(..) | Op::Push(..) | Op::Arrive(..) => Self::Nothing,
                Op::Get(keys) => Self::Values(keys.len()),
                Op::CompareSet(..) => Self::Values(1),
                Op::Add(..) | Op::Delete(_) | Op::Count | Op::Len(_) => Self::Number,
                Op::Check(_) => Self::Readiness,
                Op::List => Self::List,
                Op::Pop(_) => Self::Item,
            },
        }
    }

    pub(super) fn write(self, answer: &Answer, out: &mut Vec<u8>) {
        match self {
            Self::Nothing | Self::Values(_) => {}
            Self::Echo(nonce) => out.extend(nonce.to_le_bytes()),
            Self::Readiness => out.push(if answer.is_yes() { READY } else { NOT_READY }),
            Self::Number | Self::Item => out.extend(answer.number.to_le_bytes()),
            Self::List => out.extend((answer.items.len() as u64).to_le_bytes()),
            Self::Cancellation => out.push(WAIT_CANCELED),
        }
        for item in &answer.items {
            out.extend((item.len() as u64).to_le_bytes());
            out.extend_from_slice(item);
        }
    }

    pub(super) async fn read(self, from: &mut (impl AsyncRead + Unpin)) -> io::Result<Answer> {
        let count = match self {
            Self::Nothing => 0,
            Self::Echo(nonce) if from.read_u32_le().await? == nonce => 0,
            Self::Echo(_) => return Err(out_of_turn()),
            Self::Readiness => match from.read_u8().await? {
                byte @ (READY | NOT_READY) => return Ok(Answer::number(byte == READY)),
                _ => return Err(out_of_turn()),
            },
            Self::Number => return Ok(Answer::number(from.read_i64_le().await?)),
            Self::Values(count) => count,
            Self::List => read_size(from, MAX_BATCH_KEYS).await?,
            Self::Item => usize::from(from.read_i64_le().await? > 0),
            Self::Cancellation => {
                let mut woken = false;
                loop {
                    match from.read_u8().await? {
                        STOP_WAITING => woken = true,
                        WAIT_CANCELED => return Ok(Answer::number(woken)),
                        _ => return Err(out_of_turn()),
                    }
                }
            }
        };
        let (mut items, mut room) = (Vec::new(), MAX_BATCH_BYTES);
        for _ in 0..count {
            let item = read_item(from, room.min(MAX_VALUE_BYTES)).await?;
            room -= item.len();
            items.push(item);
        }
        Ok(Answer::items(items))
    }
}

/// It grows with what has arrived, never with what its length promises.
async fn read_item(from: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<Vec<u8>> {
    let len = read_size(from, limit).await?;
    let mut item = Vec::with_capacity(len.min(64 << 10));
    match from.take(len as u64).read_to_end(&mut item).await? == len {
        true => Ok(item),
        false => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

async fn read_size(from: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<usize> {
    match from.read_u64_le().await? {
        size if size <= limit as u64 => Ok(size as usize),
        size => Err(io::Error::other(format!(
            "a reply announced a size of {size}, over the limit of {limit}"
        ))),
    }
}

pub(super) fn out_of_turn() -> io::Error {
    io::Error::other("a reply fits no request")
}
