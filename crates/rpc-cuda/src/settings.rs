//! The settings of this crate, each declared once with its variable, parser and default.

use std::ffi::OsString;
use std::sync::LazyLock;

use rpc_core::device::DeviceError;

use crate::Result;

pub(crate) const IPC: Setting<bool> = Setting {
    variable: "TENSOR_RPC_CUDA_IPC",
    parse: switch,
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
    parse: fn(&str) -> Result<T, &'static str>,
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
    /// A variable that is blank counts as unset.
    fn read(self, variable: impl Fn(&'static str) -> Option<OsString>) -> Result<T> {
        let value = variable(self.variable).unwrap_or_default();
        match value.to_string_lossy().trim() {
            "" => Ok(self.default),
            text => (self.parse)(text).map_err(|expected| {
                let name = self.variable;
                DeviceError::Failed(format!("{name} cannot be {text:?}: expected {expected}"))
            }),
        }
    }
}

fn switch(text: &str) -> Result<bool, &'static str> {
    match &*text.to_lowercase() {
        "on" | "true" | "yes" | "1" => Ok(true),
        "off" | "false" | "no" | "0" => Ok(false),
        _ => Err("on or off"),
    }
}

fn size(text: &str) -> Result<usize, &'static str> {
    match text.parse::<bytesize::ByteSize>() {
        Ok(size) => Ok(usize::try_from(size.as_u64()).unwrap_or(usize::MAX)),
        Err(_) => Err("a size such as 64MiB or 2GiB"),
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
