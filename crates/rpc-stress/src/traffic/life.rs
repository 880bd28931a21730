//! What one life of a worker keeps: its journal, and some of the tensors and references that it was sent.

use std::collections::VecDeque;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use rpc_core::{CallError, CallErrorKind, RRef, Tensor};
use tokio::time::sleep;

use super::functions::Vault;
use super::label::Label;
use crate::journal::{CallId, Entry, Journal, Outcome};
use crate::verdict::wrong;

/// The variable that numbers a worker's life among all.
pub(crate) const NUMBER: &str = "STRESS_LIFE";
/// Most calls have no deadline, which would hide a lost answer. A fault ends a call within a fifth of this.
const HANG: Duration = Duration::from_secs(30);
const MOST_KEPT: usize = 8;

pub(super) static LIFE: LazyLock<Life> = LazyLock::new(|| {
    let number = std::env::var(NUMBER).ok().and_then(|it| it.parse().ok());
    let number = number.expect("the life's number");
    Life {
        number,
        journal: Journal::create(number),
        next_call: AtomicU64::new(u64::from(number) * 1_000_000_000),
        tensors: Mutex::default(),
        vaults: Mutex::default(),
    }
});

pub(super) struct Life {
    pub(super) number: u32,
    pub(super) journal: Journal,
    next_call: AtomicU64,
    tensors: Mutex<VecDeque<(Label, Tensor)>>,
    vaults: Mutex<VecDeque<Held>>,
}

#[derive(Clone)]
pub(super) struct Held {
    pub(super) vault: RRef<Vault>,
    pub(super) label: Label,
    /// Whether this worker asked for the value. Its owner has then always known of this reference.
    pub(super) is_first_hand: bool,
}

/// What may be wrong with a call by its own nature, besides what any fault can cause.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Excuse {
    None,
    Deadline,
    /// It uses a reference whose last known holder may have died while passing it on.
    SecondHand,
    /// The error is that of `made`, and does not say whether the call that makes the value ran.
    Making,
}

impl Excuse {
    fn covers(self, kind: &CallErrorKind) -> bool {
        use CallErrorKind::*;
        match kind {
            LinkBroken(_) | PeerDead(_) | PeerLeft | Unreachable(_) | UnknownWorker => true,
            ShutDown | Cancelled => true,
            TimedOut => self == Self::Deadline,
            Gone => self == Self::SecondHand,
            NotMade { cause, .. } => self.covers(cause),
            _ => false,
        }
    }
}

impl Life {
    /// Makes a call under a new id, and writes down how it ends.
    pub(super) async fn track<T, R: Future<Output = Result<T, CallError>>>(
        &self,
        bytes: usize,
        excuse: Excuse,
        call: impl FnOnce(CallId) -> R,
    ) -> Option<T> {
        let id = self.next_call.fetch_add(1, Relaxed);
        self.journal.write(&Entry::Made(id, bytes));
        let result = tokio::select! {
            biased;
            result = call(id) => result,
            () = run_for(HANG) => {
                wrong(format_args!("call {id} of {bytes} bytes hung for {HANG:?}"));
                return None;
            }
        };
        let outcome = match &result {
            Ok(_) => Outcome::Returned,
            Err(error) => {
                if !excuse.covers(error.kind()) {
                    wrong(format_args!(
                        "no fault causes the error of call {id}: {error}"
                    ));
                }
                Outcome::Failed {
                    kind: <&str>::from(error.kind()).to_owned(),
                    may_have_run: error.may_have_run() || excuse == Excuse::Making,
                }
            }
        };
        self.journal.write(&Entry::Ended(id, outcome));
        result.ok()
    }

    pub(super) fn ran(&self, id: CallId) {
        self.journal.write(&Entry::Ran(id));
    }

    /// Checks a received tensor now, and again later, when its link or its sender may be gone.
    pub(super) fn keep(&self, label: Label, x: Tensor, place: &str) {
        label.check(&x, place);
        if let Some(oldest) = push(&self.tensors, (label, x)) {
            release(oldest);
        }
    }

    pub(super) fn hold(&self, held: Held) {
        push(&self.vaults, held);
    }

    /// One of the references that are held. Any number is a `choice`.
    pub(super) fn held(&self, choice: usize) -> Option<Held> {
        let vaults = self.vaults.lock();
        Some(vaults[choice.checked_rem(vaults.len())?].clone())
    }

    pub(super) fn let_go(&self) {
        self.tensors.lock().drain(..).for_each(release);
        self.vaults.lock().clear();
    }
}

/// Counts seconds one by one, so that a freeze of this process counts as one however long it is.
async fn run_for(time: Duration) {
    for _ in 0..time.as_secs() {
        sleep(Duration::from_secs(1)).await;
    }
}

/// Adds an item, and gives back the oldest if there are then too many.
fn push<T>(items: &Mutex<VecDeque<T>>, item: T) -> Option<T> {
    let mut items = items.lock();
    items.push_back(item);
    (items.len() > MOST_KEPT).then(|| items.pop_front())?
}

fn release((label, x): (Label, Tensor)) {
    label.check(&x, "a tensor that was kept");
}
