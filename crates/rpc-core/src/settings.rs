//! Every setting, declared once with its builder method, variable, parser and default.

mod launcher;
pub mod variable;

use std::ffi::OsString;
use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::num::{IntErrorKind, ParseIntError};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use tracing::level_filters::LevelFilter;

use self::variable::{read, size, truth};
use crate::error::JoinError;
use crate::id::{Address, DeviceList, DeviceMaps, Transport, Transports};

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

/// Hands the table of settings to a macro, as rows of
/// `method(argument): Type = default, "VARIABLE", parser, check;`.
macro_rules! with_settings {
    ($user:ident) => {
        $user! {
            /// This worker's id, below the group's size. With `env://` and `tcp://`, rank 0 hosts the
            /// store. Default: Open MPI's or Slurm's rank, or else an assigned id.
            rank(u32): Option<u32> = None, "RANK", whole::<u32>, any;
            /// How many workers the group has. With none the group is elastic: workers come and go.
            world_size(u32): Option<u32> = None, "WORLD_SIZE", whole::<u32>, any;
            /// Makes the group elastic even where a launcher or `WORLD_SIZE` gives a size.
            elastic(bool): bool = false, "TENSOR_RPC_ELASTIC", truth, any;
            /// The group's name. Groups of different names can use one store at the same time.
            group(impl Into<String>): String = String::new(), "TENSOR_RPC_GROUP", parse::<String>, short;
            /// The host of rank 0, for `env://`.
            master_addr(impl Into<String>): String = String::new(), "MASTER_ADDR", parse::<String>, any;
            /// The store's port on that host, for `env://`.
            master_port(u16): Option<u16> = None, "MASTER_PORT", whole::<u16>, any;
            /// Whether a launcher such as torchrun hosts the store of `env://`, in rank 0's place.
            launcher_hosts_store(bool): bool = false, "TORCHELASTIC_USE_AGENT_STORE", truth, any;
            /// Where the workers meet. Default: `env://`.
            store_url(rpc_store::StoreUrl): rpc_store::StoreUrl = rpc_store::StoreUrl::Env,
                "TENSOR_RPC_STORE", parse::<rpc_store::StoreUrl>, any;
            /// Which links may be used. Calls to oneself always stay in the process. Default:
            /// all but gRPC. A [`Self::carrier`] is used whatever this says.
            transports(impl Into<crate::Transports>): Transports = Transport::DEFAULT.into(),
                "TENSOR_RPC_TRANSPORTS", parse::<Transports>, some_transport;
            /// Where to listen for TCP and gRPC links; port 0 takes any free one. Default: the address
            /// that reached the store, or loopback if the store was passed as a value.
            bind(std::net::SocketAddr): Option<SocketAddr> = None, "TENSOR_RPC_BIND", address, any;
            /// The host and port that peers dial, if they are not the bound ones.
            advertise(impl Into<crate::Address>): Address = Address::default(),
                "TENSOR_RPC_ADVERTISE", parse::<Address>, any;
            /// Which links and store connections are encrypted. Default: all that leave the host.
            encryption(crate::Encryption): rpc_store::Encryption = rpc_store::Encryption::Auto,
                "TENSOR_RPC_ENCRYPTION", parse::<rpc_store::Encryption>, any;
            /// All device maps at once, in place of any given before. See [`Self::device_map`].
            device_maps(crate::device::DeviceMaps): DeviceMaps = DeviceMaps::default(),
                "TENSOR_RPC_DEVICE_MAPS", parse::<DeviceMaps>, any;
            /// The devices on which handlers get a stream, and tensors may arrive. Default: the sources of
            /// this worker's device maps, and the targets of those for it.
            devices(impl Into<crate::device::DeviceList>): DeviceList = DeviceList::default(),
                "TENSOR_RPC_DEVICES", parse::<DeviceList>, any;
            /// How long a call may take, unless it sets or inherits a deadline. Default: 60 s.
            call_timeout(std::time::Duration): Duration = Duration::from_secs(60),
                "TENSOR_RPC_CALL_TIMEOUT", duration, above_zero;
            /// How long to wait for the store and the other workers. Default: 300 s.
            join_timeout(std::time::Duration): Duration = Duration::from_secs(300),
                "TENSOR_RPC_JOIN_TIMEOUT", duration, above_zero;
            /// Within how long a silent peer is declared dead. Default: 15 s.
            heartbeat_timeout(std::time::Duration): Duration = Duration::from_secs(15),
                "TENSOR_RPC_HEARTBEAT_TIMEOUT", duration, above_zero;
            /// Bytes of unanswered calls to one peer, for each nesting depth and class of size. It
            /// also bounds the replies that wait to be sent to one peer. Default: 256 MiB.
            call_window(usize): usize = 256 * MIB, "TENSOR_RPC_CALL_WINDOW", size, above_zero;
            /// Bytes of calls that may queue for such a window, before more fail as `Overloaded`.
            /// Default: 2 GiB.
            call_queue(usize): usize = 2 * GIB, "TENSOR_RPC_CALL_QUEUE", size, any;
            /// The largest arguments or result of one call, in bytes. Default: 64 GiB.
            max_message_size(usize): usize = 64 * GIB, "TENSOR_RPC_MAX_MESSAGE_SIZE", size, above_zero;
            /// Address space shared with each peer on this host, for each direction. It takes memory
            /// only where it is used. Tensors that find no room travel by socket. Default: 16 GiB.
            shared_memory_size(usize): usize = 16 * GIB, "TENSOR_RPC_SHARED_MEMORY_SIZE", size, any;
            /// How many plain functions run at once. Default: 64.
            handler_threads(usize): usize = 64, "TENSOR_RPC_HANDLER_THREADS", whole::<usize>, above_zero;
            /// How many plain functions may be running or waiting for a nested call, before more
            /// fail as `Overloaded`. Default: 1024.
            max_threads(usize): usize = 1024, "TENSOR_RPC_MAX_THREADS", whole::<usize>, above_zero;
            /// How many connections carry large tensors to one peer. Default: 2.
            bulk_lanes(usize): usize = 2, "TENSOR_RPC_BULK_LANES", whole::<usize>, above_zero;
            /// A folder in which every call is recorded, for `tensor-rpc trace`. Default: none.
            trace(impl Into<std::path::PathBuf>): PathBuf = PathBuf::new(),
                "TENSOR_RPC_TRACE", parse::<PathBuf>, any;
            /// Whether to give metrics to the `metrics` crate's recorder. Install that before joining.
            metrics(bool): bool = false, "TENSOR_RPC_METRICS", truth, any;
        }
    };
}
pub(crate) use with_settings;

