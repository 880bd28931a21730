//! Requests, and their bytes.

use crate::{limits::Limits, memory::Op};

/// The value's length and the number of keys are those that PyTorch's server takes.
pub(crate) const LIMITS: Limits = Limits {
    value_bytes: 8 << 20,
    batch_keys: 128 << 10,
    batch_bytes: 64 << 20,
};
/// PyTorch's limit. Our own client keeps to the shorter one of all our stores.
const MAX_KEY_BYTES: usize = 8 << 10;
/// Leaves room for each key's prefix and lengths.
const MAX_REQUEST_BYTES: usize = LIMITS.batch_bytes + 32 * LIMITS.batch_keys;

const SET: u8 = 1;
const COMPARE_SET: u8 = 2;
const GET: u8 = 3;
const ADD: u8 = 4;
const CHECK: u8 = 5;
const WAIT: u8 = 6;
const NUM_KEYS: u8 = 7;
const DELETE_KEY: u8 = 8;
const APPEND: u8 = 9;
const MULTI_GET: u8 = 10;
const MULTI_SET: u8 = 11;
const CANCEL_WAIT: u8 = 12;
const PING: u8 = 13;
const QUEUE_PUSH: u8 = 14;
const QUEUE_POP: u8 = 15;
const QUEUE_LEN: u8 = 16;
const LIST_KEYS: u8 = 17;
const BARRIER: u8 = 18;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Request<'a> {
    /// Answered at once, but for [`Op::Arrive`], which goes on to wait for the others.
    Op(Op<'a>),
    Wait(Vec<&'a str>),
    /// Ends every wait of the connection.
    CancelWait,
    Ping(u32),
}

/// Why some bytes do not begin with a request.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Undecoded {
    #[error("the request is incomplete")]
    Short,
    #[error("{0} is not a command")]
    Command(u8),
    #[error("a key is not UTF-8")]
    Key,
    #[error("{what} is {size}, over the limit of {limit}")]
    TooLarge {
        what: &'static str,
        size: u64,
        limit: usize,
    },
}

struct Writer<'a> {
    out: &'a mut Vec<u8>,
    prefix: &'a str,
}

impl Writer<'_> {
    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.out.extend_from_slice(bytes);
        self
    }

    fn number(&mut self, number: i64) -> &mut Self {
        self.raw(&number.to_le_bytes())
    }

    fn key(&mut self, key: &str) -> &mut Self {
        let prefix = self.prefix;
        self.number((prefix.len() + key.len()) as i64);
        self.raw(prefix.as_bytes()).raw(key.as_bytes())
    }

    fn keys(&mut self, keys: &[&str]) -> &mut Self {
        let counted = self.number(keys.len() as i64);
        keys.iter().fold(counted, |to, key| to.key(key))
    }

    fn value(&mut self, value: &[u8]) -> &mut Self {
        self.number(value.len() as i64).raw(value)
    }
}

struct Reader<'a> {
    bytes: &'a [u8],
    used: usize,
}

fn at_most(what: &'static str, size: u64, limit: usize) -> Result<usize, Undecoded> {
    match size <= limit as u64 {
        true => Ok(size as usize),
        false => Err(Undecoded::TooLarge { what, size, limit }),
    }
}

impl<'a> Reader<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8], Undecoded> {
        let end = (self.used + len) as u64;
        let end = at_most("a request's length", end, MAX_REQUEST_BYTES)?;
        let taken = self.bytes.get(self.used..end).ok_or(Undecoded::Short)?;
        self.used = end;
        Ok(taken)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Undecoded> {
        Ok(self.take(N)?.try_into().expect("N bytes were taken"))
    }

    fn number(&mut self) -> Result<i64, Undecoded> {
        self.array().map(i64::from_le_bytes)
    }

    fn size(&mut self, what: &'static str, limit: usize) -> Result<usize, Undecoded> {
        at_most(what, u64::from_le_bytes(self.array()?), limit)
    }

    fn key(&mut self) -> Result<&'a str, Undecoded> {
        let len = self.size("a key's length", MAX_KEY_BYTES)?;
        str::from_utf8(self.take(len)?).map_err(|_| Undecoded::Key)
    }

    fn value(&mut self) -> Result<&'a [u8], Undecoded> {
        let len = self.size("a value's length", LIMITS.value_bytes)?;
        self.take(len)
    }

    fn entry(&mut self) -> Result<(&'a str, &'a [u8]), Undecoded> {
        Ok((self.key()?, self.value()?))
    }

    /// The list grows with what has arrived, never with what the count promises.
    fn list<T>(
        &mut self,
        item: fn(&mut Self) -> Result<T, Undecoded>,
    ) -> Result<Vec<T>, Undecoded> {
        let count = self.size("the number of keys", LIMITS.batch_keys)?;
        (0..count).map(|_| item(self)).collect()
    }
}

