//! Streams, events and values in memory.

use super::{Out, api, check_flags};
use crate::engine::{Call, Comparison, Handle, Work};
use crate::error::{Result, ensure};

const NON_BLOCKING: u32 = 1;
const EXTERNAL: u32 = 1;
const DISABLE_TIMING: u32 = 2;

api! {
    fn cuStreamCreate(&call, stream: Out<Handle>, flags: u32) {
        check_flags(flags, NON_BLOCKING.into())?;
        stream.set(call.create_stream(flags != NON_BLOCKING)?)
    }

    fn cuStreamCreateWithPriority(&call, stream: Out<Handle>, flags: u32, _priority: i32) {
        check_flags(flags, NON_BLOCKING.into())?;
        stream.set(call.create_stream(flags != NON_BLOCKING)?)
    }

    fn cuStreamDestroy_v2(&call, stream: Handle) {
        call.destroy_stream(stream)
    }

    fn cuStreamSynchronize(&call, stream: Handle) {
        let stream = call.enter_stream(stream)?;
        call.synchronise_stream(stream, true)
    }

    fn cuStreamQuery(&call, stream: Handle) {
        let stream = call.enter_stream(stream)?;
        call.synchronise_stream(stream, false)
    }

    fn cuStreamGetCtx(&call, stream: Handle, context: Out<Handle>) {
        let stream = call.enter_stream(stream)?;
        context.set(call.stream_owner(stream)?.context)
    }

    fn cuStreamGetDevice(&call, stream: Handle, device: Out<i32>) {
        let stream = call.enter_stream(stream)?;
        device.set(call.stream_owner(stream)?.device as i32)
    }

    fn cuStreamGetId(&call, stream: Handle, id: Out<u64>) {
        id.set(call.enter_stream(stream)? as u64)
    }

    fn cuStreamGetFlags(&call, stream: Handle, flags: Out<u32>) {
        let stream = call.enter_stream(stream)?;
        flags.set(if call.is_blocking(stream)? { 0 } else { NON_BLOCKING })
    }

    fn cuStreamWaitEvent(&call, stream: Handle, event: Handle, flags: u32) {
        check_flags(flags, EXTERNAL.into())?;
        let stream = call.enter_stream(stream)?;
        call.wait_event(stream, event, flags == EXTERNAL)
    }

    fn cuStreamWaitValue32_v2(&call, stream: Handle, address: u64, value: u32, flags: u32) {
        wait_value(call, stream, address, 4, value.into(), flags)
    }

    fn cuStreamWaitValue64_v2(&call, stream: Handle, address: u64, value: u64, flags: u32) {
        wait_value(call, stream, address, 8, value, flags)
    }

    fn cuStreamWriteValue32_v2(&call, stream: Handle, address: u64, value: u32, flags: u32) {
        write_value(call, stream, address, 4, value.into(), flags)
    }

    fn cuStreamWriteValue64_v2(&call, stream: Handle, address: u64, value: u64, flags: u32) {
        write_value(call, stream, address, 8, value, flags)
    }

    fn cuEventCreate(&call, event: Out<Handle>, flags: u32) {
        check_flags(flags, 3)?;
        event.set(call.create_event(flags & DISABLE_TIMING == 0)?)
    }

    fn cuEventDestroy_v2(&call, event: Handle) {
        call.destroy_event(event)
    }

    fn cuEventRecord(&call, event: Handle, stream: Handle) {
        let stream = call.enter_stream(stream)?;
        call.record_event(event, stream, false)
    }

    fn cuEventRecordWithFlags(&call, event: Handle, stream: Handle, flags: u32) {
        check_flags(flags, EXTERNAL.into())?;
        let stream = call.enter_stream(stream)?;
        call.record_event(event, stream, flags == EXTERNAL)
    }

    fn cuEventSynchronize(&call, event: Handle) {
        call.synchronise_event(event, true)
    }

    fn cuEventQuery(&call, event: Handle) {
        call.synchronise_event(event, false)
    }

    fn cuEventElapsedTime | cuEventElapsedTime_v2(&call, milliseconds: Out<f32>, start: Handle, end: Handle) {
        milliseconds.set((call.seconds_between(start, end)? * 1e3) as f32)
    }
}

fn wait_value(
    call: &mut Call,
    stream: Handle,
    address: u64,
    size: u64,
    value: u64,
    flags: u32,
) -> Result {
    let comparisons =
        [Comparison::AtLeast, Comparison::Equal, Comparison::AnyBit, Comparison::AnyBitClearInBoth];
    ensure!(flags < 4, NotSupported, "the device cannot flush remote writes");
    let stream = call.enter_stream(stream)?;
    call.submit(stream, Work::wait_value(address, size, value, comparisons[flags as usize])?)
}

fn write_value(
    call: &mut Call,
    stream: Handle,
    address: u64,
    size: usize,
    value: u64,
    flags: u32,
) -> Result {
    check_flags(flags, 1)?;
    let stream = call.enter_stream(stream)?;
    call.submit(stream, Work::fill(address, value, size, 1)?)
}
