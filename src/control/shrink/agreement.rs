//! One rank's part in one shrink: whom to ask next, and when to decide.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Attempt, Decision, Fate, Outsiders, Standing};

/// How long a rank gets to answer a question, and how long a suspect gets to vote.
pub(crate) const ANSWER_TIME: Duration = Duration::from_secs(2);
/// The most questions that are open at once.
const WINDOW: usize = 32;
/// A rank asks again after an eighth of the time so far, within these bounds.
const PAUSES: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(250)];

#[derive(Clone, Debug)]
pub(crate) struct Terms {
    pub attempt: Attempt,
    pub rank: usize,
    pub size: usize,
    /// The last collective that this rank completed.
    pub completed: u64,
    /// The ranks that the caller excludes.
    pub named: Vec<usize>,
    /// The ranks that have been waited for once already.
    pub suspects: BTreeSet<usize>,
    pub outsiders: Outsiders,
    pub is_final: bool,
    pub timeout: Duration,
}

impl Terms {
    pub fn new(attempt: Attempt, rank: usize, size: usize, timeout: Duration) -> Self {
        let (named, suspects, outsiders) = Default::default();
        Self {
            attempt,
            rank,
            size,
            completed: 0,
            named,
            suspects,
            outsiders,
            is_final: false,
            timeout,
        }
    }
}

/// What came of a question.
#[derive(Clone, Debug)]
pub(crate) enum Reply {
    Standing(Standing),
    /// Its host says that it no longer listens.
    Refused,
    /// Nothing, within [`ANSWER_TIME`].
    Silence,
}

#[derive(Debug)]
pub(crate) enum Step {
    /// Ask this rank for its standing, and pass the reply to [`Agreement::hear`] when it comes.
    Ask(usize),
    /// Poll again after a reply, or at this time.
    Wait(Duration),
    /// A decision, or else the ranks for want of which there is no majority.
    Done(Result<Decision, Vec<usize>>),
}

enum Role {
    /// A lower rank has voted, so that it or one still lower will decide.
    Following(usize),
    /// Asks every rank once: those below from the nearest down, then those above.
    Canvassing { began: Duration, asked: usize },
}

pub(crate) struct Agreement {
    terms: Terms,
    started: Duration,
    role: Role,
    is_gone: Vec<bool>,
    /// Only the latest canvass counts, so that no decision rests on old votes.
    votes: Vec<Option<u64>>,
    open_questions: BTreeSet<usize>,
    quiet_until: Duration,
    outcome: Option<Result<Decision, Vec<usize>>>,
}

impl Agreement {
    pub fn new(terms: Terms, now: Duration) -> Self {
        let mut is_gone = vec![false; terms.size];
        terms.named.iter().for_each(|&rank| is_gone[rank] = true);
        let is_likely = |rank: &usize| !is_gone[*rank] && !terms.suspects.contains(rank);
        let leader = (0..terms.rank).rfind(is_likely);
        Self {
            started: now,
            role: leader.map_or(Role::Canvassing { began: now, asked: 0 }, Role::Following),
            is_gone,
            votes: vec![None; terms.size],
            open_questions: BTreeSet::new(),
            quiet_until: now,
            outcome: None,
            terms,
        }
    }

    pub fn poll(&mut self, now: Duration) -> Step {
        if let Some(outcome) = &self.outcome {
            return Step::Done(outcome.clone());
        }
        if now < self.quiet_until {
            return Step::Wait(self.quiet_until);
        }
        let Terms { rank, size, .. } = self.terms;
        match &mut self.role {
            Role::Following(leader) if self.open_questions.insert(*leader) => {
                return Step::Ask(*leader);
            }
            Role::Following(_) => {}
            Role::Canvassing { began, asked } => {
                while *asked < size - 1 && self.open_questions.len() < WINDOW {
                    *asked += 1;
                    let other = rank.checked_sub(*asked).unwrap_or(*asked);
                    if !self.is_gone[other] && self.open_questions.insert(other) {
                        return Step::Ask(other);
                    }
                }
                if self.open_questions.is_empty() {
                    let began = *began;
                    self.count_votes(now, began);
                    return self.poll(now);
                }
            }
        }
        Step::Wait(now + ANSWER_TIME)
    }

    pub fn hear(&mut self, now: Duration, from: usize, reply: Reply) {
        self.open_questions.remove(&from);
        let (is_below, size) = (from < self.terms.rank, self.terms.size);
        let is_leader = matches!(self.role, Role::Following(leader) if leader == from);
        match reply {
            Reply::Standing(Standing::Decided(decision)) if decision.fates.len() == size => {
                self.outcome = Some(Ok(decision));
            }
            Reply::Standing(Standing::Voted { .. }) if is_below => {
                if is_leader || matches!(self.role, Role::Canvassing { .. }) {
                    self.role = Role::Following(from);
                    self.pause(now);
                }
                return;
            }
            Reply::Standing(Standing::Voted { completed }) => self.votes[from] = Some(completed),
            // A rank with time left counts for itself, since this may be from an earlier try.
            Reply::Standing(Standing::GaveUp(silent)) if is_leader && self.is_overdue(now) => {
                let silent = silent.into_iter().map(usize::from).filter(|&rank| rank < size);
                self.outcome.get_or_insert(Err(silent.collect()));
            }
            Reply::Standing(Standing::Gone) | Reply::Refused => self.is_gone[from] = true,
            Reply::Standing(_) | Reply::Silence => {}
        }
        if is_leader {
            self.begin_canvass(now);
        }
    }

    /// Ends a canvass in which no lower rank had voted.
    fn count_votes(&mut self, now: Duration, began: Duration) {
        let Terms { attempt, rank, completed, is_final, outsiders, .. } = self.terms;
        self.votes[rank] = Some(completed);
        let fate = |(vote, &is_gone): (&Option<u64>, &bool)| match vote {
            _ if is_gone => Fate::Gone,
            Some(_) => Fate::Stays,
            None => Fate::Silent,
        };
        let fates = self.votes.iter().zip(&self.is_gone).map(fate).collect();
        let completed = self.votes.iter().flatten().copied().fold(completed, u64::min);
        let decision = Decision { attempt, fates, completed, is_final };

        // By when it began, or else a freeze of this very rank would count against the others.
        let is_overdue = self.is_overdue(began);
        let is_excused =
            |rank| self.terms.suspects.contains(&rank) && now >= self.started + ANSWER_TIME;
        let is_complete = is_overdue || decision.ranks(Fate::Silent).all(is_excused);
        if is_complete && outsiders.are_outvoted(&decision) {
            self.outcome = Some(Ok(decision));
        } else if is_overdue {
            self.outcome = Some(Err(decision.ranks(Fate::Silent).collect()));
        } else {
            self.pause(now);
            self.begin_canvass(now);
        }
    }

    fn begin_canvass(&mut self, now: Duration) {
        self.role = Role::Canvassing { began: now.max(self.quiet_until), asked: 0 };
        self.votes.fill(None);
    }

    fn pause(&mut self, now: Duration) {
        self.quiet_until = now + (now.saturating_sub(self.started) / 8).clamp(PAUSES[0], PAUSES[1]);
    }

    fn is_overdue(&self, time: Duration) -> bool {
        time >= self.started + self.terms.timeout
    }
}
