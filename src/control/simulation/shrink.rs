//! However ranks die, freeze and lose each other during a shrink, it ends, and the job never splits.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;

use crate::control::neighbours;
use crate::control::shrink::*;
use crate::simulation::{MILLISECOND, NEVER, SECOND, World, for_each_seed};

const TIMEOUT: Duration = Duration::from_secs(8);
const ORIGIN: u64 = 0;

/// Each is about the communicator with the id that it begins with.
enum Event {
    /// The application has its error, and shrinks.
    Begin(u64),
    Poll(u64),
    Question(u64, usize, Duration),
    Reply(u64, usize, Duration, Reply),
    Decided(u64, Decision),
    /// A member has entered the barrier.
    Arrived(u64, usize),
    Failed(u64),
    BarrierTimeout(u64),
    Exit,
}

struct View {
    /// By their ranks in the first communicator.
    members: Vec<usize>,
    parent: u64,
    completed: u64,
    /// When a rank first passed its barrier.
    confirmed_at: Duration,
}

/// What a rank knows of one communicator.
#[derive(Default)]
struct Knowledge {
    ballot: Ballot,
    arrived: BTreeSet<usize>,
    has_failed: bool,
}

#[derive(Default)]
enum State {
    #[default]
    Working,
    /// With the open questions, and when each was asked.
    Agreeing(Box<Agreement>, BTreeMap<usize, Duration>),
    Confirming,
    Out,
}

#[derive(Default)]
struct Rank {
    view: u64,
    state: State,
    outsiders: Outsiders,
    completed: u64,
    knowledge: BTreeMap<u64, Knowledge>,
    next_poll: Duration,
    settled_at: Duration,
}

struct Job {
    world: World<Event>,
    ranks: Vec<Rank>,
    views: BTreeMap<u64, View>,
    /// Whom the first failure named.
    suspects: BTreeSet<usize>,
    /// Whether the control planes are whole enough to carry decisions.
    floods: bool,
}

impl Job {
    fn run(&mut self) {
        let mut patience = 1_000_000;
        while let Some((rank, event)) = self.world.next(NEVER) {
            self.handle(rank, event);
            self.advance(rank);
            patience -= 1;
            assert!(patience > 0 && self.world.now < 30 * TIMEOUT, "it never ends");
        }
    }

    fn handle(&mut self, index: usize, event: Event) {
        let (now, rank) = (self.world.now, &mut self.ranks[index]);
        match (event, &mut rank.state) {
            (Event::Begin(view), State::Working) if view == rank.view => {
                let suspects = if view == ORIGIN { self.suspects.clone() } else { BTreeSet::new() };
                self.begin(index, suspects);
            }
            (Event::BarrierTimeout(view), State::Confirming) if view == rank.view => {
                let arrived = &rank.knowledge[&view].arrived;
                let members = self.views[&view].members.iter().enumerate();
                let missing = members.filter(|(_, member)| !arrived.contains(member));
                let missing = missing.map(|(place, _)| place).collect();
                self.begin(index, missing);
            }
            (Event::Question(view, asker, asked), _) => {
                let (place, asker_place) = (self.place(view, index), self.place(view, asker));
                let standing =
                    self.knowledge(index, view).ballot.answer(Attempt::Open, asker_place);
                let reply = Event::Reply(view, place, asked, Reply::Standing(standing));
                self.world.send(index, asker, reply);
            }
            (Event::Reply(view, from, asked, reply), State::Agreeing(agreement, open))
                if view == rank.view && open.get(&from) == Some(&asked) =>
            {
                open.remove(&from);
                agreement.hear(now, from, reply);
            }
            (Event::Decided(view, decision), _) => self.learn(index, view, decision),
            (Event::Arrived(view, from), _) => {
                self.knowledge(index, view).arrived.insert(from);
            }
            (Event::Failed(view), _) => self.knowledge(index, view).has_failed = true,
            (Event::Exit, _) => self.world.deaths[index] = now,
            (Event::Poll(view), _) if view == rank.view && now >= rank.next_poll => {
                rank.next_poll = NEVER
            }
            _ => {}
        }
    }

