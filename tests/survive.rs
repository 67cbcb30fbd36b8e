//! Shrinking a communicator after a failure, and growing it again.

mod support;

use std::time::{Duration, Instant};

use ccl::{Communicator, Error, Op, Result, Survivors, UniqueId};
use rustix::process::Signal;
use support::{Job, Rank, await_all, given, hold, in_parallel, rank_main, succeed};

fn jobs(size: usize) -> Vec<Job> {
    let job = |transport| Job::new(size).env("CCL_TRANSPORT", transport);
    support::transports().into_iter().map(job).collect()
}

/// Every rank's `name`, by rank.
fn names(comm: &Communicator, name: usize) -> Result<Vec<u64>> {
    let mut all = vec![0; comm.size()];
    comm.all_gather(&[name as u64], &mut all).map(|()| all)
}

fn lost(survivors: &Survivors) -> Vec<usize> {
    survivors.lost.iter().map(|peer| peer.rank).collect()
}

/// Joins, prints "under way" after the first call, and makes calls until one fails.
fn run_until_failure() -> Communicator {
    let comm = Communicator::from_env().unwrap();
    comm.barrier().unwrap();
    println!("under way");
    while comm.all_reduce(&mut [0_u32; 5000], Op::Sum).is_ok() {}
    println!("failed: {}", comm.check().unwrap_err());
    comm
}

/// Shrinks until a call succeeds, and prints who is left, or else why it cannot go on.
fn carry_on(mut comm: Communicator) {
    let name = comm.rank();
    loop {
        comm = match comm.shrink() {
            Ok(survivors) => survivors.comm,
            Err(error) => return println!("stopped: {error}"),
        };
        if let Ok(all) = names(&comm, name) {
            return println!("left: {all:?}");
        }
    }
}

#[track_caller]
fn all_print(ranks: impl IntoIterator<Item = Rank>, text: &str) {
    let mut ranks = Vec::from_iter(ranks);
    ranks.iter_mut().for_each(Rank::release);
    for output in succeed(ranks) {
        assert!(output.contains(text), "{text:?} is not in:\n{output}");
    }
}

fn running(job: &Job) -> Vec<Rank> {
    let mut ranks = job.start();
    await_all(&mut ranks, "under way");
    ranks
}

#[test]
fn survivors_of_a_death_agree_on_who_is_left_and_on_the_last_call() {
    rank_main(|| {
        let old = run_until_failure();
        let survivors = old.shrink().unwrap();
        let (comm, victim) = (&survivors.comm, given("VICTIM"));
        assert_eq!(lost(&survivors), [victim]);
        assert_eq!(comm.last_call(), survivors.completed);

        // The failed call may or may not have been given a number.
        let submitted = names(comm, old.last_call() as usize).unwrap();
        let least = *submitted.iter().min().unwrap();
        assert!((least - 1..=least).contains(&survivors.completed), "{submitted:?}");
        assert!(
            names(comm, survivors.completed as usize)
                .unwrap()
                .iter()
                .all(|&n| n == survivors.completed)
        );
        assert!(old.check().is_err() && old.shrink().unwrap_err().is_usage());
        println!("left: {:?}", names(comm, old.rank()).unwrap());
    });
    for (size, victim, left) in [(2, 0, "[1]"), (5, 0, "[1, 2, 3, 4]"), (6, 3, "[0, 1, 2, 4, 5]")] {
        for job in jobs(size) {
            let mut ranks = running(&job.env("VICTIM", victim));
            ranks.remove(victim).signal(Signal::KILL);
            all_print(ranks, &format!("left: {left}"));
        }
    }
}

