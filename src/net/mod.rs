//! Authenticated connections between processes, on which everything else is built.

mod caller;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod gate;
mod handshake;
mod interfaces;
mod socket;
mod waker;

use serde::{Deserialize, Serialize};

pub(crate) use self::gate::{Admitted, Gate};
pub(crate) use self::handshake::{PROTOCOL_VERSION, Secret, connect};
pub(crate) use self::interfaces::{InterfaceFilter, host_id, host_name, usable_addresses};
pub(crate) use self::socket::{Address, Listener, local_ip, peer_credentials, peer_ip};
pub(crate) use self::waker::{Waker, poll};
use crate::Error;
use crate::control::shrink::Attempt;
use crate::links::Traffic;
use crate::rendezvous::Application;

/// The first message on a connection.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Request {
    /// The communicator that it is meant for, or [`STARTUP`].
    pub communicator: u64,
    pub purpose: Purpose,
}

/// Stands for the communicator's id before there is one.
pub(crate) const STARTUP: u64 = 0;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// Stands for the request of another protocol version, which we cannot read.
    Foreign { version: u32 },
    /// Asks a registrar for a place in its job.
    Join(Box<Application>),
    /// Asks to be told how start-up ends.
    Follow,
    /// Becomes an edge of the control plane.
    Control,
    /// Asks for the communicator's [`Presence`].
    Knock,
    /// Asks for the rank's standing in a shrink.
    Canvass(Attempt),
    /// Becomes a link.
    Link { traffic: Traffic, channel: u8 },
}

/// The answer to a knock.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Presence {
    /// It is in good health, or has yet to be made.
    Expected,
    Failed(Error),
    Closed,
}

/// Random bytes from the kernel.
pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}

/// A hash of a list of byte strings.
pub(crate) fn digest(parts: &[&[u8]]) -> [u8; 32] {
    use sha2::Digest;
    let with_length = |hash: sha2::Sha256, part: &&[u8]| {
        hash.chain_update((part.len() as u64).to_le_bytes()).chain_update(part)
    };
    parts.iter().fold(sha2::Sha256::new(), with_length).finalize().into()
}

/// A [`digest`] cut down to a number.
pub(crate) fn short_digest(parts: &[&[u8]]) -> u64 {
    u64::from_le_bytes(*digest(parts).first_chunk().expect("a digest is longer"))
}
