//! IEEE 754 arithmetic in integers, for the formats and rounding modes that the CPU does not offer.

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Format {
    exponent_bits: u32,
    fraction_bits: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rounding {
    NearestEven,
    TowardZero,
    Down,
    Up,
}

/// A finite number, `magnitude * 2^exponent`. An inexact one has its lowest bit set, far below the rounding point.
#[derive(Clone, Copy)]
pub struct Exact {
    pub negative: bool,
    pub magnitude: u128,
    pub exponent: i32,
}

impl Exact {
    /// The same non-zero number, with its leading bit at position `top`.
    fn aligned(self, top: u32) -> Self {
        let shift = top - self.magnitude.ilog2();
        Self { magnitude: self.magnitude << shift, exponent: self.exponent - shift as i32, ..self }
    }

    fn plus(self, other: Self, rounding: Rounding) -> Self {
        let (a, b) = match (self.magnitude, other.magnitude) {
            (0, 0) => (self, other),
            (0, _) => return other,
            (_, 0) => return self,
            _ => (self.aligned(125), other.aligned(125)),
        };
        let (large, small) =
            if (a.exponent, a.magnitude) >= (b.exponent, b.magnitude) { (a, b) } else { (b, a) };
        let addend = shift_sticky(small.magnitude, (large.exponent - small.exponent) as u32);
        if a.negative == b.negative {
            return Self { magnitude: large.magnitude + addend, ..large };
        }
        let magnitude = large.magnitude - addend;
        Self {
            magnitude,
            negative: if magnitude == 0 { rounding == Rounding::Down } else { large.negative },
            ..large
        }
    }
}

fn shift_sticky(value: u128, shift: u32) -> u128 {
    let shift = shift.min(127);
    value >> shift | u128::from(value & ((1 << shift) - 1) != 0)
}

impl Format {
    pub const F16: Self = Self { exponent_bits: 5, fraction_bits: 10 };
    pub const BF16: Self = Self { exponent_bits: 8, fraction_bits: 7 };
    pub const F32: Self = Self { exponent_bits: 8, fraction_bits: 23 };
    pub const F64: Self = Self { exponent_bits: 11, fraction_bits: 52 };

    pub fn sign(self) -> u64 {
        1 << (self.exponent_bits + self.fraction_bits)
    }

    pub fn infinity(self) -> u64 {
        self.sign() - (1 << self.fraction_bits)
    }

    /// The NaN that an NVIDIA GPU produces.
    pub fn nan(self) -> u64 {
        if self == Self::F64 { 0xfff8 << 48 } else { self.sign() - 1 }
    }

    pub fn one(self) -> u64 {
        (self.bias() as u64) << self.fraction_bits
    }

    fn bias(self) -> i32 {
        (1 << (self.exponent_bits - 1)) - 1
    }

    pub fn absolute(self, bits: u64) -> u64 {
        bits & (self.sign() - 1)
    }

    pub fn is_nan(self, bits: u64) -> bool {
        self.absolute(bits) > self.infinity()
    }

    pub fn flush_subnormal(self, bits: u64) -> u64 {
        if bits & self.infinity() == 0 { bits & self.sign() } else { bits }
    }

    #[inline]
    fn exact(self, bits: u64) -> Option<Exact> {
        let field = (self.absolute(bits) >> self.fraction_bits) as i32;
        let fraction = bits & ((1 << self.fraction_bits) - 1);
        (self.absolute(bits) < self.infinity()).then(|| Exact {
            negative: bits & self.sign() != 0,
            magnitude: u128::from(fraction | u64::from(field != 0) << self.fraction_bits),
            exponent: field.max(1) - self.bias() - self.fraction_bits as i32,
        })
    }

    #[inline]
    pub fn round(self, number: Exact, rounding: Rounding) -> u64 {
        let sign = if number.negative { self.sign() } else { 0 };
        let Some(top) = number.magnitude.checked_ilog2() else { return sign };
        let field = (top as i32 + number.exponent + self.bias()).clamp(1, 1 << self.exponent_bits);
        // Keep the fraction, a half bit and a sticky bit.
        let excess = field - self.bias() - self.fraction_bits as i32 - 2 - number.exponent;
        let kept = match u32::try_from(excess) {
            Ok(excess) => shift_sticky(number.magnitude, excess),
            Err(_) => number.magnitude << -excess,
        } as u64;
        let outward = rounding == if number.negative { Rounding::Down } else { Rounding::Up };
        let nearest = rounding == Rounding::NearestEven;
        let increment = if nearest { 1 + (kept >> 2 & 1) } else { 3 * u64::from(outward) };
        // The leading bit, and any carry out of the fraction, add themselves to the exponent.
        let bits = ((field as u64 - 1) << self.fraction_bits) + ((kept + increment) >> 2);
        let overflows = field > 2 * self.bias() || bits >= self.infinity();
        sign | if overflows { self.infinity() - u64::from(!nearest && !outward) } else { bits }
    }

    /// Converts to the format `to`.
    #[inline]
    pub fn convert(self, bits: u64, to: Self, rounding: Rounding) -> u64 {
        match self.exact(bits) {
            Some(number) => to.round(number, rounding),
            None if self.is_nan(bits) => to.nan(),
            None => to.infinity() | if bits & self.sign() == 0 { 0 } else { to.sign() },
        }
    }

    /// Every format fits in an `f64` exactly.
    #[inline]
    pub fn widen(self, bits: u64) -> f64 {
        match self {
            Self::F64 => f64::from_bits(bits),
            Self::F32 => f32::from_bits(bits as u32).into(),
            _ => f64::from_bits(self.convert(bits, Self::F64, Rounding::NearestEven)),
        }
    }

    /// Narrows a result that needs no rounding: a zero, an infinity, a NaN or an operand.
    pub fn narrow(self, value: f64) -> u64 {
        if self == Self::F64 {
            value.to_bits()
        } else {
            Self::F64.convert(value.to_bits(), self, Rounding::NearestEven)
        }
    }

    /// `a * b + c`, rounded once.
    pub fn fma(self, [a, b, c]: [u64; 3], rounding: Rounding) -> u64 {
        let (Some(x), Some(y), Some(z)) = (self.exact(a), self.exact(b), self.exact(c)) else {
            return self.narrow(self.widen(a).mul_add(self.widen(b), self.widen(c)));
        };
        let (magnitude, exponent) = (x.magnitude * y.magnitude, x.exponent + y.exponent);
        self.round(
            Exact { negative: x.negative != y.negative, magnitude, exponent }.plus(z, rounding),
            rounding,
        )
    }

    pub fn multiply(self, a: u64, b: u64, rounding: Rounding) -> u64 {
        // Adding a zero of the product's own sign changes nothing in any mode.
        self.fma([a, b, (a ^ b) & self.sign()], rounding)
    }

    pub fn divide(self, a: u64, b: u64, rounding: Rounding) -> u64 {
        match (self.exact(a), self.exact(b)) {
            (Some(x), Some(y)) if x.magnitude != 0 && y.magnitude != 0 => {
                let x = x.aligned(125);
                let magnitude =
                    (x.magnitude / y.magnitude) | u128::from(x.magnitude % y.magnitude != 0);
                let exponent = x.exponent - y.exponent;
                self.round(
                    Exact { negative: x.negative != y.negative, magnitude, exponent },
                    rounding,
                )
            }
            _ => self.narrow(self.widen(a) / self.widen(b)),
        }
    }

    pub fn square_root(self, a: u64, rounding: Rounding) -> u64 {
        match self.exact(a) {
            Some(x) if x.magnitude != 0 && !x.negative => {
                let x = x.aligned(124 + (x.aligned(124).exponent & 1) as u32);
                let root = x.magnitude.isqrt();
                let magnitude = root | u128::from(root * root != x.magnitude);
                self.round(Exact { magnitude, exponent: x.exponent / 2, ..x }, rounding)
            }
            _ => self.narrow(self.widen(a).sqrt()),
        }
    }
}
