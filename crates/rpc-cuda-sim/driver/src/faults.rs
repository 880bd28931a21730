//! Decides which calls fail because a test asked for it.

use parking_lot::Mutex;
use rpc_cuda_sim_control::Fault;

pub(crate) struct Faults(Mutex<Vec<Fault>>);

impl Faults {
    pub(crate) fn new(faults: Vec<Fault>) -> Self {
        Self(Mutex::new(faults))
    }

    pub(crate) fn add(&self, fault: Fault) {
        self.0.lock().push(fault);
    }

    pub(crate) fn clear(&self) {
        self.0.lock().clear();
    }

    /// Counts one call, and returns the fault that it meets.
    pub(crate) fn meet(&self, call: &str) -> Option<Fault> {
        let mut met = None;
        for fault in self.0.lock().iter_mut().filter(|fault| fault.call == call) {
            if fault.after > 0 {
                fault.after -= 1;
            } else if met.is_none() && fault.times != Some(0) {
                fault.times = fault.times.map(|times| times - 1);
                met = Some(fault.clone());
            }
        }
        met
    }
}
