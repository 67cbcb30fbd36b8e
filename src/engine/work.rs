//! What an engine is asked to do, after the arguments have been checked.

use std::ops::Range;

use ccl_core::call::{Call, Collective};
use ccl_core::element::DataType;
use ccl_core::executor::Buffer;
use ccl_core::plan::Route;

/// A collective.
pub(crate) struct Work<'a> {
    pub call: Call,
    pub input: Buffer,
    pub output: Buffer,
    pub in_place: bool,
    /// For an uneven exchange, the elements that go to each rank and that come from each.
    pub uneven: Option<[&'a [Range<usize>]; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Direction {
    Send,
    Receive,
}

/// A send or a receive.
#[derive(Clone, Debug)]
pub(crate) struct Transfer {
    pub direction: Direction,
    pub peer: usize,
    pub buffer: Buffer,
    pub count: usize,
    pub data_type: DataType,
}

impl Transfer {
    pub fn route(&self) -> Route {
        Route { peer: self.peer, channel: 0 }
    }

    pub fn call(&self) -> Call {
        Call::new(Collective::SendRecv, self.count, self.data_type)
    }
}
