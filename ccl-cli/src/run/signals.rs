//! Signals as something to read, instead of handlers.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd};
use std::{mem, ptr};

use rustix::process::{Pid, Signal, getpid, kill_process};

/// The signals that ask a job to end.
pub const STOPS: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];

/// A signal that has arrived.
#[derive(Clone, Copy)]
pub struct Notice {
    pub signal: Signal,
    /// A key such as Ctrl-C sent it, so the ranks have had it too.
    pub is_typed: bool,
}

impl Notice {
    const TYPED: u8 = 0x80;

    pub fn to_byte(self) -> u8 {
        self.signal.as_raw() as u8 | if self.is_typed { Self::TYPED } else { 0 }
    }

    pub fn from_byte(byte: u8) -> Option<Self> {
        let signal = Signal::from_named_raw((byte & !Self::TYPED).into())?;
        Some(Self { signal, is_typed: byte & Self::TYPED != 0 })
    }
}

/// The set of signals that a thread has blocked.
#[derive(Clone, Copy)]
pub struct Mask(libc::sigset_t);

impl Mask {
    /// Safe to call between `fork` and `exec`.
    pub fn restore(&self) {
        // SAFETY: the set is initialised.
        unsafe { libc::sigprocmask(libc::SIG_SETMASK, &self.0, ptr::null_mut()) };
    }
}

/// Reads the signals of whichever process asks, so it still serves after a fork.
pub struct Signals {
    file: File,
    pub inherited_mask: Mask,
}

impl Signals {
    /// Catches the ends of children, and the signals that are passed on. Any of those that we were
    /// started to ignore, as by `nohup`, stays ignored.
    pub fn catch() -> io::Result<Self> {
        // SAFETY: zeros are valid for these C structs, every pointer is to a live local, and nothing
        // else owns the new descriptor.
        unsafe {
            // While SIGCHLD is ignored, the kernel throws children's statuses away.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            let (mut caught, mut inherited) = (mem::zeroed(), mem::zeroed());
            libc::sigemptyset(&mut caught);
            for signal in STOPS.into_iter().chain([Signal::USR1, Signal::USR2, Signal::CHILD]) {
                let mut action: libc::sigaction = mem::zeroed();
                libc::sigaction(signal.as_raw(), ptr::null(), &mut action);
                if action.sa_sigaction != libc::SIG_IGN {
                    libc::sigaddset(&mut caught, signal.as_raw());
                }
            }
            libc::sigprocmask(libc::SIG_BLOCK, &caught, &mut inherited);
            match libc::signalfd(-1, &caught, libc::SFD_CLOEXEC) {
                ..0 => Err(io::Error::last_os_error()),
                fd => Ok(Self { file: File::from_raw_fd(fd), inherited_mask: Mask(inherited) }),
            }
        }
    }

    /// Waits for a signal, and tells who sent it.
    pub fn next(&self) -> io::Result<(Notice, Option<Pid>)> {
        let mut bytes = [0; size_of::<libc::signalfd_siginfo>()];
        (&self.file).read_exact(&mut bytes)?;
        // SAFETY: the struct is all integers, and has this size.
        let info = unsafe { bytes.as_ptr().cast::<libc::signalfd_siginfo>().read_unaligned() };
        let signal =
            Signal::from_named_raw(info.ssi_signo as i32).ok_or(io::ErrorKind::InvalidData)?;
        // The kernel's SIGHUP, unlike the keys' signals, may go to the session's leader alone.
        let is_typed = info.ssi_code == libc::SI_KERNEL && signal != Signal::HUP;
        Ok((Notice { signal, is_typed }, Pid::from_raw(info.ssi_pid as i32)))
    }

    /// Lets `signal` do to this process what it would have done, had it not been caught.
    pub fn die_of(&self, signal: Signal) {
        self.inherited_mask.restore();
        let _ = kill_process(getpid(), signal);
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
