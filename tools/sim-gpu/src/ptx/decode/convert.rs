//! `mov` and `cvt`.

use std::time::SystemTime;

use super::Decoder;
use super::float::{Trim, from_f32, rounding, to_f32};
use crate::error::{Result, bail, ensure};
use crate::ptx::operand::Operand;
use crate::ptx::softfloat::{Exact, Format, Rounding};
use crate::ptx::types::{Kind, Type};
use crate::vm::Register;

pub fn mov(d: &mut Decoder, ty: Type) -> Result {
    let (to, from) = (d.operand()?, d.operand()?);
    let part_bits = |parts: &[Operand]| -> Result<u32> {
        ensure!(matches!(parts.len(), 2 | 4), InvalidPtx, "a vector has two or four elements");
        Ok(ty.bits / parts.len() as u32)
    };
    if let Operand::List(parts) = &to {
        let (bits, from) = (part_bits(parts)?, d.readable(&from)?);
        let parts = parts.iter().map(Decoder::writable).collect::<Result<Vec<_>>>()?;
        return d.simple(move |lanes| {
            for (index, &part) in (0..).zip(&parts).filter(|(_, part)| **part != Register::SINK) {
                lanes.map(part, [from], |[whole]| whole >> (index * bits));
            }
        });
    }
    let to = Decoder::writable(&to)?;
    match &from {
        Operand::List(parts) => {
            let bits = part_bits(parts)?;
            let join = move |high: u64, low: u64| high << bits | low & ((1 << bits) - 1);
            match parts.iter().map(|part| d.readable(part)).collect::<Result<Vec<_>>>()?[..] {
                [x, y, z, w] => d.simple(move |lanes| {
                    lanes.map(to, [x, y, z, w], |[x, y, z, w]| join(join(join(w, z), y), x));
                }),
                ref parts => {
                    let parts = [parts[0], parts[1]];
                    d.simple(move |lanes| lanes.map(to, parts, |[x, y]| join(y, x)))
                }
            }
        }
        &Operand::Clock(shift) => d.simple(move |lanes| {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
            lanes.block.activity.wakes_itself = true;
            lanes.map(to, [], |[]| now >> shift);
        }),
        Operand::Variable(variable) => {
            let (base, offset) =
                (variable.base.unwrap_or_else(|| d.out.constant(0)), variable.offset as u64);
            d.simple(move |lanes| lanes.map(to, [base], |[base]| base + offset))
        }
        _ => {
            let from = d.readable(&from)?;
            d.simple(move |lanes| lanes.map(to, [from], |[value]| value))
        }
    }
}

pub fn convert(d: &mut Decoder) -> Result {
    let (to, from) = (d.take_type()?, d.take_type()?);
    match (to.format(), from.format()) {
        (None, None) if d.take("sat") => d.map_rare(move |[a]| to.saturate(from.value(a))),
        (None, None) if to.bits > from.bits && !from.is_signed() => {
            let mask = from.mask();
            d.map(move |[a]| a & mask)
        }
        (None, None) => d.map(move |[a]| to.extend(from.extend(a))),
        (Some(format), None) => {
            let Some(mode) = rounding(d, ["rn", "rz", "rm", "rp"]) else {
                bail!(InvalidPtx, "no rounding is given")
            };
            let trim = Trim::take(d);
            d.map_rare(move |[a]| {
                let value = from.value(a);
                let exact =
                    Exact { negative: value < 0, magnitude: value.unsigned_abs(), exponent: 0 };
                trim.output(format, format.round(exact, mode))
            })
        }
        (None, Some(format)) => {
            let Some(whole) = integer_rounding(d) else {
                bail!(InvalidPtx, "no rounding is given")
            };
            let trim = Trim::take(d);
            let nan = if format == Format::F64 || to.bits == 64 {
                to.extend(1 << (to.bits - 1))
            } else {
                0
            };
            d.map_rare(move |[a]| match format.widen(trim.input(format, a)) {
                value if value.is_nan() => nan,
                value => to.saturate(whole(value) as i128),
            })
        }
        (Some(format), Some(source)) => between_floats(d, to, format, source),
    }
}

fn integer_rounding(d: &mut Decoder) -> Option<fn(f64) -> f64> {
    Some(match rounding(d, ["rni", "rzi", "rmi", "rpi"])? {
        Rounding::NearestEven => f64::round_ties_even,
        Rounding::TowardZero => f64::trunc,
        Rounding::Down => f64::floor,
        Rounding::Up => f64::ceil,
    })
}

fn between_floats(d: &mut Decoder, ty: Type, to: Format, from: Format) -> Result {
    let trim = Trim::take(d);
    if let Some(whole) = integer_rounding(d) {
        return d.map_rare(move |[a]| {
            trim.output(to, to.narrow(whole(from.widen(trim.input(from, a)))))
        });
    }
    let (mode, finite) = (
        rounding(d, ["rn", "rz", "rm", "rp"]).unwrap_or(Rounding::NearestEven),
        d.take("satfinite"),
    );
    // Here `.ftz` concerns single precision alone.
    let only_f32 = |format| Trim { flush: trim.flush && format == Format::F32, ..trim };
    let (before, after) = (only_f32(from), only_f32(to));
    let general = move |a| {
        let bits = from.convert(before.input(from, a), to, mode);
        after.output(to, bits - u64::from(finite && to.absolute(bits) == to.infinity()))
    };
    let plain = trim.is_none() && !finite && mode == Rounding::NearestEven;
    match (to, from) {
        _ if matches!(ty.kind, Kind::FloatPair(_)) => {
            d.map_rare(move |[high, low]| general(high) << 16 | general(low))
        }
        (Format::F32, Format::BF16) if plain => d.map(|[a]| a << 16),
        (Format::F64, Format::F32) if plain => d.map(|[a]| f64::from(to_f32(a)).to_bits()),
        (Format::F32, Format::F16) if plain => d.map(|[a]| {
            // Scaling by 2^112 moves the exponent to its new bias, and normalises a subnormal.
            let magnitude = to_f32((a & 0x7fff) << 13) * to_f32(0x7780_0000);
            let special = if a & 0x7c00 == 0x7c00 { 0x7f80_0000 } else { 0 };
            from_f32(to_f32(u64::from(magnitude.to_bits()) | special | (a & 0x8000) << 16))
        }),
        _ => d.map_rare(move |[a]| general(a)),
    }
}
