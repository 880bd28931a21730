//! Membership of an elastic group: following its roster, watching one's neighbours, and leaving.
//!
//! Each worker keeps a link to the members just before and after it, so every death is noticed by
//! someone, who writes it into the roster. A member that was never reached may only be out of reach, so it
//! is first asked through the store. Calls need none of this, and go on while the store is down.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use rpc_store::{Change, Claim, ElasticRoster, Member, Roster, Status, Store, StoreError};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::join::{Applicant, Seating, info_of, open_devices, wishes_of};
use super::roll_call::{self, RollCall};
use super::venue::Venue;
use crate::call::Hub;
use crate::device::{Assignment, Wishes};
use crate::error::JoinError;
use crate::id::Seat;
use crate::link::{Contact, Endpoint};
use crate::peer::Standing;

/// How long a member that could not be reached has to answer through the store.
pub(super) const CONTEST: Duration = Duration::from_secs(2);
/// A quiet store is asked this often, and has this long to answer. That also keeps the connection open
/// through gateways that drop idle ones.
const KEEP_ALIVE: Duration = Duration::from_secs(20);
/// How long after a failure the store is tried again.
const RETRY: Duration = Duration::from_secs(1);
/// How long a worker that leaves waits for the store. Its neighbours can tell of it too.
const FAREWELL: Duration = Duration::from_secs(2);
/// While a worker that leaves still has calls, it looks this often, less so as time passes.
const DRAINING: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(5)..=Duration::from_millis(100);

pub(super) struct Membership {
    roster: ElasticRoster,
    hub: Arc<Hub>,
    endpoint: Arc<Endpoint>,
    own: Seat,
    wishes: Wishes,
    /// The seats that this worker cannot reach, and that have shown that they live.
    out_of_reach: BTreeSet<u32>,
    roll_call: RollCall,
    /// How to reach the store again, unless this worker hosts it or was given it as a value.
    pub(super) way_back: Option<Venue>,
}

/// What a worker that has just taken its seat has read of the roster.
pub(super) struct Arrived {
    roster: ElasticRoster,
    wishes: Wishes,
    /// What has become of the seats so far.
    history: Vec<Change>,
}

impl Applicant {
    pub(super) async fn take_a_seat(
        &self,
        store: Arc<dyn Store>,
        mut claim: Claim,
        contact: &Contact,
    ) -> Result<Seating, JoinError> {
        let mut roster = ElasticRoster::open(store, &self.secret).await?;
        let (mut members, mut history) = (Vec::new(), Vec::new());
        let mut take_changes = |roster: &mut ElasticRoster, members: &mut Vec<Member>| {
            while let Some(change) = roster.next_change() {
                match change {
                    Change::Seated(member) => members.push(member),
                    change => history.push(change),
                }
            }
        };
        take_changes(&mut roster, &mut members);
        let present = roster
            .living()
            .filter(|(_, status)| **status == Status::Present);
        let present = present.map(|(seat, _)| &members[seat as usize]);
        let present = present.map(|member| (member.name.as_str(), wishes_of(member)));
        let wishes = self.wishes().settle_among(&self.name, present.collect())?;
        if let Some(problem) = open_devices(wishes.listed()).await {
            let worker = self.name.clone();
            return Err(JoinError::Devices { worker, problem });
        }

        claim.contact = contact.encode_with(&wishes);
        let own_id = roster.arrive(claim).await?;
        take_changes(&mut roster, &mut members);
        let assignment = |member: &Member| {
            Assignment::between((&self.name, &wishes), (&member.name, &wishes_of(member)))
        };
        Ok(Seating {
            assignments: members.iter().map(assignment).collect(),
            roster: Roster {
                run: roster.run(),
                members,
                own_id,
            },
            doorman: JoinSet::new(),
            elastic: Some(Arrived {
                roster,
                wishes,
                history,
            }),
        })
    }
}

impl Membership {
    pub(super) fn new(arrived: Arrived, hub: Arc<Hub>, endpoint: Arc<Endpoint>) -> Self {
        let (
            Arrived {
                roster,
                wishes,
                history,
            },
            own,
        ) = (arrived, hub.own_seat());
        let mut membership = Self {
            roll_call: RollCall::new(&roster, own),
            roster,
            hub,
            endpoint,
            own,
            wishes,
            out_of_reach: BTreeSet::new(),
            way_back: None,
        };
        for change in history {
            match change {
                Change::Became(seat, Status::Dead(reason)) if seat != own.0 => {
                    membership.hub.note_earlier_death(Seat(seat), reason);
                }
                change => membership.apply(change),
            }
        }
        membership
    }

