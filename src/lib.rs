//! Collective communication for GPU training: all-reduce and its kin, over RDMA, shared memory and TCP.
//!
//! ```
//! use ccl::{Communicator, Op};
//!
//! let comm = Communicator::from_env()?; // under ccl run, torchrun, mpirun or srun; alone, one rank
//! let mut gradients = vec![comm.rank() as f32; 1000];
//! comm.all_reduce(&mut gradients, Op::Avg)?;
//! assert_eq!(gradients[0], (comm.size() - 1) as f32 / 2.0);
//! # Ok::<(), ccl::Error>(())
//! ```
//!
//! Start at [`Communicator`]. [`Options`] changes how one is set up, and [`Error`] says what can go wrong.

mod buffer;
mod communicator;
mod control;
pub mod cuda;
mod device;
mod engine;
mod error;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
pub mod hip;
mod links;
mod log;
mod net;
pub mod raw;
mod rendezvous;
mod settings;
mod shared;
#[cfg(test)]
mod simulation;
mod stats;

pub use ccl_core::algorithm::Algorithm;
pub use ccl_core::call::{Collective, MAX_RANKS};
pub use ccl_core::element::{DataType, Element, F8E4M3, F8E5M2, Op, bf16, f16};

pub use self::buffer::{Buffer, BufferMut, OwnedBuffers};
pub use self::communicator::{Communicator, Group, Pending, Survivors};
pub use self::device::Gpu;
pub use self::error::{Error, Peer, Result};
pub use self::rendezvous::{Store, UniqueId};
#[doc(hidden)]
pub use self::settings::parse;
pub use self::settings::{Options, TransportKind};
pub use self::shared::SharedBuffer;
pub use self::stats::{CallStats, NicStats, PeerStats, Stats};
