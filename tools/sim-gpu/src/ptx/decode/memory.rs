//! Loads, stores, atomics and fences.

use std::sync::atomic::{Ordering, fence};

use super::Decoder;
use crate::error::{Result, bail, ensure};
use crate::ptx::operand::Operand;
use crate::ptx::softfloat::{Format, Rounding};
use crate::ptx::types::{Kind, Type};
use crate::vm::{Address, Register, Space};

const SCOPES: [&str; 3] = ["cta", "gpu", "sys"];

pub fn decode(d: &mut Decoder, name: &str) -> Result {
    match name {
        "ld" | "ldu" => load_or_store(d, false),
        "st" => load_or_store(d, true),
        "atom" | "red" => atomic(d, name == "atom"),
        "cvta" => {
            d.require(&["u64"])?;
            let (to_space, space) = (d.take("to"), space(d));
            ensure!(space != Space::Generic, InvalidPtx, "the state space is missing");
            let to = d.destination()?;
            let operand = d.operand()?;
            let Address { base, offset, .. } = address_of(d, &operand, 0, space)?;
            let offset = if to_space {
                offset.wrapping_sub(space.window())
            } else {
                offset + space.window()
            };
            d.simple(move |lanes| lanes.map(to, [base], |[base]| base.wrapping_add(offset)))
        }
        "isspacep" => {
            let (space, (to, from)) = (space(d), d.registers::<1>()?);
            d.simple(move |lanes| {
                lanes.set_predicate(to, lanes.test(from, |[a]| Space::of(a) == space))
            })
        }
        _ => {
            if name == "fence" {
                d.take_any(&["sc", "acq_rel", "acquire", "release"]);
            }
            d.require(if name == "fence" { &SCOPES } else { &["cta", "gl", "sys"] })?;
            d.simple(|_| fence(Ordering::SeqCst))
        }
    }
}

fn space(d: &mut Decoder) -> Space {
    match d.take_any(&[
        "global",
        "const",
        "shared",
        "shared::cta",
        "local",
        "param",
        "param::entry",
        "param::func",
    ]) {
        None => Space::Generic,
        Some("global" | "const") => Space::Global,
        Some("shared" | "shared::cta") => Space::Shared,
        Some("local") => Space::Local,
        Some(_) if d.out.function.is_some() => Space::Local,
        Some(_) => Space::Parameter,
    }
}

fn address_of(d: &mut Decoder, base: &Operand, offset: u64, space: Space) -> Result<Address> {
    let Operand::Variable(variable) = base else {
        return Ok(Address { base: d.readable(base)?, offset, space });
    };
    // The arguments of a call are `.param` variables too, and lie in local memory.
    let fits = [Space::Generic, variable.space].contains(&space)
        || (space, variable.space) == (Space::Parameter, Space::Local);
    ensure!(fits, InvalidPtx, "the variable is in another state space");
    let base = variable.base.unwrap_or_else(|| d.out.constant(0));
    Ok(Address { base, offset: offset.wrapping_add(variable.offset as u64), space: variable.space })
}

fn address(d: &mut Decoder, space: Space) -> Result<Address> {
    let Operand::Address(base, offset) = d.operand()? else {
        bail!(InvalidPtx, "expected an address")
    };
    address_of(d, &base, offset, space)
}

