//! What is done to a worker, and its restarts.

use fastrand::Rng;

use self::Fault::*;
use super::{Storm, VICTIM_PATIENCE, pause};
use crate::member::Member;
use crate::site::Role;

pub(super) const EXPELLED: &str = "stopped on being declared dead";
/// A join can fail, as when the cable is cut. So many failures in a row are no chance.
const MOST_ATTEMPTS: usize = 5;

#[derive(Clone, Copy)]
enum Fault {
    Kill,
    KillTwice,
    Pause,
    Freeze,
    Supplant,
    Sever,
    Leave,
}

impl Fault {
    fn name(self) -> &'static str {
        match self {
            Kill => "killed",
            KillTwice => "killed, and its successor too as it started",
            Pause => "frozen for up to 0.8 s",
            Freeze => "frozen for about the heartbeat limit, or longer",
            Supplant => "frozen until a successor had its name",
            Sever => "one connection severed",
            Leave => "shut down with calls in flight",
        }
    }
}

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    let all = [Kill, KillTwice, Pause, Freeze, Supplant, Sever, Leave];
    all.into_iter().map(Fault::name)
}

pub(super) struct Victim<'a> {
    storm: &'a Storm,
    role: Role,
    random: Rng,
    /// For the seeds of its traffic, so that restarts by chance do not shift its faults.
    seeds: Rng,
    member: Member,
}

async fn join(storm: &Storm, role: Role) -> Member {
    let mut failures = Vec::new();
    while failures.len() < MOST_ATTEMPTS {
        match Member::join(&storm.site, role, VICTIM_PATIENCE).await {
            Ok(member) => return member,
            Err(failure) => {
                let kind = failure.variant.split([' ', '{']).next().unwrap_or_default();
                let kind = kind.trim_end_matches(')').replace('(', ": ");
                (storm.fates.borrow_mut()).add(format!("failed to join: {kind}"));
                failures.push(failure.message);
            }
        }
    }
    panic!("{} cannot join: {failures:?}", role.name);
}

impl<'a> Victim<'a> {
    pub(super) async fn join(storm: &'a Storm, role: Role, mut random: Rng) -> Self {
        Self {
            storm,
            role,
            seeds: random.fork(),
            random,
            member: join(storm, role).await,
        }
    }

    pub(super) fn member(&self) -> &Member {
        &self.member
    }

    /// One round's faults, in a random order. The two slowest kinds take turns.
    pub(super) async fn suffer(&mut self, turn: usize) {
        self.begin().await;
        let slow = [Freeze, Supplant][turn % 2];
        let mut faults = [Kill, KillTwice, Pause, slow, Sever, Sever, Leave];
        self.random.shuffle(&mut faults);
        for fault in faults {
            pause(&mut self.random, 100..700).await;
            // Each fault comes just as large tensors have started to move.
            while self.member.ask::<()>("surge").await.is_none() {
                self.replace_expelled().await;
                self.begin().await;
            }
            pause(&mut self.random, 0..20).await;
            if self.inflict(fault).await {
                self.storm.faults.borrow_mut().add(fault.name());
            }
        }
    }

    /// False if it could not be done.
    async fn inflict(&mut self, fault: Fault) -> bool {
        let (process, random) = (&self.member.process, &mut self.random);
        match fault {
            Sever => return process.sever(random.usize(..)),
            Pause | Freeze => {
                process.freeze();
                let is_brief = matches!(fault, Pause);
                pause(random, if is_brief { 1..800 } else { 1100..2500 }).await;
                process.thaw();
                return true;
            }
            Supplant => {
                process.freeze();
                let successor = join(self.storm, self.role).await;
                let old = std::mem::replace(&mut self.member, successor);
                self.begin().await;
                old.process.thaw();
                old.quiet().await;
                self.storm.fates.borrow_mut().add(EXPELLED);
                return true;
            }
            Kill => process.kill(),
            KillTwice => {
                process.kill();
                let _successor = self.storm.site.spawn(self.role, VICTIM_PATIENCE);
                pause(random, 0..150).await;
            }
            Leave => self.member.leave().await,
        }
        self.member = join(self.storm, self.role).await;
        self.begin().await;
        true
    }

    async fn begin(&mut self) {
        while !self.member.begin(self.seeds.u64(..), self.storm.rate).await {
            self.replace_expelled().await;
        }
    }

    async fn replace_expelled(&mut self) {
        self.member.quiet().await;
        self.storm.fates.borrow_mut().add(EXPELLED);
        self.member = join(self.storm, self.role).await;
    }
}