impl<'a> Request<'a> {
    /// Adds the request to `out`, with `prefix` before each key.
    pub(crate) fn encode(&self, prefix: &str, out: &mut Vec<u8>) {
        let mut to = Writer { out, prefix };
        match self {
            Self::Wait(keys) => to.raw(&[WAIT]).keys(keys),
            Self::CancelWait => to.raw(&[CANCEL_WAIT]),
            Self::Ping(nonce) => to.raw(&[PING]).raw(&nonce.to_le_bytes()),
            Self::Op(op) => match *op {
                Op::Set(ref entries) => {
                    let counted = to.raw(&[MULTI_SET]).number(entries.len() as i64);
                    (entries.iter()).fold(counted, |to, (key, value)| to.key(key).value(value))
                }
                Op::Get(ref keys) => to.raw(&[MULTI_GET]).keys(keys),
                Op::Add(key, amount) => to.raw(&[ADD]).key(key).number(amount),
                Op::CompareSet(key, old, new) => {
                    to.raw(&[COMPARE_SET]).key(key).value(old).value(new)
                }
                Op::Append(key, value) => to.raw(&[APPEND]).key(key).value(value),
                Op::Check(ref keys) => to.raw(&[CHECK]).keys(keys),
                Op::Delete(key) => to.raw(&[DELETE_KEY]).key(key),
                Op::Count => to.raw(&[NUM_KEYS]),
                Op::List => to.raw(&[LIST_KEYS]),
                Op::Push(key, item) => to.raw(&[QUEUE_PUSH]).key(key).value(item),
                Op::Pop(key) => to.raw(&[QUEUE_POP]).key(key),
                Op::Len(key) => to.raw(&[QUEUE_LEN]).key(key),
                Op::Arrive(key, size) => to.raw(&[BARRIER]).key(key).number(size),
            },
        };
    }

    /// The request that `bytes` begin with, and its length. A size past its limit is refused as
    /// soon as it is read.
    pub(crate) fn decode(bytes: &'a [u8]) -> Result<(Self, usize), Undecoded> {
        let mut from = Reader { bytes, used: 0 };
        let request = match from.take(1)?[0] {
            WAIT => Self::Wait(from.list(Reader::key)?),
            CANCEL_WAIT => Self::CancelWait,
            PING => Self::Ping(u32::from_le_bytes(from.array()?)),
            SET => Self::Op(Op::Set(vec![from.entry()?])),
            MULTI_SET => Self::Op(Op::Set(from.list(Reader::entry)?)),
            GET => Self::Op(Op::Get(vec![from.key()?])),
            MULTI_GET => Self::Op(Op::Get(from.list(Reader::key)?)),
            ADD => Self::Op(Op::Add(from.key()?, from.number()?)),
            COMPARE_SET => Self::Op(Op::CompareSet(from.key()?, from.value()?, from.value()?)),
            APPEND => Self::Op(Op::Append(from.key()?, from.value()?)),
            CHECK => Self::Op(Op::Check(from.list(Reader::key)?)),
            DELETE_KEY => Self::Op(Op::Delete(from.key()?)),
            NUM_KEYS => Self::Op(Op::Count),
            LIST_KEYS => Self::Op(Op::List),
            QUEUE_PUSH => Self::Op(Op::Push(from.key()?, from.value()?)),
            QUEUE_POP => Self::Op(Op::Pop(from.key()?)),
            QUEUE_LEN => Self::Op(Op::Len(from.key()?)),
            BARRIER => Self::Op(Op::Arrive(from.key()?, from.number()?)),
            other => return Err(Undecoded::Command(other)),
        };
        Ok((request, from.used))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn every_kind<'a>(keys: &'a [String], value: &'a [u8], number: i64) -> Vec<Request<'a>> {
        let keys = crate::store::borrow_keys(keys);
        let key = keys[0];
        let ops = [
            Op::Set(keys.iter().map(|&key| (key, value)).collect()),
            Op::Get(keys.clone()),
            Op::Add(key, number),
            Op::CompareSet(key, key.as_bytes(), value),
            Op::Append(key, value),
            Op::Check(keys.clone()),
            Op::Delete(key),
            Op::Count,
            Op::List,
            Op::Push(key, value),
            Op::Pop(key),
            Op::Len(key),
            Op::Arrive(key, number),
        ];
        let others = [
            Request::Wait(keys),
            Request::CancelWait,
            Request::Ping(number as u32),
        ];
        ops.into_iter().map(Request::Op).chain(others).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: RngSeed::Fixed(7),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_request_survives_its_bytes_and_any_part_of_them_is_short(
            keys in vec(".{0,6}", 1..4),
            value in vec(any::<u8>(), 0..20),
            number: i64,
        ) {
            for request in every_kind(&keys, &value, number) {
                let mut bytes = Vec::new();
                request.encode("", &mut bytes);
                let len = bytes.len();
                for cut in 0..len {
                    prop_assert_eq!(Request::decode(&bytes[..cut]), Err(Undecoded::Short));
                }
                bytes.extend(&value);
                prop_assert_eq!(Request::decode(&bytes), Ok((request, len)));
            }
        }

        #[test]
        fn damaged_bytes_are_refused_or_read_within_their_bounds(
            keys in vec(".{0,6}", 1..4),
            place: prop::sample::Index,
            byte: u8,
        ) {
            for request in every_kind(&keys, b"value", 3) {
                let mut bytes = Vec::new();
                request.encode("/", &mut bytes);
                *place.get_mut(&mut bytes) = byte;
                if let Ok((decoded, len)) = Request::decode(&bytes) {
                    prop_assert_eq!(Request::decode(&bytes[..len]), Ok((decoded, len)));
                }
            }
        }
    }
}
