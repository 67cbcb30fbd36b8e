//! How to wait for a peer: spin, then yield, then sleep.

use std::time::{Duration, Instant};

/// About two microseconds of polling, which covers a running peer's answer.
const SPINS: u32 = 96;
/// Sleeping adds tens of microseconds to a wait, which only longer waits can afford.
const YIELD_FOR: Duration = Duration::from_millis(1);
/// A nap is this fraction of the wait so far, which bounds what it adds.
const NAP_DIVISOR: u32 = 32;
const LONGEST_NAP: Duration = Duration::from_millis(5);

/// Paces the polls of one wait. Peers never have to wake a sleeper, so sending costs no fence and no
/// system call.
#[derive(Debug)]
pub struct Backoff {
    spins: u32,
    /// The executor spends these too.
    pub spins_left: u32,
    /// When the spinning ended, and when the last yield did.
    times: Option<(Instant, Instant)>,
}

impl Backoff {
    /// Where ranks share cores, spinning only keeps the peer from running.
    #[inline]
    pub fn new(crowded: bool) -> Self {
        let spins = if crowded { 0 } else { SPINS };
        Self { spins, spins_left: spins, times: None }
    }

    /// Starts over, after progress.
    #[inline]
    pub fn reset(&mut self) {
        (self.spins_left, self.times) = (self.spins, None);
    }

    /// Spins once, or returns false if it is time to [`give_way`](Self::give_way).
    #[inline]
    pub fn spin(&mut self) -> bool {
        if self.spins_left == 0 {
            return false;
        }
        self.spins_left -= 1;
        std::hint::spin_loop();
        true
    }

    /// Whether the wait has outlasted the spinning.
    pub fn is_past_spinning(&self) -> bool {
        self.times.is_some()
    }

    /// Lets other threads run and says for how long, or returns `None` if it is time to sleep.
    pub fn give_way(&mut self) -> Option<Duration> {
        let (since, last) = self.times();
        if last - since >= YIELD_FOR {
            return None;
        }
        std::thread::yield_now();
        let now = Instant::now();
        self.times = Some((since, now));
        Some(now - last)
    }

    /// Spins, yields or sleeps, as the length of the wait calls for.
    pub fn pause(&mut self) {
        if !self.spin() && self.give_way().is_none() {
            std::thread::sleep((self.times().0.elapsed() / NAP_DIVISOR).min(LONGEST_NAP));
        }
    }

    fn times(&mut self) -> (Instant, Instant) {
        *self.times.get_or_insert_with(|| [Instant::now(); 2].into())
    }
}