#[test]
fn a_call_that_only_some_completed_does_not_count() {
    support::threads(&support::options(&[]), 3, |comm| {
        comm.barrier().unwrap();
        match comm.rank() {
            // Only sends, and so completes.
            0 => {
                comm.broadcast(&mut [1_u8], 0).unwrap();
                comm.send(&[0_u8], 1).unwrap();
            }
            1 => {
                comm.recv(&mut [0_u8], 0).unwrap();
                comm.revoke();
            }
            _ => {}
        }
        comm.recv(&mut [0_u8], (comm.rank() + 1) % 3).unwrap_err();
        let survivors = comm.shrink().unwrap();
        assert_eq!((lost(&survivors), survivors.completed), (vec![], 1));
        assert!(matches!(comm.check(), Err(Error::Revoked { peer, .. }) if peer.rank == 1));
        survivors.comm.barrier().unwrap();
        assert_eq!(survivors.comm.last_call(), 2);
    });
}

#[test]
fn a_second_death_at_any_moment_is_survived() {
    rank_main(|| {
        let mut comm = run_until_failure();
        let name = comm.rank();
        while comm.size() > 3 {
            comm = comm.shrink().unwrap().comm;
            while comm.size() > 3 && comm.barrier().is_ok() {}
        }
        println!("left: {:?}", names(&comm, name).unwrap());
    });
    // Rank 0 is the one that decides.
    for (micros, second, left) in (0..8).map(|step| match step % 2 {
        0 => (step * 2500, 0, "[1, 3, 4]"),
        _ => (step * 2500, 3, "[0, 1, 3]"),
    }) {
        for job in jobs(5) {
            let mut ranks = running(&job);
            ranks.remove(2).signal(Signal::KILL);
            std::thread::sleep(Duration::from_micros(micros));
            ranks.remove(second).signal(Signal::KILL);
            all_print(ranks, &format!("left: {left}"));
        }
    }
}

#[test]
fn a_survivor_that_is_busy_is_waited_for() {
    rank_main(|| {
        let comm = run_until_failure();
        if comm.rank() == 0 {
            hold();
        }
        carry_on(comm);
    });
    in_parallel(jobs(4), |job| {
        let mut ranks = running(&job);
        ranks.remove(3).signal(Signal::KILL);
        // Longer than a suspect would get.
        std::thread::sleep(Duration::from_secs(3));
        all_print(ranks, "left: [0, 1, 2]");
    });
}

#[test]
fn a_frozen_rank_is_left_out_and_knows_it_even_if_it_wakes_after_the_job() {
    rank_main(|| carry_on(run_until_failure()));
    in_parallel(jobs(3), |job| {
        let mut ranks = running(&job.env("CCL_TIMEOUT", 4));
        let frozen = ranks.remove(0);
        frozen.freeze();
        all_print(ranks, "left: [1, 2]");
        frozen.thaw();
        all_print([frozen], "stopped: the other ranks have carried on without rank 0");
    });
}

#[test]
fn of_two_halves_only_that_with_the_lowest_rank_carries_on() {
    rank_main(|| carry_on(run_until_failure()));
    let halves = [
        (2..4, "left: [0, 1]"),
        (0..2, "stopped: cannot shrink without a majority; not heard from: rank 0"),
    ];
    in_parallel(halves.map(|half| (Job::new(4), half)), |(job, (frozen, outcome))| {
        let mut ranks = running(&job.env("CCL_TIMEOUT", 4));
        let frozen = Vec::from_iter(ranks.drain(frozen));
        frozen.iter().for_each(Rank::freeze);
        all_print(ranks, outcome);
    });
}

#[test]
fn a_minority_carries_on_at_once_if_it_names_the_others() {
    rank_main(|| {
        let comm = Communicator::from_env().unwrap();
        comm.barrier().unwrap();
        println!("under way");
        hold();
        let survivors = comm.shrink_excluding(&[1, 0, 1]).unwrap();
        assert_eq!((lost(&survivors), survivors.comm.size()), (vec![0, 1], 1));
    });
    let mut ranks = running(&Job::new(3));
    ranks[..2].iter().for_each(Rank::freeze);
    succeed(ranks.pop());
}

