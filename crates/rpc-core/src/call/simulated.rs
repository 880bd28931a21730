//! An agent's threads as tasks, for the [`simulation`](crate::simulation).

use std::sync::Arc;

use tokio::time::timeout;

use super::hub::Hub;
use super::serve::Job;
use super::watch::Schedule;
use crate::clock::Moment;
use crate::link::BellListener;
use crate::simulation::Host;

impl Hub {
    /// The I/O thread.
    pub(super) async fn simulate_watch(self: Arc<Self>, bells: BellListener) {
        let (host, mut schedule) = (Host::of(&self), Schedule::new(&self.watch));
        while let Some(longest) = self.next_wait(&mut schedule) {
            let _ = timeout(longest, bells.woken()).await;
            host.thawed().await;
            self.do_duties(bells.rung_by_hand(), &mut schedule);
        }
    }

    /// A handler thread for one job.
    pub(super) fn simulate_shift(self: &Arc<Self>, job: Job) {
        let hub = self.clone();
        self.user_runtime.spawn(async move {
            Host::of(&hub).has_a_thread().await;
            if let Some(running) = hub.start_job(job, false, Moment::now()) {
                running.await;
            }
        });
    }
}
