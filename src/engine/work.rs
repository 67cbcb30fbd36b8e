//! What an engine is asked to do, after the arguments have been checked.

use std::ops::Range;

use ccl_core::call::{Call, Collective, Signature};
use ccl_core::executor::{DIRECT_BYTES, Run};
use ccl_core::plan::Route;

use crate::raw::Transfer;
use crate::shared;

/// A collective.
pub(crate) struct Work<'a> {
    pub call: Call,
    /// Addresses.
    pub input: Range<usize>,
    pub output: Range<usize>,
    pub in_place: bool,
    /// For an uneven exchange, the elements that go to each rank and that come from each.
    pub uneven: Option<[&'a [Range<usize>]; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Direction {
    Send,
    Receive,
}

impl Transfer {
    pub(super) fn route(&self) -> Route {
        Route { peer: self.peer, channel: 0 }
    }

    pub(super) fn call(&self) -> Call {
        Call::new(Collective::SendRecv, self.count, self.data_type)
    }
}

/// A run on the buffers at these addresses.
#[inline(always)]
pub(super) fn run(signature: Signature, input: &Range<usize>, output: &Range<usize>) -> Run {
    let mut run = Run::new(signature, input.start, output.start);
    if input.len().max(output.len()) >= DIRECT_BYTES {
        run.shared_input = shared::find(input);
        run.shared_output = shared::find(output);
    }
    run
}