macro_rules! declare {
    ($($(#[$doc:meta])* $name:ident($argument:ty): $type:ty = $default:expr,
       $variable:literal, $parser:expr, $check:expr;)*) => {
        /// The settings in force.
        #[derive(Clone, Debug)]
        pub(crate) struct Settings {
            $(pub(crate) $name: $type,)*
        }

        /// What the builder was told, which wins over the environment.
        #[derive(Clone, Debug, Default)]
        pub(crate) struct Overrides {
            $(pub(crate) $name: Option<$type>,)*
        }

        impl Overrides {
            fn or_variables(
                self,
                variable: impl Fn(&'static str) -> Option<OsString>,
            ) -> Result<Settings, JoinError> {
                Ok(Settings {$(
                    $name: {
                        let bad = |problem| JoinError::Setting { name: $variable, problem };
                        let value: $type = match self.$name {
                            Some(value) => value,
                            None => read(variable($variable), $parser)
                                .map_err(bad)?
                                .map_or_else(|| $default, Into::into),
                        };
                        $check(&value).map_err(|problem| bad(problem.to_owned()))?;
                        value
                    },
                )*})
            }
        }

        /// Each setting's method and variable.
        pub(crate) const VARIABLES: &[(&str, &str)] = &[$((stringify!($name), $variable)),*];
    };
}
with_settings!(declare);

impl Overrides {
    pub(crate) fn resolve(
        self,
        variable: impl Fn(&'static str) -> Option<OsString>,
    ) -> Result<Settings, JoinError> {
        let mut settings = self.clone().or_variables(&variable)?;
        launcher::complete(&mut settings, &self, variable)?;
        Ok(settings)
    }
}

impl Settings {
    pub(crate) fn trace_folder(&self) -> Option<&Path> {
        Some(&*self.trace).filter(|folder| !folder.as_os_str().is_empty())
    }
}

/// It holds for the whole process, and so has no builder method.
pub(crate) fn log_level(
    variable: impl Fn(&'static str) -> Option<OsString>,
) -> Result<Option<LevelFilter>, JoinError> {
    let name = "TENSOR_RPC_LOG";
    let level = |text: &str| {
        // Python's name for it.
        let level = text.to_lowercase().replace("warning", "warn").parse();
        level.map_err(|_| "expected off, error, warn, info, debug or trace".to_owned())
    };
    read(variable(name), level).map_err(|problem| JoinError::Setting { name, problem })
}

fn parse<T: FromStr<Err: Display>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|cause: T::Err| cause.to_string())
}

fn whole<T: FromStr<Err = ParseIntError>>(text: &str) -> Result<T, String> {
    text.parse()
        .map_err(|cause: ParseIntError| match cause.kind() {
            IntErrorKind::PosOverflow => "it is too large".to_owned(),
            _ => "expected a whole number, zero or above".to_owned(),
        })
}

fn address(text: &str) -> Result<SocketAddr, String> {
    (text.parse().ok())
        .or_else(|| Some(SocketAddr::new(text.parse::<IpAddr>().ok()?, 0)))
        .ok_or_else(|| "expected an IP address, with or without a port".to_owned())
}

/// A time as people write one: `30` for seconds, `500ms` or `2min`.
pub fn duration(text: &str) -> Result<Duration, String> {
    match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text.to_lowercase()).ok(),
    }
    .ok_or_else(|| "expected a time such as 30, 500ms or 2min".to_owned())
}

