//! Finds out whether this host has RDMA.

use std::sync::Arc;

use ccl_core::transport::Transport;

use crate::{Options, Result};

pub(super) const SETTINGS: &[&str] = &[];

/// The transport, or why there is none. A bad setting is an error.
pub(super) fn detect(_options: &Options) -> Result<Result<Arc<dyn Transport>, String>> {
    Ok(Err("this build has no RDMA transport".into()))
}
