//! The typed interface, as a program uses it.

mod support;

use std::path::PathBuf;
use std::sync::Barrier;
use std::time::Duration;

use ccl::raw::{Call, Operation};
use ccl::{Collective, Communicator, DataType, Error, Op, Store, TransportKind, UniqueId, bf16};
use support::{Job, free_port, in_parallel, options, rank_main, threads};

/// Runs `body` as three ranks over each transport.
fn three_ranks(body: impl Fn(&Communicator, i32) + Sync) {
    for transport in [TransportKind::Shm, TransportKind::Tcp] {
        threads(&options(&[]).transport(transport), 3, |comm| {
            assert_eq!(comm.transport_to((comm.rank() + 1) % 3), Ok(transport));
            body(&comm, comm.rank() as i32);
        });
    }
}

#[test]
fn blocking_calls_out_of_place() {
    three_ranks(|comm, me| {
        let (input, mut one, mut three) = ([me, 10 + me, 20 + me], [-1], [-1; 3]);
        comm.all_reduce_into(&input, &mut three, Op::Sum).unwrap();
        assert_eq!(three, [3, 33, 63]);
        comm.reduce_scatter(&input, &mut one, Op::Max).unwrap();
        assert_eq!(one, [10 * me + 2]);
        comm.all_gather(&[me], &mut three).unwrap();
        assert_eq!(three, [0, 1, 2]);
        comm.all_to_all(&input, &mut three).unwrap();
        assert_eq!(three, [0, 1, 2].map(|from| 10 * me + from));
        comm.broadcast_into(&input[..if me == 1 { 3 } else { 0 }], &mut three, 1).unwrap();
        assert_eq!(three, [1, 11, 21]);
        comm.reduce_into(&input, &mut three, Op::Min, 2).unwrap();
        assert_eq!(three, if me == 2 { [0, 10, 20] } else { [1, 11, 21] });
        let mut gathered = vec![0; if me == 0 { 3 } else { 0 }];
        comm.gather(&[7 * me], &mut gathered, 0).unwrap();
        comm.scatter(&gathered, &mut one, 0).unwrap();
        assert_eq!(one, [7 * me]);

        // Each rank sends rank r that many elements.
        let mut received = vec![-1; 3 * comm.rank()];
        comm.all_to_all_uneven(&[me; 3], &[0, 1, 2], &mut received, &[comm.rank(); 3]).unwrap();
        assert_eq!(received, [0, 1, 2].map(|from| vec![from; comm.rank()]).concat());
        comm.barrier().unwrap();
    });
}

#[test]
fn blocking_calls_in_place() {
    three_ranks(|comm, me| {
        let after = |call: &dyn Fn(&mut Vec<i32>) -> ccl::Result<()>, len| {
            let mut buffer = [me, 10 + me, 20 + me][..len].to_vec();
            call(&mut buffer).map(|()| buffer).unwrap()
        };
        let rooted = if me == 1 { 3 } else { 1 };
        assert_eq!(after(&|all| comm.all_reduce(all, Op::Avg), 3), [1, 11, 21]);
        assert_eq!(
            after(&|all| comm.reduce_scatter_in_place(all, Op::Sum), 3)[comm.rank()],
            30 * me + 3
        );
        assert_eq!(after(&|all| comm.all_gather_in_place(all), 3), [0, 11, 22]);
        assert_eq!(
            after(&|all| comm.all_to_all_in_place(all), 3),
            [0, 1, 2].map(|from| 10 * me + from)
        );
        assert_eq!(after(&|all| comm.broadcast(all, 2), 3), [2, 12, 22]);
        assert_eq!(after(&|all| comm.reduce(all, Op::Sum, 1), 1), [[0], [3], [2]][comm.rank()]);
        assert_eq!(
            after(&|all| comm.gather_in_place(all, 1), rooted),
            [&[0][..], &[0, 11, 2], &[2]][comm.rank()]
        );
        assert_eq!(
            after(&|all| comm.scatter_in_place(all, 1), rooted),
            [&[1][..], &[1, 11, 21], &[21]][comm.rank()]
        );
    });
}

