//! The fundamental types of PTX.

use super::softfloat::Format;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Predicate,
    Bits,
    Unsigned,
    Signed,
    Float(Format),
    /// Two 16-bit floats in one register.
    FloatPair(Format),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Type {
    pub kind: Kind,
    pub bits: u32,
}

impl Type {
    pub fn named(name: &str) -> Option<Self> {
        let (kind, bits) = match name {
            "pred" => (Kind::Predicate, 1),
            "f16" => (Kind::Float(Format::F16), 16),
            "bf16" => (Kind::Float(Format::BF16), 16),
            "f32" => (Kind::Float(Format::F32), 32),
            "f64" => (Kind::Float(Format::F64), 64),
            "f16x2" => (Kind::FloatPair(Format::F16), 32),
            "bf16x2" => (Kind::FloatPair(Format::BF16), 32),
            _ => {
                let (letter, bits) = name.split_at_checked(1)?;
                let kind = match letter {
                    "b" => Kind::Bits,
                    "u" => Kind::Unsigned,
                    "s" => Kind::Signed,
                    _ => return None,
                };
                (kind, bits.parse().ok().filter(|bits| [8, 16, 32, 64].contains(bits))?)
            }
        };
        Some(Self { kind, bits })
    }

    pub fn bytes(self) -> usize {
        self.bits.div_ceil(8) as usize
    }

    pub fn is_signed(self) -> bool {
        self.kind == Kind::Signed
    }

    pub fn format(self) -> Option<Format> {
        match self.kind {
            Kind::Float(format) | Kind::FloatPair(format) => Some(format),
            _ => None,
        }
    }

    pub fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits)
    }

    /// The sign bit of a signed type, and zero otherwise.
    #[inline(always)]
    fn sign(self) -> u64 {
        u64::from(self.is_signed()) << (self.bits - 1)
    }

    /// Widens a register to 64 bits. What lies above a register's type is arbitrary, so readers trim it.
    #[inline(always)]
    pub fn extend(self, value: u64) -> u64 {
        self.rank(value).wrapping_sub(self.sign())
    }

    /// An unsigned number that sorts as the integer does.
    #[inline(always)]
    pub fn rank(self, value: u64) -> u64 {
        value & self.mask() ^ self.sign()
    }

    /// The integer's mathematical value.
    #[inline(always)]
    pub fn value(self, value: u64) -> i128 {
        i128::from(self.rank(value)) - i128::from(self.sign())
    }

    /// The nearest integer of this type.
    pub fn saturate(self, value: i128) -> u64 {
        let least = -i128::from(self.sign());
        value.clamp(least, least + i128::from(self.mask())) as u64
    }
}
