//! Plain Rust, for any CPU.

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::{Float, NAN_32, Vector, convert};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(16))]
pub struct Portable([u32; 4]);

macro_rules! float {
    ($type:ident) => {
        #[inline]
        unsafe fn $type(self, op: Float, other: Self) -> Self {
            // Only one order picks a NaN or the negative zero, and the `or` keeps either.
            let min = |a: $type, b: $type| {
                let (one, other) = (if a < b { a } else { b }, if b < a { b } else { a });
                $type::from_bits(one.to_bits() | other.to_bits())
            };
            match op {
                Float::Add => self.zip::<$type>(other, |a, b| a + b),
                Float::Mul => self.zip::<$type>(other, |a, b| a * b),
                Float::Div => self.zip::<$type>(other, |a, b| a / b),
                Float::Min => self.zip::<$type>(other, min),
                Float::Max => self.zip::<$type>(other, |a, b| -min(-a, -b)),
                Float::ReplaceNan => {
                    self.zip::<$type>(other, |a, b| if a.is_nan() { b } else { a })
                }
            }
        }
    };
}

impl Vector for Portable {
    float!(f32);
    float!(f64);

    #[inline]
    unsafe fn widen_f16(self) -> [Self; 2] {
        convert(self, f16::to_f32_const)
    }

    #[inline]
    unsafe fn widen_bf16(self) -> [Self; 2] {
        convert(self, |bits: u16| u32::from(bits) << 16)
    }

    #[inline]
    unsafe fn narrow_f16(wide: [Self; 2]) -> Self {
        convert(wide, |x: f32| {
            f16::from_f32_const(if x.is_nan() { f32::from_bits(NAN_32) } else { x })
        })
    }

    #[inline]
    unsafe fn narrow_bf16(wide: [Self; 2]) -> Self {
        convert(wide, |x: f32| {
            let rounded = x.to_bits().wrapping_add(0x7fff + (x.to_bits() >> 16 & 1));
            (if x.is_nan() { NAN_32 } else { rounded } >> 16) as u16
        })
    }
}