#[test]
fn started_calls_keep_their_order_whichever_is_awaited_first() {
    three_ranks(|comm, me| {
        let sum = comm.start_all_reduce(vec![me; 300_000], Op::Sum).unwrap();
        drop(comm.start_all_reduce(vec![me; 300_000], Op::Max).unwrap());
        let share = comm.start_reduce_scatter(([me; 3], [0]), Op::Sum).unwrap();
        let all = comm.start_all_gather([me; 3]).unwrap();
        let swapped = comm.start_all_to_all([me; 3]).unwrap();
        let uneven = comm.start_all_to_all_uneven([me; 3], &[1; 3], [0; 3], &[1; 3]).unwrap();
        let copy = comm.start_broadcast([me], 2).unwrap();
        let total = comm.start_reduce([me], Op::Sum, 0).unwrap();
        let gathered = comm.start_gather(([me], [0; 3]), 0).unwrap();
        let scattered = comm.start_scatter(([4, 5, 6], [0]), 0).unwrap();
        let barrier = comm.start_barrier().unwrap();
        comm.barrier().unwrap();
        assert_eq!(barrier.wait_for(Duration::ZERO), Ok(true));

        assert_eq!(scattered.wait().unwrap().1, [4 + me]);
        assert_eq!(gathered.wait().unwrap().1, if me == 0 { [0, 1, 2] } else { [0; 3] });
        assert_eq!(total.wait().unwrap(), [if me == 0 { 3 } else { me }]);
        assert_eq!(copy.wait().unwrap(), [2]);
        assert_eq!(
            [uneven.wait().unwrap().1, swapped.wait().unwrap(), all.wait().unwrap()],
            [[0, 1, 2]; 3]
        );
        assert_eq!(share.wait().unwrap().1, [3]);
        assert!(sum.wait().unwrap() == vec![3; 300_000]);
    });
}

#[test]
fn a_started_call_runs_while_its_owner_does_not_look() {
    let finished = Barrier::new(2);
    threads(&options(&[]), 2, |comm| {
        let pending = comm.start_all_reduce(vec![1.0_f32; 2 << 20], Op::Sum).unwrap();
        // Rank 1 can only finish if rank 0's call goes on behind this barrier.
        if comm.rank() == 1 {
            assert!(pending.wait_for(Duration::MAX).unwrap());
        }
        finished.wait();
        assert!(pending.wait().unwrap() == vec![2.0; 2 << 20]);
    });
}

#[test]
fn sends_receives_and_collectives_never_block_each_other() {
    const LONG: usize = 3 << 20;
    three_ranks(|comm, me| {
        let (next, previous) = ((comm.rank() + 1) % 3, (comm.rank() + 2) % 3);
        let last = comm.start_recv([0], next).unwrap();
        let sent = comm.start_send(vec![me; LONG], next).unwrap();
        comm.barrier().unwrap();
        assert_eq!(last.wait_for(Duration::from_millis(5)), Ok(false));
        let mut long = vec![-1; LONG];
        comm.recv(&mut long, previous).unwrap();
        assert!(long == vec![previous as i32; LONG]);
        sent.wait().unwrap();
        comm.barrier().unwrap();
        comm.send(&[me], previous).unwrap();
        assert_eq!(last.wait().unwrap(), [next as i32]);
    });
}

#[test]
fn threads_share_a_communicator() {
    three_ranks(|comm, me| {
        // A thread for each peer, and two for collectives.
        in_parallel(0..5, |peer| {
            for round in 0..100 {
                let mut values = [1; 100];
                if peer < 3 {
                    comm.group()
                        .recv(&mut values, peer)
                        .send(&[round + me; 100], peer)
                        .run()
                        .unwrap();
                    assert_eq!(values, [round + peer as i32; 100]);
                } else {
                    comm.all_reduce(&mut values, Op::Sum).unwrap();
                    assert_eq!(values, [3; 100]);
                }
            }
        });
    });
}

