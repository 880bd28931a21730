//! A group's oldest calls, each above the nested calls that it waits for.

use std::collections::HashMap;

use rpc_core::inspect::{CallName, CallReport, Report, Side, Stage};

use crate::text::{table, time};

const MOST_OUTERMOST: usize = 10;
/// For each of those.
const MOST_ROWS: usize = 12;

/// What a call's two workers say of it, together.
fn merge(known: &mut CallReport, other: &CallReport) {
    known.seconds = known.seconds.max(other.seconds);
    match other.side {
        Side::Caller => known.nested_in.clone_from(&other.nested_in),
        Side::Callee => known.stage = other.stage,
    }
}

pub(super) fn oldest(reports: &[(&str, &Report)]) -> String {
    let mut by_name = HashMap::<&CallName, CallReport>::new();
    for call in reports.iter().flat_map(|(_, report)| &report.calls) {
        merge(
            by_name.entry(&call.name).or_insert_with(|| call.clone()),
            call,
        );
    }
    let mut calls: Vec<_> = by_name.values().collect();
    calls.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    let mut nested = HashMap::<_, Vec<_>>::new();
    for call in calls {
        let parent = call
            .nested_in
            .as_ref()
            .filter(|it| by_name.contains_key(it));
        nested.entry(parent).or_default().push(call);
    }
    let nested_in = |parent| nested.get(&parent).map_or(&[][..], Vec::as_slice);

    let mut rows = Vec::new();
    for outermost in nested_in(None).iter().take(MOST_OUTERMOST) {
        let (mut left, last) = (vec![(0, *outermost)], rows.len() + MOST_ROWS);
        while let Some((depth, call)) = left.pop_if(|_| rows.len() < last) {
            let inner = nested_in(Some(&call.name));
            let branch = if depth == 0 { "" } else { "└ " };
            rows.push([
                format!("{branch:>width$}{}", call.function, width = 2 * depth),
                call.name.caller.clone(),
                call.name.callee.clone(),
                time(call.seconds),
                state(call, inner),
            ]);
            left.extend(inner.iter().rev().map(|&call| (depth + 1, call)));
        }
    }
    let awaited: usize = reports.iter().map(|(_, it)| it.load.calls_awaited).sum();
    let more = match awaited.saturating_sub(rows.len()) {
        0 if rows.is_empty() => "No call is in flight.\n\n".to_owned(),
        0 => String::new(),
        more => format!("{more} more calls are in flight.\n\n"),
    };
    table(["oldest calls", "from", "to", "age", "state"], rows) + &more
}

fn state(call: &CallReport, nested: &[&CallReport]) -> String {
    let mut callees: Vec<_> = nested.iter().map(|call| &*call.name.callee).collect();
    callees.sort_unstable();
    callees.dedup();
    let state = match call.stage {
        Stage::AwaitsLink => "waits for a link",
        Stage::AwaitsCredit => "waits until earlier calls are answered",
        Stage::Sent => "sent",
        Stage::Arriving => "waits for its tensors",
        Stage::AwaitsTurn => "waits for its turn on an object",
        Stage::AwaitsThread => "waits for a handler thread",
        Stage::Running if callees.is_empty() => "runs",
        Stage::Running => return format!("runs, and waits for {}", callees.join(", ")),
    };
    state.to_owned()
}
