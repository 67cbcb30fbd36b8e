//! What an engine is asked to do, after the arguments have been checked.

use std::ops::Range;

use ccl_core::call::{Call, Collective};
use ccl_core::executor::{DIRECT_BYTES, Run};
use ccl_core::plan::Route;

use crate::raw::Transfer;
use crate::shared;

/// A collective.
#[derive(Clone, Debug)]
pub(crate) struct Work<'a> {
    pub call: Call,
    /// Addresses. A buffer that this rank does not use is empty.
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

/// Tells `run` which of its buffers, at these addresses, peers can be given access to.
#[inline(always)]
pub(super) fn share(run: &mut Run, input: &Range<usize>, output: &Range<usize>) {
    if input.len().max(output.len()) >= DIRECT_BYTES {
        run.shared_input = shared::find(input);
        run.shared_output = shared::find(output);
    }
}