#[test]
fn split_groups_by_colour_and_orders_by_key() {
    let members = threads(&options(&[]), 6, |comm| {
        let rank = comm.rank();
        let part =
            comm.split((rank != 4).then_some(rank as u64 % 2), -(rank as i64 / 3)).unwrap()?;
        // A part outlives the whole.
        drop(comm);
        let mut members = vec![0; part.size()];
        part.all_gather(&[rank as u32], &mut members).unwrap();
        assert_eq!(part.split(Some(part.rank() as u64), 0).unwrap().unwrap().size(), 1);
        Some(members)
    });
    let (even, odd) = (Some(vec![0, 2]), Some(vec![3, 5, 1]));
    assert_eq!(members, [even.clone(), odd.clone(), even, odd.clone(), None, odd]);
}

#[test]
fn wrong_arguments_are_named_and_harm_nothing() {
    threads(&options(&[]), 2, |comm| {
        let mut four = [1.0_f32; 4];
        let raw = |count, input: *const f32, output: *mut f32| {
            let call = Call::new(Collective::AllReduce, count, DataType::F32);
            // SAFETY: every one of these is refused.
            unsafe { comm.call_raw(Operation::collective(call, input.cast(), output.cast()), None) }
        };
        let data = four.as_mut_ptr();
        let cases = [
            (raw(4, std::ptr::null(), data), "is null"),
            (raw(2, data, data.wrapping_add(1)), "overlap"),
            (raw(1, data.wrapping_byte_add(1), data), "not aligned"),
            (raw(usize::MAX / 2, data, data), "larger than any memory"),
            (
                comm.all_gather(&[1.0; 3], &mut four),
                "all_gather: the output has 4 elements, but needs 6",
            ),
            (comm.reduce_scatter(&[1.0; 3], &mut four, Op::Sum), "each of 2 ranks, has 3 elements"),
            (comm.broadcast(&mut four, 2), "root 2 is out of range: there are 2 ranks"),
            (comm.send(&four, 9), "peer 9 is out of range"),
            (
                comm.all_to_all_uneven(&[1.0; 2], &[1, 1], &mut four, &[1, 1]),
                "the output has 4 elements, but needs 2",
            ),
            (
                comm.all_to_all_uneven(&[1.0; 2], &[2], &mut four, &[2, 2]),
                "has 1 elements, but needs 2",
            ),
            (comm.alloc::<f64>(1 << 50).map(drop), "more than this host's"),
        ];
        for (result, expected) in cases {
            let error = result.unwrap_err();
            assert!(error.is_usage() && error.to_string().contains(expected), "{error}");
        }
        assert!(matches!(
            comm.all_gather(&[1.0], &mut four),
            Err(Error::Length { expected: 2, actual: 4, .. })
        ));
        comm.all_reduce(&mut four, Op::Sum).unwrap();
        assert_eq!(four, [2.0; 4]);
    });
}

#[test]
fn wrong_settings_are_named() {
    let settings = [
        ("CCL_TIMEOUT", "0"),
        ("CCL_TIMEOUT", "-5"),
        ("CCL_TRANSPORT", "pigeon"),
        ("CCL_ALGO", "fastest"),
        ("CCL_LOG", "loud"),
        ("CCL_REPRODUCIBLE", "maybe"),
        ("CCL_SLOTS", "1"),
        ("NCCL_SOCKET_IFNAME", "no-such-interface"),
    ];
    for (name, value) in settings {
        let error = ccl::Options::from_vars([(name, value)])
            .and_then(|options| options.join_env())
            .unwrap_err();
        assert!(
            error.is_usage() && error.to_string().starts_with(&format!("{name}={value:?}: ")),
            "{error}"
        );
    }
    let forgiven = options(&[
        ("CCL_TRANSPORT", " TCP "),
        ("CCL_TIMEOUT", "5 Min"),
        ("CCL_ALGO", "Ring"),
        ("CCL_LOG", ""),
    ]);
    assert_eq!(forgiven.join_env().unwrap().transport_to(0), Ok(TransportKind::Tcp));
}

#[test]
fn a_forced_transport_is_never_replaced() {
    let options = options(&[("CCL_TRANSPORT", "ibverbs"), ("CCL_IB_HCA", "=no-such-nic")]);
    let error = options.join_threads(2).unwrap_err().to_string();
    assert!(
        error.starts_with("CCL_TRANSPORT=\"ibverbs\": rank ") && error.contains("has no RDMA"),
        "{error}"
    );
}

