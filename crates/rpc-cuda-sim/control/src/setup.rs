//! The simulated machine, and the environment variables that describe it.

use std::env;
use std::error::Error;

use crate::Fault;

type Parsed<T> = Result<T, Box<dyn Error>>;

/// Declares each setting once: its field, type, variable and default.
macro_rules! setup {
    ($($(#[$doc:meta])* $field:ident: $type:ty = $default:expr, $variable:literal;)*) => {
        /// What the stand-in simulates for one process. In variables, lists are comma-separated
        /// and switches are `true` or `false`.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct Setup {
            $($(#[$doc])* #[doc = concat!("\n\nVariable: `", $variable, "`.")] pub $field: $type,)*
        }

        impl Default for Setup {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }

        impl Setup {
            /// Reads this process's variables. One that is not set keeps its default.
            pub fn from_env() -> Result<Self, String> {
                Self::from_variables(|name| env::var(name).ok())
            }

            fn from_variables(get: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
                let mut setup = Self::default();
                $(if let Some(text) = get($variable) {
                    setup.$field = Text::parse(&text)
                        .map_err(|error| format!("{}={text}: {error}", $variable))?;
                })*
                Ok(setup)
            }

            /// Every variable, with the value that it needs for this set-up.
            pub fn variables(&self) -> Vec<(&'static str, String)> {
                let mut setup = self.clone();
                // A list of all devices also overrides what the parent process was given.
                setup.visible.get_or_insert_with(|| (0..self.devices).collect());
                vec![$(($variable, setup.$field.show()),)*]
            }
        }
    };
}

setup! {
    /// How many GPUs the host has; 1 by default. A GPU's UUID depends only on its index here.
    devices: usize = 1, "RPC_CUDA_SIM_DEVICES";
    /// The GPUs that the process sees, in the order of its ordinals; all by default.
    visible: Option<Vec<usize>> = None, "CUDA_VISIBLE_DEVICES";
    /// Which GPUs can reach each other's memory; all by default.
    peers: Peers = Peers::All, "RPC_CUDA_SIM_PEERS";
    /// The bytes that one process can allocate on each GPU; 16 GiB by default. They are sparse.
    memory: u64 = 16 << 30, "RPC_CUDA_SIM_MEMORY";
    /// Whether exporting and opening IPC handles fails, as in some sandboxes.
    refuse_ipc: bool = false, "RPC_CUDA_SIM_REFUSE_IPC";
    /// What `cuDriverGetVersion` reports; 13000 by default.
    version: i32 = 13000, "RPC_CUDA_SIM_VERSION";
    /// Runs work as soon as it can run, not as late. This shows writes that reach another process
    /// too early, where the default shows those that reach it too late.
    eager: bool = false, "RPC_CUDA_SIM_EAGER";
    /// Errors to return.
    faults: Vec<Fault> = Vec::new(), "RPC_CUDA_SIM_FAULTS";
    /// Entry points that the library lacks. `Sim::env` makes a copy of it without them, so the
    /// variable alone has no effect.
    missing_symbols: Vec<String> = Vec::new(), "RPC_CUDA_SIM_MISSING_SYMBOLS";
    /// Whether to log where `cuStreamWaitEvent`, `cuEventRecord`, `cuEventSynchronize` and
    /// `cuStreamSynchronize` are called from. This needs line tables.
    log_sites: bool = false, "RPC_CUDA_SIM_LOG_SITES";
    /// A call's site is the innermost frame whose path contains one of these;
    /// `crates/rpc-cuda/src` by default.
    site_roots: Vec<String> = vec!["crates/rpc-cuda/src".to_owned()], "RPC_CUDA_SIM_SITE_ROOTS";
    /// Frames whose path contains one of these are thin wrappers, and never a site.
    site_wrappers: Vec<String> = Vec::new(), "RPC_CUDA_SIM_SITE_WRAPPERS";
    /// Calls that succeed and do nothing.
    skip: Vec<Skip> = Vec::new(), "RPC_CUDA_SIM_SKIP";
}

/// The peer-access matrix. As text: `all`, `none`, or pairs such as `0-1,2-3`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Peers {
    /// Every GPU reaches every other.
    All,
    /// None does.
    None,
    /// These reach each other, both ways. They are the host's indices, not a process's ordinals.
    Pairs(Vec<(usize, usize)>),
}

impl Peers {
    /// Whether two different GPUs reach each other.
    pub fn connects(&self, a: usize, b: usize) -> bool {
        match self {
            Self::All => a != b,
            Self::None => false,
            Self::Pairs(pairs) => pairs.contains(&(a, b)) || pairs.contains(&(b, a)),
        }
    }
}

/// The calls of one entry point from one site. As text: `CALL@FILE:LINE`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Skip {
    /// One of the entry points that [`Setup::log_sites`] names.
    pub call: String,
    /// `file:line`, as it is logged.
    pub site: String,
}

impl Skip {
    /// The stream waits made at `site`.
    pub fn wait(site: &str) -> Self {
        Self {
            call: "cuStreamWaitEvent".to_owned(),
            site: site.to_owned(),
        }
    }
}

/// A value's form in a variable.
trait Text: Sized {
    fn parse(text: &str) -> Parsed<Self>;
    fn show(&self) -> String;
}

macro_rules! text_as_displayed {
    ($($type:ty),*) => {$(
        impl Text for $type {
            fn parse(text: &str) -> Parsed<Self> {
                text.parse::<Self>().map_err(Into::into)
            }

            fn show(&self) -> String {
                self.to_string()
            }
        }
    )*};
}

text_as_displayed!(bool, i32, u64, usize, String, Fault);

impl<T: Text> Text for Vec<T> {
    fn parse(text: &str) -> Parsed<Self> {
        text.split_terminator(',').map(T::parse).collect()
    }

    fn show(&self) -> String {
        self.iter().map(T::show).collect::<Vec<_>>().join(",")
    }
}

/// As in CUDA, a list of visible devices ends at the first entry that is not an index.
impl Text for Option<Vec<usize>> {
    fn parse(text: &str) -> Parsed<Self> {
        let indices = text.split(',').map_while(|entry| entry.trim().parse().ok());
        Ok(Some(indices.collect()))
    }

    fn show(&self) -> String {
        self.as_ref().map(Text::show).unwrap_or_default()
    }
}

impl Text for (usize, usize) {
    fn parse(text: &str) -> Parsed<Self> {
        let (a, b) = text.split_once('-').ok_or("expected a pair such as 0-1")?;
        Ok((a.parse()?, b.parse()?))
    }

    fn show(&self) -> String {
        format!("{}-{}", self.0, self.1)
    }
}

impl Text for Peers {
    fn parse(text: &str) -> Parsed<Self> {
        Ok(match text {
            "all" => Self::All,
            "none" => Self::None,
            pairs => Self::Pairs(Text::parse(pairs)?),
        })
    }

    fn show(&self) -> String {
        match self {
            Self::All => "all".to_owned(),
            Self::None => "none".to_owned(),
            Self::Pairs(pairs) => pairs.show(),
        }
    }
}

impl Text for Skip {
    fn parse(text: &str) -> Parsed<Self> {
        let (call, site) = text.split_once('@').ok_or("expected CALL@FILE:LINE")?;
        Ok(Self {
            call: call.to_owned(),
            site: site.to_owned(),
        })
    }

    fn show(&self) -> String {
        format!("{}@{}", self.call, self.site)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn a_setup_survives_its_variables() {
        let setup = Setup {
            devices: 4,
            visible: Some(vec![3, 1]),
            peers: Peers::Pairs(vec![(0, 1), (2, 3)]),
            faults: vec![Fault::always("a", 2).after(3), Fault::permanent("b", 700)],
            skip: vec![Skip::wait("src/a.rs:7")],
            ..Setup::default()
        };
        let variables: HashMap<_, _> = setup.variables().into_iter().collect();
        let read = Setup::from_variables(|name| variables.get(name).cloned());
        assert_eq!(read, Ok(setup));
    }

    #[test]
    fn a_bad_value_names_its_variable() {
        let read = Setup::from_variables(|name| name.ends_with("PEERS").then(|| "some".into()));
        assert!(read.unwrap_err().starts_with("RPC_CUDA_SIM_PEERS=some: "));
    }
}
