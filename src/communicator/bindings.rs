//! What bindings need that queue calls, or share a communicator among threads.

use super::Communicator;
use crate::Result;
use crate::raw::Operation;

#[doc(hidden)]
impl Communicator {
    /// Checks the arguments as [`call_raw`](Self::call_raw) would, and does no more.
    pub fn check_raw(&self, operation: Operation<'_>) -> Result<()> {
        self.core.place.check(operation).map(drop)
    }

    /// Does now what dropping it would.
    pub fn leave(&self) {
        self.core.leave();
    }
}
