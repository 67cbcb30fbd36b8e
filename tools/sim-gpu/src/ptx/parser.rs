//! The structure of a module: directives, variables, functions and blocks.

use super::decode::{self, Builder, Function};
use super::lexer::Tokens;
use super::operand::{self, Operand, Scope, Variable};
use super::types::Type;
use super::{Kernel, Program};
use crate::error::{Result, bail, ensure, error};
use crate::vm::{Predicate, Register, SPECIAL_REGISTERS, Space};

pub fn parse(text: &str) -> Result<Program> {
    let specials = SPECIAL_REGISTERS.iter().zip(Register::FIRST_SPECIAL.0..);
    let mut builtin = Scope::default();
    builtin
        .names
        .extend(specials.map(|(special, index)| (special.0, Operand::Register(Register(index)))));
    builtin
        .names
        .extend([("_", Operand::Register(Register::SINK)), ("WARP_SZ", Operand::Number(32))]);
    let clocks = [
        ("%globaltimer", 0),
        ("%globaltimer_lo", 0),
        ("%globaltimer_hi", 32),
        ("%clock", 0),
        ("%clock64", 0),
    ];
    builtin.names.extend(clocks.map(|(name, shift)| (name, Operand::Clock(shift))));

    let next_register = Register::FIRST_SPECIAL.0 as usize + SPECIAL_REGISTERS.len();
    let mut parser = Parser {
        tokens: Tokens::new(text),
        scopes: vec![builtin],
        out: Builder::default(),
        next_register,
    };
    parser.out.label(); // Label zero means "no caller".
    if let Err(mut error) = parser.module() {
        let line = parser.tokens.line();
        let source: String =
            text.lines().nth(line as usize - 1).unwrap_or("").trim().chars().take(120).collect();
        error.message = format!("PTX line {line}: {}: {source}", error.message);
        return Err(error);
    }
    let mut program = parser.out.program;
    program.shared_bytes = program.shared_bytes.next_multiple_of(16);
    program.frame_bytes = program.frame_bytes.next_multiple_of(16);
    program.argument_bytes = program.argument_bytes.next_multiple_of(16);
    Ok(program)
}

struct Parser<'a> {
    tokens: Tokens<'a>,
    scopes: Vec<Scope<'a>>,
    out: Builder,
    next_register: usize,
}

struct Declaration<'a> {
    name: &'a str,
    element: usize,
    align: usize,
    size: usize,
}

impl Declaration<'_> {
    /// Reserves room at the end of a space that is `used` this far.
    fn place(&self, space: Space, used: &mut usize) -> Variable {
        let offset = used.next_multiple_of(self.align);
        *used = offset + self.size;
        Variable { space, base: None, offset, size: self.size }
    }
}

impl<'a> Parser<'a> {
    fn module(&mut self) -> Result {
        self.tokens.expect(".version")?;
        let version = self.tokens.take()?.replace('.', "").parse();
        self.out.program.version = version.map_err(|_| error!(InvalidPtx, "unknown version"))?;
        self.tokens.expect(".target")?;
        let target = self.tokens.take()?.strip_prefix("sm_").and_then(|number| number.parse().ok());
        self.out.program.architecture =
            target.ok_or_else(|| error!(InvalidPtx, "unknown target"))?;
        self.tokens.expect(".address_size")?;
        self.tokens.expect("64")?;
        while !self.tokens.peek().is_empty() {
            match self.tokens.take()? {
                ".visible" | ".weak" | ".extern" => {}
                ".entry" => self.function(true)?,
                ".func" => self.function(false)?,
                ".section" => self.tokens.skip_past("}")?,
                directive => self.directive(directive)?,
            }
        }
        for (name, operand) in &self.scopes[0].names {
            let undefined = matches!(operand, Operand::Label(label) if !self.out.is_placed(*label));
            ensure!(!undefined, InvalidPtx, "the function `{name}` is declared but not defined");
        }
        Ok(())
    }

    fn directive(&mut self, directive: &str) -> Result {
        match directive {
            ".file" | ".loc" => self.tokens.skip_line(),
            ".pragma" => self.tokens.skip_past(";")?,
            ".global" | ".const" => self.global()?,
            ".shared" | ".local" | ".param" => {
                let declared = self.declaration()?;
                let program = &mut self.out.program;
                let variable = match directive {
                    ".shared" if declared.size == 0 => Variable {
                        space: Space::Shared,
                        base: Some(Register::DYNAMIC_SHARED),
                        offset: 0,
                        size: 0,
                    },
                    ".shared" => declared.place(Space::Shared, &mut program.shared_bytes),
                    _ => declared.place(Space::Local, &mut program.frame_bytes),
                };
                self.define(declared.name, Operand::Variable(variable));
                self.tokens.expect(";")?;
            }
            _ => bail!(InvalidPtx, "unknown directive `{directive}`"),
        }
        Ok(())
    }

