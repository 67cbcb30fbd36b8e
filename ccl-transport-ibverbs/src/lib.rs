//! The RDMA transport of ccl: ibverbs over RoCEv2 and InfiniBand, with GPUDirect RDMA.

#[doc(hidden)]
pub mod discovery;
mod settings;

pub use self::settings::{SettingError, Settings};
