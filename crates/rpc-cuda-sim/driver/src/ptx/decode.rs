//! Turns one instruction's mnemonic and operands into an operation.

use std::slice;

use super::Parsed;
use super::arithmetic::{Comparison, Function, Type};
use super::program::{Memory, Operation};
use super::scope::Scope;

pub(super) enum Operand {
    Word(String),
    Vector(Vec<String>),
    /// A base and an offset.
    Address(String, u64),
}

pub(super) fn decode(mnemonic: &str, operands: &[Operand], scope: &mut Scope) -> Parsed<Operation> {
    use Operand::{Address, Word};
    let unknown = || format!("the stand-in does not simulate this form of `{mnemonic}`");
    let parts: Vec<&str> = mnemonic.split('.').collect();
    Ok(match (&parts[..], operands) {
        (["ret" | "exit"] | ["ret", "uni"], []) => Operation::Exit,
        (["trap"], []) => Operation::Trap,
        (["membar", _] | ["fence", "sc" | "acq_rel", _], []) => Operation::Fence,
        (["nanosleep", "u32"], [Word(time)]) => {
            scope.value(time, Type::U64)?;
            Operation::Sleep
        }
        (["bra"] | ["bra", "uni"], [Word(label)]) => Operation::Branch(scope.label(label)),
        (["mov", "u64" | "b64"], [Word(to), Word(from)]) if from == "%globaltimer" => {
            Operation::ReadTimer(scope.register(to)?)
        }
        ([verb @ "ld", modifiers @ .., ty], [values, Address(base, offset)])
        | ([verb @ "st", modifiers @ .., ty], [Address(base, offset), values]) => {
            let ty = Type::named(ty).ok_or_else(unknown)?;
            let words = elements(values, modifiers).ok_or_else(unknown)?;
            let values = words.iter().map(|word| match *verb {
                "ld" => scope.register(word),
                _ => scope.value(word, ty),
            });
            let memory = Memory {
                ty,
                values: values.collect::<Parsed<_>>()?,
                base: scope.value(base, Type::U64)?,
                offset: *offset,
                volatile: modifiers.contains(&"volatile"),
            };
            match (*verb, modifiers.contains(&"param")) {
                ("ld", true) => Operation::LoadParameter(memory),
                ("ld", false) => Operation::Load(memory),
                (_, false) => Operation::Store(memory),
                (_, true) => return Err(unknown()),
            }
        }
        ([name @ .., ty], [Word(to), sources @ ..]) => {
            let ty = Type::named(ty).ok_or_else(unknown)?;
            let (function, arity) = function(name, ty).ok_or_else(unknown)?;
            if sources.len() != arity {
                return Err(format!("`{mnemonic}` takes {} operands", arity + 1));
            }
            let mut from = [0; 3];
            for (slot, source) in from.iter_mut().zip(sources) {
                let Word(word) = source else {
                    return Err(unknown());
                };
                *slot = scope.value(word, ty)?;
            }
            Operation::Compute {
                function,
                ty,
                to: scope.register(to)?,
                from,
            }
        }
        _ => return Err(unknown()),
    })
}

/// The values of a load or a store, if its modifiers are known and agree with them.
fn elements<'a>(values: &'a Operand, modifiers: &[&str]) -> Option<&'a [String]> {
    let mut count = 1;
    for modifier in modifiers {
        match *modifier {
            "v2" => count = 2,
            "v4" => count = 4,
            "global" | "param" | "volatile" => {}
            // Cache hints do not change what is read or written.
            "nc" | "ca" | "cg" | "cs" | "wb" | "wt" => {}
            _ => return None,
        }
    }
    let words = match values {
        Operand::Word(word) => slice::from_ref(word),
        Operand::Vector(words) => words,
        Operand::Address(..) => return None,
    };
    (words.len() == count).then_some(words)
}

/// What a mnemonic computes, and from how many values. `ty` is the type at its end.
fn function(name: &[&str], ty: Type) -> Option<(Function, usize)> {
    use Function::*;
    let (float, integer) = (ty.is_float(), !ty.is_float());
    Some(match *name {
        ["mov"] | ["cvta", "global"] | ["cvta", "to", "global"] => (Move, 1),
        ["selp"] => (Select, 3),
        ["setp", comparison] => (Compare(Comparison::named(comparison)?), 2),
        ["cvt", to] if integer => (Resize(Type::named(to).filter(|to| !to.is_float())?), 1),
        ["cvt", "rn", to] => (ToFloat(Type::named(to).filter(|to| to.is_float())?), 1),
        ["cvt", "f64"] => (ToFloat(Type::named("f64")?), 1),
        ["cvt", "rzi", to] if float => (Truncate(Type::named(to).filter(|to| !to.is_float())?), 1),
        ["neg"] => (Negate, 1),
        ["abs"] => (Absolute, 1),
        ["min"] => (Minimum, 2),
        ["max"] => (Maximum, 2),
        ["add"] => (Add, 2),
        ["sub"] => (Subtract, 2),
        ["add", "rn"] if float => (Add, 2),
        ["sub", "rn"] if float => (Subtract, 2),
        ["mul"] | ["mul", "rn"] if float => (Multiply, 2),
        ["div", "rn"] if float => (Divide, 2),
        ["fma" | "mad", "rn"] if float => (MultiplyAdd, 3),
        _ if float => return None,
        ["mul", "lo" | "wide"] => (Multiply, 2),
        ["mul", "hi"] => (MultiplyHigh, 2),
        ["mad", "lo" | "wide"] => (MultiplyAdd, 3),
        ["div"] => (Divide, 2),
        ["rem"] => (Remainder, 2),
        ["and"] => (And, 2),
        ["or"] => (Or, 2),
        ["xor"] => (Xor, 2),
        ["not"] => (Not, 1),
        ["shl"] => (ShiftLeft, 2),
        ["shr"] => (ShiftRight, 2),
        _ => return None,
    })
}
