//! Writing calls in the JSON trace format of Chromium, which Perfetto reads too.
//!
//! A worker is a process there. Calls that overlap cannot share a thread, so each takes a free *lane*.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, HashMap};
use std::io::{self, Write};
use std::ops::Range;

use rpc_core::inspect::{Heading, Side};
use serde_json::{Value, json};

use super::calls::{Call, Half};

/// A process and a thread.
type Place = (usize, usize);

/// The lanes of one worker and side.
#[derive(Default)]
struct Lanes {
    /// Each with the end of its call.
    busy: BinaryHeap<Reverse<(i64, usize)>>,
    free: BTreeSet<usize>,
}

impl Lanes {
    /// Calls must come in the order of their starts.
    fn take(&mut self, time: &Range<i64>) -> usize {
        while let Some(&Reverse((end, lane))) = self.busy.peek()
            && end < time.start
        {
            self.busy.pop();
            self.free.insert(lane);
        }
        let lane = self.free.pop_first().unwrap_or(self.busy.len());
        self.busy.push(Reverse((time.end, lane)));
        lane
    }
}

struct Events<W> {
    file: W,
    separator: &'static str,
    arrows: u64,
}

fn microseconds(nanoseconds: i64) -> f64 {
    nanoseconds as f64 / 1e3
}

impl<W: Write> Events<W> {
    fn add(&mut self, (pid, tid): Place, mut event: Value) -> io::Result<()> {
        (event["pid"], event["tid"]) = ((pid + 1).into(), (tid + 1).into());
        write!(
            self.file,
            "{}{event}",
            std::mem::replace(&mut self.separator, ",\n")
        )
    }

    fn name(&mut self, place: Place, kind: &str, name: String, order: usize) -> io::Result<()> {
        self.add(
            place,
            json!({ "ph": "M", "name": format!("{kind}_name"), "args": { "name": name } }),
        )?;
        let args = json!({ "sort_index": order });
        self.add(
            place,
            json!({ "ph": "M", "name": format!("{kind}_sort_index"), "args": args }),
        )
    }

    fn slice(&mut self, place: Place, time: &Range<i64>, mut slice: Value) -> io::Result<()> {
        slice["ph"] = "X".into();
        slice["ts"] = microseconds(time.start).into();
        slice["dur"] = microseconds(time.end - time.start).into();
        self.add(place, slice)
    }

    fn arrow(&mut self, name: &str, ends: [(Place, i64); 2]) -> io::Result<()> {
        self.arrows += 1;
        // A viewer drops an arrow that points back in time, as one between two hosts can by a little.
        let ends = [(ends[0].0, ends[0].1.min(ends[1].1)), ends[1]];
        for (kind, (place, at)) in ["s", "f"].into_iter().zip(ends) {
            let (ts, id) = (microseconds(at), self.arrows);
            self.add(
                place,
                json!({ "ph": kind, "bp": "e", "cat": name, "name": name, "id": id, "ts": ts }),
            )?;
        }
        Ok(())
    }

    fn half(&mut self, place: Place, call: &Call, side: Side, half: &Half) -> io::Result<()> {
        let mut args = json!({ "id": format!("{:016x}", call.number) });
        args[if side == Side::Caller { "to" } else { "from" }] = half.peer.clone().into();
        let tensors = call
            .caller
            .as_ref()
            .map(|it| &it.tensors)
            .filter(|it| !it.is_empty());
        // A Python exception comes back as a result, so only its callee has recorded it.
        let error = half
            .error
            .as_deref()
            .or(call.error().filter(|_| side == Side::Caller));
        for (key, text) in [("tensors", tensors.map(String::as_str)), ("error", error)] {
            if let Some(text) = text {
                args[key] = text.into();
            }
        }
        let remark = match (half.has_ended, error) {
            (false, _) => " (unfinished)",
            (_, Some(_)) => " (failed)",
            _ => "",
        };
        let name = format!("{}{remark}", half.function);
        self.slice(
            place,
            &half.time,
            json!({ "cat": side, "name": name, "args": args }),
        )?;
        let mut phases = call.phases(&half.time).into_iter();
        phases.try_for_each(|(phase, time)| {
            self.slice(place, &time, json!({ "cat": "phase", "name": phase }))
        })
    }
}

pub(super) fn write(workers: &[Heading], calls: &[Call], mut file: impl Write) -> io::Result<()> {
    file.write_all(b"{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n")?;
    let (separator, arrows) = ("", 0);
    let mut events = Events {
        file,
        separator,
        arrows,
    };
    for (number, Heading { worker, .. }) in workers.iter().enumerate() {
        events.name((number, 0), "process", worker.clone(), number)?;
    }

    let mut halves = Vec::new();
    for call in calls {
        let sides = [(Side::Caller, &call.caller), (Side::Callee, &call.callee)];
        halves.extend(
            sides
                .into_iter()
                .filter_map(|(side, half)| Some((call, side, half.as_ref()?))),
        );
    }
    halves.sort_by_key(|(.., half)| half.time.start);
    let (mut lanes, mut places) = (HashMap::<_, Lanes>::new(), HashMap::new());
    let mut threads = HashMap::new();
    for (call, side, half) in halves {
        let lane = lanes
            .entry((half.worker, side))
            .or_default()
            .take(&half.time);
        let known = threads.len();
        let place = (
            half.worker,
            *threads.entry((half.worker, side, lane)).or_insert(known),
        );
        if place.1 == known {
            let (verb, order) = match side {
                Side::Callee => ("serves", lane),
                Side::Caller => ("calls", calls.len() + lane),
            };
            events.name(place, "thread", verb.to_owned(), order)?;
        }
        places.insert((call.number, side), place);
        events.half(place, call, side, half)?;
    }

    for call in calls {
        let Some(caller) = &call.caller else { continue };
        let (from, made) = (places[&(call.number, Side::Caller)], caller.time.start);
        if let Some(callee) = &call.callee {
            let to = (places[&(call.number, Side::Callee)], callee.time.start);
            events.arrow("call", [(from, caller.sent().unwrap_or(made)), to])?;
        }
        if let Some(&handler) = caller.parent.and_then(|it| places.get(&(it, Side::Callee))) {
            events.arrow("nested", [(handler, made), (from, made)])?;
        }
    }
    events.file.write_all(b"\n]}\n")
}
