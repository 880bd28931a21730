//! The sending side of CUDA IPC: one copy for each tensor, straight into the peer's arena.
//!
//! The host sees the copies finish before it sends the claim. So no stream ever waits for another process,
//! and one that dies can hold up none. A push waits only for the peer to answer a request for room, and
//! never for tensors that the peer's user keeps.

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, Once};

use parking_lot::Mutex;
use rpc_core::Device;
use rpc_core::device::DeviceError;

use super::beacon::Beacon;
use super::job::Job;
use super::loan::Loan;
use super::misbehaved;
use super::note::{News, Note, Notes, Offer, Pair, Refusal, Request};
use super::segment::Imported;
use crate::driver::Uuid;
use crate::gpu::Gpu;
use crate::lane::SUPPLY;
use crate::memory::{AGING, Class, Need, Space};
use crate::{Result, progress};

type Segments = Vec<(usize, Arc<Imported>)>;

/// The ways into one peer's arenas.
pub(super) struct Outlets {
    notes: Notes,
    /// `None` once the link has ended.
    by_pair: Mutex<Option<BTreeMap<Pair, Outlet>>>,
    aging: Once,
}

/// From one GPU here to one there. A segment is open in the context of one source only.
struct Outlet {
    source: &'static Gpu,
    standing: Standing,
    space: Space<Arc<Imported>>,
    /// The pushes that found no room.
    waiting: Vec<Job>,
    /// The request for a segment that is under way, with its beacon until the answer comes.
    asked: Option<(Need, Option<Beacon>)>,
}

#[derive(PartialEq)]
enum Standing {
    Untried,
    Proven,
    /// With the reason.
    Barred(String),
}

impl Outlet {
    fn new(job: &Job, uuid: Option<&Uuid>) -> Self {
        let (source, target) = (job.source.device(), job.target);
        // About a GPU that is hidden from this process, only the trial can tell.
        let standing = match uuid.map(|uuid| job.source.context.can_access(uuid)) {
            None => Standing::Barred(format!("the peer does not use its {target}")),
            Some(Ok(Some(false))) => Standing::Barred(format!(
                "{source} has no peer access to the peer's {target}"
            )),
            Some(_) => Standing::Untried,
        };
        Self {
            source: job.source,
            standing,
            space: Space::default(),
            waiting: Vec::new(),
            asked: None,
        }
    }
}

impl Outlets {
    pub(super) fn new(notes: Notes) -> Arc<Self> {
        Arc::new(Self {
            notes,
            by_pair: Mutex::new(Some(BTreeMap::new())),
            aging: Once::new(),
        })
    }

    fn with<T>(&self, pair: Pair, work: impl FnOnce(&mut Outlet) -> T) -> Option<T> {
        self.by_pair.lock().as_mut()?.get_mut(&pair).map(work)
    }

    fn for_each(&self, mut work: impl FnMut(Pair, &mut Outlet)) {
        for (&pair, outlet) in self.by_pair.lock().iter_mut().flatten() {
            work(pair, outlet);
        }
    }

    pub(super) fn taken(&self, source: Device) -> usize {
        let mut taken = 0;
        self.for_each(|pair, outlet| {
            taken += usize::from(pair.source == source.index()) * outlet.space.taken();
        });
        taken
    }

    pub(super) fn close(&self) {
        let by_pair = self.by_pair.lock().take();
        drop(by_pair);
    }

    /// `gpus` are the peer's.
    pub(super) fn push(self: &Arc<Self>, job: Job, gpus: &BTreeMap<u32, Uuid>) {
        let (source, target) = (job.source.device().index(), job.target.index());
        let (pair, mut by_pair) = (Pair { source, target }, self.by_pair.lock());
        let Some(outlets) = by_pair.as_mut() else {
            return drop((by_pair, job));
        };
        let new = || Outlet::new(&job, gpus.get(&target));
        let outlet = outlets.entry(pair).or_insert_with(new);
        if let Standing::Barred(reason) = &outlet.standing {
            let reason = reason.clone();
            drop(by_pair);
            job.decline(reason);
        } else if let Ok(loan) = self.borrow(pair, outlet, &job, false) {
            drop(by_pair);
            loan.write(job);
        } else if job.has_foreign() {
            drop(by_pair);
            job.detach(|job| self.push(job, gpus));
        } else {
            outlet.waiting.push(job);
            if outlet.waiting.len() == 1 {
                self.serve_soon(pair);
            }
        }
    }

