//! Properties of the roster's decisions.

use proptest::{collection::vec, option, prelude::*, test_runner::RngSeed};

use super::*;

/// As many entries as their group has places, often with a clash among them.
fn full_group() -> impl Strategy<Value = Vec<Entry>> {
    let wish = (0..20u8, option::of(0..6u32), prop::bool::weighted(0.05));
    vec(wish, 1..6).prop_map(|wishes| {
        let size = wishes.len() as u32;
        let entry = |((name, id, odd), n): ((u8, Option<u32>, bool), u8)| Entry {
            who: Claimant {
                name: format!("w{name}"),
                id: id.filter(|&id| id < size),
                world_size: size + u32::from(odd),
                host: "host".into(),
                pid: n.into(),
            },
            attempt: [n; 16],
            incarnation: [n; 16],
            contact: vec![n],
        };
        wishes.into_iter().zip(0..).map(entry).collect()
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(9),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn seating_fails_exactly_when_two_entries_clash(entries in full_group()) {
        let all = entries.iter().map(|entry| &entry.who);
        let names: BTreeSet<_> = all.clone().map(|who| &who.name).collect();
        let sizes: BTreeSet<_> = all.clone().map(|who| who.world_size).collect();
        let ids: Vec<_> = all.filter_map(|who| who.id).collect();
        let sound = names.len() == entries.len()
            && sizes.len() == 1
            && BTreeSet::from_iter(&ids).len() == ids.len();
        prop_assert_eq!(seat(entries).is_ok(), sound);
    }

    #[test]
    fn seating_keeps_given_ids_and_ignores_the_order_of_arrival(mut entries in full_group()) {
        if let Ok(seated) = seat(entries.clone()) {
            for entry in &entries {
                let id = seated.iter().position(|other| other == entry).unwrap() as u32;
                prop_assert_eq!(entry.who.id.unwrap_or(id), id);
            }
            entries.reverse();
            prop_assert_eq!(seat(entries).unwrap(), seated);
        }
    }

    #[test]
    fn only_a_witness_gives_a_verdict_and_a_roll_call_makes_witnesses(entries in full_group()) {
        let me = &entries[0];
        let full = || Finding::Full(entries.clone());
        let old = Round { run: [100; 16], witnesses: vec![], verdict: None };
        let rival = Finding::Rival(Entry { attempt: [99; 16], ..me.clone() });
        prop_assert_eq!(old.successor(me, rival, [101; 16], 0).verdict, None);

        let called = old.successor(me, full(), [101; 16], 0);
        prop_assert_eq!(&called.verdict, &None);
        prop_assert!(entries.iter().all(|entry| called.is_witnessed_by(entry)));
        let verdict = called.successor(me, full(), [102; 16], 0).verdict.unwrap();
        prop_assert_eq!(verdict.run, called.run);
    }
}
