//! The two 8-bit floats of the Open Compute Project, as NVIDIA's GPUs convert them.

use std::cmp::Ordering;
use std::fmt;

use bytemuck::{Pod, Zeroable};

const NAN: u32 = 0x7f;

/// One format's conversions. They select rather than branch, so that loops over them vectorise.
struct Layout {
    fraction_bits: u32,
    bias: u32,
    /// The bits of the largest finite value.
    max: u32,
    has_infinity: bool,
}

impl Layout {
    /// How many more fraction bits an `f32` has.
    #[inline(always)]
    const fn shift(&self) -> u32 {
        23 - self.fraction_bits
    }

    /// The difference between the biases, in the place of an `f32`'s exponent.
    #[inline(always)]
    const fn rebias(&self) -> u32 {
        (127 - self.bias) << 23
    }

    /// The power of two whose last place, as an `f32`, is worth our smallest subnormal.
    #[inline(always)]
    const fn pivot(&self) -> f32 {
        f32::from_bits(self.rebias() + ((self.shift() + 1) << 23))
    }

    #[inline(always)]
    const fn decode(&self, bits: u8) -> f32 {
        let (sign, size) = (bits as u32 & 0x80, bits as u32 & 0x7f);
        let normal = (size << self.shift()).wrapping_add(self.rebias());
        let subnormal = (f32::from_bits(self.pivot().to_bits() | size) - self.pivot()).to_bits();
        let finite = if size >> self.fraction_bits == 0 { subnormal } else { normal };
        let infinite = self.has_infinity && size == self.max + 1;
        let special = if infinite { f32::INFINITY } else { f32::NAN }.to_bits();
        f32::from_bits(sign << 24 | if size > self.max { special } else { finite })
    }

    #[inline(always)]
    const fn encode(&self, value: f32) -> u8 {
        let (size, max) = (value.abs().to_bits(), (self.max << self.shift()) + self.rebias());
        let size = if size > max { max } else { size };
        let to_even = ((1 << (self.shift() - 1)) - 1u32).wrapping_add(size >> self.shift() & 1);
        let normal = size.wrapping_sub(self.rebias()).wrapping_add(to_even) >> self.shift();
        let subnormal = (f32::from_bits(size) + self.pivot()).to_bits() & 0x7f;
        let finite = if size < self.rebias() + (1 << 23) { subnormal } else { normal };
        (if value.is_nan() { NAN } else { value.to_bits() >> 24 & 0x80 | finite }) as u8
    }
}

macro_rules! float8 {
    ($(#[$doc:meta])* $name:ident = $layout:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            const LAYOUT: Layout = $layout;

            /// The largest finite value.
            pub const MAX: Self = Self(Self::LAYOUT.max as u8);

            /// The nearest value, with ties to even. Whatever lies beyond [`MAX`](Self::MAX),
            /// infinity included, saturates to it. NaN stays NaN.
            #[inline(always)]
            pub const fn from_f32(value: f32) -> Self {
                Self(Self::LAYOUT.encode(value))
            }

            /// The same value, exactly.
            #[inline(always)]
            pub const fn to_f32(self) -> f32 {
                Self::LAYOUT.decode(self.0)
            }

            /// The value that has these bits.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// This value's bits.
            pub const fn to_bits(self) -> u8 {
                self.0
            }
        }

        impl From<$name> for f32 {
            fn from(value: $name) -> f32 {
                value.to_f32()
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                self.to_f32().partial_cmp(&other.to_f32())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.to_f32(), f)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.to_f32(), f)
            }
        }
    };
}

float8! {
    /// An 8-bit float with 4 exponent bits and no infinity, reaching ±448: CUDA's `__nv_fp8_e4m3`
    /// and PyTorch's `float8_e4m3fn`.
    F8E4M3 = Layout { fraction_bits: 3, bias: 7, max: 0x7e, has_infinity: false }
}

float8! {
    /// An 8-bit float with 5 exponent bits, reaching ±57,344: CUDA's `__nv_fp8_e5m2` and PyTorch's
    /// `float8_e5m2`.
    F8E5M2 = Layout { fraction_bits: 2, bias: 15, max: 0x7b, has_infinity: true }
}
