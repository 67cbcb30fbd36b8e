//! The calls, each of which enqueues one launch.
//!
//! The contract of all of them: the stream is live and this GPU's, the buffers are this GPU's and as
//! long as the call says, and nothing else writes them, or reads an output, until the launch has ended.
#![allow(clippy::missing_safety_doc, reason = "stated once, above")]

use std::ops::Range;

use ccl_core::call::{Collective, Signature};
use ccl_core::element::{DataType, Op};
use ccl_core::plan::Route;
use ccl_core::reduce::MAX_OPERANDS;

use super::Executor;
use super::compile::{Placement, Shape};
use crate::layout::Launch;
use crate::program::{Pairs, Script};
use crate::progress::Exposure;
use crate::{Error, Result, Stream, Transfer};

/// One element.
#[derive(Clone, Copy, Debug)]
pub enum Scalar {
    /// Its bits, from the lowest.
    Bits(u64),
    /// Its address on the GPU, which is read when the launch runs.
    At(usize),
}

impl Executor {
    /// Any collective but an uneven all_to_all.
    pub unsafe fn collective(
        &self,
        signature: Signature,
        input: usize,
        output: usize,
        in_place: bool,
        stream: Stream,
    ) -> Result<()> {
        let call = signature.call().expect("the communicator made the signature");
        let (inputs, outputs) = call.shares(self.settings.rank, self.settings.topology.ranks());
        let [input_bytes, output_bytes] =
            [inputs, outputs].map(|shares| shares * call.count * call.data_type.size());
        // SAFETY: the stream is live.
        let capture = unsafe { self.driver().capture(stream)? };
        let queue = &mut *self.queue.lock();
        let base = |address, bytes| queue.buffers.find(address, bytes).map(|_| address);
        // A replay repeats its signature, by which a peer would take the last replay's leave for this one's.
        let offers_landings = capture.is_none() && queue.buffers.may_land();
        let exposed = queue.buffers.span_for_nic(output, output_bytes).filter(|_| offers_landings);
        let bases = [base(input, input_bytes), base(output, output_bytes)];
        let placement = Placement { bases, offers_landings, may_expose: exposed.is_some() };
        let program = self.program_for(queue, Shape { call, in_place, placement })?;

        if let Some(output) = exposed.filter(|_| program.exposes) {
            let (ticket, links) = (queue.order.next_ticket(), program.links.clone());
            self.progress.inbox.expose(Exposure {
                ticket,
                signature: signature.on_device(),
                output,
                links,
            });
        }
        let mut launch = Launch {
            sequence: signature.sequence().into(),
            input: input as u64,
            output: output as u64,
            ..program.launch
        };
        // SAFETY: the program is this call's, and the caller vouches for the buffers.
        unsafe { queue.order.enqueue(stream, capture, &mut launch, &program) }
    }

    /// An all_to_all with a range of the input for each rank, and one of the output from each.
    pub unsafe fn uneven(
        &self,
        signature: Signature,
        (input, sends): (usize, &[Range<usize>]),
        (output, receives): (usize, &[Range<usize>]),
        stream: Stream,
    ) -> Result<()> {
        let data_type = signature.call().expect("the communicator made the signature").data_type;
        let (rank, ranks, planner) =
            (self.settings.rank, self.settings.topology.ranks(), self.planner());
        let transfer = |sends, peer: usize, base: usize, ranges: &[Range<usize>]| Transfer {
            sends,
            peer,
            address: base + ranges[peer].start * data_type.size(),
            count: ranges[peer].len(),
            data_type,
        };
        let at_distance = |distance| {
            [
                transfer(true, (rank + distance) % ranks, input, sends),
                transfer(false, (rank + ranks - distance) % ranks, output, receives),
            ]
        };
        let transfers: Vec<_> = (0..ranks).flat_map(at_distance).collect();
        let channels = self.uneven_channels.get_or_init(|| {
            let routes = planner.uneven(data_type, sends, receives).routes;
            routes.into_iter().map(|route| (route.peer, route.channel)).collect()
        });
        let link =
            |peer| (channels[&peer], planner.geometry(Route { peer, channel: channels[&peer] }));
        let width = (planner.tuning().lanes / (ranks - 1).max(1)).max(1);
        let script = Pairs { rank, collective: Collective::AllToAllUneven, width, link: &link }
            .script(&transfers);
        // SAFETY: passed on to the caller.
        unsafe {
            self.run(&script, self.resources.blocks.count(), stream, |launch| {
                launch.sequence = signature.sequence().into()
            })
        }
    }

    /// Sends and receives that progress together. Those of one peer and direction keep their order.
    pub unsafe fn exchange(&self, transfers: &[Transfer], stream: Stream) -> Result<()> {
        let (rank, width) = (self.settings.rank, self.resources.point_to_point_lanes);
        Pairs::check_own(rank, transfers)?;
        let link = |peer| (0, self.planner().point_to_point_geometry(peer));
        let script =
            Pairs { rank, collective: Collective::SendRecv, width, link: &link }.script(transfers);
        // SAFETY: passed on to the caller.
        unsafe { self.run(&script, self.resources.blocks.count(), stream, |_| ()) }
    }

    /// Writes `input` times `scalar` to `output`, which may be `input`. It involves no other rank.
    pub unsafe fn scale(
        &self,
        (input, output): (usize, usize),
        (count, data_type): (usize, DataType),
        scalar: Scalar,
        stream: Stream,
    ) -> Result<()> {
        let seed = |launch: &mut Launch| match scalar {
            Scalar::Bits(bits) => launch.seed = bits,
            Scalar::At(address) => launch.seed_address = address as u64,
        };
        // SAFETY: passed on to the caller.
        unsafe { self.run_locally((data_type, Op::Prod), &[input], output, count, stream, seed) }
    }

    /// Reduces 2 to 8 buffers of this GPU into `output`, as a step of a collective would.
    pub unsafe fn combine(
        &self,
        call: (DataType, Op),
        inputs: &[usize],
        output: usize,
        count: usize,
        stream: Stream,
    ) -> Result<()> {
        if !(2..=MAX_OPERANDS).contains(&inputs.len()) {
            return Err(Error::Argument(format!(
                "cannot combine {} buffers: expected 2 to {MAX_OPERANDS}",
                inputs.len()
            )));
        }
        // SAFETY: passed on to the caller.
        unsafe { self.run_locally(call, inputs, output, count, stream, |_| ()) }
    }

    /// Blocks that wait for no peer may take the whole GPU.
    unsafe fn run_locally(
        &self,
        call: (DataType, Op),
        inputs: &[usize],
        output: usize,
        count: usize,
        stream: Stream,
        adjust: impl FnOnce(&mut Launch),
    ) -> Result<()> {
        let blocks = self.driver().gpu().resident_blocks.clamp(1, crate::layout::MAX_BLOCKS);
        let script =
            Script::local(call, inputs, output, count, blocks, self.resources.workspace().bytes());
        // SAFETY: passed on to the caller.
        unsafe { self.run(&script, blocks, stream, adjust) }
    }

    unsafe fn run(
        &self,
        script: &Script,
        blocks: usize,
        stream: Stream,
        adjust: impl FnOnce(&mut Launch),
    ) -> Result<()> {
        let queue = &mut *self.queue.lock();
        let program = self.compile(queue, script, Placement::ABSOLUTE, blocks)?;
        let mut launch = program.launch;
        adjust(&mut launch);
        // SAFETY: the script's addresses are the caller's buffers.
        unsafe {
            queue.order.enqueue(stream, self.driver().capture(stream)?, &mut launch, &program)
        }
    }
}
