//! Ending communicators. Like `free`, each function takes a null one.

use std::ffi::c_int;
use std::sync::Arc;

use crate::comm::{Comm, Handle, Phase};
use crate::group::{self, Task};
use crate::job::Job;
use crate::status::{Result, Status, guard, invalid};

fn unless_null(
    function: &str,
    comm: Handle,
    body: impl FnOnce(Arc<Comm>) -> Result<Task>,
) -> Status {
    guard(function, || match comm {
        Handle::NULL => Ok(Status::SUCCESS),
        _ => group::submit(|| body(comm.comm()?)),
    })
}

const ENDED: &str = "the communicator has been finalized or revoked already";

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(comm: Handle) -> Status {
    unless_null("ncclCommFinalize", comm, |comm| {
        comm.settled()?;
        if comm.phase() != Phase::Open {
            return Err(invalid(ENDED));
        }
        Ok(Task::Jobs(vec![Job::on(comm, None, |comm| {
            comm.inner()?.synchronize()?;
            comm.end(Phase::Finalized);
            Ok(None)
        })]))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(comm: Handle) -> Status {
    unless_null("ncclCommDestroy", comm, |comm| comm.check_idle().map(|()| Task::Destroy(comm)))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(comm: Handle) -> Status {
    unless_null("ncclCommAbort", comm, |comm| {
        comm.abort();
        Ok(Task::Nothing)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommRevoke(comm: Handle, flags: c_int) -> Status {
    unless_null("ncclCommRevoke", comm, |comm| {
        if flags != 0 {
            return Err(invalid(format_args!("the flags {flags:#x} are unknown")));
        }
        let inner = comm.inner()?;
        if !comm.end(Phase::Revoked) {
            return Err(invalid(ENDED));
        }
        inner.revoke();
        Ok(Task::Nothing)
    })
}
