//! Drives the ledgers of a group through random orders, repeats, broken links and crashes.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use proptest::prelude::*;

use super::*;

const WORKERS: usize = 4;

/// A value's owner and key.
type Name = (Seat, ValueKey);
/// One worker's reference. Its clones are the handles to it.
type Handle = Rc<Name>;
/// Set once it has been made, or is known never to be.
type Value = Rc<Cell<bool>>;

#[derive(Clone)]
enum Post {
    Letter(Letter<()>),
    Ack(u64),
    References(u64, Vec<Name>),
    Create(ValueKey),
}

struct Worker {
    ledger: Ledger<Value, Vec<Handle>, ()>,
    alive: bool,
    handles: Vec<Handle>,
    /// Messages whose frames have come, and not yet their bodies.
    arriving: Vec<(Seat, u64, Vec<Name>)>,
    /// Creating calls that have no answer yet, which keep their references.
    creating: Vec<Handle>,
    buried: BTreeSet<usize>,
}

struct World {
    workers: Vec<Worker>,
    /// By sender and receiver. Any of them may be delivered next.
    posts: Vec<(usize, usize, Post)>,
    links: BTreeMap<(usize, usize), u64>,
    numbers: u64,
    values: BTreeMap<Name, Value>,
    freed: BTreeSet<Name>,
    /// Values of which a worker died in the middle of a hand-over, which may then be freed early.
    at_risk: BTreeSet<Name>,
}

fn id(index: usize) -> Seat {
    Seat(index as u32)
}

impl World {
    fn new() -> Self {
        let worker = |index| Worker {
            ledger: Ledger::new(id(index)),
            alive: true,
            handles: Vec::new(),
            arriving: Vec::new(),
            creating: Vec::new(),
            buried: BTreeSet::new(),
        };
        let (posts, links, numbers, values, freed, at_risk) = Default::default();
        let workers = (0..WORKERS).map(worker).collect();
        Self {
            workers,
            posts,
            links,
            numbers,
            values,
            freed,
            at_risk,
        }
    }

    fn link(&mut self, a: usize, b: usize) -> &mut u64 {
        self.links.entry((a.min(b), a.max(b))).or_default()
    }

    fn drop_handle(&mut self, at: usize, handle: Handle) {
        if let Some((owner, key)) = Rc::into_inner(handle) {
            self.workers[at].ledger.release(owner, key);
        }
    }

    fn create(&mut self, at: usize, owner: usize) {
        let key = self.workers[at].ledger.name_value(id(owner));
        let handle = Rc::new((id(owner), key));
        self.workers[at].handles.push(handle.clone());
        self.workers[at].creating.push(handle);
        self.posts.push((at, owner, Post::Create(key)));
    }

    fn send(&mut self, from: usize, to: usize, pins: Vec<Handle>) {
        self.numbers += 1;
        let (link, names) = (*self.link(from, to), pins.iter().map(|pin| **pin).collect());
        self.workers[from]
            .ledger
            .pin(id(to), link, self.numbers, pins);
        self.posts
            .push((from, to, Post::References(self.numbers, names)));
    }

    fn post_letter(&mut self, from: usize) -> bool {
        let letter = self.workers[from].ledger.next_letter();
        let post = letter.map(|(to, letter)| (from, to.index(), Post::Letter((*letter).clone())));
        post.map(|post| self.posts.push(post)).is_some()
    }

    fn deliver(&mut self, index: usize, twice: bool) {
        let (from, to, post) = self.posts.remove(index);
        if twice && matches!(post, Post::Letter(_) | Post::Ack(_)) {
            self.posts.push((from, to, post.clone()));
        }
        let worker = &mut self.workers[to];
        match post {
            Post::Create(key) if !worker.alive => self.end_creating(from, (id(to), key), false),
            _ if !worker.alive || worker.buried.contains(&from) => {}
            Post::Letter(letter) => {
                self.posts.push((to, from, Post::Ack(letter.number)));
                worker.ledger.read(id(from), letter);
            }
            Post::Ack(number) => worker.ledger.acknowledged(id(from), number),
            Post::References(handover, names) => {
                worker.ledger.begin_receiving(id(from), handover);
                worker.arriving.push((id(from), handover, names));
            }
            Post::Create(key) => {
                worker
                    .ledger
                    .value(key, id(from))
                    .inspect(|made| made.set(true));
                self.end_creating(from, (id(to), key), true);
            }
        }
    }

    fn end_creating(&mut self, at: usize, name: Name, made: bool) {
        let worker = &mut self.workers[at];
        if let Some(index) = worker.creating.iter().position(|handle| **handle == name) {
            if !made {
                worker.ledger.give_up(name.0, name.1, ());
            }
            let handle = worker.creating.swap_remove(index);
            self.drop_handle(at, handle);
        }
    }

    fn finish_arriving(&mut self, at: usize, index: usize, lost: bool) {
        let worker = &mut self.workers[at];
        let (from, handover, names) = worker.arriving.swap_remove(index);
        for (owner, key) in names.into_iter().filter(|_| !lost) {
            worker.ledger.adopt(from, handover, owner, key);
            worker.handles.push(Rc::new((owner, key)));
        }
        worker.ledger.end_receiving(from, handover);
    }

