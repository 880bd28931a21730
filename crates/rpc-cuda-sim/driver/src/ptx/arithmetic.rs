//! PTX's types, and the functions of them.
//!
//! A slot has 64 bits, and those beyond its register's width mean nothing: each instruction cuts
//! its inputs to its own type. So the low and the wide form of a product are one function.

use std::cmp::Ordering;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Unsigned,
    Signed,
    Float,
}

#[derive(Clone, Copy)]
pub(super) struct Type {
    class: Class,
    bits: u32,
}

impl Type {
    pub(super) const U64: Self = Self {
        class: Class::Unsigned,
        bits: 64,
    };

    pub(super) fn named(name: &str) -> Option<Self> {
        let (class, bits) = match name.split_at_checked(1)? {
            ("p", "red") => (Class::Unsigned, "1"),
            ("b" | "u", bits @ ("8" | "16" | "32" | "64")) => (Class::Unsigned, bits),
            ("s", bits @ ("8" | "16" | "32" | "64")) => (Class::Signed, bits),
            ("f", bits @ ("32" | "64")) => (Class::Float, bits),
            _ => return None,
        };
        let bits = bits.parse().ok()?;
        Some(Self { class, bits })
    }

    pub(super) fn is_float(self) -> bool {
        self.class == Class::Float
    }

    pub(super) fn size(self) -> u64 {
        self.bits.div_ceil(8).into()
    }

    /// Cuts `raw` to this type, and extends it to 64 bits again.
    pub(super) fn extend(self, raw: u64) -> u64 {
        let spare = 64 - self.bits;
        match self.class {
            Class::Signed => ((raw << spare) as i64 >> spare) as u64,
            _ => raw << spare >> spare,
        }
    }

    fn integer(self, raw: u64) -> i128 {
        match self.class {
            Class::Signed => (self.extend(raw) as i64).into(),
            _ => self.extend(raw).into(),
        }
    }

    fn float(self, raw: u64) -> f64 {
        match self.bits {
            32 => f32::from_bits(raw as u32).into(),
            _ => f64::from_bits(raw),
        }
    }

    /// Rounds `value` to this floating-point type.
    pub(super) fn bits_of(self, value: f64) -> u64 {
        match self.bits {
            32 => (value as f32).to_bits().into(),
            _ => value.to_bits(),
        }
    }
}

/// Whether a comparison holds when the left is less, equal, and greater.
#[derive(Clone, Copy)]
pub(super) struct Comparison([bool; 3]);

impl Comparison {
    pub(super) fn named(name: &str) -> Option<Self> {
        Some(Self(match name {
            "eq" => [false, true, false],
            "ne" => [true, false, true],
            "lt" | "lo" => [true, false, false],
            "le" | "ls" => [true, true, false],
            "gt" | "hi" => [false, false, true],
            "ge" | "hs" => [false, true, true],
            _ => return None,
        }))
    }

    fn holds(self, order: Option<Ordering>) -> u64 {
        let holds = order.is_some_and(|order| self.0[(order as i8 + 1) as usize]);
        holds.into()
    }
}

#[derive(Clone, Copy)]
pub(super) enum Function {
    Move,
    Select,
    Compare(Comparison),
    /// From one integer type to another.
    Resize(Type),
    ToFloat(Type),
    /// From floating point to an integer type, towards zero.
    Truncate(Type),
    Negate,
    Absolute,
    Minimum,
    Maximum,
    Add,
    Subtract,
    Multiply,
    MultiplyHigh,
    MultiplyAdd,
    Divide,
    Remainder,
    And,
    Or,
    Xor,
    Not,
    ShiftLeft,
    ShiftRight,
}

impl Function {
    /// None where the result is unspecified: an integer division by zero.
    #[inline]
    pub(super) fn apply(self, ty: Type, inputs: [u64; 3]) -> Option<u64> {
        let [a, b, c] = inputs;
        match self {
            Self::Move => Some(a),
            Self::Select => Some(if c & 1 == 1 { a } else { b }),
            _ if ty.is_float() => self.of_floats(ty, inputs),
            _ => self.of_integers(ty, inputs),
        }
    }

    #[inline]
    fn of_integers(self, ty: Type, [a, b, c]: [u64; 3]) -> Option<u64> {
        let (x, y) = (ty.integer(a), ty.integer(b));
        let shift = (b as u32).min(ty.bits);
        let result = match self {
            Self::Compare(comparison) => return Some(comparison.holds(Some(x.cmp(&y)))),
            Self::Resize(to) => return Some(to.extend(x as u64)),
            // Going through f64 would round twice.
            Self::ToFloat(to) if to.bits == 32 => return Some((x as f32).to_bits().into()),
            Self::ToFloat(to) => return Some(to.bits_of(x as f64)),
            Self::Negate => -x,
            Self::Absolute => x.abs(),
            Self::Minimum => x.min(y),
            Self::Maximum => x.max(y),
            Self::Add => x + y,
            Self::Subtract => x - y,
            Self::Multiply => x.wrapping_mul(y),
            Self::MultiplyHigh => x.wrapping_mul(y) >> ty.bits,
            Self::MultiplyAdd => x.wrapping_mul(y).wrapping_add(c.into()),
            Self::Divide => x.checked_div(y)?,
            Self::Remainder => x.checked_rem(y)?,
            Self::And => x & y,
            Self::Or => x | y,
            Self::Xor => x ^ y,
            Self::Not => !x,
            Self::ShiftLeft => x << shift,
            Self::ShiftRight => x >> shift,
            Self::Move | Self::Select | Self::Truncate(_) => {
                unreachable!("not decoded for integers")
            }
        };
        Some(result as u64)
    }

    /// One f32 operation done in f64 and then rounded gives the f32 result, a fused one aside.
    fn of_floats(self, ty: Type, inputs: [u64; 3]) -> Option<u64> {
        let [x, y, z] = inputs.map(|raw| ty.float(raw));
        Some(ty.bits_of(match self {
            Self::Compare(comparison) => return Some(comparison.holds(x.partial_cmp(&y))),
            Self::ToFloat(to) => return Some(to.bits_of(x)),
            Self::Truncate(to) => {
                let signed = to.class == Class::Signed;
                let limit = 1i128 << (to.bits - u32::from(signed));
                return Some((x as i128).clamp(if signed { -limit } else { 0 }, limit - 1) as u64);
            }
            Self::Negate => -x,
            Self::Absolute => x.abs(),
            Self::Minimum => x.min(y),
            Self::Maximum => x.max(y),
            Self::Add => x + y,
            Self::Subtract => x - y,
            Self::Multiply => x * y,
            Self::Divide => x / y,
            Self::MultiplyAdd if ty.bits == 32 => (x as f32).mul_add(y as f32, z as f32).into(),
            Self::MultiplyAdd => x.mul_add(y, z),
            _ => unreachable!("not decoded for floating point"),
        }))
    }
}
