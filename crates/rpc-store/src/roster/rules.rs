//! The roster's decisions, as functions with no store, clock or randomness.

use std::collections::{BTreeSet, HashMap};

use super::{
    Claim, Claimant, MAX_CONTACT_BYTES, MAX_WORLD_SIZE, Member, Roster, RosterError,
    record::{Clash, Entry, Nonce, Outcome, Round, Subject, Verdict},
};

/// Checks that a worker's name matches `[A-Za-z0-9_:-]{1,127}`.
pub fn check_name(name: &str) -> Result<(), RosterError> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_:-".contains(&byte);
    match (1..=127).contains(&name.len()) && name.bytes().all(allowed) {
        true => Ok(()),
        false => Err(RosterError::InvalidName { name: name.into() }),
    }
}

pub(super) fn check_claim(claim: &Claim) -> Result<(), RosterError> {
    check_name(&claim.name)?;
    let (name, world_size, size) = (claim.name.clone(), claim.world_size, claim.contact.len());
    match claim.id {
        _ if !(1..=MAX_WORLD_SIZE).contains(&world_size) => {
            Err(RosterError::InvalidSize { world_size })
        }
        Some(id) if id >= world_size => Err(RosterError::InvalidId {
            name,
            id,
            world_size,
        }),
        _ if size > MAX_CONTACT_BYTES => Err(RosterError::ContactTooLarge { name, size }),
        _ => Ok(()),
    }
}

/// Why two workers cannot be in one group, if they cannot.
fn clash(first: &Claimant, second: &Claimant) -> Option<Clash> {
    let over = if first.world_size != second.world_size {
        Subject::Size
    } else if first.name == second.name {
        Subject::Name
    } else if first.id.is_some() && first.id == second.id {
        Subject::Id
    } else {
        return None;
    };
    let (first, second) = (first.clone(), second.clone());
    Some(Clash {
        over,
        first,
        second,
    })
}

/// The ids below `world_size` that no entry asks for, in order.
pub(super) fn unclaimed_ids(entries: &[Entry], world_size: u32) -> Vec<u32> {
    let claimed: BTreeSet<u32> = entries.iter().filter_map(|entry| entry.who.id).collect();
    (0..world_size).filter(|id| !claimed.contains(id)).collect()
}

/// Orders a full group by id. Workers without one get the free ids in the order of their names.
fn seat(mut entries: Vec<Entry>) -> Result<Vec<Entry>, Box<Clash>> {
    let (mut names, mut ids) = (HashMap::new(), HashMap::new());
    for (index, Entry { who, .. }) in entries.iter().enumerate() {
        let rivals = [
            (index > 0).then_some(&entries[0].who),
            names.insert(&who.name, who),
            who.id.and_then(|id| ids.insert(id, who)),
        ];
        if let Some(found) = rivals.into_iter().find_map(|rival| clash(rival?, who)) {
            return Err(found.into());
        }
    }
    let mut free = unclaimed_ids(&entries, entries.len() as u32).into_iter();
    entries.sort_by(|a, b| a.who.name.cmp(&b.who.name));
    entries.sort_by_cached_key(|entry| entry.who.id.or_else(|| free.next()));
    Ok(entries)
}

/// What a worker has found in a round that calls for its end.
#[derive(Debug)]
pub(super) enum Finding {
    /// An entry that holds this worker's name or id, or another size.
    Rival(Entry),
    /// As many entries as the group has places, none of them withdrawn.
    Full(Vec<Entry>),
    /// Entries that cannot be judged as they stand.
    Doubt(Vec<Entry>),
}

impl Round {
    pub(super) fn is_witnessed_by(&self, entry: &Entry) -> bool {
        self.witnesses.contains(&entry.attempt)
    }