    fn define(&mut self, name: &'a str, meaning: Operand) {
        self.scope().names.insert(name, meaning);
    }

    fn scope(&mut self) -> &mut Scope<'a> {
        self.scopes.last_mut().expect("the module's scope is never closed")
    }

    fn element_type(&mut self) -> Result<Type> {
        let name = self.tokens.take()?;
        name.strip_prefix('.')
            .and_then(Type::named)
            .ok_or_else(|| error!(InvalidPtx, "unknown type `{name}`"))
    }

    /// `.align 8 .b8 name[24]`
    fn declaration(&mut self) -> Result<Declaration<'a>> {
        let align = if self.tokens.accept(".align") { self.tokens.size()? } else { 1 };
        let element = self.element_type()?.bytes();
        // These describe what a pointer parameter points at, not the parameter.
        if self.tokens.accept(".ptr") {
            self.tokens.accept(".global");
            if self.tokens.accept(".align") {
                self.tokens.size()?;
            }
        }
        let name = self.tokens.take()?;
        let mut size = element;
        if self.tokens.accept("[") {
            size *= if self.tokens.peek() == "]" { 0 } else { self.tokens.size()? };
            self.tokens.expect("]")?;
        }
        Ok(Declaration { name, element, align: align.max(element), size })
    }

    fn global(&mut self) -> Result {
        let declared = self.declaration()?;
        let mut used = self.out.program.globals.len();
        let variable =
            Variable { base: Some(Register::GLOBALS), ..declared.place(Space::Global, &mut used) };
        let mut values = if self.tokens.accept("=") {
            operand::list(&mut self.tokens, &self.scopes, ";")?
        } else {
            self.tokens.expect(";")?;
            Vec::new()
        };
        if let [Operand::List(list)] = &mut values[..] {
            values = std::mem::take(list);
        }
        ensure!(
            values.len() * declared.element <= declared.size,
            InvalidPtx,
            "too many initial values"
        );
        let program = &mut self.out.program;
        program.globals.resize(used, 0);
        for (value, bytes) in
            values.iter().zip(program.globals[variable.offset..].chunks_mut(declared.element))
        {
            let value = match *value {
                Operand::Number(number) => number,
                Operand::Label(function) => function.into(),
                _ => bail!(InvalidPtx, "an initial value must be a number or a function"),
            };
            bytes.copy_from_slice(&value.to_le_bytes()[..declared.element]);
        }
        program.global_names.insert(declared.name.to_owned(), (variable.offset, variable.size));
        self.define(declared.name, Operand::Variable(variable));
        Ok(())
    }

    fn registers(&mut self, count: usize) -> Register {
        self.next_register += count;
        self.out.program.registers = self.out.program.registers.max(self.next_register);
        Register((self.next_register - count) as u32)
    }

    /// `.b32 a, b, %r<12>;`
    fn declare_registers(&mut self) -> Result {
        self.element_type()?;
        loop {
            let name = self.tokens.take()?;
            if self.tokens.accept("<") {
                let count = self.tokens.size()?;
                let first = self.registers(count);
                self.scope().ranges.push((name, first, count));
                self.tokens.expect(">")?;
            } else {
                let register = self.registers(1);
                self.define(name, Operand::Register(register));
            }
            if !self.tokens.accept(",") {
                return self.tokens.expect(";");
            }
        }
    }

    /// A list of parameters in parentheses, if there is one. Those of a device function lie in its frame.
    fn parameters(&mut self, is_kernel: bool) -> Result<Vec<Variable>> {
        let (mut parameters, mut used) = (Vec::new(), 0);
        if self.tokens.accept("(") {
            while !self.tokens.accept(")") {
                self.tokens.accept(",");
                self.tokens.expect(".param")?;
                let declared = self.declaration()?;
                let variable = match is_kernel {
                    true => declared.place(Space::Parameter, &mut used),
                    false => declared.place(Space::Local, &mut self.out.program.frame_bytes),
                };
                self.define(declared.name, Operand::Variable(variable));
                parameters.push(variable);
            }
        }
        Ok(parameters)
    }

    fn dimensions(&mut self) -> Result<[u32; 3]> {
        let mut dimensions = [self.tokens.size()? as u32, 1, 1];
        for dimension in &mut dimensions[1..] {
            if self.tokens.accept(",") {
                *dimension = self.tokens.size()? as u32;
            }
        }
        Ok(dimensions)
    }

    fn function(&mut self, is_kernel: bool) -> Result {
        self.scopes.push(Scope::default());
        let results = self.parameters(false)?;
        let name = self.tokens.take()?;
        let parameters = self.parameters(is_kernel)?;
        let (mut max_threads, mut required_block) = (1024, None);
        let has_body = loop {
            match self.tokens.take()? {
                ".maxntid" => {
                    max_threads = self.dimensions()?.into_iter().fold(1, u32::saturating_mul)
                }
                ".reqntid" => required_block = Some(self.dimensions()?),
                ".minnctapersm" | ".maxnreg" => drop(self.tokens.size()?),
                ".noreturn" => {}
                ";" => break false,
                "{" => break true,
                directive => bail!(InvalidPtx, "unknown directive `{directive}`"),
            }
        };
        let label = match self.scopes[0].names.get(name) {
            Some(&Operand::Label(label)) => label,
            _ => self.out.label(),
        };
        self.scopes[0].names.insert(name, Operand::Label(label));
        if has_body {
            // Another function may be running, so this one shares no register with those before it.
            self.next_register = self.next_register.max(self.out.program.registers);
            let link = self.registers(1);
            let start = self.out.place(label);
            self.out.line = self.tokens.line();
            self.out.function = (!is_kernel).then_some(Function { link, results });
            if is_kernel {
                let parameters =
                    parameters.iter().map(|parameter| (parameter.offset, parameter.size)).collect();
                let kernel = Kernel {
                    name: name.to_owned(),
                    start,
                    parameters,
                    max_threads,
                    required_block,
                };
                self.out.program.kernels.push(kernel);
            } else {
                self.out.prologue(link, &parameters);
            }
            self.block()?;
            decode::instruction(&mut self.out, None, "ret", Vec::new())?;
        }
        self.scopes.pop();
        Ok(())
    }

    /// The statements up to the closing brace.
    fn block(&mut self) -> Result {
        ensure!(self.scopes.len() < 64, InvalidPtx, "blocks are nested too deeply");
        let next_register = self.next_register;
        self.scopes.push(Scope::default());
        for name in self.tokens.labels_ahead() {
            let label = self.out.label();
            self.define(name, Operand::Label(label));
        }
        loop {
            match self.tokens.take()? {
                "}" => break,
                "{" => self.block()?,
                ";" => {}
                ".reg" => self.declare_registers()?,
                directive if directive.starts_with('.') => self.directive(directive)?,
                name if self.tokens.accept(":") => self.labelled(name)?,
                first => self.instruction(first)?,
            }
        }
        self.scopes.pop();
        self.next_register = next_register;
        Ok(())
    }

    fn labelled(&mut self, name: &'a str) -> Result {
        if self.tokens.accept(".branchtargets") {
            let targets = operand::list(&mut self.tokens, &self.scopes, ";")?;
            let targets = targets.iter().map(|target| match target {
                Operand::Label(label) => Ok(*label),
                _ => bail!(InvalidPtx, "a branch target must be a label"),
            });
            let table = Operand::Table(targets.collect::<Result<_>>()?);
            self.define(name, table);
        } else if self.tokens.accept(".callprototype") || self.tokens.accept(".calltargets") {
            self.tokens.skip_past(";")?;
        } else if let Operand::Label(label) = operand::lookup(&self.scopes, name)? {
            self.out.place(label);
        }
        Ok(())
    }

    fn instruction(&mut self, mut opcode: &'a str) -> Result {
        let mut guard = None;
        if opcode == "@" {
            let negated = self.tokens.accept("!");
            let Operand::Register(register) = operand::lookup(&self.scopes, self.tokens.take()?)?
            else {
                bail!(InvalidPtx, "a guard must be a register");
            };
            guard = Some(Predicate { register, negated });
            opcode = self.tokens.take()?;
        }
        self.out.line = self.tokens.line();
        let operands = operand::list(&mut self.tokens, &self.scopes, ";")?;
        decode::instruction(&mut self.out, guard, opcode, operands)
    }
}
