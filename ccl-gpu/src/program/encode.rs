//! Writes a script as the words that `kernel/layout.h` describes.

use std::collections::HashMap;

use bytemuck::Zeroable;
use ccl_core::call::Signature;
use ccl_core::plan::{Lane, Phase, Place, Step, Target};
use ccl_core::reduce::MAX_OPERANDS;

use super::Workspace;
use super::script::{PACK_BYTES, Script, Signatures};
use crate::buffers::Buffers;
use crate::layout::*;
use crate::links::Ends;
use crate::{Error, Result};

/// A shorter range is copied sooner than its reader could say that it is done.
const LEAST_LOAN: usize = 32 << 10;
/// What a worker moves in one pass over a reduction.
const BYTES_PER_WORKER: usize = 4 * PACK_BYTES;
const OFFSET_SHIFT: u32 = 12;

/// Where a script will run.
pub struct Environment<'a> {
    /// One for each of the plan's routes.
    pub links: &'a [Ends],
    pub buffers: &'a Buffers,
    /// The addresses from which the plan's offsets count, where they lie in one of `buffers`.
    pub bases: [Option<usize>; 2],
    /// Whether our messages say where they may land, and whether those that we receive may.
    pub offers_landings: bool,
    pub exposes: bool,
    pub blocks: usize,
    pub workspace: Workspace,
}

/// Returns the program's words, and a launch that knows its shape and arithmetic.
pub fn encode(script: &Script, mut environment: Environment<'_>) -> Result<(Vec<u64>, Launch)> {
    let lanes = script.plan.lanes.len();
    let blocks = lanes.clamp(1, environment.blocks.min(MAX_BLOCKS));
    let (mut sections, mut workers) = (Vec::new(), 0);
    for block in 0..blocks {
        let mut section = Section::new(script, &mut environment);
        (block..lanes).step_by(blocks).try_for_each(|lane| section.add_lane(lane))?;
        workers = section.workers.max(workers);
        sections.push(section.finish()?);
    }
    let stride = sections.iter().map(Vec::len).fold(0, usize::max);
    let mut words = Vec::with_capacity(blocks * stride + 2 * script.spoiled.len());
    for (block, section) in sections.into_iter().enumerate() {
        words.extend(section);
        words.resize((block + 1) * stride, 0);
    }
    words.extend(script.spoiled.iter().flat_map(|range| [range.start as u64, range.len() as u64]));

    let workers = workers.next_multiple_of(CONTROL_THREADS).clamp(CONTROL_THREADS, MAX_WORKERS);
    let mut launch = Launch {
        blocks: blocks as u32,
        threads: (CONTROL_THREADS + workers) as u32,
        stride: stride as u32,
        spoiled_ranges: script.spoiled.len() as u32,
        ..Launch::zeroed()
    };
    script.arithmetic.describe(&mut launch);
    Ok((words, launch))
}

/// The part of a program that one block walks.
struct Section<'a, 'e> {
    script: &'a Script,
    environment: &'a mut Environment<'e>,
    ports: Vec<u64>,
    /// By route, and whether it is outgoing.
    port_indices: HashMap<(usize, bool), usize>,
    code: Vec<u64>,
    /// Where in the code each lane and each phase starts.
    lanes: Vec<usize>,
    phases: Vec<usize>,
    bounce_bytes: usize,
    workers: usize,
    /// Of the current lane: its scratch memory, its accumulator, and the ports on which it lends.
    areas: [usize; 2],
    lenders: Vec<usize>,
}

/// An operand's word, and the three more that it has in a direct step.
type Operand = [u64; DIRECT_OPERAND_WORDS];

impl<'a, 'e> Section<'a, 'e> {
    fn new(script: &'a Script, environment: &'a mut Environment<'e>) -> Self {
        let (ports, port_indices, code, lanes, phases, bounce_bytes, workers, areas, lenders) =
            Default::default();
        Self {
            script,
            environment,
            ports,
            port_indices,
            code,
            lanes,
            phases,
            bounce_bytes,
            workers,
            areas,
            lenders,
        }
    }