fn sums_to_three(comm: ccl::Result<Communicator>) {
    let (comm, mut value) = (comm.unwrap(), [1_u8]);
    comm.all_reduce(&mut value, Op::Sum).unwrap();
    assert_eq!((value, comm.local_size(), comm.local_rank()), ([3], 3, comm.rank()));
}

#[test]
fn ranks_meet_by_address_or_id() {
    let options = options(&[("CCL_SOCKET_IFNAME", "=lo"), ("CCL_TRANSPORT", "tcp")]);
    let (id, port) = (options.new_id().unwrap().to_bytes(), free_port());
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    in_parallel(0..3, |rank| {
        sums_to_three(options.join_id(&UniqueId::from_bytes(&id).unwrap(), rank, 3));
        // One port serves one communicator after another.
        for host in ["localhost", "127.0.0.1", if has_ipv6 { "[::1]" } else { "127.0.0.1" }] {
            sums_to_three(options.join_address(&format!("{host}:{port}"), rank, 3));
        }
    });
}

/// `tests/hosts/run` also starts its ranks, on several hosts.
#[test]
fn ranks_meet_through_a_store() {
    struct Folder(PathBuf);
    impl Store for Folder {
        fn set(&self, key: &str, value: &[u8]) -> std::io::Result<()> {
            std::fs::write(self.0.join("new"), value)?;
            std::fs::rename(self.0.join("new"), self.0.join(key))
        }

        fn get(&self, key: &str) -> std::io::Result<Option<Vec<u8>>> {
            Ok(std::fs::read(self.0.join(key)).ok())
        }
    }

    rank_main(|| {
        let [folder, rank] = ["STORE_DIR", "RANK"].map(|name| std::env::var(name).unwrap());
        let comm =
            Communicator::from_store(&Folder(folder.into()), "job", rank.parse().unwrap(), 4)
                .unwrap();
        let mut ranks = [0_u8; 4];
        comm.all_gather(&[comm.rank() as u8], &mut ranks).unwrap();
        assert_eq!(ranks, [0, 1, 2, 3]);
    });
    let folder = tempfile::tempdir().unwrap();
    Job::new(4).env("STORE_DIR", folder.path().display()).env("CCL_SOCKET_IFNAME", "=lo").run();
}

#[test]
fn two_jobs_set_up_by_hand_stay_apart() {
    rank_main(|| {
        let (comm, mut port) = (Communicator::from_env().unwrap(), [0_u32]);
        let own: u32 = std::env::var("MASTER_PORT").unwrap().parse().unwrap();
        comm.all_reduce_into(&[own], &mut port, Op::Sum).unwrap();
        assert_eq!(port, [3 * own]);
    });
    let by_hand = |port| {
        let job = Job::new(3).env("LOCAL_WORLD_SIZE", "").env("CCL_JOB", "");
        job.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port).start()
    };
    support::succeed([free_port(), free_port()].map(by_hand).into_iter().flatten());
}

#[test]
fn the_log_tells_what_was_chosen_and_why() {
    rank_main(|| Communicator::from_env().unwrap().all_reduce(&mut [1.0_f32; 8], Op::Sum).unwrap());
    let quiet = Job::new(2).run().concat();
    assert!(!quiet.contains("ccl "), "{quiet}");
    let output =
        &Job::new(2).env("CCL_LOG", "info").env("CCL_TIMOUT", 5).env("CCL_TOKEN", "hunter2").run()
            [0];
    for expected in [
        "uses shm, since both are on one host",
        "all_reduce(8 x f32, sum): ",
        "predicted",
        "did you mean CCL_TIMEOUT?",
    ] {
        assert!(output.contains(expected) && !output.contains("hunter2"), "{output}");
    }
}

