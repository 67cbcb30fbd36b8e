//! Element types and reduction operators.

use serde::{Deserialize, Serialize};

/// An element type known at run time. The values are NCCL's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
#[repr(u8)]
#[allow(missing_docs)]
pub enum DataType {
    I8,
    U8,
    I32,
    U32,
    I64,
    U64,
    F16,
    F32,
    F64,
    Bf16,
    F8E4M3,
    F8E5M2,
}

impl DataType {
    /// Every type, in the order of their values.
    pub const ALL: &[Self] = {
        use DataType::*;
        &[I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, F8E4M3, F8E5M2]
    };

    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        self as u8 >= Self::F16 as u8
    }

    /// Bytes per element of a partial result that is kept unrounded between steps.
    #[doc(hidden)]
    pub const fn wide_size(self, op: Op) -> usize {
        match (self.is_float(), op, self.size()) {
            (true, _, 8) => 8,
            (true, _, _) => 4,
            (false, Op::Avg, 8) => 16,
            (false, Op::Avg, _) => 8,
            (false, _, size) => size,
        }
    }
}

/// How a reduction combines the ranks' elements. The values are NCCL's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
#[repr(u8)]
pub enum Op {
    /// The sum. Integers wrap around.
    Sum,
    /// The product. Integers wrap around.
    Prod,
    /// The greatest value, or NaN if there is one.
    Max,
    /// The least value, or NaN if there is one.
    Min,
    /// The mean. Integers are truncated towards zero.
    Avg,
}

impl Op {
    /// Every operator, in the order of their values.
    pub const ALL: &[Self] = &[Self::Sum, Self::Prod, Self::Max, Self::Min, Self::Avg];
}
