//! Branches and calls. Arguments and results pass through an area of local memory that all functions share.

use super::{Builder, Decoder, Function};
use crate::error::{Result, bail, ensure};
use crate::ptx::operand::{Operand, Variable};
use crate::vm::{Lanes, Register, Space, Step, each};

pub fn decode(d: &mut Decoder, name: &str) -> Result {
    d.take("uni");
    match (name, d.out.function.clone()) {
        ("bra", _) => {
            let Operand::Label(label) = d.operand()? else { bail!(InvalidPtx, "expected a label") };
            d.emit(move |_| Ok(Step::Jump(label)))
        }
        ("brx", _) => {
            d.require(&["idx"])?;
            let index = d.source()?;
            let Operand::Table(labels) = d.operand()? else {
                bail!(InvalidPtx, "expected a list of targets")
            };
            d.emit(move |lanes| {
                for lane in each(lanes.mask) {
                    let index = lanes.row(index)[lane] as u32 as usize;
                    ensure!(
                        index < labels.len(),
                        IllegalInstruction,
                        "branch {index} of a table of {}",
                        labels.len()
                    );
                    lanes.row_mut(Register::TARGET)[lane] = labels[index].into();
                }
                Ok(Step::Scatter(Register::TARGET))
            })
        }
        ("call", _) => call(d),
        ("ret", Some(Function { link, results })) => {
            let results = d.out.transfer(&results);
            d.emit(move |lanes| {
                results.send(lanes);
                lanes.map(Register::TARGET, [link], |[label]| label);
                lanes.map(link, [], |[]| 0);
                Ok(Step::Scatter(Register::TARGET))
            })
        }
        ("ret" | "exit", _) => d.emit(|_| Ok(Step::Exit)),
        ("nanosleep", _) => {
            d.require(&["u32"])?;
            d.source()?;
            // PTX allows a sleep to take no time. The device thread sleeps once every block is waiting.
            d.emit(|lanes| Ok(lanes.spin()))
        }
        _ => d.emit(|_| bail!(LaunchFailed, "the kernel executed `trap`")),
    }
}

fn call(d: &mut Decoder) -> Result {
    let results = variables(d)?;
    let function = d.source()?;
    let arguments = variables(d)?;
    d.operands.next(); // The prototype of an indirect call.
    let back = d.out.label();
    d.emit(move |lanes| {
        arguments.send(lanes);
        lanes.map(Register::RETURN, [], |[]| back.into());
        Ok(Step::Scatter(function))
    })?;
    d.out.place(back);
    d.simple(move |lanes| results.receive(lanes))
}

/// The list in parentheses that comes next, if one does.
fn variables(d: &mut Decoder) -> Result<Transfer> {
    let mut variables = Vec::new();
    if let Some(Operand::List(operands)) = d.peek() {
        for operand in operands {
            match operand {
                Operand::Variable(variable) if variable.space == Space::Local => {
                    variables.push(*variable)
                }
                _ => bail!(InvalidPtx, "arguments and results must be .param variables"),
            }
        }
        d.operands.next();
    }
    Ok(d.out.transfer(&variables))
}

/// For each variable, its place in the frame, its place in the shared area, and its size.
struct Transfer(Vec<(usize, usize, usize)>);

impl Transfer {
    fn send(&self, lanes: &mut Lanes) {
        let area = lanes.program.frame_bytes;
        self.0.iter().for_each(|&(own, shared, size)| lanes.copy_local(own, area + shared, size));
    }

    fn receive(&self, lanes: &mut Lanes) {
        let area = lanes.program.frame_bytes;
        self.0.iter().for_each(|&(own, shared, size)| lanes.copy_local(area + shared, own, size));
    }
}

impl Builder {
    fn transfer(&mut self, variables: &[Variable]) -> Transfer {
        let mut used = 0;
        let places = variables.iter().map(|variable| {
            used += variable.size;
            (variable.offset, used - variable.size, variable.size)
        });
        let transfer = Transfer(places.collect());
        self.program.argument_bytes = self.program.argument_bytes.max(used);
        transfer
    }

    /// Emits the first instruction of a device function.
    pub fn prologue(&mut self, link: Register, parameters: &[Variable]) {
        self.program.links.push(link);
        let parameters = self.transfer(parameters);
        let enter = move |lanes: &mut Lanes| {
            let running = lanes.test([link], |[label]| label != 0) & lanes.mask;
            ensure!(running == 0, LaunchFailed, "recursion is not simulated");
            lanes.map(link, [Register::RETURN], |[label]| label);
            parameters.receive(lanes);
            Ok(Step::Next)
        };
        self.push(None, Box::new(enter));
    }
}