    /// Gives the hub what has been read from the roster.
    fn apply(&mut self, change: Change) {
        let hub = &self.hub;
        match change {
            Change::Seated(member) => {
                let (own, info) = ((hub.info().name(), &self.wishes), info_of(&member));
                let assignment = Assignment::between(own, (&member.name, &wishes_of(&member)));
                self.endpoint.add(member);
                hub.seat(info, assignment);
            }
            Change::Became(seat, Status::Applying) => unreachable!("seat {seat} has gone back"),
            Change::Became(seat, Status::Present) if self.roll_call.awaits(seat) => {}
            Change::Became(seat, Status::Present) => hub.admit(Seat(seat)),
            Change::Became(seat, Status::Leaving) => hub.note_leaving(Seat(seat)),
            Change::Became(seat, Status::Left) => hub.note_gone(Seat(seat), Standing::Finished),
            Change::Became(seat, Status::Dead(reason)) => {
                hub.note_gone(Seat(seat), Standing::Dead(reason))
            }
        }
    }

    fn apply_all(&mut self) {
        while let Some(change) = self.roster.next_change() {
            self.apply(change);
        }
        self.roll_call.settle(&self.roster, &self.hub);
    }

    /// A departure that this worker knows of and the roster does not.
    fn unreported(&self) -> Option<(u32, Status)> {
        self.roster
            .living()
            .find_map(|(seat, _)| match self.hub.standing(Seat(seat)) {
                _ if self.out_of_reach.contains(&seat) => None,
                // It lives, and its own report may only be late. One from here would stop the sound worker.
                Standing::Dead(_) if self.hub.is_shunned_by(Seat(seat)) => None,
                Standing::Present => None,
                Standing::Dead(reason) => Some((seat, Status::Dead(reason))),
                Standing::Left | Standing::Finished => Some((seat, Status::Left)),
            })
    }

    fn watch_neighbours(&self) {
        let members = || {
            let living = self.roster.living();
            living
                .filter(|(_, status)| **status != Status::Applying)
                .map(|(seat, _)| Seat(seat))
                .filter(|&seat| self.hub.standing(seat) == Standing::Present)
        };
        let before = members().rfind(|&seat| seat < self.own);
        for neighbour in before
            .into_iter()
            .chain(members().find(|&seat| seat > self.own))
        {
            self.hub.keep_linked(neighbour);
        }
    }

    async fn read_news(&mut self) -> Result<(), StoreError> {
        self.roster.catch_up().await?;
        self.roster.set_suspected(self.own.0, false).await?;
        self.apply_all();
        Ok(())
    }

    /// Asks `seats` to answer through the store. True if each has gone, or answered after the position `since`,
    /// before the roster has been `quiet` for so long or `most` has passed.
    async fn challenge(
        &mut self,
        seats: &[u32],
        since: u64,
        [quiet, most]: [Duration; 2],
    ) -> Result<bool, StoreError> {
        for &seat in seats {
            self.roster.ask(seat, since).await?;
        }
        let answers = async {
            self.read_news().await?;
            while (seats.iter()).any(|&seat| self.roster.owes_answer(seat, since)) {
                match timeout(quiet, self.roster.news()).await {
                    Ok(news) => news?,
                    Err(_) => return Ok(false),
                }
                self.read_news().await?;
            }
            Ok(true)
        };
        timeout(most, answers).await.unwrap_or(Ok(false))
    }

    pub(super) async fn call_the_roll(&mut self, time_left: Duration) -> Result<(), StoreError> {
        self.watch_neighbours();
        let since = self.roll_call.since;
        let [quiet, most] = roll_call::PATIENCE;
        let patience = [quiet, (time_left / 2).clamp(quiet, most)];
        // The oldest, and then whoever is still in doubt.
        for count in [1, usize::MAX] {
            let seats: Vec<_> = self.roll_call.unheard().take(count).collect();
            if !seats.is_empty() {
                self.challenge(&seats, since, patience).await?;
                self.apply_all();
            }
        }
        Ok(())
    }

