//! NEON, which every 64-bit Arm server has.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::{Pod, Zeroable, cast};

use super::{Float, NAN_32, Vector};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Neon(uint32x4_t);

macro_rules! float {
    ($type:ident: $add:ident $mul:ident $div:ident $min:ident $max:ident $equal:ident
     $select:ident) => {
        #[inline]
        unsafe fn $type(self, op: Float, other: Self) -> Self {
            let (a, b) = (cast(self), cast(other));
            // SAFETY: the caller vouches for the CPU.
            cast(unsafe {
                match op {
                    Float::Add => $add(a, b),
                    Float::Mul => $mul(a, b),
                    Float::Div => $div(a, b),
                    Float::Min => $min(a, b),
                    Float::Max => $max(a, b),
                    Float::ReplaceNan => $select($equal(a, a), a, b),
                }
            })
        }
    };
}

// The `f16` conversions are in assembly because our oldest Rust has no stable intrinsic for them.
impl Vector for Neon {
    float!(f32: vaddq_f32 vmulq_f32 vdivq_f32 vminq_f32 vmaxq_f32 vceqq_f32 vbslq_f32);
    float!(f64: vaddq_f64 vmulq_f64 vdivq_f64 vminq_f64 vmaxq_f64 vceqq_f64 vbslq_f64);

    #[inline]
    unsafe fn widen_f16(self) -> [Self; 2] {
        let (low, high);
        // SAFETY: the caller vouches for the CPU, and only the named registers are touched.
        unsafe {
            asm!(
                "fcvtl {low:v}.4s, {x:v}.4h",
                "fcvtl2 {high:v}.4s, {x:v}.8h",
                x = in(vreg) self.0,
                low = out(vreg) low,
                high = lateout(vreg) high,
                options(pure, nomem, nostack),
            );
        }
        [Self(low), Self(high)]
    }

    #[inline]
    unsafe fn widen_bf16(self) -> [Self; 2] {
        let x = cast(self);
        // SAFETY: the caller vouches for the CPU.
        unsafe { [Self(vshll_n_u16::<16>(vget_low_u16(x))), Self(vshll_high_n_u16::<16>(x))] }
    }

    #[inline]
    unsafe fn narrow_f16([low, high]: [Self; 2]) -> Self {
        let narrow;
        // SAFETY: the caller vouches for the CPU, and only the named registers are touched.
        unsafe {
            asm!(
                "fcvtn {narrow:v}.4h, {low:v}.4s",
                "fcvtn2 {narrow:v}.8h, {high:v}.4s",
                low = in(vreg) low.canonical_f32().0,
                high = in(vreg) high.canonical_f32().0,
                narrow = out(vreg) narrow,
                options(pure, nomem, nostack),
            );
        }
        Self(narrow)
    }

    #[inline]
    unsafe fn narrow_bf16(mut wide: [Self; 2]) -> Self {
        // SAFETY: the caller vouches for the CPU.
        unsafe {
            for Self(x) in &mut wide {
                let is_number = vceqq_f32(cast(*x), cast(*x));
                let is_odd = vandq_u32(vshrq_n_u32::<16>(*x), vdupq_n_u32(1));
                let rounded = vaddq_u32(vaddq_u32(*x, vdupq_n_u32(0x7fff)), is_odd);
                *x = vbslq_u32(is_number, rounded, vdupq_n_u32(NAN_32));
            }
            cast(vuzp2q_u16(cast(wide[0]), cast(wide[1])))
        }
    }
}
