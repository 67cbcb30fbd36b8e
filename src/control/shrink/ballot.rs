//! What a rank says when it is asked about a shrink.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{Attempt, Decision};

/// How many shrinks of one communicator are remembered.
const REMEMBERED: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Standing {
    /// It has not begun to shrink.
    Idle,
    Voted {
        completed: u64,
    },
    /// It found no majority, for want of these ranks.
    GaveUp(Vec<u16>),
    Decided(Decision),
    /// It has closed the communicator, and so will never vote.
    Gone,
}

/// One rank's standing in the shrinks of one communicator, which may have been closed since.
#[derive(Clone, Debug, Default)]
pub(crate) struct Ballot {
    standings: VecDeque<(Attempt, Standing)>,
    pub is_closed: bool,
}

impl Ballot {
    /// Returns false, and changes nothing, if the attempt has been decided.
    pub fn set(&mut self, attempt: Attempt, standing: Standing) -> bool {
        if matches!(self.get(attempt), Some(Standing::Decided(_))) {
            return false;
        }
        self.standings.retain(|(other, _)| *other != attempt);
        if self.standings.len() == REMEMBERED {
            self.standings.pop_front();
        }
        self.standings.push_back((attempt, standing));
        true
    }

    /// The decision that settles `attempt` for `rank`, if there is one.
    pub fn decision(&self, attempt: Attempt, rank: usize) -> Option<&Decision> {
        // A rank that the others named does not know their list, and tries an open shrink.
        let casts_out = |decision: &&Decision| {
            attempt == Attempt::Open && decision.is_final && !decision.keeps(rank)
        };
        let own = self.decisions().find(|decision| decision.attempt == attempt);
        own.or_else(|| self.decisions().find(casts_out))
    }

    /// What to tell `asker`.
    pub fn answer(&self, attempt: Attempt, asker: usize) -> Standing {
        match self.decision(attempt, asker) {
            Some(decision) => Standing::Decided(decision.clone()),
            None if self.is_closed => Standing::Gone,
            None => self.get(attempt).cloned().unwrap_or(Standing::Idle),
        }
    }

    fn decisions(&self) -> impl Iterator<Item = &Decision> {
        self.standings.iter().filter_map(|(_, standing)| match standing {
            Standing::Decided(decision) => Some(decision),
            _ => None,
        })
    }

    fn get(&self, attempt: Attempt) -> Option<&Standing> {
        self.standings.iter().find(|(other, _)| *other == attempt).map(|(_, standing)| standing)
    }
}
