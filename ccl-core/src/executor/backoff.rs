//! How to wait for a peer: spin, then yield, then sleep.

use std::time::{Duration, Instant};

/// About two microseconds of polling, which covers a running peer's answer.
const SPINS: u32 = 96;
/// Sleeping adds tens of microseconds to a wait, which only longer waits can afford.
const YIELD_FOR: Duration = Duration::from_millis(1);
/// A nap is this fraction of the wait so far, which bounds what it adds.
const NAP_DIVISOR: u32 = 32;
const LONGEST_NAP: Duration = Duration::from_millis(2);

/// Paces the polls of one wait. Peers never have to wake a sleeper, so sending costs no fence and no
/// system call.
#[derive(Debug)]
pub struct Backoff {
    spins: u32,
    spins_left: u32,
    since: Option<Instant>,
}

impl Backoff {
    /// Where ranks share cores, spinning only keeps the peer from running.
    #[inline]
    pub fn new(crowded: bool) -> Self {
        let spins = if crowded { 0 } else { SPINS };
        Self { spins, spins_left: spins, since: None }
    }

    /// Starts over, after progress.
    #[inline]
    pub fn reset(&mut self) {
        (self.spins_left, self.since) = (self.spins, None);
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
        self.since.is_some()
    }

    /// Lets other threads run, or returns false if it is time to sleep.
    pub fn give_way(&mut self) -> bool {
        let brief = self.waited() < YIELD_FOR;
        if brief {
            std::thread::yield_now();
        }
        brief
    }

    /// Spins, yields or sleeps, as the length of the wait calls for.
    pub fn pause(&mut self) {
        if !self.spin() && !self.give_way() {
            std::thread::sleep((self.waited() / NAP_DIVISOR).min(LONGEST_NAP));
        }
    }

    fn waited(&mut self) -> Duration {
        let now = Instant::now();
        now - *self.since.get_or_insert(now)
    }
}
