//! The workers that stay from first to last, and must end as they began.

use fastrand::Rng;
use futures::future::join_all;

use crate::footprint::Footprint;
use crate::member::{Member, calm};
use crate::site::{Site, WITNESSES};

pub(crate) struct Witnesses {
    pub(crate) members: Vec<Member>,
    at_first: Vec<Footprint>,
}

impl Witnesses {
    pub(crate) async fn join(site: &Site, heartbeat_timeout: &str) -> Self {
        let mut members = Vec::new();
        for role in WITNESSES {
            let member = Member::join(site, role, heartbeat_timeout).await;
            members.push(member.expect("a witness joins"));
        }
        let at_first = join_all(members.iter().map(Footprint::at_first)).await;
        Self { members, at_first }
    }

    pub(crate) async fn begin(&mut self, random: &mut Rng, rate: u32) {
        for member in &mut self.members {
            let has_begun = member.begin(random.u64(..), rate).await;
            assert!(has_begun, "{} was declared dead", member.name);
        }
    }

    /// Call it once all other workers are gone.
    pub(crate) async fn finish(self, site: &Site) {
        calm(self.members.iter()).await;
        for (member, footprint) in self.members.iter().zip(self.at_first) {
            footprint.await_return(member, site.lives()).await;
        }
        join_all(self.members.iter().map(Member::leave)).await;
    }
}
