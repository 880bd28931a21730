//! When work runs, and which accesses race.

use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::thread;

use parking_lot::Mutex;
use rpc_sim_streams::AccessKind::{Read, Write};
use rpc_sim_streams::{Access, AccessKind, Buffer, Engine, Race, Step, Stream, Work};

/// An engine with three streams and a buffer, and a log of the work that has run.
struct Rig {
    engine: Engine,
    streams: [Stream; 3],
    buffer: Buffer,
    races: mpsc::Receiver<Race>,
    log: Arc<Mutex<Vec<&'static str>>>,
}

impl Rig {
    fn new() -> Self {
        let (report, races) = mpsc::channel();
        let engine = Engine::new(move |race| report.send(race).unwrap());
        Self {
            streams: [(); 3].map(|()| engine.stream()),
            buffer: engine.buffer(),
            engine,
            races,
            log: Arc::default(),
        }
    }

    fn note(&self, stream: Stream, name: &'static str) {
        let log = self.log.clone();
        let work = Work::new(name, Vec::new(), move || log.lock().push(name));
        self.engine.submit(stream, work);
    }

    fn copy(&self, stream: Stream, kind: AccessKind, bytes: Range<u64>) {
        let accesses = vec![Access::new(self.buffer, kind, [bytes])];
        let work = Work::new("a copy", accesses, || ());
        self.engine.submit(stream, work);
    }

    fn kernel(&self, stream: Stream, kind: AccessKind, bytes: Range<u64>) {
        let buffer = self.buffer;
        let work = Work::stepwise("a kernel", vec![buffer], move |footprint| {
            for byte in bytes.clone().rev() {
                footprint.add(buffer, kind, byte..byte + 1);
            }
            Step::Done
        });
        self.engine.submit(stream, work);
    }

    fn order(&self, earlier: Stream, later: Stream) {
        self.engine.wait(later, &self.engine.record(earlier));
    }

    fn finish(&self, stream: Stream) {
        self.engine.synchronize(&self.engine.record(stream));
    }

    /// The start and end of each race since the last look.
    fn races(&self) -> Vec<(u64, u64)> {
        let bytes = self.races.try_iter().map(|race| race.bytes);
        bytes.map(|bytes| (bytes.start, bytes.end)).collect()
    }
}

#[test]
fn only_the_work_that_is_depended_on_runs() {
    let rig = Rig::new();
    let [a, b, c] = rig.streams;
    rig.note(a, "awaited");
    rig.order(a, b);
    rig.note(a, "after the record");
    rig.note(c, "unrelated");
    rig.note(b, "waiter");
    assert!(rig.log.lock().is_empty());
    rig.finish(b);
    assert_eq!(*rig.log.lock(), ["awaited", "waiter"]);
}

#[test]
fn a_gate_holds_its_stream_and_those_that_wait_for_it() {
    let rig = Rig::new();
    let [a, b, c] = rig.streams;
    let gate = rig.engine.gate(a);
    rig.order(a, b);
    rig.note(b, "held");
    rig.note(c, "free");
    let all = rig.engine.record_all();
    assert!(!rig.engine.query(&all) && !rig.engine.query(&all));
    assert_eq!(*rig.log.lock(), ["free"]);
    thread::spawn(|| gate.open());
    rig.engine.synchronize(&all);
    assert_eq!(*rig.log.lock(), ["free", "held"]);
}

#[test]
fn shared_bytes_race_unless_both_sides_read() {
    let rig = Rig::new();
    let [a, b, c] = rig.streams;
    rig.copy(a, Read, 0..8);
    rig.copy(b, Read, 0..8);
    rig.copy(c, Write, 8..16);
    assert_eq!(rig.races(), []);
    // Following one reader is not enough.
    rig.order(b, c);
    rig.copy(c, Write, 6..10);
    assert_eq!(rig.races(), [(6, 8)]);
}

#[test]
fn order_passes_through_a_third_stream() {
    let rig = Rig::new();
    let [a, b, c] = rig.streams;
    rig.copy(a, Write, 0..8);
    rig.order(a, b);
    rig.order(b, c);
    rig.copy(c, Write, 0..8);
    assert_eq!(rig.races(), []);
}

#[test]
fn finished_work_precedes_only_once_the_host_has_been_told() {
    let rig = Rig::new();
    let [a, b, _] = rig.streams;
    rig.copy(a, Write, 0..8);
    let written = rig.engine.record(a);
    assert!(!rig.engine.query(&written));
    rig.engine.drain(&written);
    rig.copy(b, Read, 0..4);
    assert_eq!(rig.races(), [(0, 4)]);
    assert!(rig.engine.query(&written));
    rig.copy(b, Read, 4..8);
    assert_eq!(rig.races(), []);
}

#[test]
fn a_kernel_that_nobody_waits_for_is_still_checked() {
    for kernel_first in [true, false] {
        let rig = Rig::new();
        let [a, b, _] = rig.streams;
        if kernel_first {
            rig.kernel(a, Write, 0..10_000);
        }
        rig.copy(b, Read, 9_000..20_000);
        if !kernel_first {
            rig.kernel(a, Write, 0..10_000);
        }
        rig.finish(b);
        assert_eq!(rig.races(), [(9_000, 10_000)]);
    }
}

#[test]
fn accesses_are_remembered_for_a_kernel_behind_a_gate() {
    let rig = Rig::new();
    let [a, b, _] = rig.streams;
    let gate = rig.engine.gate(a);
    rig.kernel(a, Read, 0..1);
    for byte in 0..1000 {
        rig.copy(b, Write, byte..byte + 1);
        rig.finish(b);
    }
    gate.open();
    rig.finish(a);
    assert_eq!(rig.races(), [(0, 1)]);
}

#[test]
fn a_free_on_the_host_races_with_unobserved_uses() {
    for observed in [true, false] {
        let rig = Rig::new();
        rig.copy(rig.streams[0], Read, 3..5);
        if observed {
            rig.finish(rig.streams[0]);
        }
        let free = vec![Access::free(rig.buffer)];
        rig.engine.host_access("a free", free);
        assert_eq!(rig.races().is_empty(), observed);
    }
}

#[test]
fn threads_that_wait_together_run_each_piece_once_and_in_order() {
    let rig = Rig::new();
    let (engine, log) = (&rig.engine, Arc::new(Mutex::new(Vec::new())));
    for number in 0..3000 {
        let (stream, log) = (rig.streams[number % 3], log.clone());
        rig.order(rig.streams[(number + 2) % 3], stream);
        let push = move || log.lock().push(number);
        engine.submit(stream, Work::new("a push", Vec::new(), push));
    }
    thread::scope(|scope| {
        for stream in rig.streams {
            scope.spawn(move || engine.synchronize(&engine.record(stream)));
        }
    });
    assert!(log.lock().iter().copied().eq(0..3000));
}

#[test]
fn a_halt_ends_waits_and_drops_work() {
    let rig = Rig::new();
    let _gate = rig.engine.gate(rig.streams[0]);
    rig.note(rig.streams[0], "dropped");
    let (engine, all) = (&rig.engine, rig.engine.record_all());
    thread::scope(|scope| {
        scope.spawn(|| engine.synchronize(&all));
        engine.halt();
    });
    assert!(rig.log.lock().is_empty());
}
