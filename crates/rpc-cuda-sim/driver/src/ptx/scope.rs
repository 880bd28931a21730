//! Gives a slot to each name and constant of one kernel.

use std::collections::HashMap;

use rpc_cuda_sim_control::POISON;

use super::Parsed;
use super::arithmetic::Type;
use super::program::{SPECIAL_REGISTERS, Slot};
use super::tokens::integer;

#[derive(Default)]
pub(super) struct Scope {
    slots: Vec<u64>,
    /// Each name's slot, and whether instructions may write it.
    names: HashMap<String, (Slot, bool)>,
    /// Each label's slot, and whether it has been placed.
    labels: HashMap<String, (Slot, bool)>,
}

impl Scope {
    pub(super) fn new() -> Self {
        let mut scope = Self::default();
        for register in SPECIAL_REGISTERS {
            for axis in ["x", "y", "z"] {
                scope.declare_constant(&format!("{register}.{axis}"), 0);
            }
        }
        scope
    }

    fn add(&mut self, value: u64) -> Slot {
        self.slots.push(value);
        self.slots.len() - 1
    }

    pub(super) fn declare_constant(&mut self, name: &str, value: u64) {
        let slot = self.add(value);
        self.names.insert(name.to_owned(), (slot, false));
    }

    pub(super) fn declare_register(&mut self, name: &str) {
        let slot = self.add(u64::from_ne_bytes([POISON; 8]));
        self.names.insert(name.to_owned(), (slot, true));
    }

    pub(super) fn register(&self, name: &str) -> Parsed<Slot> {
        match self.names.get(name) {
            Some(&(slot, true)) => Ok(slot),
            _ => Err(format!("`{name}` is not a declared register")),
        }
    }

    /// The slot of a name, or of a literal of type `ty`.
    pub(super) fn value(&mut self, word: &str, ty: Type) -> Parsed<Slot> {
        let (negative, digits) = word.strip_prefix('-').map_or((false, word), |d| (true, d));
        if !digits.starts_with(|c: char| c.is_ascii_digit()) {
            let unknown = || format!("`{word}` is not declared, or not simulated");
            return Ok(self.names.get(word).ok_or_else(unknown)?.0);
        }
        let bits = |hex| integer(&format!("0x{hex}"));
        let value = match digits.split_at_checked(2) {
            Some(("0f" | "0F" | "0d" | "0D", hex)) if !negative => bits(hex)?,
            _ if ty.is_float() => {
                let number = word.parse().ok().filter(|_| word.contains('.'));
                ty.bits_of(
                    number.ok_or_else(|| format!("`{word}` is not a floating-point literal"))?,
                )
            }
            _ if negative => integer(digits)?.wrapping_neg(),
            _ => integer(digits)?,
        };
        Ok(self.add(value))
    }

    /// The slot that will hold a label's position.
    pub(super) fn label(&mut self, name: &str) -> Slot {
        if !self.labels.contains_key(name) {
            let slot = self.add(0);
            self.labels.insert(name.to_owned(), (slot, false));
        }
        self.labels[name].0
    }

    pub(super) fn place_label(&mut self, name: &str, position: usize) -> Parsed<()> {
        let slot = self.label(name);
        self.slots[slot] = position as u64;
        match self.labels.insert(name.to_owned(), (slot, true)) {
            Some((_, true)) => Err(format!("the label `{name}` appears twice")),
            _ => Ok(()),
        }
    }

    pub(super) fn finish(self) -> Parsed<Vec<u64>> {
        match self.labels.iter().find(|(_, (_, placed))| !placed) {
            Some((name, _)) => Err(format!("the label `{name}` is missing")),
            None => Ok(self.slots),
        }
    }
}
