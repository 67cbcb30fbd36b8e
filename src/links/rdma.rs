//! Finds out whether this host has RDMA.

use std::sync::Arc;

use ccl_core::transport::Transport;
use ccl_transport_ibverbs::{Ibverbs, SettingError, Settings};

use crate::{Error, Options, Result, TransportKind};

pub(super) const SETTINGS: &[&str] = Settings::VARIABLES;

/// The transport, or why there is none. A bad setting is an error.
pub(super) fn detect(options: &Options) -> Result<Result<Arc<dyn Transport>, String>> {
    let settings = Settings::from_lookup(|name| options.environment.get(name).map(String::from))
        .map_err(|SettingError { variable, value, expected, .. }| {
            Error::setting(&variable, value, format!("expected {expected}"))
        })?;
    let forced = options.transport == Some(TransportKind::Ibverbs);
    Ok(match Ibverbs::new(settings, forced) {
        Ok(transport) => {
            tracing::info!("RDMA ports: {transport}");
            Ok(Arc::new(transport))
        }
        Err(reason) => Err(reason.to_string()),
    })
}
