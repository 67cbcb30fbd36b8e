use std::time::{Duration, Instant};

use ccl::Error;

use crate::support::{self, Holdings, given, hold, rank_main, report_and_hold};
use crate::*;

/// Rank 0 is held until the others have reported that it aborted.
fn others_hear_of_the_abort() {
    let _alone = support::alone();
    for job in jobs(3) {
        let mut ranks = job.start();
        support::await_all(&mut ranks, "holding");
        report_within(ONE_SECOND, &mut ranks, |ranks| ranks[0].release());
        for output in support::succeed(ranks) {
            assert_contains(&output, &format!("reported: {} aborted", name(0)));
        }
    }
}

/// Stays out of rank 0's call, and waits in a receive instead.
fn stand_by(comm: &Communicator) {
    println!("holding");
    report(comm, &comm.recv(&mut [0_u8], 0).unwrap_err());
}

#[test]
fn an_abort_from_another_thread_ends_calls_and_frees_everything_within_a_second() {
    rank_main(|| {
        let (before, comm) = (Holdings::now(), join());
        sum_in(&comm, &mut comm.alloc(LARGE).unwrap()).unwrap();
        if comm.rank() != 0 {
            return stand_by(&comm);
        }
        let error = std::thread::scope(|scope| {
            let blocked = scope.spawn(|| sum_in(&comm, &mut comm.alloc(LARGE).unwrap()));
            let receiving = scope.spawn(|| comm.recv(&mut [0_u8], 1));
            while comm.last_call() < 2 {
                std::thread::yield_now();
            }
            report_and_hold();
            comm.abort();
            let error = blocked.join().unwrap().unwrap_err();
            assert_eq!(receiving.join().unwrap().as_ref(), Err(&error));
            error
        });
        assert!(matches!(error, Error::Aborted { .. }), "{error}");
        assert_eq!(Holdings::now(), before);
        report(&comm, &error);
    });
    others_hear_of_the_abort();
}

#[test]
fn a_drop_with_calls_in_flight_ends_them_and_frees_everything_within_a_second() {
    rank_main(|| {
        let (before, comm) = (Holdings::now(), join());
        sum(&comm, LARGE).unwrap();
        if comm.rank() != 0 {
            return stand_by(&comm);
        }
        let start = || comm.start_all_reduce(comm.alloc::<u32>(LARGE).unwrap(), Op::Sum).unwrap();
        let kept = start();
        drop(start());
        report_and_hold();
        drop(comm);
        let error = kept.wait().unwrap_err();
        assert_eq!(Holdings::now(), before);
        println!("reported: {error}");
    });
    others_hear_of_the_abort();
}

#[test]
fn an_abort_ends_the_wait_for_a_frozen_ranks_link() {
    rank_main(|| {
        let (before, comm) = (Holdings::now(), join());
        report_and_hold();
        std::thread::scope(|scope| {
            let blocked = scope.spawn(|| sum(&comm, 1).unwrap_err());
            std::thread::sleep(Duration::from_millis(100));
            let started = Instant::now();
            comm.abort();
            assert!(matches!(blocked.join().unwrap(), Error::Aborted { .. }));
            assert!(started.elapsed() < ONE_SECOND);
        });
        assert_eq!(Holdings::now(), before);
    });
    let _alone = support::alone();
    for job in jobs(2) {
        let mut ranks = job.start();
        support::await_all(&mut ranks, "holding");
        ranks[1].freeze();
        support::succeed([ranks.remove(0)]);
    }
}

#[test]
fn ranks_that_finish_early_by_drop_or_exit_disturb_nobody() {
    rank_main(|| {
        let comm = join();
        let mut values = vec![comm.rank() as u32; 1000];
        if comm.rank() >= 4 {
            // Rank 0 has long gone by the time that these make the call, if it could.
            hold();
        }
        comm.broadcast(&mut values, 0).unwrap();
        assert_eq!(values, [0; 1000]);
        match comm.rank() {
            0 | 1 => std::process::exit(0),
            2 | 3 => drop(comm),
            rank => {
                std::thread::sleep(Duration::from_millis(400));
                comm.group().send(&[1_u8], 9 - rank).recv(&mut [0_u8], 9 - rank).run().unwrap();
                comm.check().unwrap();
            }
        }
    });
    let _together = support::together();
    for job in jobs(6) {
        let mut ranks = job.start();
        std::thread::sleep(Duration::from_millis(200));
        ranks.iter_mut().for_each(Rank::release);
        for output in support::succeed(ranks) {
            assert!(!output.contains("ccl ERROR") && !output.contains("ccl WARN"), "{output}");
        }
    }
}

#[test]
fn a_rank_that_leaves_while_it_is_needed_is_named() {
    rank_main(|| {
        let comm = join();
        sum(&comm, 1).unwrap();
        println!("holding");
        let error = match (comm.rank(), given("RECEIVES")) {
            (3, _) => {
                hold();
                std::process::exit(3);
            }
            (_, false) => sum(&comm, 1),
            // Rank 3 of 6 is no neighbour of rank 0.
            (0, true) => comm.recv(&mut [0_u8], 3),
            (_, true) => comm.recv(&mut [0_u8], 0),
        };
        let error = error.unwrap_err();
        assert!(matches!(error, Error::Left { .. }) && error.ranks() == [3], "{error}");
        report(&comm, &error);
    });
    let _alone = support::alone();
    for receives in [false, true] {
        for job in jobs(6) {
            let mut ranks = job.env("RECEIVES", receives).start();
            support::await_all(&mut ranks, "holding");
            let mut leaver = ranks.remove(3);
            report_within(ONE_SECOND, &mut ranks, |_| leaver.release());
            support::succeed(ranks);
        }
    }
}

#[test]
fn a_goodbye_is_never_taken_for_a_death() {
    let _together = support::together();
    let options = support::options(&[]);
    for round in 0..60 {
        let mut ranks = options.join_threads(3).unwrap();
        if round % 2 == 0 {
            support::in_parallel(&ranks, |comm| comm.barrier().unwrap());
        }
        let last = ranks.swap_remove(round % 3);
        drop(ranks);
        std::thread::sleep(Duration::from_millis(2));
        last.check().unwrap();
    }
}
