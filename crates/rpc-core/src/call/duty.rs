//! A call that a binding answers by itself, when and on whichever thread it likes.

use std::any::Any;
use std::fmt;

use super::refs::{Access, Value};
use super::serve::Responder;
use super::{CallContext, Returned, refuse};
use crate::clock::Moment;
use crate::error::CallErrorKind;
use crate::wire::Raw;

/// The duty to answer one call to a function of [`serve`](crate::binding::serve). If it is dropped,
/// the answer is that the call was cancelled.
pub struct Duty {
    pub(super) responder: Responder,
    pub(super) access: Option<Access>,
    /// Whether the reply may wait for those of the calls behind it.
    pub(super) batched: bool,
}

impl Duty {
    /// The call.
    #[inline]
    pub fn context(&self) -> &CallContext {
        self.responder.context()
    }

    /// The name that was called.
    pub fn function(&self) -> &'static str {
        self.responder.served().function
    }

    /// How many calls this one is nested in.
    #[inline]
    pub fn depth(&self) -> u16 {
        self.responder.served().depth
    }

    /// Whether the result is to stay here, by [`Self::keep`].
    #[inline]
    pub fn keeps(&self) -> bool {
        self.responder.keeps()
    }

    /// The value that the call is a method of, if it is a `T`.
    #[inline]
    pub fn target<T: Any>(&self) -> Option<&T> {
        self.access.as_ref()?.get().ok()
    }

    /// Call it before the handler returns with the call unanswered.
    pub fn postpone(&mut self) {
        (self.access, self.batched) = (None, false);
    }

    /// Sends the result. Its foreign tensors have been read when this returns.
    #[inline]
    pub fn reply(mut self, result: Raw) {
        self.responder
            .send(Ok(Returned::Encoded(result.0)), self.batched);
    }

    /// Makes `value` that of the caller's reference.
    pub fn keep<T: Send + Sync + 'static>(mut self, value: T) {
        let hub = &self.responder.served().session.hub;
        let finished = match self.keeps() {
            true => Ok(Returned::Kept(Box::new(Value::new(
                hub,
                value,
                refuse::<T>,
                None,
            )))),
            false => Err(CallErrorKind::Encode("it asks for no reference".to_owned()).ran(true)),
        };
        self.responder.send(finished, self.batched);
    }

    /// Has logs, metrics and traces take the call as failed, though its answer is a result.
    pub fn note_failure(&mut self, why: impl FnOnce() -> String) {
        if let Some(track) = self.responder.track.take() {
            track.end(Moment::now(), Err(&CallErrorKind::Failed(why())));
        }
    }

    /// Fails the call. Only bad arguments count as its not having run.
    pub fn fail(self, why: CallErrorKind) {
        let has_run = !matches!(why, CallErrorKind::BadArguments(_));
        self.responder.fail(why.ran(has_run));
    }
}

impl fmt::Debug for Duty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Duty").field(&self.function()).finish()
    }
}
