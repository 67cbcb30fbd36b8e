//! Who carries on, and whether they are enough.

use serde::{Deserialize, Serialize};

use crate::net;

/// Tells the shrinks of one communicator apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Attempt {
    /// Nobody is named. A communicator has only one such.
    Open,
    /// A digest of the ranks that are named, and of how often they were named before; or of a grow.
    Named(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Fate {
    Stays,
    /// It is proven dead, has closed the communicator, or was named by the caller.
    Gone,
    /// It did not vote, and may be alive.
    Silent,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Decision {
    pub attempt: Attempt,
    /// By rank.
    pub fates: Vec<Fate>,
    /// The last collective that all who stay have completed.
    pub completed: u64,
    /// The old communicator has failed, so those left out have lost their place in the job.
    pub is_final: bool,
}

impl Decision {
    pub fn ranks(&self, fate: Fate) -> impl Iterator<Item = usize> {
        (0..self.fates.len()).filter(move |&rank| self.fates[rank] == fate)
    }

    pub fn keeps(&self, rank: usize) -> bool {
        self.fates.get(rank) == Some(&Fate::Stays)
    }

    /// How many of the ranks below `rank` stay, which is its new rank if it stays too.
    pub fn new_rank(&self, rank: usize) -> usize {
        self.ranks(Fate::Stays).take_while(|&other| other < rank).count()
    }

    /// The new communicator's id. Two ranks that decide alike arrive at the same.
    pub fn id(&self, parent: u64) -> u64 {
        let contents = postcard::to_stdvec(self).expect("a decision serialises");
        net::short_digest(&[&parent.to_le_bytes(), &contents]) | 1
    }
}

/// The silent ranks that decisions not yet confirmed have left out. They may be carrying on elsewhere,
/// so they still count against a majority.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Outsiders {
    count: usize,
    /// How many of the present ranks come before the lowest of them.
    ranks_before: Option<usize>,
}

impl Outsiders {
    /// The outsiders of the communicator that `decision` makes.
    pub fn after(self, decision: &Decision) -> Self {
        let lowest = decision.ranks(Fate::Silent).take(1).chain(self.ranks_before).min();
        Self {
            count: self.count + decision.ranks(Fate::Silent).count(),
            ranks_before: lowest.map(|rank| decision.new_rank(rank)),
        }
    }

    /// Whether those who stay are most of the ranks not proven gone, or half with the lowest of them.
    pub fn are_outvoted(self, decision: &Decision) -> bool {
        let (staying, others) = (decision.ranks(Fate::Stays).count(), self.after(decision));
        staying > others.count || (staying == others.count && others.ranks_before > Some(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decision(fates: &str) -> Decision {
        let fate = |letter| match letter {
            'v' => Fate::Stays,
            'x' => Fate::Gone,
            _ => Fate::Silent,
        };
        let fates = fates.chars().map(fate).collect();
        Decision { attempt: Attempt::Open, fates, completed: 0, is_final: true }
    }

    #[test]
    fn a_quorum_is_a_majority_of_those_not_gone_or_half_with_the_lowest() {
        let holds = |fates| Outsiders::default().are_outvoted(&decision(fates));
        for fates in ["v", "xxxv", "?vv", "v?", "xv??v", "vv?xx"] {
            assert!(holds(fates), "{fates}");
        }
        for fates in ["?v", "v??", "x?vv?", "xxv??"] {
            assert!(!holds(fates), "{fates}");
        }
    }

    #[test]
    fn ranks_left_out_by_an_unconfirmed_decision_still_count() {
        let holds = |first, next| {
            Outsiders::default().after(&decision(first)).are_outvoted(&decision(next))
        };
        assert!(holds("vvv??", "vvx") && !holds("vvv??", "vv?"));
        assert!(holds("v?vv?", "vxv") && !holds("v?vv?", "xvv"));
    }
}
