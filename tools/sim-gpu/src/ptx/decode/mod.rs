//! Turns one instruction into a closure over a warp. Every modifier and operand must be used up.

mod compare;
mod control;
mod convert;
mod float;
mod integer;
mod memory;
mod warp;

use std::collections::HashMap;

use super::operand::{Operand, Variable};
use super::types::{Kind, Type};
use super::{Instruction, Program};
use crate::error::{Result, bail, ensure, error};
use crate::vm::{Lanes, Predicate, Register, Step};

/// A program in the making.
#[derive(Default)]
pub struct Builder {
    pub program: Program,
    pub line: u32,
    /// The device function being decoded; `None` in a kernel.
    pub function: Option<Function>,
    constants: HashMap<u64, Register>,
}

#[derive(Clone)]
pub struct Function {
    pub link: Register,
    pub results: Vec<Variable>,
}

impl Builder {
    const UNPLACED: u32 = u32::MAX;

    pub fn label(&mut self) -> u32 {
        self.program.labels.push(Self::UNPLACED);
        self.program.labels.len() as u32 - 1
    }

    /// Makes `label` mean the next instruction, whose index it returns.
    pub fn place(&mut self, label: u32) -> u32 {
        self.program.labels[label as usize] = self.program.code.len() as u32;
        self.program.code.len() as u32
    }

    pub fn is_placed(&self, label: u32) -> bool {
        self.program.labels[label as usize] != Self::UNPLACED
    }

    fn constant(&mut self, value: u64) -> Register {
        *self.constants.entry(value).or_insert_with(|| {
            self.program.constants.push([value; 32]);
            Register::constant(self.program.constants.len() - 1)
        })
    }

    fn push(&mut self, guard: Option<Predicate>, run: crate::vm::Operation) {
        self.program.code.push(Instruction { run, guard, line: self.line });
    }
}

pub fn instruction(
    out: &mut Builder,
    guard: Option<Predicate>,
    opcode: &str,
    operands: Vec<Operand>,
) -> Result {
    let mut words = opcode.split('.');
    let name = words.next().unwrap_or(opcode);
    let d = &mut Decoder { out, guard, modifiers: words.collect(), operands: operands.into_iter() };
    match name {
        "ld" | "ldu" | "st" | "atom" | "red" | "cvta" | "isspacep" | "fence" | "membar" => {
            memory::decode(d, name)?
        }
        "bra" | "brx" | "call" | "ret" | "exit" | "trap" | "nanosleep" => control::decode(d, name)?,
        "bar" | "barrier" | "shfl" | "vote" | "activemask" | "redux" => warp::decode(d, name)?,
        "setp" | "set" | "selp" | "testp" => compare::decode(d, name)?,
        "cvt" => convert::convert(d)?,
        _ => match d
            .take_type()
            .map_err(|_| error!(InvalidPtx, "unknown opcode or type in `{opcode}`"))?
        {
            ty if ty.kind == Kind::Predicate => compare::logic(d, name)?,
            ty if name == "mov" => convert::mov(d, ty)?,
            ty => match ty.format() {
                Some(format) => float::decode(d, name, ty, format)?,
                None => integer::decode(d, name, ty)?,
            },
        },
    }
    if let Some(modifier) = d.modifiers.first() {
        bail!(InvalidPtx, "unknown modifier `.{modifier}` in `{opcode}`");
    }
    ensure!(d.operands.len() == 0, InvalidPtx, "too many operands");
    Ok(())
}

fn unknown(name: &str) -> Result {
    bail!(InvalidPtx, "unknown opcode `{name}` for this type")
}

/// What is left of an instruction.
struct Decoder<'a> {
    out: &'a mut Builder,
    guard: Option<Predicate>,
    modifiers: Vec<&'a str>,
    operands: std::vec::IntoIter<Operand>,
}

