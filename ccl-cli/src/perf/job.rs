//! Makes this process's ranks, alone or under a launcher, and runs each on a thread.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::OnceLock;
use std::thread;

use anyhow::{Result, ensure};
use ccl::{Communicator, Options, UniqueId};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::flags::Flags;
use crate::cores;

/// Calls `work` for every rank of this process, and returns the earliest error.
pub fn run(flags: &Flags, work: impl Fn(&Communicator) -> Result<()> + Sync) -> Result<()> {
    let mut options = Options::from_env()?;
    if !flags.timeout.is_zero() {
        options = options.timeout(flags.timeout);
    }
    let processes = options.join_env()?;
    let threads = flags.ranks_per_process();
    let cores = share_cores(&processes, threads)?;
    if threads == 1 {
        return work(&processes);
    }
    let ranks = join_threads(&options, &processes, threads)?;
    drop(processes);

    let first_error = OnceLock::new();
    thread::scope(|scope| {
        for (index, comm) in ranks.into_iter().enumerate() {
            let (work, first_error, cores) = (&work, &first_error, &cores);
            let rank = move || {
                if let Some(cores) = cores {
                    // An unbound rank is only slower.
                    let _ = sched_setaffinity(None, &cores[index]);
                }
                if let Err(error) = work(&comm) {
                    let _ = first_error.set(error);
                }
            };
            if let Err(error) = thread::Builder::new().spawn_scoped(scope, rank) {
                let _ = first_error.set(anyhow::Error::new(error).context("cannot start a thread"));
                break;
            }
        }
    });
    first_error.into_inner().map_or(Ok(()), Err)
}

/// The cores for each of this process's threads, if there are enough. Processes that a launcher left
/// on the same cores share them out too.
fn share_cores(processes: &Communicator, threads: usize) -> Result<Option<Vec<CpuSet>>> {
    let mut place = DefaultHasher::new();
    (processes.peer(processes.rank())?.host, cores::allowed()).hash(&mut place);
    let own = [place.finish(), threads as u64];
    let mut all = vec![[0_u64; 2]; processes.size()];
    processes.all_gather(&own[..], all.as_flattened_mut())?;
    for (process, [_, theirs]) in all.iter().enumerate() {
        ensure!(
            *theirs == own[1],
            "-t and -g give this process {threads} ranks, but process {process} has {theirs}"
        );
    }
    let sharers = |among: &[[u64; 2]]| among.iter().filter(|&&other| other == own).count();
    let shares = cores::shares(sharers(&all) * threads);
    Ok(shares.map(|shares| shares[sharers(&all[..processes.rank()]) * threads..].to_vec()))
}

fn join_threads(
    options: &Options,
    processes: &Communicator,
    threads: usize,
) -> Result<Vec<Communicator>> {
    if processes.size() == 1 {
        return Ok(options.join_threads(threads)?);
    }
    let mut id = [0; UniqueId::BYTES];
    if processes.rank() == 0 {
        id = options.new_id()?.to_bytes();
    }
    processes.broadcast(&mut id[..], 0)?;
    let id = &UniqueId::from_bytes(&id)?;
    let (first, size) = (processes.rank() * threads, processes.size() * threads);
    Ok(options.join_ranks(id, first..first + threads, size)?)
}
