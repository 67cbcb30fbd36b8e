//! Questions about the library, a communicator or an error.

use std::ffi::{c_char, c_int};

use ccl::Communicator;

use crate::abi::{self, Out, non_null};
use crate::comm::Handle;
use crate::status::{self, Status, catch, guard};

fn ask(function: &str, comm: Handle, answer: Out<c_int>, of: fn(&Communicator) -> c_int) -> Status {
    guard(function, || {
        let value = of(comm.comm()?.settled()?);
        non_null("the place for the answer", answer)?.write(value);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCount(comm: Handle, count: Out<c_int>) -> Status {
    ask("ncclCommCount", comm, count, |inner| inner.size() as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommUserRank(comm: Handle, rank: Out<c_int>) -> Status {
    ask("ncclCommUserRank", comm, rank, |inner| inner.rank() as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCuDevice(comm: Handle, device: Out<c_int>) -> Status {
    ask("ncclCommCuDevice", comm, device, |inner| inner.gpu().map_or(-1, |gpu| gpu as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(comm: Handle, error: Out<Status>) -> Status {
    guard("ncclCommGetAsyncError", || {
        let (comm, error) = (comm.comm()?, non_null("asyncError", error)?);
        error.write(comm.progress().unwrap_or_else(|failure| {
            status::remember(&failure.message);
            failure.status
        }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: Out<c_int>) -> Status {
    guard("ncclGetVersion", || {
        non_null("version", version)?.write(abi::VERSION);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(status: Status) -> *const c_char {
    status.meaning().as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(comm: Handle) -> *const c_char {
    let message = catch(|| {
        let failure = comm.comm().ok().and_then(|comm| comm.progress().err());
        Ok(status::lend(&failure.map_or_else(status::last_message, |failure| failure.message)))
    });
    message.unwrap_or(Status::INTERNAL.meaning().as_ptr())
}
