//! Drives an outbox through random events, and checks what its module promises.

use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;

const WINDOW: usize = 4000;
const QUEUE: usize = 6000;

/// Frames and waiters are both the call's number in the test.
type Calls = Outbox<usize, usize, ()>;

fn call(number: usize, depth: u16, bytes: usize) -> NewCall<usize, usize> {
    let (account, deadline) = (Account::new(depth, bytes), Moment(number as u64));
    NewCall {
        frame: number,
        waiter: number,
        account,
        bytes,
        deadline,
        target: None,
        at_once: false,
        sketch: Sketch::default(),
    }
}

fn linked() -> Calls {
    let mut outbox = Calls::new(WINDOW, QUEUE);
    outbox.link_up();
    outbox
}

#[derive(Default)]
struct Model {
    departed: BTreeSet<usize>,
    ended: BTreeSet<usize>,
    on_link: Vec<u64>,
}

impl Model {
    fn depart(&mut self, departure: Departure<usize>) {
        assert!(self.departed.insert(departure.frame), "a call left twice");
        assert!(
            !self.ended.contains(&departure.frame),
            "a call left after it ended"
        );
        self.on_link.push(departure.id);
    }

    fn end(&mut self, waiter: usize) {
        assert!(self.ended.insert(waiter), "a call ended twice");
    }

    fn drain(&mut self, outbox: &mut Calls, account: Account) {
        while let Some(departure) = outbox.next_departure(account) {
            self.depart(departure);
        }
    }

    fn answer(&mut self, outbox: &mut Calls, index: usize) {
        let (waiter, account, _) = outbox.answer(self.on_link.swap_remove(index)).unwrap();
        waiter.into_iter().for_each(|waiter| self.end(waiter));
        self.drain(outbox, account);
    }

    fn link_up(&mut self, outbox: &mut Calls) {
        outbox
            .link_up()
            .into_iter()
            .for_each(|account| self.drain(outbox, account));
    }
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn every_call_ends_once_and_credit_is_bounded_and_comes_back(
        steps in prop::collection::vec((0..14u8, 0..2000usize), 0..300),
    ) {
        let (mut outbox, mut model, mut made) = (Calls::new(WINDOW, QUEUE), Model::default(), 0);
        for (event, n) in steps {
            let some_id = n as u64 % (outbox.total() + 1);
            match event {
                0..6 => {
                    match outbox.submit(call(made, n as u16 % 2, n), false) {
                        Ok(Admission::Departs(departure)) => model.depart(departure),
                        Ok(Admission::Queued(..)) => {}
                        Err(refused) => model.end(refused.waiter),
                    }
                    made += 1;
                }
                6 | 7 if !model.on_link.is_empty() => model.answer(&mut outbox, n % model.on_link.len()),
                8 if model.on_link.contains(&some_id) => drop(outbox.sent(some_id, None)),
                9 => if let Some((waiter, stage)) = outbox.abandon(some_id) {
                    prop_assert_eq!(matches!(stage, Abandoned::Queued(_)), !model.departed.contains(&waiter));
                    model.end(waiter);
                },
                10 => drop(outbox.detach(some_id)),
                11 | 12 => model.link_up(&mut outbox),
                _ => {
                    outbox.link_down();
                    if n % 3 == 0 {
                        outbox.end_doubt().into_iter().for_each(|waiter| model.end(waiter));
                    }
                    model.on_link.clear();
                    if n % 2 == 0 {
                        outbox.clear_queues().into_iter().for_each(|(waiter, _)| model.end(waiter));
                    }
                }
            }
            for balance in &outbox.balances {
                prop_assert!(balance.in_flight < WINDOW + 2000 + OVERHEAD);
                prop_assert!(balance.queued < WINDOW + QUEUE + 2000 + OVERHEAD);
            }
        }
        model.link_up(&mut outbox);
        outbox.end_doubt().into_iter().for_each(|waiter| model.end(waiter));
        while !model.on_link.is_empty() {
            model.answer(&mut outbox, 0);
        }
        prop_assert_eq!((model.ended.len(), outbox.len()), (made, 0));
        prop_assert!(outbox.balances.iter().all(|balance| balance.in_flight + balance.queued == 0));
    }
}

#[test]
fn a_full_window_holds_up_neither_nested_nor_smaller_calls() {
    let mut outbox = linked();
    let mut departs = |depth, bytes| {
        matches!(
            outbox.submit(call(0, depth, bytes), true),
            Ok(Admission::Departs(_))
        )
    };
    assert!(departs(0, 1 << 30));
    assert!(!departs(0, 1 << 30));
    assert!(departs(1, 1 << 30));
    assert!(departs(0, 1 << 20));
    assert!(departs(0, 8));
}