impl<'a> Decoder<'a> {
    fn take_any(&mut self, choices: &[&str]) -> Option<&'a str> {
        let index = self.modifiers.iter().position(|modifier| choices.contains(modifier))?;
        Some(self.modifiers.remove(index))
    }

    fn take(&mut self, modifier: &str) -> bool {
        self.take_any(&[modifier]).is_some()
    }

    fn require(&mut self, choices: &[&str]) -> Result<&'a str> {
        let found = self.take_any(choices);
        found.ok_or_else(|| {
            error!(InvalidPtx, "expected one of the modifiers .{}", choices.join(" ."))
        })
    }

    fn take_type(&mut self) -> Result<Type> {
        let found = self
            .modifiers
            .iter()
            .enumerate()
            .find_map(|(index, name)| Some((index, Type::named(name)?)));
        let (index, ty) =
            found.ok_or_else(|| error!(InvalidPtx, "the type is missing or unknown"))?;
        self.modifiers.remove(index);
        Ok(ty)
    }

    fn peek(&self) -> Option<&Operand> {
        self.operands.as_slice().first()
    }

    fn operand(&mut self) -> Result<Operand> {
        self.operands.next().ok_or_else(|| error!(InvalidPtx, "too few operands"))
    }

    fn readable(&mut self, operand: &Operand) -> Result<Register> {
        match *operand {
            Operand::Register(register) => Ok(register),
            Operand::Number(value) => Ok(self.out.constant(value)),
            Operand::Label(function) => Ok(self.out.constant(function.into())),
            _ => bail!(InvalidPtx, "expected a register or a number"),
        }
    }

    fn writable(operand: &Operand) -> Result<Register> {
        match *operand {
            Operand::Register(register) => Ok(register),
            _ => bail!(InvalidPtx, "expected a register"),
        }
    }

    fn source(&mut self) -> Result<Register> {
        let operand = self.operand()?;
        self.readable(&operand)
    }

    /// The destination, then the sources.
    fn registers<const N: usize>(&mut self) -> Result<(Register, [Register; N])> {
        let (to, mut from) = (self.destination()?, [Register::SINK; N]);
        for source in &mut from {
            *source = self.source()?;
        }
        Ok((to, from))
    }

    fn destination(&mut self) -> Result<Register> {
        Self::writable(&self.operand()?)
    }

    /// `d` or `d|p`
    fn destinations(&mut self) -> Result<(Register, Option<Register>)> {
        match self.operand()? {
            Operand::Pair(first, second) => Ok((first, Some(second))),
            operand => Ok((Self::writable(&operand)?, None)),
        }
    }

    fn predicate(&mut self) -> Result<Predicate> {
        Ok(match self.operand()? {
            Operand::Not(register) => Predicate { register, negated: true },
            Operand::Number(value) => {
                Predicate { register: self.out.constant(0), negated: value != 0 }
            }
            operand => Predicate { register: Self::writable(&operand)?, negated: false },
        })
    }

    fn emit(&mut self, run: impl Fn(&mut Lanes) -> Result<Step> + Send + Sync + 'static) -> Result {
        self.out.push(self.guard, Box::new(run));
        Ok(())
    }

    /// Emits an instruction that neither fails nor branches.
    fn simple(&mut self, run: impl Fn(&mut Lanes) + Send + Sync + 'static) -> Result {
        self.emit(move |lanes| {
            run(lanes);
            Ok(Step::Next)
        })
    }

    /// Emits `d = f(a, b, ...)` for each lane.
    fn map<const N: usize>(
        &mut self,
        f: impl Fn([u64; N]) -> u64 + Copy + Send + Sync + 'static,
    ) -> Result {
        let (to, from) = self.registers()?;
        self.simple(move |lanes| lanes.map(to, from, f))
    }

    /// The same through a function pointer, which keeps rare instructions cheap to compile.
    fn map_rare<const N: usize>(
        &mut self,
        f: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) -> Result {
        self.map_boxed(Box::new(f))
    }

    fn map_boxed<const N: usize>(
        &mut self,
        f: Box<dyn Fn([u64; N]) -> u64 + Send + Sync>,
    ) -> Result {
        let (to, from) = self.registers()?;
        self.simple(move |lanes| lanes.map(to, from, &*f))
    }
}
