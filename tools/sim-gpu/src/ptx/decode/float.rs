//! Floating-point arithmetic.

use super::{Decoder, unknown};
use crate::error::Result;
use crate::ptx::softfloat::{Format, Rounding};
use crate::ptx::types::{Kind, Type};

/// What `.ftz`, `.sat` and `.relu` do around an operation.
#[derive(Clone, Copy)]
pub struct Trim {
    pub flush: bool,
    pub saturate: bool,
    pub relu: bool,
}

impl Trim {
    pub fn take(d: &mut Decoder) -> Self {
        Self { flush: d.take("ftz"), saturate: d.take("sat"), relu: d.take("relu") }
    }

    pub fn is_none(self) -> bool {
        !(self.flush || self.saturate || self.relu)
    }

    pub fn input(self, format: Format, bits: u64) -> u64 {
        if self.flush { format.flush_subnormal(bits) } else { bits }
    }

    pub fn output(self, format: Format, bits: u64) -> u64 {
        let bits = self.input(format, bits);
        match (format.is_nan(bits), bits & format.sign() != 0) {
            (true, _) if self.saturate => 0,
            (false, true) if self.saturate || self.relu => 0,
            _ if self.saturate => format.absolute(bits).min(format.one()),
            _ => bits,
        }
    }
}

/// Takes one of `names`, which stand for the modes in the order nearest, zero, down, up.
pub fn rounding(d: &mut Decoder, names: [&str; 4]) -> Option<Rounding> {
    let modes = [Rounding::NearestEven, Rounding::TowardZero, Rounding::Down, Rounding::Up];
    names.into_iter().zip(modes).find_map(|(name, mode)| d.take(name).then_some(mode))
}

pub fn decode(d: &mut Decoder, name: &str, ty: Type, format: Format) -> Result {
    let trim = Trim::take(d);
    let rounds = ["add", "sub", "mul", "fma", "mad", "div", "rcp", "sqrt"].contains(&name);
    let mode = rounds
        .then(|| rounding(d, ["rn", "rz", "rm", "rp"]))
        .flatten()
        .unwrap_or(Rounding::NearestEven);
    if ["div", "rcp", "sqrt"].contains(&name) {
        // The correctly rounded result is within the error that these allow.
        d.take_any(&["approx", "full"]);
    }
    let native = if trim.is_none() && mode == Rounding::NearestEven { Some(format) } else { None };
    let (sign, one, each) = (format.sign(), format.one(), Elements { ty, format, trim });
    match (name, native) {
        ("add", Some(Format::F32)) => d.map(|[a, b]| from_f32(to_f32(a) + to_f32(b))),
        ("sub", Some(Format::F32)) => d.map(|[a, b]| from_f32(to_f32(a) - to_f32(b))),
        ("mul", Some(Format::F32)) => d.map(|[a, b]| from_f32(to_f32(a) * to_f32(b))),
        ("div", Some(Format::F32)) => d.map(|[a, b]| from_f32(to_f32(a) / to_f32(b))),
        ("add", Some(Format::F64)) => {
            d.map(|[a, b]| (f64::from_bits(a) + f64::from_bits(b)).to_bits())
        }
        ("mul", Some(Format::F64)) => {
            d.map(|[a, b]| (f64::from_bits(a) * f64::from_bits(b)).to_bits())
        }
        ("add", _) => each.map(d, move |[a, b]| format.fma([a, one, b], mode)),
        ("sub", _) => each.map(d, move |[a, b]| format.fma([b, one | sign, a], mode)),
        ("mul", _) => each.map(d, move |[a, b]| format.multiply(a, b, mode)),
        ("fma" | "mad", _) => each.map(d, move |operands| format.fma(operands, mode)),
        ("div", _) => each.map(d, move |[a, b]| format.divide(a, b, mode)),
        ("rcp", _) => each.map(d, move |[a]| format.divide(one, a, mode)),
        ("sqrt", _) => each.map(d, move |[a]| format.square_root(a, mode)),
        ("abs" | "neg", _) => {
            let (keep, flip) = if name == "abs" { (!sign, 0) } else { (!0, sign) };
            // A NaN stays a NaN, but PTX promises nothing about the bits of a narrow one.
            each.map(d, move |[a]| {
                if format != Format::F64 && format.is_nan(a) {
                    format.nan()
                } else {
                    a & keep ^ flip
                }
            })
        }
        ("copysign", _) => each.map(d, move |[a, b]| a & sign | b & !sign),
        ("min" | "max", _) => {
            let (least, keep_nan) = (name == "min", d.take("NaN"));
            each.map(d, move |[a, b]| match (format.is_nan(a), format.is_nan(b)) {
                (false, false) => {
                    if format.widen(a).total_cmp(&format.widen(b)).is_lt() == least {
                        a
                    } else {
                        b
                    }
                }
                (true, false) if !keep_nan => b,
                (false, true) if !keep_nan => a,
                _ => format.nan(),
            })
        }
        _ => unknown(name),
    }
}

#[inline(always)]
pub fn to_f32(bits: u64) -> f32 {
    f32::from_bits(bits as u32)
}

/// Single-precision instructions keep no NaN payload.
#[inline(always)]
pub fn from_f32(value: f32) -> u64 {
    if value.is_nan() { 0x7fff_ffff } else { value.to_bits() }.into()
}

/// The one or two floats of a register.
#[derive(Clone, Copy)]
struct Elements {
    ty: Type,
    format: Format,
    trim: Trim,
}

impl Elements {
    fn map<const N: usize>(
        self,
        d: &mut Decoder,
        f: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) -> Result {
        let Self { ty, format, trim } = self;
        let one = move |operands: [u64; N]| {
            trim.output(format, f(operands.map(|bits| trim.input(format, bits))))
        };
        d.map_rare(move |operands| match ty.kind {
            Kind::FloatPair(_) => {
                one(operands) & 0xffff | one(operands.map(|bits| bits >> 16)) << 16
            }
            _ => one(operands),
        })
    }
}
