//! The host executor: walks a plan on the calling thread, and never waits.

mod backoff;
mod port;
mod step;

use std::io;

use smallvec::SmallVec;

pub use self::backoff::Backoff;
pub use self::port::{Port, Usage};
use self::step::Context;
use crate::call::{Call, Signature};
use crate::plan::{Cursor, Plan};
use crate::reduce::Reducer;
use crate::transport::Span;

/// Actions that a lane runs before the others, and other threads, get a turn.
const ACTIONS_PER_TURN: usize = 16;

/// Why a call cannot go on.
#[derive(Debug)]
pub enum Fault {
    /// A message belongs to another call.
    Mismatch { peer: usize, ours: Signature, theirs: Signature },
    /// A link broke, or carried nonsense.
    Link { peer: usize, error: io::Error },
}

/// What a poll achieved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Poll {
    Done,
    Advanced,
    /// Nothing could be done, among other things for want of this port's peer.
    Blocked {
        port: usize,
    },
}

/// A plan made ready for one call shape and one table of ports.
#[derive(Debug)]
pub struct Program {
    plan: Plan,
    /// The port for each of the plan's routes.
    ports: Vec<usize>,
    /// Each lane's scratch and accumulator, as byte offsets in the workspace.
    areas: Vec<(usize, usize)>,
    workspace_bytes: usize,
    call: Call,
    element_bytes: usize,
    ranks: u32,
    reducer: Reducer,
    /// Whether final results should bypass the cache.
    streams: bool,
    /// False for a receive, which must not wait for what a send left on the same port.
    sends: bool,
}

impl Program {
    /// `ports[i]` is the index of the port for `plan.routes[i]`.
    pub fn new(plan: Plan, ports: Vec<usize>, call: Call, ranks: usize, streams: bool) -> Self {
        let mut workspace_bytes = 0;
        let mut reserve = |bytes: usize| {
            let start = workspace_bytes;
            workspace_bytes += bytes.next_multiple_of(size_of::<Line>());
            start
        };
        let (size, wide_size) = (call.data_type.size(), call.data_type.wide_size(call.op));
        let areas = (plan.lanes.iter())
            .map(|lane| (reserve(lane.scratch * size), reserve(lane.accumulator * wide_size)))
            .collect();
        let reducer = Reducer::new(call.data_type, call.op, ranks as u32);
        let sends =
            (plan.lanes.iter().flat_map(|lane| &lane.phases).flat_map(|phase| &phase.steps))
                .any(|step| step.targets.iter().any(|target| target.place.link().is_some()));
        let ranks = ranks as u32;
        Self {
            plan,
            ports,
            areas,
            workspace_bytes,
            call,
            element_bytes: size,
            ranks,
            reducer,
            streams,
            sends,
        }
    }

    pub fn ports(&self) -> &[usize] {
        &self.ports
    }
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[allow(dead_code)] [u8; 64]);

/// Scratch memory, for one run at a time.
#[derive(Default)]
pub struct Workspace(Vec<Line>);

/// One of the caller's buffers.
#[derive(Clone, Debug)]
pub struct Buffer {
    pub address: usize,
    /// The same bytes, if peers can be given access to them.
    pub shared: Option<Span>,
}

/// A call in progress.
#[derive(Debug)]
pub struct Run {
    pub signature: Signature,
    input: Buffer,
    output: Buffer,
    cursors: SmallVec<[Cursor; 2]>,
}

impl Run {
    #[inline]
    pub fn new(signature: Signature, input: Buffer, output: Buffer) -> Self {
        Self { signature, input, output, cursors: SmallVec::new() }
    }

    /// Does some of what can be done without waiting. After `Done` or a fault, poll no more.
    ///
    /// # Safety
    ///
    /// The buffers are as large as the plan expects, and valid until the run is done or the ports are
    /// dropped. Every poll of a run gets the same program, ports and workspace, and meanwhile no other
    /// run uses that workspace, or the same direction of those ports.
    #[inline]
    pub unsafe fn poll(
        &mut self,
        program: &Program,
        ports: &mut [Port],
        workspace: &mut Workspace,
    ) -> Result<Poll, Fault> {
        if self.cursors.is_empty() {
            self.begin(program, ports, workspace)?;
        }
        let (mut advanced, mut blocked) = (false, None);
        let base = workspace.0.as_mut_ptr().cast::<u8>();
        let lanes = program.plan.lanes.iter().zip(&program.areas);
        for ((lane, &(scratch, accumulator)), cursor) in lanes.zip(&mut self.cursors) {
            let context = Context {
                program,
                signature: self.signature,
                input: &self.input,
                output: &self.output,
                scratch: base.wrapping_add(scratch),
                accumulator: base.wrapping_add(accumulator),
            };
            let mut turn = ACTIONS_PER_TURN;
            while let Some(action) = cursor.action(lane) {
                if turn == 0 {
                    blocked = Some(usize::MAX);
                    break;
                }
                if let Some(port) = context.missing_port(action, ports)? {
                    blocked = Some(port);
                    break;
                }
                // SAFETY: its ports are ready, and the caller vouches for the rest.
                unsafe { context.perform(action, ports)? };
                cursor.advance(lane);
                (advanced, turn) = (true, turn - 1);
            }
        }
        self.settle(program, ports, advanced, blocked)
    }

    #[inline]
    fn begin(
        &mut self,
        program: &Program,
        ports: &mut [Port],
        workspace: &mut Workspace,
    ) -> Result<(), Fault> {
        for _ in 0..program.plan.lanes.len().max(1) {
            self.cursors.push(Cursor::default());
        }
        let lines = program.workspace_bytes / size_of::<Line>();
        if workspace.0.len() < lines {
            workspace.0.resize(lines, Line([0; 64]));
        }
        if let Some(output) = self.exposed(program) {
            for &port in &program.ports {
                ports[port].expose(self.signature, output)?;
            }
        }
        Ok(())
    }

    /// Lets the carriers work, and decides how the run stands.
    #[inline]
    fn settle(
        &self,
        program: &Program,
        ports: &mut [Port],
        advanced: bool,
        mut blocked: Option<usize>,
    ) -> Result<Poll, Fault> {
        for &index in &program.ports {
            let port = &mut ports[index];
            if !port.flush()? && program.sends && blocked.is_none() {
                port.fail_if_closed()?;
                blocked = Some(index);
            }
        }
        Ok(match blocked {
            Some(_) if advanced => Poll::Advanced,
            Some(port) => Poll::Blocked { port },
            None => {
                if self.exposed(program).is_some() {
                    program.ports.iter().for_each(|&port| ports[port].conceal());
                }
                Poll::Done
            }
        })
    }

    fn exposed(&self, program: &Program) -> Option<&Span> {
        self.output.shared.as_ref().filter(|_| program.plan.exposes_output)
    }

    /// Cuts peers off from the buffers of a run that failed.
    pub fn withdraw(&self) {
        for span in
            [&self.input, &self.output].into_iter().filter_map(|buffer| buffer.shared.as_ref())
        {
            if let Err(error) = span.memory().withdraw() {
                // A peer could now change memory that safe code believes to be its own.
                eprintln!("ccl: cannot take back a shared buffer after a failure: {error}");
                std::process::abort();
            }
        }
    }
}