fn any<T>(_: &T) -> Result<(), &'static str> {
    Ok(())
}

fn above_zero<T: Default + PartialEq>(value: &T) -> Result<(), &'static str> {
    (*value != T::default())
        .then_some(())
        .ok_or("must be above zero")
}

fn short(name: &str) -> Result<(), &'static str> {
    (name.len() <= 255)
        .then_some(())
        .ok_or("may have 255 bytes at most")
}

fn some_transport(transports: &Transports) -> Result<(), &'static str> {
    (!transports.is_empty())
        .then_some(())
        .ok_or("must name at least one of local, shm, tcp and grpc")
}

#[cfg(test)]
mod tests {
    use super::*;

    pub(super) fn resolve(
        overrides: Overrides,
        variables: &[(&str, &str)],
    ) -> Result<Settings, JoinError> {
        overrides.resolve(|name| Some(variables.iter().find(|pair| pair.0 == name)?.1.into()))
    }

    #[test]
    fn variables_are_read_as_people_type_them() {
        let variables = [
            ("RANK", " 3\n"),
            ("MASTER_ADDR", ""),
            ("TENSOR_RPC_TRANSPORTS", "SHM, Tcp,"),
            ("TENSOR_RPC_BIND", "::1"),
            ("TENSOR_RPC_CALL_TIMEOUT", "1.5"),
            ("TENSOR_RPC_JOIN_TIMEOUT", "500 MS"),
            ("TENSOR_RPC_CALL_WINDOW", "64 mib"),
        ];
        let settings = resolve(Overrides::default(), &variables).unwrap();
        assert_eq!(settings.rank, Some(3));
        assert_eq!(settings.master_addr, "");
        assert_eq!(
            settings.transports,
            [Transport::SharedMemory, Transport::Tcp].into()
        );
        assert_eq!(settings.bind, Some("[::1]:0".parse().unwrap()));
        assert_eq!(settings.call_timeout, Duration::from_millis(1500));
        assert_eq!(settings.join_timeout, Duration::from_millis(500));
        assert_eq!(settings.call_window, 64 * MIB);
    }

    #[test]
    fn a_builder_method_wins_even_over_a_malformed_variable() {
        let overrides = Overrides {
            rank: Some(Some(1)),
            ..Overrides::default()
        };
        assert_eq!(resolve(overrides, &[("RANK", "x")]).unwrap().rank, Some(1));
    }

    #[test]
    fn a_bad_value_names_its_variable() {
        for pair in [
            ("RANK", "-1"),
            ("MASTER_PORT", "70000"),
            ("TENSOR_RPC_TRANSPORTS", "udp"),
            ("TENSOR_RPC_TRANSPORTS", ","),
            ("TENSOR_RPC_ENCRYPTION", "maybe"),
            ("TENSOR_RPC_CALL_TIMEOUT", "-2"),
            ("TENSOR_RPC_CALL_WINDOW", "lots"),
            ("TENSOR_RPC_BULK_LANES", "0"),
        ] {
            let error = resolve(Overrides::default(), &[pair]).unwrap_err();
            assert!(error.to_string().starts_with(pair.0), "{error}");
        }
    }

    #[test]
    fn the_log_level_is_read_as_people_type_it() {
        let level = |text: &str| log_level(|_| Some(text.into()));
        assert_eq!(level(" Debug\n").unwrap(), Some(LevelFilter::DEBUG));
        assert_eq!(level("WARNING").unwrap(), Some(LevelFilter::WARN));
        assert_eq!(level("").unwrap(), None);
        let error = level("verbose").unwrap_err().to_string();
        assert!(
            error.starts_with("TENSOR_RPC_LOG") && error.contains("debug"),
            "{error}"
        );
    }

    #[test]
    fn the_manual_lists_every_setting() {
        let manual = include_str!("../../../docs/settings.md");
        for (method, variable) in VARIABLES {
            assert!(
                manual.contains(&format!("| `{method}` | `{variable}` |")),
                "{method}"
            );
        }
    }
}
