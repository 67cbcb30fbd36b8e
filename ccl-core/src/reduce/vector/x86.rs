//! What AVX2 and AVX-512 do alike.

/// Implements the `Vector` method for one float type from its intrinsics.
macro_rules! float {
    ($type:ident with $features:literal:
     $splat:ident $add:ident $mul:ident $div:ident $min:ident $or:ident $xor:ident,
     |$a:ident, $b:ident| $replace_nan:expr) => {
        #[inline]
        #[target_feature(enable = $features)]
        unsafe fn $type(self, op: Float, other: Self) -> Self {
            let ($a, $b) = (cast(self), cast(other));
            // Only one order picks a NaN or the negative zero, and the `or` keeps either.
            let min = |a, b| $or($min(a, b), $min(b, a));
            let negate = |x| $xor(x, $splat(-0.0));
            cast(match op {
                Float::Add => $add($a, $b),
                Float::Mul => $mul($a, $b),
                Float::Div => $div($a, $b),
                Float::Min => min($a, $b),
                Float::Max => negate(min(negate($a), negate($b))),
                Float::ReplaceNan => $replace_nan,
            })
        }
    };
}
pub(super) use float;
