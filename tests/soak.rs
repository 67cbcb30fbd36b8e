//! A job whose ranks are killed at random and replaced, for `SOAK_SECONDS`. One rank is spared, and
//! must hold no more at the end than at the start.

mod support;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ccl::{Communicator, Op, Result, UniqueId};
use support::{Holdings, Job, Rank, given, rank_main};

const SIZE: usize = 4;
/// What the allocator and the cache of thread stacks may still settle into.
const MEMORY_SLACK_KIB: usize = 1024;

fn work(comm: &Communicator) -> Result<()> {
    let len = [1, 1000, 50_000][comm.last_call() as usize % 3];
    let mut values = comm.alloc::<u32>(len)?;
    values.fill(1 << comm.rank());
    comm.all_reduce(&mut values, Op::Sum)?;
    assert!(values[..] == vec![(1 << comm.size()) - 1; len], "a wrong sum passed for success");
    std::thread::sleep(Duration::from_millis(20));
    Ok(())
}

/// Asks the test for replacements, by a file with their id that is named after the first one's rank.
fn grow(comm: &Communicator, folder: &Path) -> Result<Communicator> {
    let id = (comm.rank() == 0).then(UniqueId::new).transpose()?;
    if let Some(id) = &id {
        let draft = folder.with_extension(std::process::id().to_string());
        std::fs::write(&draft, id.to_bytes()).unwrap();
        std::fs::rename(draft, folder.join(format!("{}.{}", fastrand::u64(..), comm.size())))
            .unwrap();
    }
    comm.grow(id.as_ref(), SIZE)
}

fn rank() {
    let joined = match std::env::var("ID_FILE") {
        Ok(path) => {
            let id = UniqueId::from_bytes(&std::fs::read(path).unwrap()).unwrap();
            Communicator::from_id(&id, given("RANK"), SIZE)
        }
        Err(_) => Communicator::from_env(),
    };
    // A replacement is turned away if another rank is killed while it joins.
    let Ok(mut comm) = joined else { return };
    println!("joined");
    loop {
        let _ = work(&comm);
        if comm.check().is_err() {
            comm = comm.shrink().unwrap().comm;
        } else if comm.size() < SIZE {
            comm = grow(&comm, &given::<PathBuf>("FOLDER")).unwrap_or(comm);
        } else if comm.last_call() == 3 {
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            let kib = status.split_once("RssAnon:").unwrap().1.split_whitespace().next().unwrap();
            let Holdings { threads, descriptors, shared_mappings } = Holdings::now();
            println!("holds {kib} {threads} {descriptors} {shared_mappings}");
        }
    }
}

/// Returns how many ranks were killed, and what the spared one printed.
fn soak(job: Job, duration: Duration) -> (usize, String) {
    let home = tempfile::tempdir().unwrap();
    let folder = home.path().join("requests");
    std::fs::create_dir(&folder).unwrap();
    let job =
        job.env("FOLDER", folder.display()).env("CCL_TIMEOUT", 20).env("CCL_SOCKET_IFNAME", "lo");
    // The spared rank's number falls over time, and under other algorithms its links would depend on that.
    let job = job.env("CCL_ALGO", "direct");
    let mut ranks = job.start();
    let mut spared = ranks.pop().unwrap();
    spared.await_output("holds");

    let (started, mut kills) = (Instant::now(), 0);
    let rounds = |spared: &Rank| spared.output().matches("holds").count();
    while started.elapsed() < duration || rounds(&spared) < 6 {
        // Half of the kills come so soon after the last that they hit its recovery.
        let whole_again = rounds(&spared) + usize::from(kills > 0 && fastrand::bool());
        let (since, pause) = (Instant::now(), Duration::from_millis(fastrand::u64(..60)));
        let has_joined = |rank: &Rank| rank.output().contains("joined");
        while since.elapsed() < pause
            || rounds(&spared) < whole_again
            || !ranks.iter().any(has_joined)
        {
            assert!(
                !spared.has_ended() && since.elapsed() < Duration::from_secs(100),
                "{}",
                spared.output()
            );
            for request in std::fs::read_dir(&folder).unwrap().flatten() {
                let taken = home.path().join(request.file_name());
                std::fs::rename(request.path(), &taken).unwrap();
                for rank in taken.extension().unwrap().to_str().unwrap().parse().unwrap()..SIZE {
                    let mut command = job.command(rank);
                    command.env("ID_FILE", &taken);
                    ranks.push(Rank::start(command));
                }
            }
            support::succeed(Vec::from_iter(ranks.extract_if(.., Rank::has_ended)));
            std::thread::sleep(Duration::from_millis(5));
        }
        let members = Vec::from_iter((0..ranks.len()).filter(|&index| has_joined(&ranks[index])));
        ranks.remove(members[fastrand::usize(..members.len())]);
        kills += 1;
    }
    (kills, spared.output())
}

#[test]
fn random_kills_leave_no_trace() {
    rank_main(rank);
    let seconds = std::env::var("SOAK_SECONDS").map_or(3, |text| text.parse().unwrap());
    let jobs = support::transports()
        .into_iter()
        .map(|name| (Job::new(SIZE).env("CCL_TRANSPORT", &name), name));
    support::in_parallel(jobs, |(job, transport)| {
        let (kills, output) = soak(job, Duration::from_secs(seconds));
        let lines = output.lines().filter_map(|line| line.strip_prefix("holds "));
        let samples = Vec::from_iter(lines.map(|line| {
            Vec::from_iter(line.split(' ').filter_map(|number| number.parse::<usize>().ok()))
        }));
        // The least over a while, since a sample may include links that are still being closed.
        let least = |samples: &[Vec<usize>]| -> [usize; 4] {
            std::array::from_fn(|column| {
                samples.iter().filter_map(|sample| sample.get(column)).copied().min().unwrap()
            })
        };
        let third = samples.len() / 3;
        let (early, late) = (&samples[third / 2..][..third], least(&samples[2 * third..]));
        println!(
            "{transport}: {kills} kills; KiB, threads, descriptors and mappings went from {:?} to {late:?}",
            least(early)
        );
        let most = |column: usize| early.iter().map(|sample| sample[column]).max().unwrap();
        assert!(late[0] <= most(0) + MEMORY_SLACK_KIB);
        assert!((1..4).all(|column| late[column] <= most(column)));
    });
}
