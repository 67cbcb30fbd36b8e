//! Work that waits for other ranks to make or end a communicator.
//!
//! It runs on threads of its own, since the caller may be driving those ranks too, or may not want to wait.

use std::sync::Arc;
use std::thread;

use ccl::Communicator;

use crate::comm::{Child, Comm, Token};
use crate::status::{Result, Status, catch};

type Work = Box<dyn FnOnce(&Comm) -> Result<Option<Communicator>> + Send>;

pub struct Job {
    /// Its jobs run in order, and it decides whether the caller waits.
    subject: Arc<Comm>,
    child: Option<Arc<Comm>>,
    token: Token,
    work: Work,
}

impl Job {
    /// Starts a communicator that has no parent.
    pub fn join(
        child: Child,
        join: impl FnOnce() -> Result<Communicator> + Send + 'static,
    ) -> Self {
        Self::on(child.comm.clone(), Some(child), |_| join().map(Some))
    }

    /// Works on `subject`, and gives `child` what comes of it.
    pub fn on(
        subject: Arc<Comm>,
        child: Option<Child>,
        work: impl FnOnce(&Comm) -> Result<Option<Communicator>> + Send + 'static,
    ) -> Self {
        let (child, token) = child.map(|Child { comm, token }| (comm, token)).unzip();
        Self { subject, child, token: token.unwrap_or_default(), work: Box::new(work) }
    }

    fn run(self) -> Result<()> {
        let Self { subject, child, token: _token, work } = self;
        let outcome = catch(|| match (work(&subject)?, &child) {
            (Some(inner), Some(child)) => child.adopt(inner),
            _ => Ok(()),
        });
        outcome.inspect_err(|failure| match &child {
            Some(child) => child.fail(failure),
            None if !subject.is_blocking => subject.fail(failure),
            None => {}
        })
    }
}

/// Runs the jobs side by side, and waits for those of blocking communicators.
pub fn run_all(jobs: Vec<Job>) -> Result<Status> {
    let mut queues: Vec<Vec<Job>> = Vec::new();
    for job in jobs {
        job.subject.track(&job.token);
        match queues.iter_mut().find(|queue| queue[0].subject.handle == job.subject.handle) {
            Some(queue) => queue.push(job),
            None => queues.push(vec![job]),
        }
    }
    let start = |queue: Vec<Job>| {
        let is_blocking = queue[0].subject.is_blocking;
        let thread = thread::Builder::new().name("ccl-nccl".into()).spawn(move || {
            Vec::from_iter(queue.into_iter().map(Job::run)).into_iter().collect::<Result<()>>()
        });
        (is_blocking, thread)
    };
    let mut outcome = Ok(Status::SUCCESS);
    for (is_blocking, thread) in Vec::from_iter(queues.into_iter().map(start)) {
        outcome = match thread {
            Err(error) => {
                Err(Status::SYSTEM.because(format_args!("cannot start a thread: {error}")))
            }
            Ok(thread) if is_blocking => {
                let ended = thread.join().expect("jobs catch their panics");
                outcome.and_then(|status| ended.map(|()| status))
            }
            Ok(_) => outcome.map(|_| Status::IN_PROGRESS),
        };
    }
    outcome
}
