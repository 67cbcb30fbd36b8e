//! Collectives on [candle](candle_core) tensors, and data-parallel training across machines.
//!
//! ```
//! use candle_core::{DType, Device, Module, Tensor};
//! use candle_nn::{Optimizer, SGD, VarBuilder, VarMap};
//!
//! let variables = VarMap::new();
//! let model = candle_nn::linear(4, 1, VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu))?;
//! let mut optimizer = SGD::new(variables.all_vars(), 0.1)?;
//!
//! let comm = ccl_candle::join()?; // added
//! let mut parallel = ccl_candle::DataParallel::new(&comm, &variables)?; // added
//! for _ in 0..3 {
//!     let batch = Tensor::randn(0.0_f32, 1.0, (8, 4), &Device::Cpu)?; // this rank's share
//!     let mut gradients = model.forward(&batch)?.sqr()?.mean_all()?.backward()?;
//!     parallel.average(&mut gradients)?; // added
//!     optimizer.step(&gradients)?;
//! }
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! The functions here take tensors of any layout, and return new ones through which no gradient flows.
//! Those that split or join tensors do so along the first dimension.
//!
//! CUDA tensors need the `cuda` feature and [`attach`]. Calls on them are enqueued on candle's stream, and
//! [`Communicator::synchronize`] says whether they succeeded.

mod collectives;
mod error;
mod memory;
mod parallel;

use candle_core::{Device, DeviceLocation};
pub use ccl::{self, Communicator, Op};

pub use self::collectives::{
    all_gather, all_reduce, all_to_all, all_to_all_uneven, broadcast, gather, recv, reduce,
    reduce_scatter, scatter, send,
};
pub use self::error::{Error, Result};
pub use self::parallel::DataParallel;

/// Joins the job that this process was launched in. It is [`Communicator::from_env`], with an error that
/// converts to candle's.
pub fn join() -> Result<Communicator> {
    Ok(Communicator::from_env()?)
}

/// Lets `comm` take tensors on `device`. All ranks must call it, like a collective.
///
/// It does nothing for the CPU, or for the GPU that is attached already.
pub fn attach(comm: &Communicator, device: &Device) -> Result<()> {
    match device.location() {
        DeviceLocation::Cpu => Ok(()),
        DeviceLocation::Cuda { gpu_id } if comm.gpu() == Some(gpu_id) => Ok(()),
        #[cfg(feature = "cuda")]
        DeviceLocation::Cuda { .. } => {
            Ok(comm.attach(device.as_cuda_device()?.cuda_stream().context())?)
        }
        _ => Err(memory::unsupported(device)),
    }
}
