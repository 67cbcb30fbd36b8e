//! Barriers, and exchanges between the lanes of a warp.

use super::Decoder;
use crate::error::{Result, ensure};
use crate::vm::{Arrival, Lanes, Register, Step, Tally, each};

pub fn decode(d: &mut Decoder, name: &str) -> Result {
    match name {
        "bar" if d.take("warp") => {
            d.require(&["sync"])?;
            let members = d.source()?;
            d.emit(move |lanes| Ok(Step::SyncWarp(members_of(lanes, members)?)))
        }
        "bar" | "barrier" => barrier(d, name),
        "activemask" => {
            d.require(&["b32"])?;
            let to = d.destination()?;
            d.simple(move |lanes| lanes.set(to, |lanes, _| lanes.mask.into()))
        }
        "shfl" => shuffle(d),
        "vote" => {
            let mode = d.require(&["all", "any", "uni", "ballot"])?;
            let is_ballot = mode == "ballot";
            d.require(&[if is_ballot { "b32" } else { "pred" }])?;
            let (if_none, if_some) = (mode == "uni", mode == "any");
            let (to, vote) = (d.destination()?, d.predicate()?);
            together(d, move |lanes| {
                match lanes.predicate(vote) & lanes.mask {
                    votes if is_ballot => lanes.map(to, [], |[]| votes.into()),
                    0 => lanes.set_predicate(to, u32::MAX * u32::from(if_none)),
                    all if all == lanes.mask => lanes.set_predicate(to, u32::MAX),
                    _ => lanes.set_predicate(to, u32::MAX * u32::from(if_some)),
                };
            })
        }
        _ => {
            let operation: fn(i128, i128) -> i128 =
                match d.require(&["add", "min", "max", "and", "or", "xor"])? {
                    "add" => |a, b| a + b,
                    "min" => i128::min,
                    "max" => i128::max,
                    "and" => |a, b| a & b,
                    "or" => |a, b| a | b,
                    _ => |a, b| a ^ b,
                };
            let (ty, (to, [from])) = (d.take_type()?, d.registers()?);
            ensure!(ty.format().is_none(), InvalidPtx, "only integers can be reduced");
            together(d, move |lanes| {
                let result =
                    each(lanes.mask).map(|lane| ty.value(lanes.row(from)[lane])).reduce(operation);
                lanes.map(to, [], |[]| result.unwrap_or(0) as u64);
            })
        }
    }
}

/// Every lane that the active ones name, each of which must name itself.
fn members_of(lanes: &Lanes, members: Register) -> Result<u32> {
    each(lanes.mask).try_fold(0, |all, lane| {
        let named = lanes.row(members)[lane] as u32;
        ensure!(
            named >> lane & 1 == 1,
            IllegalInstruction,
            "lane {lane} is not in its own member mask {named:#x}"
        );
        Ok(all | named)
    })
}

/// Emits an exchange that waits for the lanes in its last operand, and runs once for each distinct set of them.
fn together(d: &mut Decoder, exchange: impl Fn(&mut Lanes) + Send + Sync + 'static) -> Result {
    d.require(&["sync"])?;
    let members = d.source()?;
    d.emit(move |lanes| {
        if members_of(lanes, members)? & lanes.live & !lanes.mask != 0 {
            return Ok(Step::Gather);
        }
        let mut remaining = lanes.mask;
        while let Some(lane) = each(remaining).next() {
            lanes.mask = remaining & lanes.row(members)[lane] as u32;
            remaining &= !lanes.mask;
            exchange(lanes);
        }
        Ok(Step::Next)
    })
}

fn shuffle(d: &mut Decoder) -> Result {
    /// What a lane gets from one that takes no part, which PTX leaves undefined.
    const UNDEFINED: u64 = 0xdead_beef;
    let mode = d.require(&["up", "down", "bfly", "idx"])?.as_bytes()[0];
    d.require(&["b32"])?;
    let ((to, in_range), value, distance, limits) =
        (d.destinations()?, d.source()?, d.source()?, d.source()?);
    together(d, move |lanes| {
        let (values, mut found) = (*lanes.row(value), 0);
        for lane in each(lanes.mask) {
            let (own, b, c) = (
                lane as i32,
                lanes.row(distance)[lane] as i32 & 31,
                lanes.row(limits)[lane] as i32,
            );
            let segment = c >> 8 & 31;
            let limit = own & segment | c & 31 & !segment;
            let other = match mode {
                b'u' => own - b,
                b'd' => own + b,
                b'b' => own ^ b,
                _ => own & segment | b & !segment,
            };
            let exists = if mode == b'u' { other >= limit } else { other <= limit };
            let source = if exists { other as usize } else { lane };
            found |= u32::from(exists) << lane;
            lanes.row_mut(to)[lane] =
                if lanes.mask >> source & 1 == 1 { values[source] } else { UNDEFINED };
        }
        if let Some(in_range) = in_range {
            lanes.set_predicate(in_range, found);
        }
    })
}

fn barrier(d: &mut Decoder, name: &str) -> Result {
    d.take("cta");
    let (aligned, mode) =
        (name == "bar" || d.take("aligned"), d.require(&["sync", "arrive", "red"])?);
    let (waits, mut tally) = (mode != "arrive", None);
    if mode == "red" {
        let kind = match d.require(&["popc", "and", "or"])? {
            "popc" => Tally::Count,
            "and" => Tally::All,
            _ => Tally::Any,
        };
        d.require(&[if kind == Tally::Count { "u32" } else { "pred" }])?;
        tally = Some((kind, d.destination()?));
    }
    let number = d.source()?;
    let threads =
        (d.operands.len() > usize::from(tally.is_some())).then(|| d.source()).transpose()?;
    let vote = tally.map(|_| d.predicate()).transpose()?;
    d.emit(move |lanes| {
        let first = |register| lanes.row(register)[lanes.mask.trailing_zeros() as usize] as u32;
        let (number, threads) = (first(number) as usize, threads.map(first));
        ensure!(number < 16, IllegalInstruction, "there is no barrier {number}");
        ensure!(
            threads.is_none_or(|n| n > 0 && n % 32 == 0),
            IllegalInstruction,
            "a barrier counts whole warps"
        );
        let votes = vote.map_or(0, |vote| lanes.predicate(vote) & lanes.mask).count_ones();
        lanes.arrival = Arrival { number, threads, aligned, waits, votes, tally };
        Ok(Step::Barrier)
    })
}
