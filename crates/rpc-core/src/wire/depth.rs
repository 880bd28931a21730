//! Bounds how deep a payload nests, before a recursive decoder sees it.
//!
//! rmp-serde's own limit does not count enum variants, so a long enough chain of them would overflow
//! the stack and end the process.

use rmp::Marker;
use smallvec::SmallVec;

const MAX_DEPTH: usize = 128;

#[inline]
pub(super) fn check(payload: &[u8]) -> Result<(), String> {
    // Each level takes at least a byte.
    if payload.len() > MAX_DEPTH && too_deep(payload) == Some(true) {
        return Err(format!("the value nests more than {MAX_DEPTH} deep"));
    }
    Ok(())
}

/// `None` if the payload is cut short first, which the decoder then reports.
fn too_deep(mut rest: &[u8]) -> Option<bool> {
    // How many values are still to come at the current level, and at each one around it.
    let (mut left, mut around) = (1, SmallVec::<usize, 16>::new());
    loop {
        while left == 0 {
            let Some(outer) = around.pop() else {
                return Some(false);
            };
            left = outer;
        }
        left -= 1;
        let marker = Marker::from_u8(*rest.split_off_first()?);
        let mut length = |width: usize| {
            Some(
                rest.split_off(..width)?
                    .iter()
                    .fold(0, |len, &byte| len << 8 | usize::from(byte)),
            )
        };
        let (bytes, values) = match marker {
            Marker::FixPos(_) | Marker::FixNeg(_) => (0, 0),
            Marker::Null | Marker::True | Marker::False | Marker::Reserved => (0, 0),
            Marker::U8 | Marker::I8 => (1, 0),
            Marker::U16 | Marker::I16 | Marker::FixExt1 => (2, 0),
            Marker::U32 | Marker::I32 | Marker::F32 => (4, 0),
            Marker::U64 | Marker::I64 | Marker::F64 => (8, 0),
            Marker::FixExt2 => (3, 0),
            Marker::FixExt4 => (5, 0),
            Marker::FixExt8 => (9, 0),
            Marker::FixExt16 => (17, 0),
            Marker::FixStr(len) => (len.into(), 0),
            Marker::Str8 | Marker::Bin8 => (length(1)?, 0),
            Marker::Str16 | Marker::Bin16 => (length(2)?, 0),
            Marker::Str32 | Marker::Bin32 => (length(4)?, 0),
            Marker::Ext8 => (length(1)? + 1, 0),
            Marker::Ext16 => (length(2)? + 1, 0),
            Marker::Ext32 => (length(4)? + 1, 0),
            Marker::FixArray(len) => (0, len.into()),
            Marker::Array16 => (0, length(2)?),
            Marker::Array32 => (0, length(4)?),
            Marker::FixMap(len) => (0, 2 * usize::from(len)),
            Marker::Map16 => (0, 2 * length(2)?),
            Marker::Map32 => (0, 2 * length(4)?),
        };
        rest = rest.get(bytes..)?;
        if values > 0 {
            if around.len() == MAX_DEPTH {
                return Some(true);
            }
            around.push(std::mem::replace(&mut left, values));
        }
    }
}