    /// The round that `me` proposes should follow this one.
    ///
    /// Only a witness gives a verdict. To anyone else the entries may be those of dead workers,
    /// so it calls the roll again, and is a witness of that.
    pub(super) fn successor(&self, me: &Entry, finding: Finding, run: Nonce, now: u64) -> Round {
        let witness = self.is_witnessed_by(me);
        let seen = match finding {
            Finding::Rival(rival) => match clash(&rival.who, &me.who) {
                Some(clash) if witness => return self.decide(Outcome::Failed(clash, now), run),
                _ => vec![rival],
            },
            Finding::Full(entries) if witness => {
                let failed = |clash: Box<Clash>| Outcome::Failed(*clash, now);
                return self.decide(seat(entries).map_or_else(failed, Outcome::Formed), run);
            }
            Finding::Full(entries) | Finding::Doubt(entries) => entries,
        };
        let mut witnesses: BTreeSet<Nonce> = self.witnesses.iter().copied().collect();
        witnesses.extend(seen.iter().chain([me]).map(|entry| entry.attempt));
        Round {
            run,
            witnesses: witnesses.into_iter().collect(),
            verdict: self.verdict.clone(),
        }
    }

    /// Ends this round with a verdict.
    pub(super) fn decide(&self, outcome: Outcome, next_run: Nonce) -> Round {
        let run = self.run;
        Round {
            run: next_run,
            witnesses: Vec::new(),
            verdict: Some(Verdict { run, outcome }),
        }
    }

    /// The verdict that ended `previous`, if it ended in one.
    pub(super) fn verdict_on(&self, previous: &Round) -> Option<&Verdict> {
        self.verdict.as_ref().filter(|v| v.run == previous.run)
    }
}

impl Verdict {
    /// What would be wrong if `who` had been meant for this verdict's group.
    pub(super) fn clash_concerning(&self, who: &Claimant) -> Option<Clash> {
        match &self.outcome {
            Outcome::Formed(members) => clash_with_group(members, who),
            Outcome::Failed(clash, _) => Some(clash.clone()),
        }
    }

    /// What the verdict means for one worker.
    pub(super) fn apply(&self, me: &Entry) -> Result<Roster, RosterError> {
        let members = match &self.outcome {
            Outcome::Formed(members) => members,
            Outcome::Failed(clash, _) => return Err(clash.clone().into()),
        };
        let own_id = members.iter().position(|entry| entry.attempt == me.attempt);
        let own_id = own_id.ok_or_else(|| refusal(members, &me.who))? as u32;
        Ok(Roster {
            run: self.run,
            members: self::members(members),
            own_id,
        })
    }
}

/// The members of a group that has formed with these entries.
pub(super) fn members(entries: &[Entry]) -> Vec<Member> {
    let member = |(entry, id): (&Entry, u32)| Member {
        name: entry.who.name.clone(),
        id,
        incarnation: entry.incarnation,
        contact: entry.contact.clone(),
    };
    entries.iter().zip(0..).map(member).collect()
}

/// The first member of a formed group that `surplus` clashes with.
fn clash_with_group(members: &[Entry], surplus: &Claimant) -> Option<Clash> {
    members.iter().zip(0..).find_map(|(member, id)| {
        let mut seated = member.who.clone();
        seated.id = Some(id);
        clash(&seated, surplus)
    })
}

/// Why a formed group has no place for `surplus`.
fn refusal(members: &[Entry], surplus: &Claimant) -> RosterError {
    match clash_with_group(members, surplus) {
        Some(clash) => clash.into(),
        None => RosterError::GroupFull {
            surplus: surplus.clone().into(),
            members: members.iter().map(|entry| entry.who.clone()).collect(),
        },
    }
}

impl From<Clash> for RosterError {
    fn from(clash: Clash) -> Self {
        let (first, second) = (clash.first.into(), clash.second.into());
        match clash.over {
            Subject::Size => Self::SizeClash { first, second },
            Subject::Name => Self::NameClash { first, second },
            Subject::Id => Self::IdClash { first, second },
        }
    }
}

#[cfg(test)]
#[path = "rules_tests.rs"]
mod tests;