    fn break_link(&mut self, a: usize, b: usize) {
        let on_it = |&mut (from, to, _): &mut _| [from, to] == [a, b] || [from, to] == [b, a];
        let lost: Vec<_> = self.posts.extract_if(.., on_it).collect();
        for (from, to, post) in lost {
            if let Post::Create(key) = post {
                self.end_creating(from, (id(to), key), false);
            }
        }
        let link = *self.link(a, b);
        *self.link(a, b) += 1;
        for (at, peer) in [(a, b), (b, a)] {
            self.workers[at].ledger.link_down(id(peer), link);
            self.workers[at].ledger.link_up(id(peer));
        }
    }

    fn crash(&mut self, at: usize) {
        let worker = &mut self.workers[at];
        worker.alive = false;
        let pins = worker
            .ledger
            .peers
            .values()
            .flat_map(|peer| peer.pins.values());
        self.at_risk
            .extend(pins.flat_map(|(_, pins)| pins).map(|pin| **pin));
    }

    fn bury(&mut self, at: usize, dead: usize) {
        if !self.workers[dead].alive && self.workers[at].buried.insert(dead) {
            self.workers[at].ledger.bury(id(dead));
        }
    }

    /// Carries out the effects, and checks what must hold at every moment.
    fn check(&mut self) {
        for at in (0..WORKERS)
            .filter(|&at| self.workers[at].alive)
            .collect::<Vec<_>>()
        {
            while let Some(effects) = self.workers[at].ledger.take_effects() {
                effects.failed.iter().for_each(|(value, _)| value.set(true));
                for pin in effects.unpinned.into_iter().flatten() {
                    self.drop_handle(at, pin);
                }
            }
            let owned = &self.workers[at].ledger.values;
            for (&key, Owned { value, .. }) in owned {
                let first = self.values.entry((id(at), key)).or_insert(value.clone());
                assert!(
                    Rc::ptr_eq(first, value),
                    "a value came back after it was freed"
                );
            }
            let known = self.values.keys().filter(|name| name.0 == id(at));
            self.freed
                .extend(known.filter(|name| !owned.contains_key(&name.1)));
        }
        for worker in self.workers.iter().filter(|worker| worker.alive) {
            for name in worker.handles.iter().map(|handle| **handle) {
                let early = self.freed.contains(&name) && !self.at_risk.contains(&name);
                assert!(!early, "a value was freed while a live worker held it");
            }
        }
    }

    fn step(&mut self, event: u8, a: usize, b: usize, n: usize) {
        if !self.workers[a].alive {
            return;
        }
        let (handles, arriving) = (
            self.workers[a].handles.len(),
            self.workers[a].arriving.len(),
        );
        match event {
            0..3 => self.create(a, b),
            3..10 if handles > 0 => {
                let pick = |offset: usize| self.workers[a].handles[(n + offset) % handles].clone();
                self.send(a, b, (0..1 + n % 3).map(pick).collect());
            }
            10..18 if handles > 0 => {
                let handle = self.workers[a].handles.swap_remove(n % handles);
                self.drop_handle(a, handle);
            }
            18..28 => drop(self.post_letter(a)),
            28..34 if arriving > 0 => self.finish_arriving(a, n % arriving, event == 28),
            34 | 35 if a != b => self.break_link(a, b),
            36 if n.is_multiple_of(4) => self.crash(a),
            37..40 => self.bury(a, b),
            _ if !self.posts.is_empty() => self.deliver(n % self.posts.len(), event == 40),
            _ => {}
        }
    }

    /// Goes on until nothing is left to do.
    fn settle(&mut self) {
        let mut busy = true;
        while std::mem::take(&mut busy) {
            for at in (0..WORKERS)
                .filter(|&at| self.workers[at].alive)
                .collect::<Vec<_>>()
            {
                (0..WORKERS).for_each(|dead| self.bury(at, dead));
                while !self.workers[at].arriving.is_empty() {
                    self.finish_arriving(at, 0, false);
                }
                self.check();
            }
            for at in (0..WORKERS)
                .filter(|&at| self.workers[at].alive)
                .collect::<Vec<_>>()
            {
                self.post_letter(at);
            }
            while !self.posts.is_empty() {
                self.deliver(0, false);
                self.check();
                busy = true;
            }
        }
    }

    fn live(&self) -> impl Iterator<Item = &Worker> {
        self.workers.iter().filter(|worker| worker.alive)
    }
}

proptest! {
    #![proptest_config(crate::seeded(1000))]

    #[test]
    fn a_value_is_freed_once_and_only_when_no_live_worker_holds_it(
        steps in prop::collection::vec((0..64u8, 0..WORKERS, 0..WORKERS, 0..1000usize), 0..400),
    ) {
        let mut world = World::new();
        for (event, a, b, n) in steps {
            world.step(event, a, b, n);
            world.check();
        }
        world.settle();
        let held: BTreeSet<_> = world.live().flat_map(|worker| &worker.handles).map(|h| **h).collect();
        for worker in world.live() {
            for (&key, owned) in &worker.ledger.values {
                prop_assert!(held.contains(&(worker.ledger.own, key)), "a value leaked");
                prop_assert!(owned.value.get(), "a reader would wait for ever");
            }
        }

        for at in 0..WORKERS {
            for handle in std::mem::take(&mut world.workers[at].handles) {
                world.drop_handle(at, handle);
            }
        }
        world.settle();
        for Worker { ledger, .. } in world.live() {
            prop_assert!(ledger.len() == 0 && ledger.correspondents().is_empty());
            prop_assert!(ledger.peers.values().all(|peer| peer.pins.len() + peer.unsettled.len() == 0));
        }
    }
}
