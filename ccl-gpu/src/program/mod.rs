//! Plans in the form that the kernel walks.

mod arithmetic;
mod encode;
mod pairs;
mod script;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(crate) use self::encode::{Environment, encode};
pub(crate) use self::pairs::Pairs;
pub use self::pairs::Transfer;
pub(crate) use self::script::Script;
use crate::heap::Piece;
use crate::layout::{HEADER_BYTES, Launch};
use crate::{Error, NetworkLink, Result};

/// A launch that lacks only its buffers and its place in the order.
pub(crate) struct Program {
    pub launch: Launch,
    /// The links that the progress thread must carry for it.
    pub links: Arc<[Arc<NetworkLink>]>,
    /// Whether messages may land in its output.
    pub exposes: bool,
    /// The bytes that it sends to each peer, and receives from it.
    pub traffic: BTreeMap<usize, [u64; 2]>,
    /// Its words, unless the launch holds them.
    pub _words: Option<Piece>,
}

/// GPU memory that every launch divides up anew.
pub(crate) struct Workspace {
    next: usize,
    end: usize,
}

impl Workspace {
    pub fn new(address: usize, bytes: usize) -> Self {
        Self { next: address, end: address + bytes }
    }

    pub fn bytes(&self) -> usize {
        self.end - self.next
    }

    fn take(&mut self, bytes: usize) -> Result<usize> {
        let (address, bytes) = (self.next, bytes.next_multiple_of(HEADER_BYTES));
        if bytes > self.bytes() {
            return Err(Error::Device(
                "the call needs more GPU scratch memory than there is: lower CCL_SLOT_SIZE".into(),
            ));
        }
        self.next += bytes;
        Ok(address)
    }
}
