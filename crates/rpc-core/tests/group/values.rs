//! The values that the tests of references share, and what workers can be told to do with them.

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rpc_core::{CallContext, RRef, function};
use rpc_testkit::event;
use serde::{Deserialize, Serialize};

use crate::functions::Gate;

/// Records the event "freed NAME" when it is dropped. It has no serde.
pub(crate) struct Token(pub(crate) String);

impl Drop for Token {
    fn drop(&mut self) {
        event::record(&format!("freed {}", self.0));
    }
}

pub(crate) fn times_freed(name: &str) -> usize {
    event::count(&format!("freed {name}"))
}

pub(crate) async fn freed(name: &str) {
    event::seen(&format!("freed {name}")).await;
}

#[function]
pub(crate) fn token(name: String) -> Token {
    Token(name)
}

#[function]
pub(crate) async fn token_after(gate: String, name: String) -> Token {
    Gate(&gate).pass().await;
    Token(name)
}

#[function]
async fn borrow_name(token: RRef<Token>) -> Result<String> {
    Ok(token.local().await?.0.clone())
}

/// Reads a token's name on its owner, from any worker.
#[function]
pub(crate) async fn name_of(cx: CallContext, token: RRef<Token>) -> Result<String> {
    Ok(cx.call(token.owner(), borrow_name(token.clone())).await?)
}

/// The references that workers keep, with the name of each.
static SHELF: Mutex<Vec<(String, RRef<Token>)>> = Mutex::new(Vec::new());

#[function]
pub(crate) async fn shelve(cx: CallContext, tokens: Vec<RRef<Token>>) {
    let own = |token| (cx.info().name().to_owned(), token);
    SHELF.lock().extend(tokens.into_iter().map(own));
    event::record("shelved");
}

pub(crate) fn take_shelved(worker: &str) -> Option<RRef<Token>> {
    let mut shelf = SHELF.lock();
    let index = shelf.iter().position(|(name, _)| name == worker)?;
    Some(shelf.swap_remove(index).1)
}

#[function]
pub(crate) async fn unshelve(cx: CallContext) -> Result<RRef<Token>> {
    take_shelved(cx.info().name()).context("the shelf is empty")
}

#[function]
pub(crate) async fn clear_shelf(cx: CallContext) {
    SHELF.lock().retain(|(name, _)| name != cx.info().name());
}

/// Asks `owner` for a token and keeps the only reference to it.
#[function]
pub(crate) async fn order(cx: CallContext, owner: String, name: String) -> Result<()> {
    let token = cx.remote(&owner, token(name));
    token.made().await?;
    SHELF.lock().push((cx.info().name().to_owned(), token));
    Ok(())
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Nest {
    Leaf(RRef<Token>),
    Branch { children: Vec<Option<Nest>> },
}
