//! The settings of this crate, each declared once with its variable, parser and default.

use std::ffi::OsString;
use std::sync::LazyLock;

use rpc_core::device::DeviceError;
use rpc_core::device::variable::{read, size, truth};

use crate::Result;

pub(crate) const IPC: Setting<bool> = Setting {
    variable: "TENSOR_RPC_CUDA_IPC",
    parse: truth,
    default: true,
};

pub(crate) const ARENA_SIZE: Setting<usize> = Setting {
    variable: "TENSOR_RPC_CUDA_ARENA_SIZE",
    parse: size,
    default: 16 << 30,
};

pub(crate) struct Setting<T> {
    pub(crate) variable: &'static str,
    /// The error says what was expected.
    parse: fn(&str) -> Result<T, String>,
    default: T,
}

/// The settings in force, for the whole process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Settings {
    pub(crate) ipc: bool,
    pub(crate) arena_size: usize,
}

impl Settings {
    pub(crate) fn get() -> Result<Self> {
        static READ: LazyLock<Result<Settings>> =
            LazyLock::new(|| Settings::read(std::env::var_os));
        READ.clone()
    }

    fn read(variable: impl Fn(&'static str) -> Option<OsString>) -> Result<Self> {
        Ok(Self {
            ipc: IPC.read(&variable)?,
            arena_size: ARENA_SIZE.read(&variable)?,
        })
    }
}

impl<T> Setting<T> {
    fn read(self, variable: impl Fn(&'static str) -> Option<OsString>) -> Result<T> {
        match read(variable(self.variable), self.parse) {
            Ok(value) => Ok(value.unwrap_or(self.default)),
            Err(problem) => Err(DeviceError::Failed(format!("{} {problem}", self.variable))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(ipc: &str, size: &str) -> Result<(bool, usize)> {
        let value = |name| Some(if name == IPC.variable { ipc } else { size }.into());
        Settings::read(value).map(|settings| (settings.ipc, settings.arena_size))
    }

    #[test]
    fn variables_are_read_as_people_type_them() {
        assert_eq!(read(" Off\n", " 64 mib "), Ok((false, 64 << 20)));
        assert_eq!(read("TRUE", "4096"), Ok((true, 4096)));
        assert_eq!(read(" ", ""), Ok((true, ARENA_SIZE.default)));
    }

    #[test]
    fn a_bad_value_names_its_variable() {
        let problem = |ipc, size| read(ipc, size).unwrap_err().to_string();
        assert!(problem("maybe", "").starts_with(IPC.variable));
        assert!(problem("", "-1").starts_with(ARENA_SIZE.variable));
    }

    #[test]
    fn the_manual_lists_every_setting() {
        let manual = include_str!("../../../docs/settings.md");
        assert!(manual.contains(IPC.variable) && manual.contains(ARENA_SIZE.variable));
    }
}
