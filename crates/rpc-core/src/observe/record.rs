//! The format of a worker's trace file: MessagePack, with its version, a [`Heading`] and then [`Event`]s.

use std::io::{self, BufRead};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// What the names of these files end in.
pub const EXTENSION: &str = "trace";
/// A file starts with this pair. Later versions must go on reading each earlier one.
pub(super) const FORMAT: (&str, u32) = ("tensor-rpc trace", 1);

/// Who wrote a file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heading {
    /// The worker's name.
    pub worker: String,
    /// Its id.
    pub id: u32,
    /// Stands for the run of its group.
    pub run: u64,
    /// When it joined, in nanoseconds since 1970 by its host's clock.
    pub joined: u64,
}

/// One step of a call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// Nanoseconds since the worker joined.
    pub at: u64,
    /// The call's number, which its two workers share.
    pub call: u64,
    /// The part that this worker has in it.
    pub side: Side,
    /// What happened.
    pub step: Step,
}

/// A worker's part in a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    /// It makes the call.
    Caller,
    /// It serves the call.
    Callee,
}

/// What can happen to a call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    /// It is made, or its first frame has come.
    Began {
        /// What is called.
        function: String,
        /// The other worker.
        peer: String,
        /// For the caller: the call that it is nested in.
        parent: Option<u64>,
        /// For the caller: the dtype, shape and device of its first tensors.
        tensors: String,
    },
    /// It must wait for a link or for credit.
    Queued,
    /// That wait is over.
    Sent,
    /// Its tensors have all come.
    Received,
    /// Its handler starts.
    Started,
    /// Its outcome has come or, for the callee, is ready to leave. This is its error, if it failed.
    Ended(Option<String>),
    /// The worker still runs. This is of no call, and comes twice a second.
    Alive,
}

/// The events of one file. One that was cut short, as by a crash, has those that are whole.
#[derive(Debug)]
pub struct Reader<R>(R);

impl<R: BufRead> Reader<R> {
    /// Reads the start of a file.
    pub fn new(file: R) -> io::Result<(Heading, Self)> {
        let (mut reader, (name, latest)) = (Self(file), FORMAT);
        let refuse = |why: String| Err(io::Error::new(io::ErrorKind::InvalidData, why));
        match reader.read::<(String, u32)>() {
            Ok(Some((theirs, version))) if theirs == name && version > latest => refuse(format!(
                "its format is version {version}, and this program reads up to {latest}: update it"
            )),
            Ok(Some((theirs, _))) if theirs == name => match reader.read()? {
                Some(heading) => Ok((heading, reader)),
                None => refuse("it ends before its heading does".to_owned()),
            },
            Err(error) if error.kind() != io::ErrorKind::InvalidData => Err(error),
            _ => refuse("it is not a worker's trace".to_owned()),
        }
    }

    fn read<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        use rmp_serde::decode::Error::{InvalidDataRead, InvalidMarkerRead};
        match rmp_serde::from_read(&mut self.0) {
            Ok(value) => Ok(Some(value)),
            Err(InvalidMarkerRead(error) | InvalidDataRead(error)) => match error.kind() {
                io::ErrorKind::UnexpectedEof => Ok(None),
                _ => Err(error),
            },
            Err(error) => Err(io::Error::new(io::ErrorKind::InvalidData, error)),
        }
    }
}

impl<R: BufRead> Iterator for Reader<R> {
    type Item = io::Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}

pub(super) fn append(bytes: &mut Vec<u8>, value: &impl Serialize) {
    rmp_serde::encode::write(bytes, value).expect("records are plain data");
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn heading() -> Heading {
        Heading {
            worker: "a".to_owned(),
            id: 1,
            run: 2,
            joined: 3,
        }
    }

    #[test]
    fn a_file_of_the_first_format_is_read() {
        let file = b"\x92\xb0tensor-rpc trace\x01\x94\xa1a\x01\x02\x03\
            \x94\x04\x05\xa6caller\x81\xa5Began\x94\xa1f\xa1b\x06\xa0\
            \x94\x07\x05\xa6callee\xa7Started\
            \x94\x08\x05\xa6callee\x81\xa5Ended\xa2no";
        let (read, events) = Reader::new(&file[..]).unwrap();
        assert_eq!(read, heading());
        let began = Step::Began {
            function: "f".to_owned(),
            peer: "b".to_owned(),
            parent: Some(6),
            tensors: String::new(),
        };
        let steps = [began, Step::Started, Step::Ended(Some("no".to_owned()))];
        assert!(events.map(|event| event.unwrap().step).eq(steps));
    }

    #[test]
    fn a_later_format_and_other_files_are_refused() {
        let error = |file: &[u8]| Reader::new(file).unwrap_err().to_string();
        assert!(error(b"\x92\xb0tensor-rpc trace\x02").contains("version 2"));
        for other in [&b""[..], b"{}", b"\x92\xdb\xff\xff\xff\xff"] {
            assert!(error(other).contains("not a worker's trace"));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(128))]

        #[test]
        fn a_file_that_is_cut_anywhere_has_its_whole_events(
            errors in prop::collection::vec(any::<(u64, Option<String>)>(), 1..20),
            cut in any::<prop::sample::Index>(),
        ) {
            let (mut file, mut written) = (Vec::new(), Vec::new());
            append(&mut file, &FORMAT);
            append(&mut file, &heading());
            let start = file.len();
            for (at, error) in errors {
                let event = Event { at, call: !at, side: Side::Callee, step: Step::Ended(error) };
                append(&mut file, &event);
                written.push((file.len(), event));
            }
            let end = start + cut.index(file.len() - start + 1);
            let read: Vec<_> = Reader::new(&file[..end]).unwrap().1.map(Result::unwrap).collect();
            written.retain(|(its_end, _)| *its_end <= end);
            prop_assert!(read.iter().eq(written.iter().map(|(_, event)| event)));
        }
    }
}
