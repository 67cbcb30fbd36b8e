//! Runs one round of one step.

use std::io;
use std::mem::MaybeUninit;

use super::{Buffer, Fault, Port, Program};
use crate::call::Signature;
use crate::plan::{Action, Place, Target};
use crate::reduce::{self, Destination, MAX_OPERANDS, Operand};
use crate::transport::{Awaited, Label, Payload};

/// Below this, copying through a slot is cheaper than arranging not to.
const DIRECT_BYTES: usize = 2048;

/// What a lane's steps refer to.
pub(super) struct Context<'a> {
    pub program: &'a Program,
    pub signature: Signature,
    pub input: &'a Buffer,
    pub output: &'a Buffer,
    pub scratch: *mut u8,
    pub accumulator: *mut u8,
}

/// A list on the stack that costs nothing to make.
struct Operands<T> {
    items: [MaybeUninit<T>; MAX_OPERANDS],
    len: usize,
}

impl<T: Copy> Operands<T> {
    #[inline]
    fn new() -> Self {
        Self { items: [MaybeUninit::uninit(); MAX_OPERANDS], len: 0 }
    }

    #[inline]
    fn push(&mut self, item: T) {
        self.items[self.len].write(item);
        self.len += 1;
    }

    #[inline]
    fn as_slice(&self) -> &[T] {
        // SAFETY: `push` initialised the first `len` items.
        unsafe { std::slice::from_raw_parts(self.items.as_ptr().cast(), self.len) }
    }
}

