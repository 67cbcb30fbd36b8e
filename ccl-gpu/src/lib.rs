//! The GPU executor of ccl: one kernel launch per call, over a small [`Driver`] trait.
//!
//! Programs use the `ccl` library instead. `docs/gpu.md` describes the design, whose one firm rule is
//! that a launch, once enqueued, finishes without a driver call from any thread.

#![doc(hidden)]

mod attach;
mod budget;
mod buffers;
mod deferred;
pub mod driver;
mod error;
mod executor;
mod heap;
mod layout;
mod links;
mod memory;
mod order;
mod program;
mod progress;
mod sharing;
mod status;
mod team;

pub use self::attach::Settings;
pub use self::buffers::Buffer;
pub use self::driver::{Driver, Stream};
pub use self::error::{Error, Result};
pub use self::executor::{Executor, Scalar};
pub use self::links::{LinkId, Network, NetworkLink, Path};
pub use self::program::Transfer;
pub use self::team::{Meeting, Team, Wait};
