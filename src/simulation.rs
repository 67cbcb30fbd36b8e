//! A made-up world of ranks that die, freeze and lose each other, in which a seed decides everything.
//!
//! `SEEDS=100000` runs that many seeds of each simulation, and `SEED=17` replays one.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use fastrand::Rng;

pub(crate) const NEVER: Duration = Duration::MAX;
pub(crate) const MILLISECOND: Duration = Duration::from_millis(1);
pub(crate) const SECOND: Duration = Duration::from_secs(1);
const QUICK_SEEDS: u64 = 150;

/// Runs `simulate` for each seed, and prints how often it gave each description.
pub(crate) fn for_each_seed(simulate: impl Fn(Rng) -> &'static str) {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let all = 0..number("SEEDS").unwrap_or(QUICK_SEEDS);
    let mut tally = BTreeMap::<_, u64>::new();
    for seed in number("SEED").map_or(all, |seed| seed..seed + 1) {
        let outcome = catch_unwind(AssertUnwindSafe(|| simulate(Rng::with_seed(seed))));
        *tally.entry(outcome.unwrap_or_else(|_| panic!("replay with SEED={seed}"))).or_default() +=
            1;
    }
    println!("{tally:#?}");
}

pub(crate) struct World<E> {
    pub now: Duration,
    pub rng: Rng,
    /// The longest that a message takes, where nothing stands in its way.
    pub latency: Duration,
    /// By rank. A dead rank's host still answers for it.
    pub deaths: Vec<Duration>,
    pub freezes: Vec<Range<Duration>>,
    /// For this time, nothing passes between the ranks that are cut off and the rest.
    pub partition: Range<Duration>,
    pub is_cut_off: Vec<bool>,
    events: BTreeMap<(Duration, u64), (usize, E)>,
    scheduled: u64,
    last_arrivals: HashMap<(usize, usize), Duration>,
}

impl<E> World<E> {
    pub fn new(mut rng: Rng, size: usize) -> Self {
        Self {
            now: Duration::ZERO,
            latency: MILLISECOND * [1, 5, 40][rng.usize(..3)],
            rng,
            deaths: vec![NEVER; size],
            freezes: vec![NEVER..NEVER; size],
            partition: NEVER..NEVER,
            is_cut_off: vec![false; size],
            events: BTreeMap::new(),
            scheduled: 0,
            last_arrivals: HashMap::new(),
        }
    }

    pub fn up_to(&mut self, longest: Duration) -> Duration {
        Duration::from_micros(self.rng.u64(..=longest.as_micros() as u64))
    }

    /// Between one and `most` different ranks, in order.
    pub fn some_ranks(&mut self, most: usize) -> Vec<usize> {
        let count = self.rng.usize(1..=most);
        let mut ranks = self.rng.choose_multiple(0..self.deaths.len(), count);
        ranks.sort_unstable();
        ranks
    }

    /// Gives `rank` the event at `time`, or when it thaws, unless it is dead by then.
    pub fn schedule(&mut self, time: Duration, rank: usize, event: E) {
        let freeze = &self.freezes[rank];
        let time = if freeze.contains(&time) { freeze.end } else { time };
        if time < self.deaths[rank] {
            self.scheduled += 1;
            self.events.insert((time, self.scheduled), (rank, event));
        }
    }

    /// When something that `from` sends at `time` reaches the host of `to`.
    pub fn arrival(&mut self, time: Duration, from: usize, to: usize) -> Duration {
        let time = if self.are_parted(time, from, to) { self.partition.end } else { time };
        time.saturating_add(self.up_to(self.latency))
    }

    /// Sends over a connection, which keeps its order.
    pub fn send(&mut self, from: usize, to: usize, event: E) {
        let arrival = self.arrival(self.now, from, to);
        let last = self.last_arrivals.entry((from, to)).or_default();
        *last = arrival.max(*last);
        let time = *last;
        self.schedule(time, to, event);
    }

    pub fn are_parted(&self, time: Duration, one: usize, other: usize) -> bool {
        self.partition.contains(&time) && self.is_cut_off[one] != self.is_cut_off[other]
    }

    /// Advances to the next event, if that comes by `end`.
    pub fn next(&mut self, end: Duration) -> Option<(usize, E)> {
        loop {
            let entry = self.events.first_entry().filter(|entry| entry.key().0 <= end)?;
            self.now = entry.key().0;
            let (rank, event) = entry.remove();
            if self.now < self.deaths[rank] {
                return Some((rank, event));
            }
        }
    }
}
