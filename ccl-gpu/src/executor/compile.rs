//! Turns scripts into programs, opening the links that they need.

use std::sync::Arc;

use ccl_core::call::Call;

use super::{Executor, Queue};
use crate::heap::Piece;
use crate::layout::{INLINE_WORDS, LAUNCH_CARRIED, LAUNCH_EXPOSES};
use crate::links::Ends;
use crate::program::{Environment, Program, Script, encode};
use crate::{Error, LinkId, Result};

/// A training step repeats far fewer shapes than this.
const CACHED_PROGRAMS: usize = 512;

/// What a collective's program depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape {
    pub call: Call,
    pub in_place: bool,
    pub placement: Placement,
}

/// How a launch's buffers can be reached.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Placement {
    /// The input's and the output's address, where peers may reach them.
    pub bases: [Option<usize>; 2],
    pub offers_landings: bool,
    pub may_expose: bool,
}

impl Placement {
    /// For a script whose offsets are addresses.
    pub const ABSOLUTE: Self =
        Self { bases: [Some(0); 2], offers_landings: false, may_expose: false };
}

impl Executor {
    pub(super) fn program_for(&self, queue: &mut Queue, shape: Shape) -> Result<Arc<Program>> {
        if let Some(program) = queue.programs.get(&shape) {
            return Ok(program.clone());
        }
        let script =
            Script::collective(self.planner(), self.settings.rank, &shape.call, shape.in_place);
        let program =
            self.compile(queue, &script, shape.placement, self.resources.blocks.count())?;
        let (blocks, algorithm) = (program.launch.blocks, script.plan.algorithm);
        tracing::debug!("{} on a GPU uses {algorithm} in {blocks} blocks", shape.call);
        if queue.programs.len() == CACHED_PROGRAMS {
            queue.programs.clear();
        }
        queue.programs.insert(shape, program.clone());
        Ok(program)
    }

    pub(super) fn compile(
        &self,
        queue: &mut Queue,
        script: &Script,
        placement: Placement,
        blocks: usize,
    ) -> Result<Arc<Program>> {
        let resources = &*self.resources;
        let ids = script.plan.routes.iter().map(|&route| LinkId::new(route, script.point_to_point));
        let ends = ids.map(|id| self.link(id)).collect::<Result<Vec<_>>>()?;
        let links: Arc<[_]> = ends.iter().filter_map(|ends| ends.carried.clone()).collect();
        let exposes = placement.may_expose && script.plan.exposes_output && !links.is_empty();
        let environment = Environment {
            links: &ends,
            buffers: &queue.buffers,
            bases: placement.bases,
            offers_landings: placement.offers_landings,
            exposes,
            blocks,
            workspace: resources.workspace(),
        };
        let (words, mut launch) = encode(script, environment)?;
        let piece = (words.len() > INLINE_WORDS).then(|| self.store(queue, &words)).transpose()?;
        match &piece {
            Some(piece) => launch.program = piece.address() as u64,
            None => launch.words[..words.len()].copy_from_slice(&words),
        }
        launch.flags = if links.is_empty() { 0 } else { LAUNCH_CARRIED }
            | if exposes { LAUNCH_EXPOSES } else { 0 };
        (launch.state, launch.mirror) = (resources.state() as u64, resources.mirror() as u64);
        launch.status = resources.status.address() as u64;
        Ok(Arc::new(Program { launch, links, exposes, traffic: script.traffic(), _words: piece }))
    }

    fn link(&self, id: LinkId) -> Result<Ends> {
        match self.resources.neighbours.link(id) {
            Some(ends) => Ok(ends),
            None => Ok(self.team.link(id)?.ends()),
        }
    }

    /// When the heap is full, waits for launches to end and give their part back.
    fn store(&self, queue: &mut Queue, words: &[u64]) -> Result<Piece> {
        let (bytes, limit) = (size_of_val(words), self.resources.program_bytes);
        if bytes > limit {
            return Err(Error::Device(format!(
                "the call takes {bytes} bytes to describe, but a launch can take {limit}"
            )));
        }
        let mut piece = self.resources.heap.store(words);
        self.wait_until(self.settings.timeout, || {
            if piece.is_some() {
                return Ok(true);
            }
            queue.programs.clear();
            let is_running = queue.order.retire();
            piece = self.resources.heap.store(words);
            if self.team.has_failed() {
                Err(Error::Failed)
            } else {
                Ok(piece.is_some() || !is_running)
            }
        })?;
        piece.ok_or_else(|| {
            Error::Device("graphs hold all the memory that describes calls: destroy some".into())
        })
    }
}
