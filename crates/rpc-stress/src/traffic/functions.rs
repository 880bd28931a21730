//! What the workers call on each other. Each function writes down that it ran, and checks its tensors.

use rpc_core::{CallContext, RRef, Tensor, function, object};

use super::label::Label;
use super::life::{Excuse, Held, LIFE};
use crate::journal::CallId;

/// Keeps `x`, and answers with the tensor that is `wanted`.
#[function]
pub(super) fn trade(id: CallId, label: Label, x: Tensor, wanted: Label) -> Tensor {
    LIFE.ran(id);
    LIFE.keep(label, x, "an argument");
    wanted.tensor()
}

/// Passes `x` along `path` in nested calls, and back. `None` if one of them fails.
#[function]
pub(super) async fn relay(
    cx: CallContext,
    id: CallId,
    label: Label,
    x: Tensor,
    mut path: Vec<String>,
) -> Option<Tensor> {
    LIFE.ran(id);
    label.check(&x, "a relayed argument");
    let Some(next) = path.pop() else {
        return Some(x);
    };
    let excuse = cx.deadline().map_or(Excuse::None, |_| Excuse::Deadline);
    let onward = |id| cx.call(&next, relay(id, label, x, path).no_timeout());
    LIFE.track(label.len, excuse, onward).await.flatten()
}

/// A tensor behind a reference.
pub(super) struct Vault(Label, Tensor);

#[function]
pub(super) fn deposit(id: CallId, label: Label, x: Tensor) -> Vault {
    LIFE.ran(id);
    label.check(&x, "a deposit");
    Vault(label, x)
}

#[object]
impl Vault {
    fn read(&self, id: CallId) -> Tensor {
        LIFE.ran(id);
        self.1.clone()
    }

    async fn renew(&mut self, id: CallId, x: Tensor) {
        LIFE.ran(id);
        self.0.check(&x, "a method's argument");
        self.1 = x;
    }
}

impl Held {
    fn excuse(&self) -> Excuse {
        match self.is_first_hand {
            true => Excuse::None,
            false => Excuse::SecondHand,
        }
    }

    pub(super) async fn read(&self) {
        let read = |id| self.vault.with().no_timeout().read(id);
        if let Some(x) = LIFE.track(0, self.excuse(), read).await {
            LIFE.keep(self.label, x, "a value behind a reference");
        }
    }

    pub(super) async fn renew(&self) {
        let renew = |id| {
            self.vault
                .with()
                .no_timeout()
                .renew(id, self.label.tensor())
        };
        LIFE.track(self.label.len, self.excuse(), renew).await;
    }
}

/// Takes a reference over, and uses it at once.
#[function]
pub(super) async fn entrust(id: CallId, label: Label, vault: RRef<Vault>) {
    LIFE.ran(id);
    let held = Held {
        vault,
        label,
        is_first_hand: false,
    };
    LIFE.hold(held.clone());
    held.read().await;
}