#[test]
fn a_healthy_communicator_can_be_shrunk_again_and_again_and_still_works() {
    support::threads(&support::options(&[]), 4, |comm| {
        assert!(comm.shrink_excluding(&[4]).unwrap_err().is_usage());
        assert!(comm.shrink_excluding(&[comm.rank()]).unwrap_err().is_usage());
        for excluded in [&[3][..], &[0, 2], &[3], &[]] {
            let kept = Vec::from_iter((0..4).filter(|&rank| !excluded.contains(&(rank as usize))));
            if !excluded.contains(&comm.rank()) {
                let survivors = comm.shrink_excluding(excluded).unwrap();
                assert_eq!(lost(&survivors), excluded);
                assert_eq!(names(&survivors.comm, comm.rank()).unwrap(), kept);
            }
            assert_eq!(names(&comm, comm.rank()).unwrap(), [0, 1, 2, 3]);
        }
    });
}

#[test]
fn a_rank_that_was_named_after_a_failure_cannot_carry_on_by_itself() {
    let mut ranks = support::options(&[]).join_threads(2).unwrap();
    ranks[1].revoke();
    let survivors = ranks.pop().unwrap().shrink_excluding(&[0]).unwrap();
    assert!(matches!(ranks[0].shrink(), Err(Error::Excluded { peer, .. }) if peer.rank == 0));
    survivors.comm.barrier().unwrap();
}

#[test]
fn an_abort_ends_a_shrink_or_a_grow() {
    let options = support::options(&[]);
    let id = options.new_id().unwrap();
    let shrink = |comm: &Communicator| comm.shrink().map(drop);
    let grow = |comm: &Communicator| comm.grow(Some(&id), 2).map(drop);
    for (size, wait) in [(2, &shrink as &(dyn Fn(&_) -> _ + Sync)), (1, &grow)] {
        let ranks = options.join_threads(size).unwrap();
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| wait(&ranks[0]));
            std::thread::sleep(Duration::from_millis(100));
            let started = Instant::now();
            ranks[0].abort();
            assert!(matches!(waiting.join().unwrap(), Err(Error::Aborted { .. })));
            assert!(started.elapsed() < Duration::from_secs(10), "it ran into the timeout");
        });
    }
}

#[test]
fn a_replacement_joins_the_survivors() {
    rank_main(|| {
        let path = given::<std::path::PathBuf>("ID_FILE");
        let (name, comm) = if std::env::var_os("NEWCOMER").is_some() {
            let id = UniqueId::from_bytes(&std::fs::read(path).unwrap()).unwrap();
            (9, Communicator::from_id(&id, 2, 3).unwrap())
        } else {
            let old = run_until_failure();
            let comm = old.shrink().unwrap().comm;
            let id = (comm.rank() == 1).then(|| UniqueId::new().unwrap());
            id.iter().for_each(|id| std::fs::write(&path, id.to_bytes()).unwrap());
            println!("growing");
            (old.rank(), comm.grow(id.as_ref(), 3).unwrap())
        };
        println!("left: {:?}", names(&comm, name).unwrap());
    });
    for job in jobs(3) {
        let file = tempfile::NamedTempFile::new().unwrap();
        let job = job.env("ID_FILE", file.path().display());
        let mut ranks = running(&job);
        ranks.remove(0).signal(Signal::KILL);
        await_all(&mut ranks, "growing");
        ranks.push(Rank::start(job.env("NEWCOMER", 1).command(0)));
        all_print(ranks, "left: [1, 2, 9]");
    }
}

#[test]
fn a_grow_that_fails_leaves_the_communicator_as_it_was() {
    let options = support::options(&[("CCL_TIMEOUT", "3")]);
    let id = options.new_id().unwrap();
    support::threads(&options, 2, |comm| {
        assert!(comm.grow(Some(&id), 1).unwrap_err().is_usage());
        assert!(comm.grow(None, 3).unwrap_err().is_usage());
        let error = comm.grow(Some(&id), 3).unwrap_err();
        assert!(matches!(error, Error::NeverStarted { .. }) && error.ranks() == [2], "{error}");
        assert_eq!(names(&comm, comm.rank()).unwrap(), [0, 1]);
    });
}
