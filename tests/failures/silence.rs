use std::time::{Duration, Instant};

use ccl::Error;

use crate::support::{self, Job, given, hold, in_parallel, rank_main, report_and_hold};
use crate::*;

const TIMEOUT: Duration = Duration::from_secs(4);

/// Runs `test` for all transports at once, since it mostly sleeps.
fn with_short_timeout(size: usize, test: impl Fn(Job) + Sync) {
    let _together = support::together();
    in_parallel(jobs(size), |job| test(job.env("CCL_TIMEOUT", TIMEOUT.as_secs())));
}

fn report_unresponsive(comm: &Communicator, error: &Error, victim: usize) {
    assert!(matches!(error, Error::Unresponsive { waited, .. } if *waited >= TIMEOUT), "{error}");
    assert_eq!(error.ranks(), [victim]);
    assert_contains(&error.to_string(), &format!("{} is unresponsive", name(victim)));
    report(comm, error);
}

#[test]
fn a_frozen_rank_is_named_at_the_timeout() {
    rank_main(|| {
        let comm = join();
        report_unresponsive(&comm, &until_failure(|| sum(&comm, 1)), 0);
    });
    with_short_timeout(6, |job| {
        let mut ranks = job.start();
        support::await_all(&mut ranks, "under way");
        let frozen = ranks.remove(0);
        report_within(2 * TIMEOUT, &mut ranks, |_| frozen.freeze());
        support::succeed(ranks);
        // It learns why the others have gone, instead of blaming them.
        frozen.thaw();
        support::succeed([frozen]);
    });
}

#[test]
fn a_rank_frozen_before_its_links_are_open_is_named_too() {
    rank_main(|| {
        let comm = join();
        report_and_hold();
        report_unresponsive(&comm, &sum(&comm, LARGE).unwrap_err(), 1);
    });
    with_short_timeout(3, |job| {
        let mut ranks = job.start();
        support::await_all(&mut ranks, "holding");
        let frozen = ranks.remove(1);
        frozen.freeze();
        report_within(2 * TIMEOUT, &mut ranks, |ranks| ranks.iter_mut().for_each(Rank::release));
        support::succeed(ranks);
    });
}

#[test]
fn a_frozen_rank_that_wakes_neither_changes_nor_sums_reused_buffers() {
    const REUSED: u32 = 0xdead_0000;
    rank_main(|| {
        let comm = join();
        let (mut ordinary, mut shared) = (vec![0; 4 * LARGE], comm.alloc(4 * LARGE).unwrap());
        let values = if given("SHARED") { &mut shared[..] } else { &mut ordinary[..] };
        sum_in(&comm, values).unwrap();
        if comm.rank() == 1 {
            // It goes into the call that the others have long been in, and stops in the midst of it.
            report_and_hold();
            freeze_on_touching(&values[values.len() / 2]);
            let error =
                std::iter::repeat_with(|| sum_unfilled(&comm, values)).find_map(Result::err);
            return report_unresponsive(&comm, &error.unwrap(), 1);
        }
        println!("under way");
        let error = std::iter::repeat_with(|| sum_unfilled(&comm, values)).find_map(Result::err);
        values.fill(REUSED);
        report_unresponsive(&comm, &error.unwrap(), 1);
        hold();
        assert!(values.iter().all(|&value| value == REUSED), "a reused buffer was written");
    });
    /// The maximum of equal values, so that the buffer need not be touched before the call.
    fn sum_unfilled(comm: &Communicator, values: &mut [u32]) -> Result<()> {
        comm.all_reduce(values, Op::Max)?;
        assert!(values.iter().all(|&value| value == 0b111), "a reused buffer was read");
        Ok(())
    }
    let _together = support::together();
    let both = [false, true]
        .into_iter()
        .flat_map(|shared| jobs(3).into_iter().map(move |job| job.env("SHARED", shared)));
    in_parallel(both, |job| {
        let mut ranks = job.env("CCL_TIMEOUT", TIMEOUT.as_secs()).start();
        let mut frozen = ranks.remove(1);
        support::await_all(&mut ranks, "under way");
        frozen.release();
        support::await_all(&mut ranks, "reported: ");
        frozen.thaw();
        support::succeed([frozen]);
        support::succeed(ranks);
    });
}