fn load_or_store(d: &mut Decoder, stores: bool) -> Result {
    let order =
        d.take_any(&["weak", "volatile", "relaxed", if stores { "release" } else { "acquire" }]);
    if matches!(order, Some("relaxed" | "release" | "acquire")) {
        d.require(&SCOPES)?;
    }
    let strong = order.is_some_and(|order| order != "weak");
    // Hints to the caches change no result.
    d.take_any(if stores { &["wb", "cg", "cs", "wt"] } else { &["ca", "cg", "cs", "lu", "cv"] });
    d.take_any(&[
        "L1::evict_normal",
        "L1::evict_unchanged",
        "L1::evict_first",
        "L1::evict_last",
        "L1::no_allocate",
    ]);
    if !stores {
        d.take("nc");
        d.take_any(&["L2::64B", "L2::128B", "L2::256B"]);
    }
    let (space, ty) = (space(d), d.take_type()?);
    let count = d.take_any(&["v2", "v4"]).map_or(1, |vector| if vector == "v2" { 2 } else { 4 });
    let (at, values) = if stores {
        (address(d, space)?, d.operand()?)
    } else {
        let values = d.operand()?;
        (address(d, space)?, values)
    };
    let values = if let Operand::List(values) = values { values } else { vec![values] };
    ensure!(values.len() == count, InvalidPtx, "expected {count} values");
    let mut registers = [Register::SINK; 4];
    for (register, value) in registers.iter_mut().zip(&values) {
        *register = if stores { d.readable(value)? } else { Decoder::writable(value)? };
    }
    macro_rules! sized {
        ($(($bytes:literal, $count:literal)),*) => {
            match (ty.bytes(), count) {
                $(($bytes, $count) if stores => d.emit(move |lanes| lanes.store::<$bytes, $count>(at, registers, strong)),
                ($bytes, $count) => d.emit(move |lanes| {
                    let step = lanes.load::<$bytes, $count>(at, registers, strong)?;
                    if ty.is_signed() && $bytes < 8 {
                        extend(lanes, ty, &registers[..$count]);
                    }
                    Ok(step)
                }),)*
                _ => bail!(InvalidPtx, "an access is at most 16 bytes wide"),
            }
        };
    }
    sized!((1, 1), (1, 2), (1, 4), (2, 1), (2, 2), (2, 4), (4, 1), (4, 2), (4, 4), (8, 1), (8, 2))
}

#[inline(never)]
fn extend(lanes: &mut crate::vm::Lanes, ty: Type, registers: &[Register]) {
    for &register in registers {
        lanes.map(register, [register], |[value]| ty.extend(value));
    }
}

fn atomic(d: &mut Decoder, returns: bool) -> Result {
    d.take_any(&["relaxed", "acquire", "release", "acq_rel"]);
    d.take_any(&SCOPES);
    let (space, ty) = (space(d), d.take_type()?);
    ensure!(
        ty.bits >= 32 && !matches!(ty.kind, Kind::FloatPair(_)),
        InvalidPtx,
        "narrow atomics are not simulated"
    );
    let name =
        d.require(&["add", "and", "or", "xor", "min", "max", "inc", "dec", "exch", "cas"])?;
    let update: fn(Type, [u64; 3]) -> u64 = match (name, ty.format()) {
        ("add", Some(Format::F32)) => |_, [old, b, _]| {
            let flush = |bits| Format::F32.flush_subnormal(bits);
            flush(Format::F32.fma([flush(old), Format::F32.one(), flush(b)], Rounding::NearestEven))
        },
        ("add", Some(_)) => |_, [old, b, _]| (f64::from_bits(old) + f64::from_bits(b)).to_bits(),
        (_, Some(_)) => return super::unknown(name),
        ("add", _) => |_, [old, b, _]| old.wrapping_add(b),
        ("and", _) => |_, [old, b, _]| old & b,
        ("or", _) => |_, [old, b, _]| old | b,
        ("xor", _) => |_, [old, b, _]| old ^ b,
        ("min", _) => |ty, [old, b, _]| ty.value(old).min(ty.value(b)) as u64,
        ("max", _) => |ty, [old, b, _]| ty.value(old).max(ty.value(b)) as u64,
        ("inc", _) => |_, [old, b, _]| if old >= b { 0 } else { old + 1 },
        ("dec", _) => |_, [old, b, _]| if old == 0 || old > b { b } else { old - 1 },
        ("exch", _) => |_, [_, b, _]| b,
        _ => |_, [old, b, c]| if old == b { c } else { old },
    };
    let to = if returns { d.destination()? } else { Register::SINK };
    let (at, b) = (address(d, space)?, d.source()?);
    let c = if name == "cas" { d.source()? } else { b };
    d.emit(move |lanes| {
        lanes.atomic(at, ty.bytes(), to, [b, c], &|values| {
            update(ty, values.map(|value| value & ty.mask())) & ty.mask()
        })
    })
}
