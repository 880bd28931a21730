//! Rounds of faults in a busy elastic group. After each, every call must end and every value be freed.

mod cable;
mod victim;

use std::cell::RefCell;
use std::ops::Range;
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use self::victim::Victim;
use crate::audit::{CUT_SHORT, Counts, RETURNED};
use crate::member::calm;
use crate::site::{OTHERS, Site};
use crate::verdict::{has_failed, wrong};
use crate::witnesses::Witnesses;

/// The heartbeat limits. Of two workers that lose each other, the first to tell the store stays in the
/// group, and that must be the witness.
const WITNESS_PATIENCE: &str = "1500ms";
const VICTIM_PATIENCE: &str = "4s";

#[derive(clap::Args, Serialize, Deserialize)]
pub(crate) struct Options {
    /// The least number of faults. They come in rounds of about 50
    #[arg(long, default_value_t = 1000)]
    pub(crate) faults: u32,
    /// Repeats a run's faults and pauses, though not how the system interleaves them
    #[arg(long, default_value_t = fastrand::u64(..1_000_000), hide_default_value = true)]
    seed: u64,
    /// How many errands each worker starts in a second. One makes two calls on average
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rate: u32,
}

/// What all who cause faults share.
struct Storm {
    site: Site,
    rate: u32,
    faults: RefCell<Counts>,
    /// What became of workers, apart from what was done to them.
    fates: RefCell<Counts>,
}

async fn pause(random: &mut Rng, milliseconds: Range<u64>) {
    sleep(Duration::from_millis(random.u64(milliseconds))).await;
}

pub(crate) async fn run(options: &Options) {
    println!("chaos with --seed {}", options.seed);
    let (mut random, began) = (Rng::with_seed(options.seed), Instant::now());
    let storm = Storm {
        site: Site::new().await,
        rate: options.rate,
        faults: RefCell::default(),
        fates: RefCell::default(),
    };
    let mut witnesses = Witnesses::join(&storm.site, WITNESS_PATIENCE).await;
    let victims = OTHERS.map(|role| Victim::join(&storm, role, random.fork()));
    let mut victims = join_all(victims).await;

    let mut round = 0;
    while storm.faults.borrow().total() < options.faults.into() && !has_failed() {
        witnesses.begin(&mut random, storm.rate).await;
        let turns = victims.iter_mut().zip(round..);
        let ordeals = join_all(turns.map(|(victim, turn)| victim.suffer(turn)));
        tokio::join!(ordeals, cable::suffer(&storm, &mut random));
        calm(victims.iter().map(Victim::member).chain(&witnesses.members)).await;
        round += 1;
        let (faults, time) = (storm.faults.borrow().total(), began.elapsed());
        println!("round {round}: {faults} faults in {} s", time.as_secs());
    }
    join_all(victims.iter().map(|victim| victim.member().leave())).await;
    drop(victims);
    witnesses.finish(&storm.site).await;

    let (faults, fates) = (storm.faults.take(), storm.fates.take());
    println!("{} faults:{faults}", faults.total());
    println!("{} workers started, of which:{fates}", storm.site.lives());
    let cuts = storm.site.far_host().map(|_| cable::NAMES);
    let audit = storm.site.close();
    let lacking = [
        faults.lacks(victim::names().chain(cuts.into_iter().flatten())),
        fates.lacks([victim::EXPELLED]),
        audit.outcomes.lacks([RETURNED]),
        audit.circumstances.lacks([CUT_SHORT]),
    ];
    lacking.iter().flatten().for_each(wrong);
}