    fn add_lane(&mut self, index: usize) -> Result<()> {
        let script = self.script;
        let (Lane { phases, scratch, accumulator }, data_type) =
            (&script.plan.lanes[index], script.arithmetic.data_type);
        // Accumulators are written for whole packs of elements.
        let wide_bytes =
            accumulator.next_multiple_of(PACK_BYTES) * data_type.wide_size(script.arithmetic.op);
        let workspace = &mut self.environment.workspace;
        self.areas = [workspace.take(scratch * data_type.size())?, workspace.take(wide_bytes)?];
        self.lanes.push(self.code.len());
        for (number, phase) in phases.iter().enumerate() {
            let signature = match &script.signatures {
                Signatures::Same(signature) => *signature,
                Signatures::PerPhase(signatures) => signatures[index][number],
            };
            let start = self.begin_phase(signature);
            phase.steps.iter().try_for_each(|step| self.add_step(step, phase, signature))?;
            self.end_phase(start, phase.slice * script.unit());
            if number + 1 == phases.len() {
                self.await_loans(signature);
            }
        }
        self.code.push(0);
        Ok(())
    }

    fn begin_phase(&mut self, signature: Signature) -> usize {
        self.phases.push(self.code.len());
        self.code.extend::<[u64; PHASE_WORDS]>([0, signature.0[0]]);
        self.code.len() - PHASE_WORDS
    }

    fn end_phase(&mut self, start: usize, slice_bytes: usize) {
        self.code[start] = (slice_bytes | self.code.len() << 32) as u64;
    }

    /// Once the launch ends, the caller may change what it lent.
    fn await_loans(&mut self, signature: Signature) {
        for ports in std::mem::take(&mut self.lenders).chunks(MAX_OPERANDS) {
            let start = self.begin_phase(signature);
            self.code.extend([0, (ports.len() as u64) << 4 | STEP_DRAINS, signature.0[1]]);
            self.code.extend(ports.iter().map(|&port| KIND_LINK | (port as u64) << OFFSET_SHIFT));
            self.end_phase(start, 1);
        }
    }

    fn add_step(&mut self, step: &Step, phase: &Phase, signature: Signature) -> Result<()> {
        let (script, unit) = (self.script, self.script.unit());
        let mut operands = Vec::with_capacity(step.sources.len() + step.targets.len());
        let mut staged = 0;
        for source in &step.sources {
            let exponent = (script.arithmetic.exponent(step, source) + 16) as u64;
            let word = self.word(source.place, false)? | (staged as u64) << 3 | exponent << 6;
            staged += usize::from(self.may_be_staged(source.place, step));
            operands.push([word, 0, 0, self.landing(step)]);
        }
        for target in &step.targets {
            operands.push(self.target(step, target)?);
        }

        let round = step.len.min(phase.slice) * unit;
        let copies = script.copies(step);
        if !copies && round > SMALL_BYTES {
            let result = usize::from(
                step.targets.iter().any(|target| self.may_be_staged(target.place, step)),
            );
            self.bounce_bytes =
                self.bounce_bytes.max(staged.max(result) * round.next_multiple_of(PACK_BYTES));
        }
        // A small message is quickest with a thread for each of its lines.
        let lines = if round <= SMALL_BYTES { round.div_ceil(8) * step.sources.len() } else { 0 };
        self.workers = self.workers.max(lines).max(round.div_ceil(BYTES_PER_WORKER));

        let is_direct = operands.iter().any(|operand| operand[1..] != [0; 3]);
        let flags = if copies { STEP_COPIES } else { script.arithmetic.flags(step) }
            | if is_direct { STEP_DIRECT } else { 0 };
        let shape = (step.sources.len() | step.targets.len() << 4) as u64 | flags;
        self.code.extend::<[u64; STEP_WORDS]>([(step.len * unit) as u64, shape, signature.0[1]]);
        let width = if is_direct { DIRECT_OPERAND_WORDS } else { 1 };
        self.code.extend(operands.iter().flat_map(|operand| &operand[..width]));
        Ok(())
    }

    fn may_be_staged(&self, place: Place, step: &Step) -> bool {
        match place {
            Place::Input(at) | Place::Output(at) if self.script.is_absolute => {
                !(at | step.len).is_multiple_of(PACK_BYTES)
            }
            Place::Input(_) | Place::Output(_) | Place::Scratch(_) => true,
            Place::Accumulator | Place::Link(_) => false,
        }
    }

