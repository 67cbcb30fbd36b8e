//! Holds a thread's calls back until its outermost group ends.

use std::cell::RefCell;
use std::mem;
use std::sync::Arc;

use crate::comm::Comm;
use crate::job::{self, Job};
use crate::request::Request;
use crate::schedule;
use crate::status::{Failure, Result, Status, catch};

pub enum Task {
    Nothing,
    Request(Request),
    Jobs(Vec<Job>),
    Destroy(Arc<Comm>),
}

#[derive(Default)]
struct Group {
    depth: usize,
    /// The first refusal, which cancels the whole group.
    refusal: Option<Failure>,
    requests: Vec<Request>,
    jobs: Vec<Job>,
    doomed: Vec<Arc<Comm>>,
}

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
}

/// A static object's destructor may call us after this thread's storage has gone.
pub fn is_open() -> bool {
    GROUP.try_with(|group| group.borrow().depth > 0).unwrap_or(false)
}

pub fn start() {
    // Without storage, calls run one by one, which is what a destructor's calls need.
    let _ = GROUP.try_with(|group| group.borrow_mut().depth += 1);
}

pub fn end() -> Result<Status> {
    let outermost = GROUP.try_with(|group| {
        let group = &mut *group.borrow_mut();
        let depth = group.depth.checked_sub(1);
        group.depth = depth.ok_or_else(|| Status::USAGE.because("no group has been started"))?;
        Ok::<_, Failure>((group.depth == 0).then(|| mem::take(group)))
    });
    outermost.unwrap_or(Ok(None))?.map_or(Ok(Status::SUCCESS), Group::run)
}

/// Runs the task that `prepare` makes, now or at the end of the group.
pub fn submit(prepare: impl FnOnce() -> Result<Task>) -> Result<Status> {
    if !is_open() {
        return match prepare()? {
            Task::Nothing => Ok(Status::SUCCESS),
            Task::Request(request) => request.run().map(Status::from),
            Task::Jobs(jobs) => job::run_all(jobs),
            Task::Destroy(comm) => {
                comm.destroy();
                Ok(Status::SUCCESS)
            }
        };
    }
    let task = catch(prepare);
    GROUP.with_borrow_mut(|group| {
        match task {
            Ok(Task::Nothing) => {}
            Ok(Task::Request(request)) => group.requests.push(request),
            Ok(Task::Jobs(jobs)) => group.jobs.extend(jobs),
            Ok(Task::Destroy(comm)) => group.doomed.push(comm),
            Err(failure) => {
                group.refusal.get_or_insert_with(|| failure.clone());
                return Err(failure);
            }
        }
        Ok(Status::SUCCESS)
    })
}

impl Group {
    fn run(self) -> Result<Status> {
        if let Some(Failure { status, message }) = self.refusal {
            return Err(status.because(format_args!("nothing in the group was done: {message}")));
        }
        let (moved, made) = (schedule::run_all(self.requests), job::run_all(self.jobs));
        self.doomed.iter().for_each(|comm| comm.destroy());
        moved.and(made)
    }
}