#[test]
fn a_call_abandoned_in_mid_send_is_left_to_its_sender_to_cancel() {
    let mut outbox = linked();
    let Ok(Admission::Departs(departure)) = outbox.submit(call(0, 0, 8), false) else {
        panic!()
    };
    assert!(matches!(
        outbox.abandon(departure.id),
        Some((0, Abandoned::Departing))
    ));
    assert!(outbox.sent(departure.id, None).abandoned);
}

#[test]
fn a_call_on_a_broken_link_still_ends_at_its_deadline() {
    let mut outbox = linked();
    assert!(outbox.submit(call(7, 0, 8), false).is_ok());
    outbox.link_down();
    assert_eq!(outbox.overdue(Moment(7)).0, [1]);
    assert!(matches!(outbox.abandon(1), Some((7, Abandoned::InDoubt))));
    assert_eq!(outbox.len(), 0);
}

#[test]
fn detached_and_abandoned_calls_are_never_overdue() {
    let mut outbox = linked();
    (1..=4).for_each(|number| assert!(outbox.submit(call(number, 0, 8), false).is_ok()));
    outbox.detach(1);
    outbox.abandon(2);
    assert_eq!(outbox.overdue(Moment(3)), (vec![3], Moment(4)));
}

proptest! {
    #![proptest_config(crate::seeded(512))]

    /// Several threads drain at once, and each reports its call as sent some time later.
    #[test]
    fn calls_on_one_value_are_sent_in_order_whatever_their_accounts(
        steps in prop::collection::vec((0..10u8, 0..3000usize), 0..300),
    ) {
        let (mut outbox, mut made, mut abandoned) = (linked(), 0, 0);
        let (mut departing, mut on_link, mut sent) = (Vec::new(), Vec::new(), Vec::new());
        let finish = (0..2000).map(|step| (5 + step as u8 % 2 * 2, 0));
        for (event, n) in steps.into_iter().chain(finish) {
            let to_drain = match event {
                0..4 => {
                    let target = Some(ValueKey(made as u64 % 3));
                    let new = NewCall { target, ..call(made, n as u16 % 3, if n % 7 == 0 { 70_000 } else { n }) };
                    made += 1;
                    match outbox.submit(new, true).ok().unwrap() {
                        Admission::Queued(_, account) => Some(account),
                        // Its caller sends it before it makes the next.
                        Admission::Departs(Departure { id, frame, .. }) => {
                            outbox.sent(id, None);
                            on_link.push(id);
                            sent.push(frame);
                            None
                        }
                    }
                }
                4..7 if !departing.is_empty() => {
                    let (account, Departure { id, frame, .. }) = departing.swap_remove(n % departing.len());
                    outbox.sent(id, None);
                    on_link.push(id);
                    sent.push(frame);
                    Some(account)
                }
                7 | 8 if !on_link.is_empty() => Some(outbox.answer(on_link.swap_remove(n % on_link.len())).unwrap().1),
                9 => {
                    let stage = outbox.abandon(n as u64 % (outbox.total() + 1));
                    abandoned += usize::from(matches!(stage, Some((_, Abandoned::Queued(_)))));
                    Some(Account::new(0, 0))
                }
                _ => None,
            };
            departing.extend(to_drain.and_then(|account| Some((account, outbox.next_departure(account)?))));
        }
        prop_assert_eq!((sent.len() + abandoned, outbox.len(), outbox.convoys.len()), (made, 0, 0));
        for value in 0..3 {
            prop_assert!(sent.iter().filter(|number| *number % 3 == value).is_sorted());
        }
    }
}

#[test]
fn a_nested_call_takes_its_convoy_past_a_full_window() {
    let (mut outbox, target) = (linked(), Some(ValueKey(1)));
    let mut submit = |number, depth| {
        outbox.submit(
            NewCall {
                target,
                ..call(number, depth, WINDOW)
            },
            true,
        )
    };
    assert!(matches!(submit(0, 0), Ok(Admission::Departs(_))));
    assert!(matches!(submit(1, 0), Ok(Admission::Queued(..))));
    let Ok(Admission::Queued(_, account)) = submit(2, 1) else {
        panic!()
    };
    assert_eq!(
        outbox
            .next_departure(account)
            .map(|departure| departure.frame),
        Some(1)
    );
}

#[test]
fn a_larger_call_does_not_take_its_convoy_behind_a_full_window() {
    let (mut outbox, target) = (linked(), Some(ValueKey(1)));
    for bytes in [WINDOW, 1 << 20] {
        assert!(matches!(
            outbox.submit(call(0, 0, bytes), true),
            Ok(Admission::Departs(_))
        ));
    }
    for (number, bytes) in [(1, 8), (2, 1 << 20)] {
        assert!(
            outbox
                .submit(
                    NewCall {
                        target,
                        ..call(number, 0, bytes)
                    },
                    true
                )
                .is_ok()
        );
    }
    let (_, account, _) = outbox.answer(1).unwrap();
    assert_eq!(
        outbox
            .next_departure(account)
            .map(|departure| departure.frame),
        Some(1)
    );
}
