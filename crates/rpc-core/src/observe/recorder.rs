//! Writing a worker's trace file, on a thread of its own, so that a slow disk holds up no call.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rustix::fs::Access;

use super::record::{self, EXTENSION, Event, FORMAT, Heading, Side, Step};
use crate::clock::Moment;
use crate::error::JoinError;
use crate::id::WorkerInfo;

/// A worker that is killed loses at most this much of its past.
const PERIOD: Duration = Duration::from_millis(100);
/// Signs of life show how long a call that never ends has lasted.
const PERIODS_PER_SIGN: u64 = 5;
/// Events are dropped once this many bytes wait for the disk.
const BACKLOG: usize = 64 << 20;

/// Makes the folder, so that a worker that cannot use it fails before its group counts on it.
pub(crate) fn check_folder(folder: &Path) -> Result<(), JoinError> {
    fs::create_dir_all(folder)
        .and_then(|()| Ok(rustix::fs::access(folder, Access::WRITE_OK)?))
        .map_err(|cause| JoinError::Setting {
            name: "TENSOR_RPC_TRACE",
            problem: format!("must be a folder that can be written to; {folder:?}: {cause}"),
        })
}

#[derive(Clone)]
pub(super) struct Recorder {
    joined: Moment,
    shared: Arc<Shared>,
}

struct Shared {
    path: PathBuf,
    /// `None` after an error. It is locked first, which keeps the events in order.
    file: Mutex<Option<File>>,
    /// The encoded events that have not been written, and how many have been dropped.
    unwritten: Mutex<(Vec<u8>, u64)>,
}

impl Recorder {
    pub(super) fn start(folder: &Path, worker: &WorkerInfo, run: u64) -> io::Result<Self> {
        let (since_1970, joined) = (SystemTime::UNIX_EPOCH.elapsed(), Moment::now());
        let heading = Heading {
            worker: worker.name().to_owned(),
            id: worker.id().0,
            run,
            joined: since_1970.unwrap_or_default().as_nanos() as u64,
        };
        let path = folder.join(format!("{}-{}.{EXTENSION}", heading.worker, heading.joined));
        let (mut file, mut start) = (File::create_new(&path)?, Vec::new());
        record::append(&mut start, &FORMAT);
        record::append(&mut start, &heading);
        file.write_all(&start)?;

        let shared = Arc::new(Shared {
            path,
            file: Mutex::new(Some(file)),
            unwritten: Mutex::default(),
        });
        let recorder = Self { joined, shared };
        let (writer, span) = (recorder.clone(), tracing::Span::current());
        let work = move || {
            let _entered = span.enter();
            for period in 1.. {
                thread::sleep(PERIOD);
                let is_last = Arc::strong_count(&writer.shared) == 1;
                if period % PERIODS_PER_SIGN == 0 && !is_last {
                    writer.note(Moment::now(), 0, Side::Callee, Step::Alive);
                }
                writer.flush();
                if is_last {
                    return;
                }
            }
        };
        thread::Builder::new()
            .name("rpc-trace".to_owned())
            .spawn(work)?;
        Ok(recorder)
    }

    pub(super) fn note(&self, at: Moment, call: u64, side: Side, step: Step) {
        let event = Event {
            at: at.0.saturating_sub(self.joined.0),
            call,
            side,
            step,
        };
        let (bytes, dropped) = &mut *self.shared.unwritten.lock();
        match bytes.len() < BACKLOG {
            true => record::append(bytes, &event),
            false => *dropped += 1,
        }
    }

    pub(super) fn flush(&self) {
        self.shared.flush();
    }
}

impl Shared {
    fn flush(&self) {
        let mut file = self.file.lock();
        let ((bytes, dropped), path) = (std::mem::take(&mut *self.unwritten.lock()), &self.path);
        if let Some(Err(error)) = file.as_mut().map(|file| file.write_all(&bytes)) {
            tracing::warn!(?path, %error, "the trace ends here, since its file cannot be written");
            *file = None;
        } else if dropped > 0 {
            tracing::warn!(
                ?path,
                dropped,
                "the disk is too slow for some of the trace's events"
            );
        }
    }
}
