//! Integer arithmetic and bit manipulation.

use super::{Decoder, unknown};
use crate::error::{Result, ensure};
use crate::ptx::operand::Operand;
use crate::ptx::types::Type;
use crate::vm::{Register, each};

pub fn decode(d: &mut Decoder, name: &str, ty: Type) -> Result {
    let (bits, mask) = (ty.bits, ty.mask());
    match name {
        "addc" | "subc" | "madc" => with_carry(d, name, ty),
        "add" | "sub" | "mad" if d.modifiers.contains(&"cc") => with_carry(d, name, ty),
        "add" if d.take("sat") => d.map_rare(move |[a, b]| ty.saturate(ty.value(a) + ty.value(b))),
        "sub" if d.take("sat") => d.map_rare(move |[a, b]| ty.saturate(ty.value(a) - ty.value(b))),
        "add" => d.map(|[a, b]| a.wrapping_add(b)),
        "sub" => d.map(|[a, b]| a.wrapping_sub(b)),
        "mul" => match d.require(&["lo", "hi", "wide"])? {
            "lo" => d.map(|[a, b]| a.wrapping_mul(b)),
            "hi" => d.map_rare(move |[a, b]| high_product(ty, a, b)),
            _ => d.map(move |[a, b]| ty.extend(a).wrapping_mul(ty.extend(b))),
        },
        "mad" => match d.require(&["lo", "hi", "wide"])? {
            "lo" => d.map(|[a, b, c]| a.wrapping_mul(b).wrapping_add(c)),
            "hi" => d.map_rare(move |[a, b, c]| high_product(ty, a, b).wrapping_add(c)),
            _ => d.map(move |[a, b, c]| ty.extend(a).wrapping_mul(ty.extend(b)).wrapping_add(c)),
        },
        // PTX leaves the result of a division by zero open.
        "div" => {
            d.map_rare(move |[a, b]| ty.value(a).checked_div(ty.value(b)).unwrap_or(-1) as u64)
        }
        "rem" => {
            d.map_rare(move |[a, b]| ty.value(a).checked_rem(ty.value(b)).unwrap_or(-1) as u64)
        }
        "abs" => d.map_rare(move |[a]| ty.value(a).unsigned_abs() as u64),
        "neg" => d.map(|[a]| a.wrapping_neg()),
        "min" => d.map(move |[a, b]| if ty.rank(a) < ty.rank(b) { a } else { b }),
        "max" => d.map(move |[a, b]| if ty.rank(a) > ty.rank(b) { a } else { b }),
        "and" => d.map(|[a, b]| a & b),
        "or" => d.map(|[a, b]| a | b),
        "xor" => d.map(|[a, b]| a ^ b),
        "not" => d.map(|[a]| !a),
        "cnot" => d.map_rare(move |[a]| u64::from(a & mask == 0)),
        "shl" | "shr" => shift(d, name, ty),
        "popc" => d.map_rare(move |[a]| (a & mask).count_ones().into()),
        "clz" => d.map_rare(move |[a]| ((a & mask).leading_zeros() - (64 - bits)).into()),
        "brev" => d.map_rare(move |[a]| a.reverse_bits() >> (64 - bits)),
        "bfind" => {
            let from_top = d.take("shiftamt");
            d.map_rare(move |[a]| {
                let significant = if ty.value(a) < 0 { !a } else { a } & mask;
                significant
                    .checked_ilog2()
                    .map_or(u32::MAX, |top| if from_top { bits - 1 - top } else { top })
                    .into()
            })
        }
        "bfe" => d.map(move |[a, start, length]| {
            let (start, length) = (start as u8, u32::from(length as u8).min(bits));
            let field = (ty.value(a) >> start.min(127)) as u64;
            if length == 0 { 0 } else { Type { bits: length, ..ty }.extend(field) }
        }),
        "bfi" => d.map_rare(|[field, into, start, length]| {
            let (start, length) = ((start as u8).min(64), (length as u8).min(64));
            let place = (((1u128 << length) - 1) << start) as u64;
            into & !place | (u128::from(field) << start) as u64 & place
        }),
        "shf" => {
            let (left, clamp) =
                (d.require(&["l", "r"])? == "l", d.require(&["clamp", "wrap"])? == "clamp");
            d.map_rare(move |[low, high, count]| {
                let count = if clamp { (count as u32).min(32) } else { count as u32 & 31 };
                if left { join(low, high) << count >> 32 } else { join(low, high) >> count }
            })
        }
        "prmt" => d.map(|[low, high, selectors]| {
            (0..4).fold(0, |result, index| {
                let selector = selectors >> (4 * index);
                let byte = (join(low, high) >> (8 * (selector & 7))) as i8;
                result
                    | u64::from(if selector & 8 == 0 { byte } else { byte >> 7 } as u8)
                        << (8 * index)
            })
        }),
        "lop3" => d.map_rare(|[a, b, c, table]| {
            let pick = |value: u64, wanted: u64| if wanted == 0 { !value } else { value };
            let rows = (0..8).filter(|row| table >> row & 1 == 1);
            rows.fold(0, |result, row| {
                result | pick(a, row & 4) & pick(b, row & 2) & pick(c, row & 1)
            })
        }),
        _ => unknown(name),
    }
}

fn join(low: u64, high: u64) -> u64 {
    high << 32 | low & 0xffff_ffff
}

fn high_product(ty: Type, a: u64, b: u64) -> u64 {
    (ty.value(a).wrapping_mul(ty.value(b)) >> ty.bits) as u64
}

fn shift(d: &mut Decoder, name: &str, ty: Type) -> Result {
    // One count for all lanes lets the CPU shift several at once.
    if let [_, _, Operand::Number(count @ 0..64)] = *d.operands.as_slice()
        && !ty.is_signed()
    {
        let mask = ty.mask();
        return if name == "shl" {
            d.map(move |[a, _]| a << count)
        } else {
            d.map(move |[a, _]| (a & mask) >> count)
        };
    }
    match name {
        "shl" => d.map(|[a, count]| a.checked_shl(count as u32).unwrap_or(0)),
        _ => d.map(move |[a, count]| (ty.value(a) >> (count as u32).min(127)) as u64),
    }
}

fn with_carry(d: &mut Decoder, name: &str, ty: Type) -> Result {
    ensure!(ty.bits >= 32, InvalidPtx, "carries need 32 or 64 bits");
    let (carry_in, carry_out, subtract) =
        (name.ends_with('c'), d.take("cc"), name.starts_with("sub"));
    let (to, a) = (d.destination()?, d.source()?);
    let (high, factor) = match name.starts_with("mad") {
        true => (d.require(&["lo", "hi"])? == "hi", d.source()?),
        false => (false, d.out.constant(1)),
    };
    let b = d.source()?;
    d.simple(move |lanes| {
        for lane in each(lanes.mask) {
            let [a, factor, b, carry] =
                [a, factor, b, Register::CARRY].map(|source| lanes.row(source)[lane]);
            let first = if high { high_product(ty, a, factor) } else { a.wrapping_mul(factor) };
            let second = i128::from(b & ty.mask()) + i128::from(carry & u64::from(carry_in));
            let total = i128::from(first & ty.mask()) + if subtract { -second } else { second };
            lanes.row_mut(to)[lane] = total as u64;
            if carry_out {
                lanes.row_mut(Register::CARRY)[lane] = (total >> ty.bits) as u64 & 1;
            }
        }
    })
}
