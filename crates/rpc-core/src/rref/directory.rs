//! The names under which a worker has published references.

use std::collections::BTreeMap;

use tokio::sync::watch;

use super::{RRef, state};
use crate::call::{Call, CallContext, Hub, Origin, Reply};
use crate::function;
use crate::id::WorkerKey;

#[derive(Default)]
pub(crate) struct Directory(watch::Sender<BTreeMap<String, RRef<()>>>);

impl Directory {
    /// True if the name was in use.
    pub(crate) fn set(hub: &Hub, name: &str, rref: Option<RRef<()>>) -> bool {
        let (name, mut earlier) = (name.trim(), None);
        if !hub.is_inherited() && !hub.is_stopped() {
            state::<Self>(hub).0.send_modify(|names| {
                earlier = match rref {
                    Some(rref) => names.insert(name.to_owned(), rref),
                    None => names.remove(name),
                };
            });
        }
        earlier.is_some()
    }

    pub(super) fn clear(&self) {
        self.0.send_replace(BTreeMap::new());
    }
}

#[function(name = "RRef.lookup")]
async fn find(cx: CallContext, name: String) -> Result<RRef<()>, String> {
    let hub = cx.origin().hub;
    let mut names = state::<Directory>(hub).0.subscribe();
    if let Some(found) = names.borrow().get(&name) {
        return Ok(found.clone());
    }
    tokio::select! {
        Ok(names) = names.wait_for(|names| names.contains_key(&name)) => return Ok(names[&name].clone()),
        () = super::shortly_before_deadline(&cx) => {}
    }
    let names = names.borrow();
    let known: Vec<_> = names.keys().take(10).collect();
    Err(format!(
        "nothing was published as {name:?} in time; there is {known:?}"
    ))
}

pub(crate) fn lookup<T>(origin: Origin<'_>, on: WorkerKey<'_>, name: &str) -> Reply<RRef<T>> {
    let call: Call<RRef<T>> = find(name.trim().to_owned()).returning();
    origin.call(on, call)
}
