//! The same promises for buffers of the simulated GPU. `tests/gpu` checks what those hold afterwards.

use std::sync::Arc;
use std::time::Duration;

use ccl::cuda::cudarc::driver::CudaStream;
use rustix::process::Signal;

use crate::support::{self, in_parallel, rank_main, report_and_hold};
use crate::*;

fn gpu_jobs(size: usize) -> Vec<Job> {
    let simulated = |job: Job| job.env("LD_LIBRARY_PATH", ccl_sim_gpu::library_dir().display());
    jobs(size).into_iter().map(simulated).collect()
}

fn attach(comm: &Communicator) -> Arc<CudaStream> {
    let context = ccl::cuda::open(comm.rank() % ccl::cuda::device_count().unwrap()).unwrap();
    comm.attach(&context).unwrap();
    context.new_stream().unwrap()
}

fn sum_on(comm: &Communicator, stream: &Arc<CudaStream>, len: usize) -> Result<()> {
    let mut values = stream.clone_htod(&vec![1_u32 << comm.rank(); len]).unwrap();
    comm.all_reduce(&mut values, Op::Sum)?;
    comm.synchronize()?;
    let is_right = stream.clone_dtoh(&values).unwrap() == vec![(1 << comm.size()) - 1; len];
    assert!(is_right, "a wrong sum passed for success");
    Ok(())
}

/// Sums until rank 0 is lost, and then once more without it.
fn outlive_rank_0(is_expected: fn(&Error) -> bool) {
    let comm = join();
    let (stream, mut confirmed) = (attach(&comm), 0);
    let error =
        until_failure(|| sum_on(&comm, &stream, 3000).map(|()| confirmed = comm.last_call()));
    assert!(is_expected(&error) && error.ranks() == [0], "{error}");
    report(&comm, &error);

    let survivors = comm.shrink().unwrap();
    assert!((confirmed - 1..=confirmed).contains(&survivors.completed));
    drop(comm);
    survivors.comm.attach(stream.context()).unwrap();
    sum_on(&survivors.comm, &stream, 3000).unwrap();
}

#[test]
fn a_killed_rank_is_named_within_a_second_and_survived() {
    rank_main(|| outlive_rank_0(|error| matches!(error, Error::Died { .. })));
    let _alone = support::alone();
    for job in gpu_jobs(3) {
        let mut ranks = job.start();
        support::await_all(&mut ranks, "under way");
        let dying = ranks.remove(0);
        report_within(ONE_SECOND, &mut ranks, |_| dying.signal(Signal::KILL));
        support::succeed(ranks);
    }
}

#[test]
fn a_frozen_rank_is_named_at_the_timeout_and_survived() {
    const TIMEOUT: Duration = Duration::from_secs(6);
    rank_main(|| outlive_rank_0(|error| matches!(error, Error::Unresponsive { .. })));
    let _together = support::together();
    in_parallel(gpu_jobs(3), |job| {
        let mut ranks = job.env("CCL_TIMEOUT", TIMEOUT.as_secs()).start();
        support::await_all(&mut ranks, "under way");
        let frozen = ranks.remove(0);
        report_within(2 * TIMEOUT, &mut ranks, |_| frozen.freeze());
        support::succeed(ranks);
    });
}

#[test]
fn counts_that_differ_are_shown_within_two_seconds() {
    rank_main(|| {
        let comm = join();
        let stream = attach(&comm);
        report_and_hold();
        let error = sum_on(&comm, &stream, [10, 9000][comm.rank()]).unwrap_err();
        assert!(matches!(error, Error::Mismatch { .. }), "{error}");
        ["(10 x u32", "(9000 x u32"]
            .iter()
            .for_each(|call| assert_contains(&error.to_string(), call));
        report(&comm, &error);
    });
    let _alone = support::alone();
    for job in gpu_jobs(2) {
        let mut ranks = job.start();
        support::await_all(&mut ranks, "holding");
        report_within(2 * ONE_SECOND, &mut ranks, |ranks| ranks.iter_mut().for_each(Rank::release));
        support::succeed(ranks);
    }
}

#[test]
fn an_abort_ends_a_kernel_and_its_waiter_within_a_second() {
    rank_main(|| {
        let comm = join();
        let stream = attach(&comm);
        sum_on(&comm, &stream, 10).unwrap();
        if comm.rank() != 0 {
            println!("holding");
            return report(&comm, &comm.recv(&mut [0_u8], 0).unwrap_err());
        }
        let mut values = stream.alloc_zeros::<u32>(10).unwrap();
        comm.all_reduce(&mut values, Op::Sum).unwrap();
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| comm.synchronize().unwrap_err());
            report_and_hold();
            comm.abort();
            stream.synchronize().unwrap();
            report(&comm, &waiter.join().unwrap());
        });
    });
    let _alone = support::alone();
    for job in gpu_jobs(2) {
        let mut ranks = job.start();
        support::await_all(&mut ranks, "holding");
        report_within(ONE_SECOND, &mut ranks, |ranks| ranks[0].release());
        for output in support::succeed(ranks) {
            assert_contains(&output, &format!("reported: {} aborted", name(0)));
        }
    }
}