    /// Takes the places for a push. With `mixed`, any class of segment will do.
    fn borrow(
        self: &Arc<Self>,
        pair: Pair,
        outlet: &mut Outlet,
        job: &Job,
        mixed: bool,
    ) -> Result<Loan, Need> {
        let starts = outlet.space.take_all(&job.lens(), mixed)?;
        if outlet.standing != Standing::Proven {
            // Only empty tensors get this far. They wait too, so that the path reported is a true one.
            let (class, len) = (Class::Small, 0);
            return Err(Need { class, len });
        }
        let outlets = self.clone();
        let give_back = move |starts: &[usize]| {
            outlets.with(pair, |outlet| {
                starts
                    .iter()
                    .for_each(|&start| _ = outlet.space.give(start));
            });
        };
        Ok(Loan::new(&outlet.space, starts, Box::new(give_back)))
    }

    pub(super) fn hear(self: &Arc<Self>, news: News) -> Result<()> {
        match news {
            News::Answer(pair, answer) => self.take_answer(pair, answer),
            News::Returned(starts) => self.take_back(starts),
            News::Shrink { target } => {
                self.for_each(|pair, outlet| {
                    if pair.target == target {
                        self.retire(outlet.space.remove_unused());
                    }
                });
                Ok(())
            }
        }
    }

    fn take_answer(self: &Arc<Self>, pair: Pair, answer: Result<Offer, Refusal>) -> Result<()> {
        let asked = self.with(pair, |outlet| {
            let fits = |offer: &Offer| outlet.space.admits(offer.start, offer.len);
            let is_sound = answer.as_ref().ok().is_none_or(fits);
            let beacon = outlet.asked.as_mut().filter(|_| is_sound)?.1.take()?;
            Some((outlet.source, beacon, outlet.standing == Standing::Untried))
        });
        let unasked = || misbehaved("offered a segment that is malformed or was not asked for");
        let (source, beacon, is_new) = asked.flatten().ok_or_else(unasked)?;
        let outlets = self.clone();
        SUPPLY.run(move || match answer {
            Ok(offer) => outlets.open(pair, source, offer, beacon, is_new),
            Err(refusal) => outlets.serve(pair, Some(Err(refusal))),
        });
        Ok(())
    }

    fn take_back(self: &Arc<Self>, mut starts: Vec<usize>) -> Result<()> {
        self.for_each(|pair, outlet| {
            starts.retain(|&start| !outlet.space.give(start));
            if !outlet.waiting.is_empty() {
                self.serve_soon(pair);
            }
        });
        match starts.is_empty() || self.by_pair.lock().is_none() {
            true => Ok(()),
            false => Err(misbehaved("returned a block that it did not have")),
        }
    }

    /// Opens a segment that the peer has offered, and tries it out if it is the pair's first. It blocks.
    fn open(
        self: Arc<Self>,
        pair: Pair,
        gpu: &'static Gpu,
        offer: Offer,
        beacon: Beacon,
        is_new: bool,
    ) {
        let opened = Imported::open(gpu, &offer, beacon);
        let conclude = move |segment: Result<Arc<Imported>>| {
            let failed = |error| {
                let start = offer.start;
                self.notes.send(&Note::ToArena(Request::Retire { start }));
                let why = format!(
                    "CUDA IPC cannot reach the peer's cuda:{}: {error}",
                    pair.target
                );
                match error {
                    DeviceError::OutOfMemory { .. } => Refusal::ForNow(why),
                    _ => Refusal::ForGood(why),
                }
            };
            let segment = segment.map_err(failed);
            self.serve(pair, Some(segment.map(|segment| (offer, segment))));
        };
        match opened {
            Ok(segment) if is_new => segment.clone().try_out(gpu, |outcome| {
                SUPPLY.run(|| conclude(outcome.map(|()| segment)));
            }),
            opened => conclude(opened),
        }
    }