    fn word(&mut self, place: Place, outgoing: bool) -> Result<u64> {
        let unit = self.script.unit();
        let (kind, offset) = match place {
            Place::Input(at) => (KIND_INPUT, at * unit),
            Place::Output(at) => (KIND_OUTPUT, at * unit),
            Place::Scratch(at) => (KIND_SCRATCH, self.areas[0] + at * unit),
            Place::Accumulator => (KIND_ACCUMULATOR, self.areas[1]),
            Place::Link(route) => (KIND_LINK, self.port(route, outgoing)),
        };
        match (offset as u64).checked_mul(1 << OFFSET_SHIFT) {
            Some(offset) => Ok(kind | offset),
            None => Err(Error::Device(format!(
                "the address {offset:#x} is beyond what a GPU call can reach"
            ))),
        }
    }

    fn port(&mut self, route: usize, outgoing: bool) -> usize {
        *self.port_indices.entry((route, outgoing)).or_insert_with(|| {
            let ends = &self.environment.links[route];
            let port = if outgoing { ends.outgoing } else { ends.incoming };
            self.ports.extend(port.words(self.script.plan.routes[route].peer, outgoing));
            self.ports.len() / PORT_WORDS - 1
        })
    }

    fn is_carried(&self, place: Place) -> bool {
        place.link().is_some_and(|route| self.environment.links[route].carried.is_some())
    }

    /// One more than the offset in our output at which the step's message may have landed, or 0.
    fn landing(&self, step: &Step) -> u64 {
        let may_land =
            self.environment.exposes && step.is_copy() && self.is_carried(step.sources[0].place);
        let output = step.targets.iter().find_map(|target| match target.place {
            Place::Output(at) if may_land => Some(at * self.script.unit()),
            _ => None,
        });
        output.map_or(0, |offset| offset as u64 + 1)
    }

    fn target(&mut self, step: &Step, target: &Target) -> Result<Operand> {
        let word = self.word(target.place, true)?;
        let Some(route) = target.place.link() else { return Ok([word, 0, 0, 0]) };
        let lands = target
            .lands
            .filter(|_| self.environment.offers_landings && self.is_carried(target.place));
        let landing = lands.map_or(0, |at| (at * self.script.unit()) as u64 + 1);
        let Some((key, offset)) = self.loan(step, route) else { return Ok([word, 0, 0, landing]) };
        let port = self.port(route, true);
        if !self.lenders.contains(&port) {
            self.lenders.push(port);
        }
        Ok([word, key, offset, landing])
    }

    /// One more than the key by which the link reads the step's source where it lies, and the offset.
    fn loan(&self, step: &Step, route: usize) -> Option<(u64, u64)> {
        let (Environment { links, buffers, bases, .. }, unit) =
            (&*self.environment, self.script.unit());
        let address = match step
            .sources
            .first()
            .filter(|_| step.lends && step.len * unit >= LEAST_LOAN)?
            .place
        {
            Place::Input(at) => bases[0]? + at * unit,
            Place::Output(at) => bases[1]? + at * unit,
            _ => return None,
        };
        let (buffer, offset) = buffers.find(address, step.len * unit)?;
        let key = match &links[route].carried {
            Some(link) => link.lend(buffer.for_nic.as_ref()?)?,
            None => buffer.address_for(self.script.plan.routes[route].peer)? as u64,
        };
        Some((key.checked_add(1)?, offset as u64))
    }

    fn finish(mut self) -> Result<Vec<u64>> {
        let (lanes, ports) = (self.lanes.len(), self.port_indices.len());
        if lanes > MAX_LANES || ports > MAX_PORTS {
            return Err(Error::Device(format!(
                "the call has too many peers: a block would serve {lanes} lanes and {ports} links, but can serve \
                 {MAX_LANES} and {MAX_PORTS}"
            )));
        }
        let bounce = self.environment.workspace.take(self.bounce_bytes)?;
        let code_start = SECTION_WORDS + self.ports.len() + lanes;
        self.phases.iter().for_each(|&phase| self.code[phase] += (code_start as u64) << 32);
        let mut words = vec![(lanes | ports << 32) as u64, bounce as u64];
        words.extend(self.ports);
        words.extend(self.lanes.iter().map(|start| (code_start + start) as u64));
        words.extend(self.code);
        Ok(words)
    }
}
