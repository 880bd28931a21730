//! A group's oldest calls, each above the nested calls that it waits for.

use std::collections::{BTreeSet, HashMap};

use rpc_core::inspect::{CallName, CallReport, Report, Side, Stage};

use crate::text::{table, time};

const MOST_OUTERMOST: usize = 10;
/// For each of those.
const MOST_ROWS: usize = 12;

/// By the call that they are nested in, if that is known, and oldest first.
type Nested<'a> = HashMap<Option<&'a CallName>, Vec<&'a CallReport>>;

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
    let mut nested = Nested::new();
    for call in calls {
        let parent = call
            .nested_in
            .as_ref()
            .filter(|it| by_name.contains_key(it));
        nested.entry(parent).or_default().push(call);
    }

    let (mut rows, mut shown) = (Vec::new(), 0);
    for outermost in alike_in(None, &nested).into_iter().take(MOST_OUTERMOST) {
        let (mut left, last) = (vec![(0, outermost)], rows.len() + MOST_ROWS);
        while let Some((depth, alike)) = left.pop_if(|_| rows.len() < last) {
            let (call, branch) = (alike[0], if depth == 0 { "" } else { "└ " });
            let callers: BTreeSet<_> = alike.iter().map(|it| &it.name.caller).collect();
            rows.push([
                format!("{branch:>width$}{}", call.function, width = 2 * depth),
                alike.len().to_string(),
                match callers.len() {
                    1 => call.name.caller.clone(),
                    count => format!("{} and {} more", call.name.caller, count - 1),
                },
                call.name.callee.clone(),
                time(call.seconds),
                state(call, &nested),
            ]);
            shown += alike.len();
            let inner = alike_in(Some(&call.name), &nested).into_iter();
            left.extend(inner.rev().map(|alike| (depth + 1, alike)));
        }
    }
    let awaited: usize = reports.iter().map(|(_, it)| it.load.calls_awaited).sum();
    let more = match awaited.saturating_sub(shown) {
        0 if rows.is_empty() => "No call is in flight.\n\n".to_owned(),
        0 => String::new(),
        more => format!("{more} more calls are in flight.\n\n"),
    };
    table(
        ["oldest calls", "count", "from", "to", "age", "state"],
        rows,
    ) + &more
}

/// The calls in `parent`. Those to one function and worker that are in one state share a row.
fn alike_in<'a>(parent: Option<&'a CallName>, nested: &Nested<'a>) -> Vec<Vec<&'a CallReport>> {
    let (mut rows, mut places) = (Vec::new(), HashMap::new());
    for &call in nested.get(&parent).into_iter().flatten() {
        let likeness = (&call.function, &call.name.callee, state(call, nested));
        let place = *places.entry(likeness).or_insert(rows.len());
        rows.resize_with(rows.len().max(place + 1), Vec::new);
        rows[place].push(call);
    }
    rows
}

fn state<'a>(call: &'a CallReport, nested: &Nested<'a>) -> String {
    let inner = nested.get(&Some(&call.name)).into_iter().flatten();
    let mut callees: Vec<_> = inner.map(|call| &*call.name.callee).collect();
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
