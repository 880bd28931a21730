//! One worker's way through the rounds, to a verdict or its deadline.

use std::{convert::Infallible, future::pending, time::Duration};

use tokio::time::{self, Instant};

use super::{
    Attendance, Roster, RosterError,
    board::{Board, Standing},
    latecomer,
    record::{Entry, Round, Verdict},
    rules::Finding,
};
use crate::{StoreError, nonce, reminder::Reminder};

/// How long a worker that is done may still spend on the store.
const PARTING_LIMIT: Duration = Duration::from_secs(2);

type Joined = Result<Roster, RosterError>;

pub(super) struct Join<'a> {
    pub(super) board: Board<'a>,
    pub(super) me: Entry,
    pub(super) began: Instant,
    pub(super) timeout: Duration,
}

impl Join<'_> {
    pub(super) async fn run(&self) -> Joined {
        let timeout = self.timeout;
        let silent = |_| RosterError::StoreSilent { timeout };
        let arriving = time::timeout(timeout.max(PARTING_LIMIT), self.arrive());
        let (mut round, final_verdict) = arriving.await.map_err(silent)??;
        if let Some(verdict) = final_verdict {
            return self.conclude(&verdict, &round, None).await;
        }

        let last_verdict = round.verdict.clone();
        let missed_clash = tokio::select! {
            biased;
            ended = self.attend(&mut round) => {
                let (verdict, ticket) = ended?;
                return self.conclude(&verdict, &round, ticket).await;
            }
            clash = latecomer::missed_clash(&self.board, last_verdict, &self.me) => Some(clash?),
            () = self.until(timeout) => None,
        };
        let leaving = time::timeout(PARTING_LIMIT, self.give_up(&round));
        match (leaving.await.map_err(silent)?, missed_clash) {
            (Err(RosterError::TimedOut { .. }), Some(clash)) => Err(clash.into()),
            (joined, _) => joined,
        }
    }

    async fn until(&self, since_start: Duration) {
        time::sleep(since_start.saturating_sub(self.began.elapsed())).await;
    }

    /// Finds the open round, and the verdict that makes entering it pointless, if there is one.
    async fn arrive(&self) -> Result<(Round, Option<Verdict>), StoreError> {
        if self.board.sign_in().await? {
            tracing::warn!(
                "a worker with a different secret has used this store; if it is of this group, \
                 give every worker the same TENSOR_RPC_SECRET"
            );
        }
        let round = self.board.open_round(vec![self.me.attempt]).await?;
        let verdict = latecomer::final_verdict(&self.board, &round).await?;
        Ok((round, verdict))
    }

    /// Enters round after round until one ends in a verdict. Returns that, and our last ticket.
    async fn attend(&self, round: &mut Round) -> Result<(Verdict, Option<u32>), StoreError> {
        let mut reminder = Reminder::new(self.timeout);
        loop {
            let standing = self.board.enter(round, &self.me).await?;
            let ticket = match standing {
                Standing::Entered(tickets) => Some(tickets.taken),
                _ => None,
            };
            let next = tokio::select! {
                biased;
                next = self.board.next_round(round) => match next? {
                    Some(next) => next,
                    None => self.end(round, Finding::Doubt(Vec::new())).await?,
                },
                finding = self.examine(round, standing) => self.end(round, finding?).await?,
                finding = self.doubt_at_half_time(round) => self.end(round, finding?).await?,
                never = self.log_the_missing(round, &mut reminder) => match never? {},
            };
            if let Some(verdict) = next.verdict_on(round) {
                return Ok((verdict.clone(), ticket));
            }
            let ended = std::mem::replace(round, next);
            if let Some(ticket) = ticket {
                self.board.tidy(&ended, &self.me, ticket).await;
            }
        }
    }

    /// Resolves if it falls to this worker to end the round.
    async fn examine(&self, round: &Round, standing: Standing) -> Result<Finding, StoreError> {
        let size = self.me.who.world_size;
        Ok(match standing {
            Standing::Opposed(rival) => Finding::Rival(rival),
            Standing::Spoiled => Finding::Doubt(Vec::new()),
            Standing::Entered(tickets) if tickets.taken == size => {
                let entries = self.board.await_entries(round, size).await?;
                match entries.len() == size as usize && !tickets.any_withdrawn {
                    true => Finding::Full(entries),
                    false => Finding::Doubt(entries),
                }
            }
            // Whoever took the last place may have died since.
            Standing::Entered(tickets)
                if tickets.taken > size && !round.is_witnessed_by(&self.me) =>
            {
                Finding::Doubt(Vec::new())
            }
            Standing::Entered(_) => pending().await,
        })
    }

    /// Calls the roll once in a long wait, so that a timeout does not list the dead as arrived.
    async fn doubt_at_half_time(&self, round: &Round) -> Result<Finding, StoreError> {
        if round.is_witnessed_by(&self.me) {
            return pending().await;
        }
        self.until(self.timeout / 2).await;
        let entries = self.board.entries(round, self.me.who.world_size).await?;
        Ok(Finding::Doubt(entries))
    }

    /// Asks the store nothing unless somebody would see the answer.
    async fn log_the_missing(
        &self,
        round: &Round,
        reminder: &mut Reminder,
    ) -> Result<Infallible, StoreError> {
        loop {
            reminder.tick().await;
            if tracing::enabled!(tracing::Level::WARN) {
                let entries = self.board.entries(round, self.me.who.world_size).await?;
                let attendance = self.attendance(round, entries).await?;
                tracing::warn!(
                    "{:?} is waiting for its group: {attendance}",
                    self.me.who.name
                );
            }
        }
    }

    async fn end(&self, round: &Round, finding: Finding) -> Result<Round, StoreError> {
        let proposal = round.successor(&self.me, finding, nonce(), latecomer::unix_time());
        self.board.end(round, &proposal).await
    }

    /// Cleans up after a verdict, which stands whatever the store does now.
    async fn conclude(&self, verdict: &Verdict, round: &Round, ticket: Option<u32>) -> Joined {
        let parting = async {
            if let Some(ticket) = ticket {
                self.board.tidy(round, &self.me, ticket).await;
            }
            latecomer::acknowledge(&self.board, verdict, &self.me).await
        };
        let _ = time::timeout(PARTING_LIMIT, parting).await;
        verdict.apply(&self.me)
    }

    /// Leaves so that the group either forms without us, or has formed with us and we stay.
    async fn give_up(&self, round: &Round) -> Joined {
        let world_size = self.me.who.world_size;
        let tickets = self.board.withdraw(round).await?;
        // Entries are deleted once their round ends, and reading one would then block.
        let entries = tokio::select! {
            biased;
            entries = self.board.entries(round, world_size) => entries?,
            () = time::sleep(PARTING_LIMIT / 2) => Vec::new(),
        };
        if tickets.taken >= world_size {
            // The last ticket went before we withdrew, so its holder may be forming the group.
            let next = self.end(round, Finding::Doubt(entries.clone())).await?;
            if let Some(verdict) = next.verdict_on(round) {
                return verdict.apply(&self.me);
            }
        }
        Err(RosterError::TimedOut {
            timeout: self.timeout,
            attendance: self.attendance(round, entries).await?.into(),
        })
    }

    async fn attendance(
        &self,
        round: &Round,
        mut entries: Vec<Entry>,
    ) -> Result<Attendance, StoreError> {
        let me = &self.me.who;
        if !entries.contains(&self.me) {
            entries.push(self.me.clone());
        }
        let other_secret = self.board.has_mixed_secrets().await?;
        Ok(Attendance {
            earlier_clash: (round.verdict.as_ref())
                .and_then(|verdict| verdict.clash_concerning(me))
                .map(|clash| RosterError::from(clash).to_string()),
            ..Attendance::new(me.world_size, entries, other_secret)
        })
    }
}
