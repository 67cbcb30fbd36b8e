//! The multiplication of a pre-multiplied sum.

use std::ffi::c_void;

use ccl::raw::{Call, Scalar, Scratch, Stream};
use ccl::{Collective, Communicator, DataType, Op};
use ccl_core::reduce::{Destination, Operand, Reducer};

use crate::status::{Result, Status};

/// Where a call's input lies once it has been multiplied.
pub enum Scaled {
    Output(*mut c_void),
    Host(Vec<u64>),
    Device(Scratch),
}

impl Scaled {
    pub fn address(&self) -> *const c_void {
        match self {
            Self::Output(address) => address.cast_const(),
            Self::Host(words) => words.as_ptr().cast(),
            Self::Device(scratch) => scratch.address().cast_const(),
        }
    }
}

/// Multiplies a call's input by `factor`, now or on `stream`.
///
/// # Safety
///
/// As for [`Communicator::call_raw`], and the call's arguments have been checked.
pub unsafe fn input(
    inner: &Communicator,
    call: Call,
    (input, output): (*const c_void, *mut c_void),
    factor: Scalar,
    stream: Option<Stream>,
) -> Result<Scaled> {
    let count = call.count * call.shares(inner.rank(), inner.size()).0;
    let (elements, bytes) = ((count, call.data_type), count * call.data_type.size());
    let mut scaled = match stream {
        _ if call.collective == Collective::AllReduce => Scaled::Output(output),
        // SAFETY: passed on to the caller.
        Some(stream) => Scaled::Device(unsafe { inner.scratch_raw(bytes, stream)? }),
        None => Scaled::Host(room_for(bytes)?),
    };
    let target = match &mut scaled {
        Scaled::Host(words) => words.as_mut_ptr().cast(),
        other => other.address().cast_mut(),
    };
    // SAFETY: the target is as long as the input, and is either the input or apart from it.
    unsafe {
        match stream {
            Some(stream) => inner.scale_raw(input, target, elements, factor, stream)?,
            None => on_host(input.cast(), target.cast(), elements, factor),
        }
    }
    Ok(scaled)
}

fn room_for(bytes: usize) -> Result<Vec<u64>> {
    let mut words = Vec::new();
    match words.try_reserve_exact(bytes.div_ceil(8)) {
        Ok(()) => Ok(words),
        Err(_) => Err(Status::SYSTEM.because(format_args!("cannot allocate {bytes} bytes"))),
    }
}

/// The bits of one element.
///
/// # Safety
///
/// The host can read an element at `address`.
pub unsafe fn read(address: *const c_void, data_type: DataType) -> u64 {
    let mut bytes = [0; 8];
    // SAFETY: passed on to the caller, and no element has more than eight bytes.
    unsafe { bytes.as_mut_ptr().copy_from(address.cast(), data_type.size()) };
    u64::from_le_bytes(bytes)
}

/// Reduces the input with a row of copies of the factor, so that it rounds as every product does.
///
/// # Safety
///
/// Both buffers hold `count` elements, and are the same or apart.
unsafe fn on_host(
    input: *const u8,
    output: *mut u8,
    (count, data_type): (usize, DataType),
    factor: Scalar,
) {
    let size = data_type.size();
    let bits = match factor {
        Scalar::Bits(bits) => bits,
        // SAFETY: a request on the host has its scalar there too.
        Scalar::At(address) => unsafe { read(address as _, data_type) },
    };
    let row = [(0..8).step_by(size).fold(0_u64, |word, byte| word | bits << (8 * byte)); 512];
    let (reducer, row_len) = (Reducer::new(data_type, Op::Prod, 2), size_of_val(&row) / size);
    let operand = |data| Operand { data, terms: 1, wide: false };
    for start in (0..count).step_by(row_len) {
        // SAFETY: the piece lies within both buffers, and is no longer than the row.
        unsafe {
            reducer.run(
                &[operand(input.add(start * size)), operand(row.as_ptr().cast())],
                &[Destination::new(output.add(start * size))],
                row_len.min(count - start),
            );
        }
    }
}
