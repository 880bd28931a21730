//! What a piece of work costs a whole group, and how that grows with ten times the size.

use std::time::{Duration, Instant};

use rpc_core::Transport;
use rpc_testkit::{Group, Usage};

use crate::verdict::wrong;

/// The most that a unit may cost at ten times the size. CPU time decides, since other programs change it least.
const MOST_GROWTH: f64 = 1.5;

/// In microseconds for each unit of work.
#[derive(Clone, Copy)]
pub(super) struct Cost {
    cpu: f64,
    wall: f64,
}

impl Cost {
    /// That of `work` in all of the group's processes.
    pub(super) async fn of(group: &Group, units: usize, work: impl Future<Output = ()>) -> Self {
        let workers = group.workers().into_iter().filter(|it| it != group.info());
        let workers = workers.map(|worker| group.process(worker.name()).usage());
        let usages: Vec<_> = workers.chain([Usage::own()]).collect();
        let cpu_time = || usages.iter().map(Usage::cpu_time).sum::<Duration>();
        let (before, began) = (cpu_time(), Instant::now());
        work.await;
        let [wall, cpu] = [began.elapsed(), cpu_time() - before]
            .map(|time| time.as_secs_f64() * 1e6 / units as f64);
        Self { cpu, wall }
    }

    fn least(self, other: Self) -> Self {
        Self {
            cpu: self.cpu.min(other.cpu),
            wall: self.wall.min(other.wall),
        }
    }
}

pub(super) struct Comparison {
    pub(super) size: usize,
    /// What the size counts, and the unit of work.
    pub(super) of: &'static str,
    pub(super) per: &'static str,
    pub(super) repeats: u32,
}

impl Comparison {
    /// Measures a tenth of the size and all of it, in turns, on each link.
    pub(super) async fn run(self, measure: impl AsyncFn(Transport, usize) -> Cost) {
        let Self { size, of, per, .. } = self;
        let tenth = size.div_ceil(10);
        println!("{tenth} and {size} {of}, in µs per {per}:");
        for link in [Transport::SharedMemory, Transport::Tcp] {
            let both = async || [measure(link, tenth).await, measure(link, size).await];
            let [mut small, mut large] = both().await;
            for _ in 1..self.repeats {
                let again = both().await;
                (small, large) = (small.least(again[0]), large.least(again[1]));
            }
            let show = |small: f64, large: f64| {
                format!("{small:7.2} and {large:7.2} ({:.2}x)", large / small)
            };
            let (cpu, wall) = (show(small.cpu, large.cpu), show(small.wall, large.wall));
            println!("  {link}: CPU {cpu}, wall {wall}");
            if large.cpu > MOST_GROWTH * small.cpu {
                wrong(format_args!(
                    "on {link}, a {per} costs over {MOST_GROWTH} times as much with {size} {of}"
                ));
            }
        }
    }
}