/// Makes the process stop itself at its next access to the page of `element`, and then carry on with it.
fn freeze_on_touching(element: &u32) {
    extern "C" fn freeze(_: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
        // SAFETY: the kernel passes the address of the fault, and both calls are fit for a handler.
        unsafe {
            protect((*info).si_addr() as usize, libc::PROT_READ | libc::PROT_WRITE);
            libc::raise(libc::SIGSTOP);
        }
    }
    unsafe fn protect(address: usize, access: i32) {
        let page = rustix::param::page_size();
        // SAFETY: the page lies within the test's buffer.
        assert_eq!(unsafe { libc::mprotect((address / page * page) as _, page, access) }, 0);
    }
    if given::<String>("CCL_TRANSPORT") != "shm" {
        // The kernel or a NIC would touch the page, and that raises no signal.
        return drop(std::thread::spawn(|| {
            std::thread::sleep(Duration::from_millis(20));
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::STOP)
        }));
    }
    // SAFETY: the handler has the signature that the flag calls for, and makes the page usable again.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = freeze as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESETHAND;
        libc::sigaction(libc::SIGSEGV, &action, std::ptr::null_mut());
        protect(std::ptr::from_ref(element) as usize, libc::PROT_NONE);
    }
}

#[test]
fn a_rank_that_never_calls_is_warned_of_and_then_named_with_its_last_call() {
    rank_main(|| {
        let comm = join();
        sum(&comm, 7).unwrap();
        if comm.rank() == 2 {
            hold();
        }
        let error = comm.barrier().unwrap_err();
        assert!(matches!(error, Error::Absent { waited, .. } if waited >= TIMEOUT), "{error}");
        assert_eq!(error.ranks(), [2]);
        report(&comm, &error);
    });
    with_short_timeout(6, |job| {
        let mut ranks = job.start();
        let absent = ranks.remove(2);
        for output in support::succeed(ranks) {
            let (before, after) = output.split_once("reported: ").unwrap();
            assert_contains(before, "still waiting");
            assert_contains(after, &format!("{} did not join #2 barrier()", name(2)));
            assert_contains(after, "was #1 all_reduce(7 x u32, sum)");
        }
        support::succeed([absent]);
    });
}

#[test]
fn a_receive_that_is_never_sent_names_the_sender_and_none_who_left() {
    rank_main(|| {
        let comm = join();
        sum(&comm, 1).unwrap();
        match comm.rank() {
            0 => {
                let error = comm.recv(&mut [0_u8], 1).unwrap_err();
                assert!(matches!(error, Error::Absent { .. }) && error.ranks() == [1], "{error}");
            }
            1 => hold(),
            // Rank 6 of 12 is a neighbour of neither, so nobody is left to answer for it.
            _ => {}
        }
    });
    with_short_timeout(12, |job| drop(job.run()));
}

#[test]
fn slow_ranks_and_a_job_that_is_stopped_as_a_whole_are_no_failure() {
    rank_main(|| {
        let comm = join();
        sum(&comm, 1).unwrap();
        if comm.rank() == 0 {
            report_and_hold();
        }
        sum(&comm, LARGE).unwrap();
        // Idle for longer than a heartbeat, while the others wait.
        std::thread::sleep(Duration::from_millis(300) * comm.rank() as u32);
        sum(&comm, 1).unwrap();
    });
    with_short_timeout(3, |job| {
        let mut ranks = job.start();
        ranks[0].await_output("holding");
        std::thread::sleep(Duration::from_millis(200));
        ranks.iter().for_each(Rank::freeze);
        std::thread::sleep(TIMEOUT);
        ranks[0].release();
        ranks.iter().for_each(Rank::thaw);
        support::succeed(ranks);
    });
}

#[test]
fn even_a_timeout_shorter_than_the_polling_ends_a_wait() {
    let _together = support::together();
    let options = support::options(&[]).timeout(Duration::from_millis(15));
    // Start-up has the same timeout, and so may need several tries.
    let ranks = (0..1000).find_map(|_| options.join_threads(2).ok()).unwrap();
    let started = Instant::now();
    assert_eq!(ranks[0].barrier().unwrap_err().ranks(), [1]);
    assert!(started.elapsed() < TIMEOUT);
}
