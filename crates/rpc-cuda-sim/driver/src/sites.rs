//! Finds the source line that an ordering call comes from, to log it or to skip the call.

use std::collections::{HashMap, HashSet};

use parking_lot::Mutex;
use rpc_cuda_sim_control::{SITES_FILE, Setup};

use crate::folder;

const ORDERING_CALLS: [&str; 4] = [
    "cuStreamWaitEvent",
    "cuEventRecord",
    "cuEventSynchronize",
    "cuStreamSynchronize",
];

#[derive(Default)]
pub(crate) struct Sites {
    /// Reading line tables is slow, so each return address is looked up once.
    by_address: Mutex<HashMap<usize, Option<String>>>,
    logged: Mutex<HashSet<String>>,
}

impl Sites {
    /// Logs the site of the running call if asked to, and returns whether to skip the call.
    pub(crate) fn visit(&self, call: &str, setup: &Setup) -> bool {
        let mut skips = setup.skip.iter().filter(|skip| skip.call == call);
        let wanted = setup.log_sites || skips.clone().next().is_some();
        if !wanted || !ORDERING_CALLS.contains(&call) {
            return false;
        }
        let Some(site) = self.find(setup) else {
            return false;
        };
        let line = format!("{call} {site}");
        if setup.log_sites && self.logged.lock().insert(line.clone()) {
            folder::append(SITES_FILE, &line);
        }
        skips.any(|skip| skip.site == site)
    }

    fn find(&self, setup: &Setup) -> Option<String> {
        let mut by_address = self.by_address.lock();
        let mut site = None;
        backtrace::trace(|frame| {
            let known = by_address.entry(frame.ip().addr());
            site.clone_from(known.or_insert_with(|| site_in(frame, setup)));
            site.is_none()
        });
        site
    }
}

/// One frame has several source lines where calls were inlined; the innermost comes first.
fn site_in(frame: &backtrace::Frame, setup: &Setup) -> Option<String> {
    let site_of = |symbol: &backtrace::Symbol| {
        let path = symbol.filename()?.to_str()?;
        let start = setup.site_roots.iter().find_map(|root| path.rfind(root))?;
        let is_wrapper = setup.site_wrappers.iter().any(|name| path.contains(name));
        let line = symbol.lineno().filter(|_| !is_wrapper)?;
        Some(format!("{}:{line}", &path[start..]))
    };
    let mut site = None;
    backtrace::resolve_frame(frame, |symbol| {
        site = site.take().or_else(|| site_of(symbol));
    });
    site
}