    /// Does all that the rank can do now.
    fn advance(&mut self, index: usize) {
        loop {
            let (now, view) = (self.world.now, self.ranks[index].view);
            let (place, size) = (self.place(view, index), self.views[&view].members.len());
            let known = self.knowledge(index, view);
            let (has_failed, all_are_here) = (known.has_failed, known.arrived.len() == size);
            let decision = known.ballot.decision(Attempt::Open, place).cloned();
            let rank = &mut self.ranks[index];
            match (&mut rank.state, decision) {
                (State::Agreeing(..), Some(decision)) if decision.keeps(place) => {
                    self.enter(index, &decision)
                }
                (State::Agreeing(..), Some(_)) => self.give_up(index),
                (State::Agreeing(agreement, open), None) => match agreement.poll(now) {
                    Step::Ask(other) => {
                        open.insert(other, now);
                        self.ask(index, view, other);
                    }
                    Step::Wait(until) => {
                        if until < rank.next_poll {
                            rank.next_poll = until;
                            self.world.schedule(until, index, Event::Poll(view));
                        }
                        return;
                    }
                    Step::Done(Ok(decision)) => self.learn(index, view, decision),
                    Step::Done(Err(silent)) => {
                        let standing =
                            Standing::GaveUp(silent.iter().map(|&rank| rank as u16).collect());
                        self.knowledge(index, view).ballot.set(Attempt::Open, standing);
                        self.give_up(index);
                    }
                },
                (State::Confirming, _) if all_are_here => {
                    (rank.state, rank.outsiders, rank.settled_at) =
                        (State::Working, Outsiders::default(), now);
                    let view = self.views.get_mut(&view).unwrap();
                    view.confirmed_at = view.confirmed_at.min(now);
                }
                (State::Confirming | State::Working, _) if has_failed && view != ORIGIN => {
                    self.begin(index, BTreeSet::new());
                }
                _ => return,
            }
        }
    }

    fn begin(&mut self, index: usize, suspects: BTreeSet<usize>) {
        let Rank { view, completed, outsiders, .. } = self.ranks[index];
        let members = &self.views[&view].members;
        members.iter().for_each(|&member| self.world.send(index, member, Event::Failed(view)));
        let terms = Terms::new(Attempt::Open, self.place(view, index), members.len(), TIMEOUT);
        let terms = Terms { completed, suspects, outsiders, is_final: true, ..terms };
        self.knowledge(index, view).ballot.set(Attempt::Open, Standing::Voted { completed });
        let agreement = Box::new(Agreement::new(terms, self.world.now));
        self.ranks[index].state = State::Agreeing(agreement, BTreeMap::new());
        self.ranks[index].next_poll = NEVER;
    }

    fn ask(&mut self, index: usize, view: u64, place: usize) {
        let (now, other) = (self.world.now, self.views[&view].members[place]);
        let arrival = self.world.arrival(now, index, other);
        if arrival >= self.world.deaths[other] && arrival != NEVER {
            let back = self.world.arrival(arrival, other, index);
            self.world.schedule(back, index, Event::Reply(view, place, now, Reply::Refused));
        }
        self.world.schedule(arrival, other, Event::Question(view, index, now));
        self.world.schedule(
            now + ANSWER_TIME,
            index,
            Event::Reply(view, place, now, Reply::Silence),
        );
    }

    fn learn(&mut self, index: usize, view: u64, decision: Decision) {
        let standing = Standing::Decided(decision.clone());
        if self.knowledge(index, view).ballot.set(Attempt::Open, standing) && self.floods {
            let members = &self.views[&view].members;
            for place in neighbours(self.place(view, index), members.len()) {
                self.world.send(index, members[place], Event::Decided(view, decision.clone()));
            }
        }
    }

    /// Assembles the communicator that `decision` makes, and enters its barrier.
    fn enter(&mut self, index: usize, decision: &Decision) {
        let (now, rank) = (self.world.now, &mut self.ranks[index]);
        assert!(
            decision.completed <= rank.completed,
            "a call counts that this rank did not complete"
        );
        let (parent, id, completed) = (rank.view, decision.id(rank.view), decision.completed);
        let members = decision.ranks(Fate::Stays).map(|place| self.views[&parent].members[place]);
        let members = Vec::from_iter(members);
        for &member in &members {
            self.world.send(index, member, Event::Arrived(id, index));
            let noticed = self.world.arrival(self.world.deaths[member].max(now), member, index);
            self.world.schedule(noticed, index, Event::Failed(id));
        }
        self.world.schedule(now + TIMEOUT, index, Event::BarrierTimeout(id));
        self.views.entry(id).or_insert(View { members, parent, completed, confirmed_at: NEVER });
        (rank.view, rank.state, rank.completed) = (id, State::Confirming, completed);
        rank.outsiders = rank.outsiders.after(decision);
    }

    /// The application gets an error, and perhaps exits.
    fn give_up(&mut self, index: usize) {
        self.ranks[index].state = State::Out;
        if self.world.rng.bool() {
            let time = self.world.now + self.world.up_to(SECOND);
            self.world.schedule(time, index, Event::Exit);
        }
    }

    fn knowledge(&mut self, index: usize, view: u64) -> &mut Knowledge {
        self.ranks[index].knowledge.entry(view).or_default()
    }

    fn place(&self, view: u64, index: usize) -> usize {
        self.views[&view].members.binary_search(&index).unwrap()
    }