#[test]
fn reproducible_sums_are_rounded_once() {
    threads(&options(&[]).reproducible(true), 9, |comm| {
        for count in [9, 40_000] {
            let value =
                |index: usize| bf16::from_f32(if index % 9 == comm.rank() { 256.0 } else { 1.0 });
            let mut values: Vec<_> = (0..count).map(value).collect();
            comm.all_reduce(&mut values, Op::Sum).unwrap();
            assert!(values == vec![bf16::from_f32(264.0); count]);
        }
    });
}

#[test]
fn a_mean_that_fits_does_not_overflow() {
    for algorithm in ccl::Algorithm::ALL {
        threads(&options(&[]).algorithm(*algorithm), 5, |comm| {
            let (mut halves, mut integers) =
                ([ccl::f16::from_f32(49152.0); 50], [i64::MAX, i64::MIN]);
            comm.all_reduce(&mut halves, Op::Avg)
                .and_then(|()| comm.all_reduce(&mut integers, Op::Avg))
                .unwrap();
            assert_eq!(
                (halves, integers),
                ([ccl::f16::from_f32(49152.0); 50], [i64::MAX, i64::MIN])
            );
        });
    }
}

#[test]
fn shared_buffers_may_come_and_go() {
    threads(&options(&[]), 2, |comm| {
        for round in 0..1500 {
            let mut buffer = comm.alloc::<u32>(3000).unwrap();
            buffer.fill(round);
            comm.all_reduce(&mut buffer[1..], Op::Sum).unwrap();
            assert_eq!([buffer[0], buffer[1], buffer[2999]], [round, 2 * round, 2 * round]);
        }
    });
}

proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config { cases: 48, failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_shape_gives_the_sum(
        size in 1..8_usize,
        count in 0..3000_usize,
        algorithm in proptest::sample::select(ccl::Algorithm::ALL),
        slot_size in 64..5000_usize,
        lanes in 1..4_usize,
        transport in proptest::sample::select(&["shm", "tcp"][..]),
    ) {
        let [slot_size, lanes] = [slot_size, lanes].map(|number| number.to_string());
        let options = options(&[("CCL_SLOT_SIZE", &slot_size), ("CCL_LANES", &lanes), ("CCL_TRANSPORT", transport)]);
        let input = |rank: usize| (0..count * size).map(move |index| ((index + 1) << (8 * rank)) as u64);
        let expected = (1..size).fold(Vec::from_iter(input(0)), |sum, rank| sum.iter().zip(input(rank)).map(|(a, b)| a.wrapping_add(b)).collect());
        threads(&options.algorithm(algorithm), size, |comm| {
            let (mut all, mut in_two_steps) = (Vec::from_iter(input(comm.rank())), Vec::from_iter(input(comm.rank())));
            comm.all_reduce(&mut all, Op::Sum).unwrap();
            comm.reduce_scatter_in_place(&mut in_two_steps, Op::Sum).unwrap();
            comm.all_gather_in_place(&mut in_two_steps).unwrap();
            assert!(all == expected && in_two_steps == expected);
        });
    }
}

/// One-way calls let a rank run ahead, and two-way ones tell it how far its peers have come.
#[test]
fn short_calls_in_any_order_never_overwrite_a_slot_in_use() {
    for (size, slots) in [(2, "2"), (2, "4"), (3, "2")] {
        threads(&options(&[("CCL_SLOTS", slots)]), size, |comm| {
            let (mut script, me) = (fastrand::Rng::with_seed(7), comm.rank() as u32);
            for call in 0..5000 {
                let (len, root) = ([1, 8, 9, 700][script.usize(..4)], script.usize(..size));
                let (mut values, sum) =
                    (vec![call + me; len], (0..size as u32).map(|rank| call + rank).sum());
                if fastrand::u8(..) == 0 {
                    std::thread::sleep(Duration::from_micros(200));
                }
                let expected = match script.u8(..3) {
                    0 => comm.all_reduce(&mut values, Op::Sum).map(|()| sum),
                    1 => comm.broadcast(&mut values, root).map(|()| call + root as u32),
                    _ => comm
                        .reduce(&mut values, Op::Sum, root)
                        .map(|()| if comm.rank() == root { sum } else { call + me }),
                };
                assert_eq!(values, vec![expected.unwrap(); len], "call {call}");
            }
        });
    }
}
