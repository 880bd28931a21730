//! Errors that a test makes the driver return.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Makes an entry point fail. As text: `CALL:CODE:AFTER:TIMES`, where `TIMES` may be `permanent`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    /// The exact name of the entry point, such as `cuMemAlloc_v2`.
    pub call: String,
    /// The `CUresult` to return.
    pub code: u32,
    /// How many calls succeed first.
    pub after: u64,
    /// How many calls then fail. With `None` the error is permanent for the process: queued work is
    /// dropped, and every call that needs a context returns it.
    pub times: Option<u64>,
}

impl Fault {
    /// Fails the next call.
    pub fn once(call: &str, code: u32) -> Self {
        Self {
            call: call.to_owned(),
            code,
            after: 0,
            times: Some(1),
        }
    }

    /// Fails every call of this one entry point.
    pub fn always(call: &str, code: u32) -> Self {
        let times = Some(u64::MAX);
        Self {
            times,
            ..Self::once(call, code)
        }
    }

    /// Breaks the process's devices at the next call.
    pub fn permanent(call: &str, code: u32) -> Self {
        Self {
            times: None,
            ..Self::once(call, code)
        }
    }

    /// Lets `calls` calls succeed first.
    pub fn after(self, calls: u64) -> Self {
        Self {
            after: calls,
            ..self
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}:", self.call, self.code, self.after)?;
        match self.times {
            Some(times) => write!(f, "{times}"),
            None => f.write_str("permanent"),
        }
    }
}

impl FromStr for Fault {
    type Err = Box<dyn std::error::Error>;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let [call, code, after, times] = text.split(':').collect::<Vec<_>>()[..] else {
            return Err("expected CALL:CODE:AFTER:TIMES".into());
        };
        Ok(Self {
            call: call.to_owned(),
            code: code.parse()?,
            after: after.parse()?,
            times: (times != "permanent").then(|| times.parse()).transpose()?,
        })
    }
}
