//! Which of each other's buffers two neighbours have mapped.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};

use ccl_core::transport::{Memory, Span};

use crate::files;

/// The most buffers that one side maps of the other's. Further ones go through the slots.
const MAX_MAPPED: usize = 1024;

#[derive(Default)]
pub struct Mappings {
    offered: BTreeMap<u64, Weak<Memory>>,
    accepted: BTreeMap<u64, Span>,
}

impl Mappings {
    /// Sends the neighbour `memory` unless it has it already, and returns its key.
    pub fn offer(&mut self, socket: BorrowedFd<'_>, memory: &Arc<Memory>) -> Option<u64> {
        let key = memory.id();
        if self.offered.contains_key(&key) {
            return Some(key);
        }
        let file = memory.file()?;
        // Each offer retires one freed buffer, so the table never outgrows what was once alive.
        let freed =
            self.offered.iter().find(|(_, memory)| memory.strong_count() == 0).map(|(&key, _)| key);
        let is_full = freed.is_none() && self.offered.len() == MAX_MAPPED;
        // A neighbour that has sent all it owes may have left already, which is no error.
        if is_full || !files::send(socket, [key, freed.unwrap_or(0)], file).unwrap_or(false) {
            return None;
        }
        self.offered.remove(&freed.unwrap_or(0));
        self.offered.insert(key, Arc::downgrade(memory));
        Some(key)
    }

    /// Maps the next buffer that the neighbour has offered, if there is one.
    pub fn accept(&mut self, socket: BorrowedFd<'_>) -> io::Result<bool> {
        let Some(([key, freed], file)) = files::receive(socket)? else { return Ok(false) };
        self.accepted.remove(&freed);
        if self.accepted.len() == MAX_MAPPED {
            return Err(nonsense("the peer shares too many buffers"));
        }
        self.accepted.insert(key, Span::whole(Memory::import(file.as_fd())?));
        Ok(true)
    }

    /// The address of `len` bytes at `offset` of the neighbour's buffer.
    pub fn locate(
        &mut self,
        socket: BorrowedFd<'_>,
        key: u64,
        offset: u64,
        len: usize,
    ) -> io::Result<*mut u8> {
        loop {
            if let Some(span) = self.accepted.get(&key) {
                if offset.saturating_add(len as u64) > span.len() as u64 {
                    return Err(nonsense("the peer refers to bytes outside its buffer"));
                }
                return Ok((span.address() + offset as usize) as *mut u8);
            }
            // The offer was sent before the key was used, so it is waiting in the socket.
            if !self.accept(socket)? {
                return Err(nonsense("the peer refers to a buffer that it has not shared"));
            }
        }
    }
}

fn nonsense(what: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, what)
}
