//! Names in scope, and the operands that refer to them.

use std::collections::HashMap;

use super::lexer::Tokens;
use crate::error::{Result, bail, error};
use crate::vm::{Register, Space};

#[derive(Clone, Copy)]
pub struct Variable {
    pub space: Space,
    /// The variable lies at `offset` from this register, or from zero.
    pub base: Option<Register>,
    pub offset: usize,
    pub size: usize,
}

#[derive(Clone)]
pub enum Operand {
    Register(Register),
    /// `!p`
    Not(Register),
    /// `p|q`
    Pair(Register, Register),
    Number(u64),
    Variable(Variable),
    Label(u32),
    /// The labels of a `.branchtargets`.
    Table(Vec<u32>),
    /// `%globaltimer` and its kin, shifted right by this much.
    Clock(u32),
    /// `[base + offset]`
    Address(Box<Operand>, u64),
    /// `{a, b}` or `(a, b)`
    List(Vec<Operand>),
}

/// The names that one pair of braces declares.
#[derive(Default)]
pub struct Scope<'a> {
    pub names: HashMap<&'a str, Operand>,
    /// `%r<12>`: the prefix, the first register and the count.
    pub ranges: Vec<(&'a str, Register, usize)>,
}

pub fn lookup(scopes: &[Scope], name: &str) -> Result<Operand> {
    let prefix = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
    let index = name[prefix.len()..].parse().unwrap_or(usize::MAX);
    let within = |scope: &Scope| match scope
        .ranges
        .iter()
        .find(|range| range.0 == prefix && index < range.2)
    {
        Some((_, first, _)) => Some(Operand::Register(Register(first.0 + index as u32))),
        None => scope.names.get(name).cloned(),
    };
    scopes.iter().rev().find_map(within).ok_or_else(|| error!(InvalidPtx, "unknown name `{name}`"))
}

/// Parses operands separated by commas, and the token `end` after them.
pub fn list(tokens: &mut Tokens, scopes: &[Scope], end: &str) -> Result<Vec<Operand>> {
    let mut operands = Vec::with_capacity(4);
    while !tokens.accept(end) {
        if !operands.is_empty() {
            tokens.expect(",")?;
        }
        operands.push(match tokens.peek() {
            "{" | "(" if end == ";" => {
                let end = if tokens.take()? == "{" { "}" } else { ")" };
                Operand::List(list(tokens, scopes, end)?)
            }
            "[" => {
                tokens.take()?;
                let base = simple(tokens, scopes)?;
                let offset = if tokens.accept("+") { tokens.number()? } else { 0 };
                tokens.expect("]")?;
                Operand::Address(Box::new(base), offset)
            }
            _ => simple(tokens, scopes)?,
        });
    }
    Ok(operands)
}

fn simple(tokens: &mut Tokens, scopes: &[Scope]) -> Result<Operand> {
    let register = |tokens: &mut Tokens| match lookup(scopes, tokens.take()?)? {
        Operand::Register(register) => Ok(register),
        _ => bail!(InvalidPtx, "expected a register"),
    };
    if tokens.peek().starts_with(|first: char| first == '-' || first.is_ascii_digit()) {
        return tokens.number().map(Operand::Number);
    }
    if tokens.accept("!") {
        return register(tokens).map(Operand::Not);
    }
    Ok(match lookup(scopes, tokens.take()?)? {
        Operand::Register(first) if tokens.accept("|") => Operand::Pair(first, register(tokens)?),
        operand => operand,
    })
}
