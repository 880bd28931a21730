//! Cuts between the two hosts.

use fastrand::Rng;

use super::{Storm, pause};

const BRIEF: &str = "cable cut for up to 0.6 s";
const LONG: &str = "cable cut past the heartbeat limit";
pub(super) const NAMES: [&str; 2] = [BRIEF, LONG];

/// One round's cuts, if there is a cable.
pub(super) async fn suffer(storm: &Storm, random: &mut Rng) {
    let Some(host) = storm.site.far_host() else {
        return;
    };
    // The long one may outlast the limits of both sides, so that each accuses the other.
    let mut cuts = [(BRIEF, 20..600), (BRIEF, 20..600), (LONG, 2500..4500)];
    random.shuffle(&mut cuts);
    for (name, time) in cuts {
        // TCP needs this long to catch up. Any sooner, brief cuts would add up to a long one.
        pause(random, 1000..1500).await;
        host.plug(false);
        pause(random, time).await;
        host.plug(true);
        storm.faults.borrow_mut().add(name);
    }
}
