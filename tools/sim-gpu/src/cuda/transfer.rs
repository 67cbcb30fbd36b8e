//! The families of copies and fills.

use super::api;
use crate::engine::Pointer::{self, Device, Host, Unified};
use crate::engine::Timing::{self, Asynchronous, Synchronous};
use crate::engine::{Call, Handle};
use crate::error::Result;

const LEGACY: Handle = 1;

macro_rules! copies {
    ($($now:ident $later:ident $to:ident $from:ident,)*) => { api! { $(
        fn $now(&call, to: u64, from: u64, size: usize) {
            copy(call, LEGACY, $to(to), $from(from), size, Synchronous)
        }

        fn $later(&call, to: u64, from: u64, size: usize, stream: Handle) {
            copy(call, stream, $to(to), $from(from), size, Asynchronous)
        }
    )* } };
}

copies! {
    cuMemcpy cuMemcpyAsync Unified Unified,
    cuMemcpyHtoD_v2 cuMemcpyHtoDAsync_v2 Device Host,
    cuMemcpyDtoH_v2 cuMemcpyDtoHAsync_v2 Host Device,
    cuMemcpyDtoD_v2 cuMemcpyDtoDAsync_v2 Device Device,
}

macro_rules! fills {
    ($($now:ident $later:ident $type:ty,)*) => { api! { $(
        fn $now(&call, to: u64, value: $type, count: usize) {
            let stream = call.enter_stream(LEGACY)?;
            call.fill(stream, to, value.into(), size_of::<$type>(), count, Synchronous)
        }

        fn $later(&call, to: u64, value: $type, count: usize, stream: Handle) {
            let stream = call.enter_stream(stream)?;
            call.fill(stream, to, value.into(), size_of::<$type>(), count, Asynchronous)
        }
    )* } };
}

fills! {
    cuMemsetD8_v2 cuMemsetD8Async u8,
    cuMemsetD16_v2 cuMemsetD16Async u16,
    cuMemsetD32_v2 cuMemsetD32Async u32,
}

api! {
    fn cuMemcpyPeer(&call, to: u64, _to_context: Handle, from: u64, _from_context: Handle, size: usize) {
        copy(call, LEGACY, Device(to), Device(from), size, Synchronous)
    }

    fn cuMemcpyPeerAsync(&call, to: u64, _target: Handle, from: u64, _origin: Handle, size: usize, stream: Handle) {
        copy(call, stream, Device(to), Device(from), size, Asynchronous)
    }
}

fn copy(
    call: &mut Call,
    stream: Handle,
    to: Pointer,
    from: Pointer,
    size: usize,
    timing: Timing,
) -> Result {
    let stream = call.enter_stream(stream)?;
    // SAFETY: only the exported functions above call this, and cuda.h requires their host memory to be valid.
    unsafe { call.copy(stream, to, from, size, timing) }
}
