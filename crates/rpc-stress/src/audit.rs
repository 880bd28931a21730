//! Holds what callers were told against what callees did.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use rpc_testkit::MIB;

use crate::journal::{CallId, Entry, Outcome};

pub(crate) const RETURNED: &str = "returned";
pub(crate) const CUT_SHORT: &str = "of 1 MiB or more, left its caller and was lost on the way";

/// How often each thing has happened.
#[derive(Default)]
pub(crate) struct Counts(BTreeMap<String, u64>);

impl Counts {
    pub(crate) fn add(&mut self, what: impl Into<String>) {
        *self.0.entry(what.into()).or_default() += 1;
    }

    pub(crate) fn total(&self) -> u64 {
        self.0.values().sum()
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// A complaint for each of `expected` that has never happened.
    pub(crate) fn lacks<'a>(&self, expected: impl IntoIterator<Item = &'a str>) -> Vec<String> {
        let missing = expected.into_iter().filter(|it| !self.0.contains_key(*it));
        missing
            .map(|what| format!("this never happened: {what}"))
            .collect()
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.0.iter()).try_for_each(|(what, count)| write!(f, "\n{count:>10}  {what}"))
    }
}

#[derive(Default)]
struct Story {
    bytes: Option<usize>,
    runs: u32,
    outcome: Option<Outcome>,
}

#[derive(Default)]
pub(crate) struct Audit {
    /// Each call counts once.
    pub(crate) outcomes: Counts,
    pub(crate) circumstances: Counts,
    pub(crate) links: Counts,
    pub(crate) breaches: Vec<String>,
}

impl Audit {
    pub(crate) fn of(entries: impl IntoIterator<Item = Entry>) -> Self {
        let (mut audit, mut calls) = (Self::default(), HashMap::<CallId, Story>::new());
        for entry in entries {
            match entry {
                Entry::Made(id, bytes) => calls.entry(id).or_default().bytes = Some(bytes),
                Entry::Ran(id) => calls.entry(id).or_default().runs += 1,
                Entry::Ended(id, outcome) => calls.entry(id).or_default().outcome = Some(outcome),
                Entry::Crossed(link) => audit.links.add(link),
            }
        }
        for (id, story) in calls {
            if let Some(breach) = story.breach() {
                audit.breaches.push(format!("call {id} {breach}"));
            }
            audit.outcomes.add(story.summary());
            if story.was_cut_short() {
                audit.circumstances.add(CUT_SHORT);
            }
        }
        audit
    }
}

impl fmt::Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (outcomes, circumstances) = (&self.outcomes, &self.circumstances);
        writeln!(f, "{} calls:{outcomes}", outcomes.total())?;
        if circumstances.total() > 0 {
            writeln!(f, "among them:{circumstances}")?;
        }
        write!(f, "replies to outermost calls, by link:{}", self.links)
    }
}

impl Story {
    fn breach(&self) -> Option<&'static str> {
        Some(match (&self.outcome, self.runs) {
            _ if self.bytes.is_none() => "was never made",
            (_, 2..) => "ran more than once",
            (Some(Outcome::Returned), 0) => "returned, and never ran",
            (Some(Outcome::Failed { may_have_run, .. }), 1) if !may_have_run => {
                "ran, and was reported as not run"
            }
            _ => return None,
        })
    }

    fn summary(&self) -> String {
        match &self.outcome {
            Some(Outcome::Returned) => RETURNED.to_owned(),
            Some(Outcome::Failed { kind, may_have_run }) => match (may_have_run, self.runs) {
                (false, _) => format!("{kind}: reported as not run"),
                (true, 0) => format!("{kind}: may have run, and had not"),
                (true, _) => format!("{kind}: may have run, and had"),
            },
            None => "dropped, or died with its caller".to_owned(),
        }
    }

    fn was_cut_short(&self) -> bool {
        let lost_its_link = matches!(
            &self.outcome,
            Some(Outcome::Failed { kind, may_have_run: true })
                if kind == "link_broken" || kind == "peer_dead"
        );
        lost_its_link && self.runs == 0 && self.bytes >= Some(MIB)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failed(may_have_run: bool) -> Option<Outcome> {
        let kind = "peer_dead".to_owned();
        Some(Outcome::Failed { kind, may_have_run })
    }

    fn breaches(runs: usize, outcome: Option<Outcome>) -> Vec<String> {
        let runs = (0..runs).map(|_| Entry::Ran(7));
        let ending = outcome.map(|outcome| Entry::Ended(7, outcome));
        Audit::of(runs.chain([Entry::Made(7, 0)]).chain(ending)).breaches
    }

    #[test]
    fn a_second_run_is_a_breach_whatever_the_caller_heard() {
        for outcome in [None, Some(Outcome::Returned), failed(true)] {
            assert_eq!(breaches(2, outcome), ["call 7 ran more than once"]);
        }
    }

    #[test]
    fn what_a_caller_is_told_for_certain_must_be_true() {
        let denied = ["call 7 ran, and was reported as not run"];
        assert_eq!(breaches(1, failed(false)), denied);
        let invented = ["call 7 returned, and never ran"];
        assert_eq!(breaches(0, Some(Outcome::Returned)), invented);
        let unasked = ["call 7 was never made"];
        assert_eq!(Audit::of([Entry::Ran(7)]).breaches, unasked);
    }

    #[test]
    fn a_call_in_doubt_may_have_run_or_not() {
        for runs in [0, 1] {
            assert_eq!(breaches(runs, failed(true)), [""; 0]);
            assert_eq!(breaches(runs, None), [""; 0]);
        }
    }
}
