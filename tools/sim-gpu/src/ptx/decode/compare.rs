//! Instructions that make or use predicates.

use super::float::to_f32;
use super::{Decoder, unknown};
use crate::error::{Result, bail, ensure};
use crate::ptx::softfloat::Format;
use crate::ptx::types::{Kind, Type};
use crate::vm::{Lanes, Register};

pub fn decode(d: &mut Decoder, name: &str) -> Result {
    let ty = d.take_type()?;
    match name {
        "setp" => {
            let (to, inverse) = d.destinations()?;
            comparison(d, ty, move |lanes, holds, fails| {
                lanes.set_predicate(to, holds);
                if let Some(inverse) = inverse {
                    lanes.set_predicate(inverse, fails);
                }
            })
        }
        "set" => {
            ensure!(!matches!(ty.kind, Kind::FloatPair(_)), InvalidPtx, "pairs cannot be compared");
            let (to, from, truth) =
                (d.destination()?, d.take_type()?, ty.format().map_or(u64::MAX, Format::one));
            comparison(d, from, move |lanes, holds, _| {
                lanes.set(to, |_, lane| truth * u64::from(holds >> lane & 1))
            })
        }
        "selp" => {
            let ((to, [a, b]), choice) = (d.registers()?, d.predicate()?);
            d.simple(move |lanes| match lanes.predicate(choice) & lanes.mask {
                0 => lanes.map(to, [b], |[b]| b),
                all if all == lanes.mask => lanes.map(to, [a], |[a]| a),
                some => lanes.set(to, |lanes, lane| {
                    lanes.row(if some >> lane & 1 == 1 { a } else { b })[lane]
                }),
            })
        }
        _ => {
            let Kind::Float(format) = ty.kind else { return unknown(name) };
            let (infinity, subnormal) =
                (format.infinity(), format.infinity() & format.infinity().wrapping_neg());
            let class =
                d.require(&["finite", "infinite", "number", "notanumber", "normal", "subnormal"])?;
            // PTX counts zero as normal.
            let (magnitudes, or_zero) = match class {
                "finite" => (0..infinity, false),
                "infinite" => (infinity..infinity + 1, false),
                "number" => (0..infinity + 1, false),
                "notanumber" => (infinity + 1..format.sign(), false),
                "normal" => (subnormal..infinity, true),
                _ => (1..subnormal, false),
            };
            let (to, [a]) = d.registers()?;
            d.simple(move |lanes| {
                let is_member = |size| magnitudes.contains(&size) || or_zero && size == 0;
                lanes.set_predicate(to, lanes.test([a], |[a]| is_member(format.absolute(a))));
            })
        }
    }
}

/// Logic on predicates.
pub fn logic(d: &mut Decoder, name: &str) -> Result {
    let (to, a) = (d.destination()?, d.predicate()?);
    let (operation, b): (fn(u32, u32) -> u32, _) = match name {
        "mov" => (|a, _| a, a),
        "not" => (|a, _| !a, a),
        "and" | "or" | "xor" => (boolean(name), d.predicate()?),
        _ => return unknown(name),
    };
    d.simple(move |lanes| {
        lanes.set_predicate(to, operation(lanes.predicate(a), lanes.predicate(b)))
    })
}

fn boolean(name: &str) -> fn(u32, u32) -> u32 {
    match name {
        "and" => |a, b| a & b,
        "or" => |a, b| a | b,
        _ => |a, b| a ^ b,
    }
}

/// Emits a comparison, which hands `store` the lanes where it holds and those where it fails.
fn comparison(
    d: &mut Decoder,
    ty: Type,
    store: impl Fn(&mut Lanes, u32, u32) + Send + Sync + 'static,
) -> Result {
    let operands = [d.source()?, d.source()?];
    let test = match ty.kind {
        Kind::Float(format) => float_test(d, format, operands)?,
        Kind::FloatPair(_) => bail!(InvalidPtx, "pairs cannot be compared"),
        _ => integer_test(d, ty, operands)?,
    };
    let combine = match d.take_any(&["and", "or", "xor"]) {
        Some(name) => Some((boolean(name), d.predicate()?)),
        None => None,
    };
    d.simple(move |lanes| {
        let holds = test(lanes);
        let finish = |result| {
            combine.map_or(result, |(operation, other)| operation(result, lanes.predicate(other)))
        };
        let (holds, fails) = (finish(holds), finish(!holds));
        store(lanes, holds, fails);
    })
}

type Test = Box<dyn Fn(&Lanes) -> u32 + Send + Sync>;

fn integer_test(d: &mut Decoder, ty: Type, [a, b]: [Register; 2]) -> Result<Test> {
    let relation = d.require(&["eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs"])?;
    let flip = if matches!(relation, "ne" | "le" | "ls" | "ge" | "hs") { u32::MAX } else { 0 };
    let operands = if matches!(relation, "gt" | "hi" | "le" | "ls") { [b, a] } else { [a, b] };
    let (mask, sign) = (ty.mask(), ty.rank(0));
    Ok(match relation {
        "eq" | "ne" => {
            Box::new(move |lanes| lanes.test(operands, |[a, b]| (a ^ b) & mask == 0) ^ flip)
        }
        _ => Box::new(move |lanes| {
            lanes.test(operands, |[a, b]| (a & mask ^ sign) < (b & mask ^ sign)) ^ flip
        }),
    })
}

fn float_test(d: &mut Decoder, format: Format, operands: [Register; 2]) -> Result<Test> {
    // A relation's place in this list, plus one, has a bit for each of less, equal, greater and unordered.
    const RELATIONS: [&str; 14] = [
        "lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu", "neu", "geu",
    ];
    let relation = d.require(&RELATIONS)?;
    let accepted = 1 + RELATIONS.iter().take_while(|name| **name != relation).count();
    let accepts = move |order: Option<std::cmp::Ordering>| {
        accepted >> order.map_or(3, |o| o as i32 + 1) & 1 == 1
    };
    let flush = d.take("ftz");
    if format == Format::F32 && !flush {
        return Ok(Box::new(move |lanes| {
            lanes.test(operands, |[a, b]| accepts(to_f32(a).partial_cmp(&to_f32(b))))
        }));
    }
    let value = move |bits| format.widen(if flush { format.flush_subnormal(bits) } else { bits });
    Ok(Box::new(move |lanes| {
        lanes.test(operands, |[a, b]| accepts(value(a).partial_cmp(&value(b))))
    }))
}
