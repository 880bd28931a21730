//! The memory and CPU use of a pair: idle, under traffic of ever-changing sizes, and afterwards.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::group::{Group, Shape};
use crate::lineup::Entrant;
use crate::machine::{peak_resident, resident};
use crate::options::Options;
use crate::protocol::Job;
use crate::scoreboard::Scoreboard;
use crate::table::{Table, number};
use crate::target::{self, FALL_BACK, IDLE_CORES, IDLE_RESIDENT, Verdict};
use crate::worker::SOURCE_SIZE;

/// What one pair used. Memory is that of the worker that had more, in bytes.
#[derive(Clone, Copy)]
struct Usage {
    idle_cores: f64,
    idle_resident: u64,
    most_held: u64,
    /// Without the buffer that the caller's inputs are views of.
    peak_resident: u64,
    /// How long after the traffic the measuring ended, and what was resident then.
    rested: (Duration, u64),
}

pub(super) fn run(options: &Options, scoreboard: &mut Scoreboard) -> Result<()> {
    let entrants = super::one_for_each_link(options);
    if entrants.is_empty() {
        return Ok(());
    }

    // Nothing here depends on speed, and most of it is waiting, so the links run side by side.
    let idleness = options.turn() * 80;
    let usages = thread::scope(|scope| {
        let start = |&entrant| scope.spawn(move || measure(entrant, idleness));
        let pairs: Vec<_> = entrants.iter().map(start).collect();
        let usages = pairs
            .into_iter()
            .map(|pair| pair.join().expect("it does not panic"));
        usages.collect::<Vec<_>>()
    });

    let mut table = Table::new(["", "measured", "limit", "target"]);
    for (entrant, usage) in entrants.iter().zip(usages) {
        let link = entrant.judged_link().map_or("", |link| link.name());
        let usage = usage.with_context(|| format!("Memory: {link} failed"))?;
        for ([what, measured, limit], verdict) in usage.judge() {
            scoreboard.record(verdict);
            table.push(vec![
                format!("{link}, {what}"),
                measured,
                limit,
                verdict.word().into(),
            ]);
        }
    }
    println!("### Memory\n\n{table}");
    println!("Resident memory is that of the worker that has more. Its peak leaves out the one");
    println!(
        "buffer, of {}, that the caller's inputs are views of.\n",
        mib(SOURCE_SIZE as u64)
    );
    Ok(())
}

fn measure(entrant: &Entrant, idleness: Duration) -> Result<Usage> {
    let mut pair = Group::start(entrant, Shape::Pair, Job::Churn)?;
    let pids: Vec<_> = pair.pids().collect();
    let (caller, server) = (pids[0], pids[1]);
    let resident = || anyhow::Ok(resident(caller)?.max(resident(server)?));

    let (_, idle_cores) = pair.meter(|_| {
        sleep(idleness);
        Ok(())
    })?;
    let idle_resident = resident()?;

    let most_held = pair.run()?.outcomes[0].most_held;
    let ended = Instant::now();
    let callers_peak = peak_resident(caller)?.saturating_sub(SOURCE_SIZE as u64);
    let peak_resident = callers_peak.max(peak_resident(server)?);

    let mut rested = (ended.elapsed(), resident()?);
    while rested.1 >= IDLE_RESIDENT && rested.0 <= FALL_BACK {
        sleep(Duration::from_millis(100));
        rested = (ended.elapsed(), resident()?);
    }
    Ok(Usage {
        idle_cores,
        idle_resident,
        most_held,
        peak_resident,
        rested,
    })
}

impl Usage {
    /// For each target: what it is about, the measured figure, the limit and the verdict.
    fn judge(self) -> [([String; 3], Verdict); 4] {
        let percent = |cores: f64| number(cores * 100.0) + "% of a core";
        let busy_limit = target::busy_resident(self.most_held);
        let (waited, left) = self.rested;
        let idle_cpu = [
            "idle: CPU use of both".to_owned(),
            percent(self.idle_cores),
            percent(IDLE_CORES),
        ];
        let idle_memory = [
            "idle: resident".to_owned(),
            mib(self.idle_resident),
            mib(IDLE_RESIDENT),
        ];
        let peak = [
            format!("up to {} in flight or kept: peak", mib(self.most_held)),
            mib(self.peak_resident),
            mib(busy_limit),
        ];
        let rest = [
            "idle again: resident".to_owned(),
            format!("{} after {:.1} s", mib(left), waited.as_secs_f64()),
            format!("{} after {} s", mib(IDLE_RESIDENT), FALL_BACK.as_secs()),
        ];
        [
            (idle_cpu, self.idle_cores < IDLE_CORES),
            (idle_memory, self.idle_resident < IDLE_RESIDENT),
            (peak, self.peak_resident <= busy_limit),
            (rest, left < IDLE_RESIDENT && waited <= FALL_BACK),
        ]
        .map(|(cells, met)| (cells, Verdict::of(met)))
    }
}

fn mib(bytes: u64) -> String {
    number(bytes as f64 / f64::from(1 << 20)) + " MiB"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_is_missed_by_its_own_figure_alone() {
        let missed = |change: fn(&mut Usage)| {
            let mut usage = Usage {
                idle_cores: 0.009,
                idle_resident: 31 << 20,
                most_held: 100 << 20,
                peak_resident: 264 << 20,
                rested: (Duration::from_secs(29), 31 << 20),
            };
            change(&mut usage);
            usage.judge().map(|(_, v)| u8::from(v == Verdict::Missed))
        };
        assert_eq!(missed(|_| ()), [0, 0, 0, 0]);
        assert_eq!(missed(|u| u.idle_cores = 0.011), [1, 0, 0, 0]);
        assert_eq!(missed(|u| u.idle_resident = 33 << 20), [0, 1, 0, 0]);
        assert_eq!(missed(|u| u.peak_resident += 1), [0, 0, 1, 0]);
        assert_eq!(missed(|u| u.rested.0 *= 2), [0, 0, 0, 1]);
        assert_eq!(missed(|u| u.rested.1 *= 2), [0, 0, 0, 1]);
    }
}
