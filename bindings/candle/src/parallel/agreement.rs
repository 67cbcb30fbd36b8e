//! Makes sure that all ranks have the same model. Buckets of equal length would hide a difference.

use std::collections::{BTreeMap, BTreeSet};

use candle_core::{Tensor, Var};
use ccl::{Communicator, Op};

use crate::{Error, Result};

/// Gives all ranks the same verdict.
pub(super) fn check(comm: &Communicator, variables: &BTreeMap<String, Var>) -> Result<()> {
    let line = |(name, variable): (_, &Var)| format!("{name:?} as {}\n", describe(variable));
    let ours = String::from_iter(variables.iter().map(line));
    let reference = text_of(comm, 0, &ours)?;

    let mut first_to_differ = [if ours == reference { u64::MAX } else { comm.rank() as u64 }];
    comm.all_reduce(&mut first_to_differ, Op::Min)?;
    if first_to_differ == [u64::MAX] {
        return Ok(());
    }
    let rank = first_to_differ[0] as usize;
    let theirs = text_of(comm, rank, &ours)?;
    let [zero, other] = [&reference, &theirs].map(|text| BTreeSet::from_iter(text.lines()));
    let [zero, other] = [zero.difference(&other), other.difference(&zero)]
        .map(|mut lines| lines.next().copied().unwrap_or("no such variable"));
    Err(Error::argument(format!(
        "the models differ: {} has {zero}, but {} has {other}",
        comm.peer(0)?,
        comm.peer(rank)?
    )))
}

/// It leaves out which GPU, since that differs between ranks.
pub(super) fn describe(tensor: &Tensor) -> String {
    let device = if tensor.device().is_cpu() { "the CPU" } else { "a GPU" };
    format!("{} {:?} on {device}", tensor.dtype().as_str(), tensor.dims())
}

fn text_of(comm: &Communicator, root: usize, ours: &str) -> Result<String> {
    let mut len = [ours.len() as u64];
    comm.broadcast(&mut len, root)?;
    let mut bytes = ours.as_bytes().to_vec();
    bytes.resize(len[0] as usize, 0);
    comm.broadcast(&mut bytes, root)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
