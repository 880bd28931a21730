//! Reads environment variables as people type them, for this crate's settings and a plug-in's own.

use std::ffi::OsString;

/// A variable that is blank counts as unset. An error is the rest of a sentence that begins with its name.
pub fn read<T>(
    value: Option<OsString>,
    parser: fn(&str) -> Result<T, String>,
) -> Result<Option<T>, String> {
    let value = value.unwrap_or_default();
    let text = value.to_string_lossy();
    match text.trim() {
        "" => Ok(None),
        text => parser(text)
            .map(Some)
            .map_err(|cause| format!("cannot be {text:?}: {cause}")),
    }
}

/// A switch: `true`, `on`, `yes` or `1`, or their opposites.
pub fn truth(text: &str) -> Result<bool, String> {
    match &*text.to_lowercase() {
        "true" | "on" | "yes" | "1" => Ok(true),
        "false" | "off" | "no" | "0" => Ok(false),
        _ => Err("expected true or false".to_owned()),
    }
}

/// A number of bytes, with or without a unit.
pub fn size(text: &str) -> Result<usize, String> {
    match text.parse::<bytesize::ByteSize>() {
        Ok(size) => Ok(usize::try_from(size.as_u64()).unwrap_or(usize::MAX)),
        Err(_) => Err("expected a size such as 4096, 64MiB or 2GiB".to_owned()),
    }
}