impl Context<'_> {
    /// A port that `action` must wait for, if there is one.
    #[inline]
    pub fn missing_port(
        &self,
        action: Action<'_>,
        ports: &mut [Port],
    ) -> Result<Option<usize>, Fault> {
        for index in action.step.targets.iter().filter_map(|target| self.port(target.place)) {
            if !ports[index].has_room()? {
                return Ok(Some(index));
            }
        }
        for index in action.step.sources.iter().filter_map(|source| self.port(source.place)) {
            let awaited =
                || Awaited { len: self.bytes(action.len), destination: self.final_place(action) };
            // SAFETY: the destination is this action's own target, and the lane stays at this action
            // until the message is here.
            if !unsafe { ports[index].has_message(awaited) }? {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }

    /// # Safety
    ///
    /// No port is missing, and the buffers and workspace are valid for the plan.
    #[inline]
    pub unsafe fn perform(&self, action: Action<'_>, ports: &mut [Port]) -> Result<(), Fault> {
        let (step, bytes) = (action.step, self.bytes(action.len));
        let signature = match self.program.call.collective.counts_per_pair() {
            true => self.signature.with_count(step.len),
            false => self.signature,
        };

        let mut sources = Operands::new();
        for source in &step.sources {
            let data = match self.port(source.place) {
                None => self.address(source.place, action),
                Some(index) => match ports[index].open(signature, bytes)? {
                    Some(data) => data,
                    None => self.landed(action).map_err(|error| ports[index].fault(error))?,
                },
            };
            sources.push(Operand {
                data,
                terms: source.terms,
                wide: source.place == Place::Accumulator,
            });
        }
        let sources = sources.as_slice();
        let copied = step.is_copy().then(|| sources[0].data);
        let streams = self.program.streams
            && (copied.is_some()
                || sources.iter().map(|source| source.terms).sum::<u32>() == self.program.ranks);

        let (mut targets, mut labels) = (Operands::new(), Operands::new());
        for target in &step.targets {
            let (data, is_final) = match self.port(target.place) {
                None => {
                    (self.address(target.place, action), matches!(target.place, Place::Output(_)))
                }
                Some(index) => {
                    ports[index].usage.bytes_sent += bytes as u64;
                    let mut label = Label::new(signature, bytes, Payload::Slot);
                    let mut data = ports[index].slot(bytes);
                    if bytes >= DIRECT_BYTES {
                        let port = &mut ports[index];
                        // SAFETY: a source holds `bytes` bytes, and stays as it is during this step.
                        let copied =
                            copied.map(|data| unsafe { std::slice::from_raw_parts(data, bytes) });
                        match self.shortcut(action, target, copied, &mut label, port)? {
                            Shortcut::Sent => continue,
                            Shortcut::WriteTo(landing) => data = landing,
                            Shortcut::None => {}
                        }
                    }
                    labels.push((index, label));
                    (data, label.payload == Payload::Landed)
                }
            };
            if copied != Some(data.cast_const()) {
                targets.push(Destination {
                    data,
                    wide: target.place == Place::Accumulator,
                    stream: streams && is_final,
                });
            }
        }

        if bytes != 0 && targets.len != 0 {
            // SAFETY: every pointer covers this round's elements, and the plan checker proves that a
            // target overlaps a source only by being the same range.
            unsafe {
                match copied {
                    Some(source) => reduce::copy(source, targets.as_slice(), bytes),
                    None => self.program.reducer.run(sources, targets.as_slice(), action.len),
                }
            }
        }

        for &(index, label) in labels.as_slice() {
            ports[index].publish(label);
            ports[index].push()?;
        }
        for index in step.sources.iter().filter_map(|source| self.port(source.place)) {
            ports[index].consume();
        }
        Ok(())
    }

    /// Finds a way past the slot for a large message. `copied` is its bytes, if they exist already.
    fn shortcut(
        &self,
        action: Action<'_>,
        target: &Target,
        copied: Option<&[u8]>,
        label: &mut Label,
        port: &mut Port,
    ) -> Result<Shortcut, Fault> {
        label.lands = target.lands.map(|offset| self.bytes(offset + action.start) as u64);
        if let Some(offset) = label.lands
            && let Some(landing) = port.landing(label.signature, offset, label.len)?
        {
            label.payload = Payload::Landed;
            return Ok(Shortcut::WriteTo(landing));
        }
        let Some(bytes) = copied else { return Ok(Shortcut::None) };
        let (buffer, offset) = match action.step.sources[0].place {
            Place::Input(offset) if action.step.lends => (self.input.shared.as_ref(), offset),
            Place::Output(offset) if action.step.lends => (self.output.shared.as_ref(), offset),
            _ => (None, 0),
        };
        let shared = buffer.map(|span| (span, self.bytes(offset + action.start)));
        Ok(if port.send_without_copy(*label, bytes, shared)? {
            Shortcut::Sent
        } else {
            Shortcut::None
        })
    }

    /// Where a message that skipped its slot now lies.
    fn landed(&self, action: Action<'_>) -> io::Result<*const u8> {
        if self.output.shared.as_ref().is_some_and(|span| span.memory().is_withdrawn()) {
            return Err(io::Error::other("the output buffer was in a call that failed meanwhile"));
        }
        match self.final_place(action) {
            Some(place) => Ok(place),
            None if action.len == 0 => Ok(std::ptr::dangling()),
            None => Err(io::Error::new(io::ErrorKind::InvalidData, "a message landed uninvited")),
        }
    }

    /// The place in the output to which `action` merely copies its source.
    #[inline]
    fn final_place(&self, action: Action<'_>) -> Option<*mut u8> {
        let mut places = action.step.targets.iter().map(|target| target.place);
        let place = places.find(|place| matches!(place, Place::Output(_)))?;
        action.step.is_copy().then(|| self.address(place, action))
    }

    #[inline]
    fn address(&self, place: Place, action: Action<'_>) -> *mut u8 {
        match place {
            Place::Input(offset) => {
                (self.input.address + self.bytes(offset + action.start)) as *mut u8
            }
            Place::Output(offset) => {
                (self.output.address + self.bytes(offset + action.start)) as *mut u8
            }
            Place::Scratch(offset) => self.scratch.wrapping_add(self.bytes(offset)),
            Place::Accumulator => self.accumulator,
            Place::Link(_) => unreachable!("a link's port knows its address"),
        }
    }

    #[inline]
    fn port(&self, place: Place) -> Option<usize> {
        place.link().map(|route| self.program.ports[route])
    }

    #[inline]
    fn bytes(&self, elements: usize) -> usize {
        elements * self.program.element_bytes
    }
}

enum Shortcut {
    None,
    Sent,
    WriteTo(*mut u8),
}
