//! A plan made ready to run.

use crate::call::Call;
use crate::plan::{Lane, Place, Plan};
use crate::reduce::Reducer;

/// A plan made ready for one call shape and one table of ports.
#[derive(Debug)]
pub struct Program {
    /// Their [`Place::Link`]s index the table of ports.
    pub(super) lanes: Vec<(Lane, Areas)>,
    pub(super) ports: Vec<usize>,
    pub(super) workspace_lines: usize,
    pub(super) element_bytes: usize,
    pub(super) wide_bytes: usize,
    pub(super) ranks: u32,
    pub(super) reducer: Reducer,
    pub(super) counts_per_pair: bool,
    pub(super) exposes_output: bool,
    /// Whether final results should bypass the cache.
    pub(super) streams: bool,
    /// False for a receive, which must not wait for what a send left on the same port.
    pub(super) sends: bool,
}

/// Where a lane's scratch memory and accumulator start, in bytes from the start of the workspace.
#[derive(Debug)]
pub(super) struct Areas {
    pub scratch: usize,
    pub accumulator: usize,
}

impl Program {
    /// `ports[i]` is the index of the port for `plan.routes[i]`.
    pub fn new(plan: Plan, ports: Vec<usize>, call: Call, ranks: usize, streams: bool) -> Self {
        let (element_bytes, wide_bytes) =
            (call.data_type.size(), call.data_type.wide_size(call.op));
        let (mut workspace_lines, mut sends) = (0, false);
        let mut reserve = |bytes: usize| {
            let start = workspace_lines * size_of::<Line>();
            workspace_lines += bytes.div_ceil(size_of::<Line>());
            start
        };
        let lanes = Vec::from_iter(plan.lanes.into_iter().map(|mut lane| {
            for step in lane.phases.iter_mut().flat_map(|phase| &mut phase.steps) {
                sends |= step.targets.iter().any(|target| target.place.link().is_some());
                let sources = step.sources.iter_mut().map(|source| &mut source.place);
                for place in sources.chain(step.targets.iter_mut().map(|target| &mut target.place))
                {
                    if let Place::Link(route) = place {
                        *route = ports[*route];
                    }
                }
            }
            let scratch = reserve(lane.scratch * element_bytes);
            let accumulator = reserve(lane.accumulator * wide_bytes);
            (lane, Areas { scratch, accumulator })
        }));
        Self {
            lanes,
            ports,
            workspace_lines,
            element_bytes,
            wide_bytes,
            ranks: ranks as u32,
            reducer: Reducer::new(call.data_type, call.op, ranks as u32),
            counts_per_pair: call.collective.counts_per_pair(),
            exposes_output: plan.exposes_output,
            streams,
            sends,
        }
    }

    /// The ports that it uses.
    pub fn ports(&self) -> &[usize] {
        &self.ports
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u8; 64]);

/// Scratch memory, for one run at a time.
#[derive(Default)]
pub struct Workspace(Vec<Line>);

impl Workspace {
    /// Its address, once it is large enough for `program`.
    #[inline(always)]
    pub(super) fn fit(&mut self, program: &Program) -> *mut u8 {
        if self.0.len() < program.workspace_lines {
            self.0.resize(program.workspace_lines, Line([0; 64]));
        }
        self.0.as_mut_ptr().cast()
    }
}
