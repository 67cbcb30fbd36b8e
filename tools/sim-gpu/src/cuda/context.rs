//! Contexts and peer access.

use super::{In, Out, api, check_flags};
use crate::engine::{Call, Handle, current_context, pop_context};
use crate::error::{Code, Result, ensure};

/// They choose how the host waits, and the like, which changes nothing here.
const CONTEXT_FLAGS: u64 = 0xff;

api! {
    fn cuDevicePrimaryCtxRetain(&call, context: Out<Handle>, device: i32) {
        let device = call.check_device(device)?;
        context.set(call.retain_primary(device))
    }

    fn cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2(&call, device: i32) {
        let device = call.check_device(device)?;
        call.release_primary(device)
    }

    fn cuDevicePrimaryCtxGetState(&call, device: i32, flags: Out<u32>, active: Out<i32>) {
        active.set(call.primary_is_active(call.check_device(device)?).into())?;
        flags.set(0)
    }

    fn cuCtxCreate_v2(&call, context: Out<Handle>, flags: u32, device: i32) {
        create(call, context, flags, device)
    }

    fn cuCtxCreate_v3(&call, context: Out<Handle>, _affinities: In<u8>, count: i32, flags: u32, device: i32) {
        ensure!(count == 0, NotSupported, "execution affinity is not simulated");
        create(call, context, flags, device)
    }

    fn cuCtxCreate_v4(&call, context: Out<Handle>, _parameters: In<u8>, flags: u32, device: i32) {
        create(call, context, flags, device)
    }

    fn cuCtxDestroy_v2(&call, context: Handle) {
        call.destroy_context(context)
    }

    fn cuCtxGetCurrent(&_call, context: Out<Handle>) {
        context.set(current_context().unwrap_or(0))
    }

    fn cuCtxSetCurrent(&call, context: Handle) {
        if context != 0 {
            // Refuse a bad handle before giving up the current one.
            call.push_context(context)?;
            pop_context();
        }
        pop_context();
        if context == 0 { Ok(()) } else { call.push_context(context) }
    }

    fn cuCtxPushCurrent_v2(&call, context: Handle) {
        call.push_context(context)
    }

    fn cuCtxPopCurrent_v2(&_call, context: Out<Handle>) {
        context.set_if_wanted(pop_context().ok_or(Code::InvalidContext)?);
        Ok(())
    }

    fn cuCtxGetDevice(&call, device: Out<i32>) {
        device.set(call.device_of(current_context().ok_or(Code::InvalidContext)?)? as i32)
    }

    fn cuCtxGetDevice_v2(&call, device: Out<i32>, context: Handle) {
        device.set(call.device_of(or_current(context))? as i32)
    }

    fn cuCtxSetFlags(&call, flags: u32) {
        call.current()?;
        check_flags(flags, CONTEXT_FLAGS)
    }

    fn cuCtxGetStreamPriorityRange(&call, least: Out<i32>, greatest: Out<i32>) {
        call.current()?;
        least.set_if_wanted(0);
        greatest.set_if_wanted(-5);
        Ok(())
    }

    fn cuCtxSynchronize(&call) {
        let context = call.current()?.context;
        call.synchronise_context(context)
    }

    fn cuCtxSynchronize_v2(&call, context: Handle) {
        call.device_of(or_current(context))?;
        call.synchronise_context(or_current(context))
    }

    fn cuCtxEnablePeerAccess(&call, peer: Handle, flags: u32) {
        check_flags(flags, 0)?;
        call.set_peer_access(peer, true)
    }

    fn cuCtxDisablePeerAccess(&call, peer: Handle) {
        call.set_peer_access(peer, false)
    }
}

fn or_current(context: Handle) -> Handle {
    if context == 0 { current_context().unwrap_or(0) } else { context }
}

fn create(call: &mut Call, context: Out<Handle>, flags: u32, device: i32) -> Result {
    check_flags(flags, CONTEXT_FLAGS)?;
    let device = call.check_device(device)?;
    let handle = call.create_context(device);
    context.set(handle)?;
    call.push_context(handle)
}