    /// No confirmed communicator has two confirmed successors. Only deaths on one side can excuse that,
    /// since the other side then has a majority of the living.
    fn assert_unsplit(&self) {
        let is_confirmed = |view: &&View| view.confirmed_at != NEVER;
        let mut successors = BTreeMap::<u64, &View>::new();
        for (_, view) in self.views.iter().filter(|(id, view)| **id != ORIGIN && is_confirmed(view))
        {
            let mut line =
                std::iter::successors(Some(view.parent), |id| Some(self.views[id].parent));
            let ancestor = line.find(|id| is_confirmed(&&self.views[id])).unwrap();
            if let Some(rival) = successors.insert(ancestor, view) {
                let mut members = view.members.iter().chain(&rival.members);
                let time = view.confirmed_at.max(rival.confirmed_at);
                assert!(
                    members.any(|&member| self.world.deaths[member] < time),
                    "{:?} and {:?}",
                    view.members,
                    rival.members
                );
            }
        }
    }

    /// Exactly `expected` carry on, in one communicator, and by this time.
    fn assert_survivors(&self, expected: &[usize], by: Duration) {
        for rank in expected.iter().map(|&rank| &self.ranks[rank]) {
            assert!(
                matches!(rank.state, State::Working) && rank.view == self.ranks[expected[0]].view
            );
            assert_eq!(self.views[&rank.view].members, expected);
            assert_eq!(self.views[&rank.view].completed, rank.completed);
            assert!(rank.settled_at <= by, "it took until {:?}", rank.settled_at);
        }
    }
}

fn simulate(mut rng: Rng) -> &'static str {
    let (size, floods, scenario) = (rng.usize(2..=9), rng.bool(), rng.usize(..4));
    let mut world = World::new(rng, size);
    let unlucky = world.some_ranks(size - 1);
    let lucky = Vec::from_iter((0..size).filter(|rank| !unlucky.contains(rank)));
    // Trouble is likeliest to matter while messages are under way, or as a time limit runs out.
    let moment = |world: &mut World<Event>| {
        let base = [Duration::ZERO, Duration::ZERO, ANSWER_TIME, TIMEOUT, TIMEOUT + ANSWER_TIME];
        base[world.rng.usize(..base.len())] + world.up_to(25 * world.latency)
    };
    let mut suspects = BTreeSet::from_iter(unlucky.iter().copied());
    match scenario {
        0 => {
            suspects.clear();
            unlucky.iter().for_each(|&rank| world.deaths[rank] = world.up_to(25 * world.latency));
            // The first death is what the shrink is for.
            let first = unlucky[world.rng.usize(..unlucky.len())];
            world.deaths[first] = Duration::ZERO;
        }
        1 => unlucky.iter().for_each(|&rank| world.freezes[rank] = Duration::ZERO..NEVER),
        _ => {
            for rank in 0..size {
                let [start, end] = [(); 2].map(|()| moment(&mut world));
                match world.rng.usize(..8) {
                    0 => world.deaths[rank] = start,
                    1 => world.freezes[rank] = start..NEVER,
                    2 | 3 => world.freezes[rank] = start..start + end,
                    _ => {}
                }
                world.is_cut_off[rank] = unlucky.contains(&rank);
            }
            let [start, length] = [(); 2].map(|()| moment(&mut world));
            world.partition =
                [start..NEVER, start..start + length, NEVER..NEVER][world.rng.usize(..3)].clone();
            suspects.retain(|_| world.rng.bool());
        }
    }

    let ranks =
        (0..size).map(|_| Rank { completed: world.rng.u64(10..13), ..Rank::default() }).collect();
    for rank in 0..size {
        let start = world.up_to(10 * world.latency);
        world.schedule(start, rank, Event::Begin(ORIGIN));
    }
    let origin = View {
        members: (0..size).collect(),
        parent: ORIGIN,
        completed: 0,
        confirmed_at: Duration::ZERO,
    };
    let mut job = Job { world, ranks, views: [(ORIGIN, origin)].into(), suspects, floods };
    job.run();

    job.assert_unsplit();
    let is_running = |rank: &usize| {
        job.world.deaths[*rank] == NEVER
            && !job.world.freezes[*rank].contains(&(NEVER - MILLISECOND))
    };
    let running = Vec::from_iter((0..size).filter(is_running).map(|rank| &job.ranks[rank]));
    assert!(
        running.iter().all(|rank| matches!(rank.state, State::Working | State::Out)),
        "a rank hangs"
    );
    let carries_on = running.iter().any(|rank| matches!(rank.state, State::Working));
    let has_majority = (2 * lucky.len(), lucky[0] == 0) > (size, false);
    match scenario {
        0 => {
            // A rank that dies just as it is asked costs the time that it had for its answer.
            job.assert_survivors(&lucky, (unlucky.len() as u32 + 1) * ANSWER_TIME + SECOND);
            "deaths: exactly the living carry on"
        }
        1 if has_majority => {
            job.assert_survivors(&lucky, TIMEOUT);
            "a frozen minority: exactly the others carry on"
        }
        1 => {
            assert!(!carries_on);
            "a frozen majority: the others stop"
        }
        _ if carries_on => "deaths, freezes and partitions at random: some carry on",
        _ => "deaths, freezes and partitions at random: all stop",
    }
}

#[test]
fn a_shrink_always_ends_and_never_splits_the_job() {
    for_each_seed(simulate);
}