    fn serve_soon(self: &Arc<Self>, pair: Pair) {
        let outlets = self.clone();
        SUPPLY.run(move || outlets.serve(pair, None));
    }

    /// Takes in the outcome of a request, if there is one. Then starts the waiting pushes that have room,
    /// declines those that will get none, and asks for room for the first of the rest.
    fn serve(
        self: &Arc<Self>,
        pair: Pair,
        outcome: Option<Result<(Offer, Arc<Imported>), Refusal>>,
    ) {
        let mut settled = Vec::new();
        self.with(pair, |outlet| {
            let refused = outcome.and_then(|outcome| self.take_in(outlet, outcome));
            let mut wanted = None;
            for job in mem::take(&mut outlet.waiting) {
                let loan = self.borrow(pair, outlet, &job, refused.is_some());
                match (loan, &outlet.standing, &refused) {
                    (Ok(loan), ..) => settled.push((job, Ok(loan))),
                    (_, Standing::Barred(why), _) => settled.push((job, Err(why.clone()))),
                    (Err(need), _, Some((denied, why))) if need.least() >= denied.least() => {
                        settled.push((job, Err(why.clone())));
                    }
                    (Err(need), ..) => {
                        wanted.get_or_insert(need);
                        outlet.waiting.push(job);
                    }
                }
            }
            if let Some(need) = wanted.filter(|_| outlet.asked.is_none())
                && let Err(error) = self.ask(pair, outlet, need)
            {
                let why = format!("there is no socket to guard shared GPU memory with: {error}");
                settled.extend(outlet.waiting.drain(..).map(|job| (job, Err(why.clone()))));
            }
        });
        for (job, loan) in settled {
            match loan {
                Ok(loan) => loan.write(job),
                Err(reason) => job.decline(reason),
            }
        }
    }

    /// Gives what was refused and why, if anything was.
    fn take_in(
        self: &Arc<Self>,
        outlet: &mut Outlet,
        outcome: Result<(Offer, Arc<Imported>), Refusal>,
    ) -> Option<(Need, String)> {
        let (need, _) = outlet.asked.take()?;
        match outcome {
            Ok((offer, segment)) => {
                outlet.standing = Standing::Proven;
                (outlet.space).add(offer.start, offer.len, offer.class, segment);
                self.aging.call_once(|| self.age_from_now_on());
                None
            }
            Err(Refusal::ForGood(why)) if outlet.standing == Standing::Untried => {
                outlet.standing = Standing::Barred(why);
                None
            }
            Err(Refusal::ForGood(why) | Refusal::ForNow(why)) => Some((need, why)),
        }
    }

    fn ask(&self, pair: Pair, outlet: &mut Outlet, need: Need) -> std::io::Result<()> {
        let lit = Beacon::light()?;
        let beacon = lit.name;
        outlet.asked = Some((need, Some(lit)));
        // First, so that they no longer count against the peer's cap.
        self.retire(outlet.space.remove_outgrown(need));
        let want = Request::Want { pair, need, beacon };
        self.notes.send(&Note::ToArena(want));
        Ok(())
    }

    fn retire(&self, segments: Segments) {
        for (start, _) in segments {
            self.notes.send(&Note::ToArena(Request::Retire { start }));
        }
    }

    fn age_from_now_on(self: &Arc<Self>) {
        let outlets = Arc::downgrade(self);
        SUPPLY.repeat(AGING, move || {
            let Some(outlets) = outlets.upgrade() else {
                return false;
            };
            // A close that waits for the device may hold up other threads' driver calls.
            if progress::is_idle() {
                outlets.for_each(|_, outlet| outlets.retire(outlet.space.age()));
            }
            true
        });
    }
}