    async fn report(&mut self, seat: u32, status: Status) -> Result<(), StoreError> {
        let since = self.roster.position();
        if !self.hub.was_ever_linked(Seat(seat))
            && self.challenge(&[seat], since, [CONTEST; 2]).await?
        {
            self.out_of_reach.insert(seat);
            return Ok(());
        }
        self.roster.announce(seat, status).await
    }

    /// Waits for one piece of news, from the store or from the links, and passes it to the other.
    async fn step(&mut self) -> Result<(), StoreError> {
        self.roster.set_suspected(self.own.0, false).await?;
        self.apply_all();
        self.watch_neighbours();
        let (hub, news) = (self.hub.clone(), pin!(self.roster.news()));
        tokio::select! {
            // The links first, since a busy roster always has news.
            biased;
            () = hub.until(|| self.roll_call.has_visitor(&hub)) => {}
            () = hub.until(|| !hub.is_stopped() && self.unreported().is_some()) => {
                if let Some((seat, status)) = self.unreported() {
                    self.report(seat, status).await?;
                }
            }
            news = news => {
                news?;
                self.read_news().await?;
            }
            () = sleep(KEEP_ALIVE) => self.read_news().await?,
        }
        self.apply_all();
        Ok(())
    }

    /// Keeps the hub up to date for as long as it is polled.
    pub(super) async fn follow(&mut self) -> ! {
        let mut is_down = false;
        loop {
            let problem = match timeout(2 * KEEP_ALIVE, self.step()).await {
                Ok(Ok(())) => {
                    is_down = false;
                    continue;
                }
                Ok(Err(error)) => error.to_string(),
                Err(_) => "it does not answer".to_owned(),
            };
            if std::mem::replace(&mut is_down, true) {
                sleep(RETRY).await;
            } else {
                tracing::warn!(
                    problem,
                    "the store is down: calls go on, but no worker can join"
                );
            }
            // Whatever comes of it, the next step shows whether the store is back.
            let _ = timeout(KEEP_ALIVE, self.reconnect()).await;
        }
    }

    async fn reconnect(&mut self) -> Result<(), StoreError> {
        if let Some(venue) = &self.way_back {
            let store = venue.open().await?.store;
            if !self.roster.resume(store).await? {
                tracing::error!(
                    "the store has lost this group: calls go on, but no worker can join it again"
                );
                self.way_back = None;
            }
        }
        Ok(())
    }

    /// Waits up to `patience` for any members with this worker's name or id to go, and takes their place.
    pub(super) async fn be_admitted(&mut self, patience: Duration) -> Result<(), JoinError> {
        let mut limit = pin!(sleep(patience + 2 * CONTEST));
        loop {
            self.roster.announce(self.own.0, Status::Present).await?;
            self.apply_all();
            if !self.roster.is_living(self.own.0) {
                return Err(JoinError::DeclaredDead);
            }
            let mut rivals = self.roster.rivals();
            for &(rival, ref clash) in &rivals {
                tracing::info!("{clash}; waiting to see whether the first is gone");
                if self.endpoint.has_taken_the_port_of(Seat(rival)) {
                    self.hub.note_gone(
                        Seat(rival),
                        Standing::Dead("its successor has its port".to_owned()),
                    );
                }
                self.hub.keep_linked(Seat(rival));
            }
            let Some((_, clash)) = rivals.pop() else {
                return Ok(());
            };
            tokio::select! {
                biased;
                () = &mut limit => {
                    self.announce(Status::Left).await;
                    return Err(clash.into());
                }
                stepped = self.step() => stepped?,
            }
        }
    }

    /// Tells the group, so that new calls stop coming, and waits until this worker has none left.
    pub(super) async fn drain(&mut self) {
        self.announce(Status::Leaving).await;
        let hub = self.hub.clone();
        let idle = async {
            // Twice in a row, for calls that were sent just before their callers heard.
            let (mut earlier, began) = (None, Instant::now());
            while hub
                .tally()
                .is_none_or(|tally| earlier.replace(tally) != Some(tally))
            {
                sleep((began.elapsed() / 10).clamp(*DRAINING.start(), *DRAINING.end())).await;
            }
        };
        tokio::select! {
            biased;
            () = idle => {}
            _ = self.follow() => {}
        }
    }

    pub(super) async fn announce(&mut self, status: Status) {
        let announced = timeout(FAREWELL, self.roster.announce(self.own.0, status)).await;
        if !matches!(announced, Ok(Ok(()))) {
            tracing::debug!("the store has not heard that this worker leaves");
        }
    }
}
