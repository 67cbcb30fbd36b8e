//! Stream capture and graphs.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use ccl_sim_gpu::test;
use cudarc::driver::sys::CUstreamCaptureMode::*;

use crate::support::*;

/// Appends the decimal digit `%b` to the word at `%a`.
const APPEND: &str =
    "ld.u32 %r0, [%a]; cvt.u32.u64 %r1, %b; mad.lo.u32 %r0, %r0, 10, %r1; st.u32 [%a], %r0;";

extern "C" fn append_nine(word: *mut c_void) {
    let word = unsafe { AtomicU32::from_ptr(word.cast()) };
    word.store(10 * word.load(SeqCst) + 9, SeqCst);
}

fn event() -> CUevent {
    out(|event| unsafe { cuEventCreate(event, 0) })
}

fn capture(stream: CUstream, body: impl FnOnce()) -> Result<CUgraph, CUresult> {
    cu!(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    body();
    let mut graph = null_mut();
    Some(unsafe { cuStreamEndCapture(stream, &mut graph) })
        .filter(|&result| result != CUDA_SUCCESS)
        .map_or(Ok(graph), Err)
}

fn instantiate(graph: CUgraph) -> CUgraphExec {
    let executable = out(|executable| unsafe { cuGraphInstantiateWithFlags(executable, graph, 0) });
    cu!(cuGraphDestroy(graph));
    executable
}

fn order(first: CUstream, then: CUstream) {
    let event = event();
    cu!(cuEventRecord(event, first));
    cu!(cuStreamWaitEvent(then, event, 0));
}

#[test]
fn a_capture_runs_nothing_and_replays_in_order_across_streams() {
    test(&[], || {
        let gpu = Gpu::new(0);
        let (append, digits, side) =
            (gpu.kernel(APPEND), Flag::new(), gpu.context.new_stream().unwrap());
        let graph = capture(gpu.raw(), || {
            launch(&gpu.stream, &append, 1, 1, [digits.address(), 1]);
            order(gpu.raw(), side.cu_stream());
            cu!(cuLaunchHostFunc(side.cu_stream(), Some(append_nine), digits.0.as_ptr().cast()));
            let scratch = out(|address| unsafe { cuMemAllocAsync(address, 4, side.cu_stream()) });
            cu!(cuMemcpyAsync(scratch, digits.address(), 4, side.cu_stream()));
            cu!(cuMemsetD8Async(digits.address(), 0, 4, side.cu_stream()));
            order(side.cu_stream(), gpu.raw());
            launch(&gpu.stream, &append, 1, 1, [scratch, 2]);
            cu!(cuMemcpyAsync(digits.address(), scratch, 4, gpu.raw()));
            cu!(cuMemFreeAsync(scratch, gpu.raw()));
        });
        gpu.context.synchronize().unwrap();
        assert_eq!(digits.get(), 0);
        let executable = instantiate(graph.unwrap());
        cu!(cuGraphLaunch(executable, gpu.raw()));
        cu!(cuGraphLaunch(executable, side.cu_stream()));
        launch(&side, &append, 1, 1, [digits.address(), 3]);
        side.synchronize().unwrap();
        assert_eq!(digits.get(), 1_921_923);
    });
}

#[test]
fn a_capture_refuses_what_cannot_be_replayed() {
    test(&[], || {
        let gpu = Gpu::new(0);
        let (stream, side, earlier) = (gpu.raw(), gpu.context.new_stream().unwrap(), event());
        let (side, buffer) = (side.cu_stream(), gpu.upload(&[0u8]));
        cu!(cuEventRecord(earlier, side));
        let spoils = |body: &dyn Fn()| {
            assert_eq!(capture(stream, body), Err(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED))
        };
        spoils(&|| cu!(cuStreamSynchronize(stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED));
        spoils(&|| cu!(cuCtxSynchronize(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED));
        spoils(&|| cu!(cuMemAlloc_v2(&mut 0, 4), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED));
        spoils(&|| cu!(cuStreamWaitEvent(stream, earlier, 0), CUDA_ERROR_STREAM_CAPTURE_ISOLATION));
        let unjoined = capture(stream, || {
            order(stream, side);
            cu!(cuMemsetD8Async(buffer, 0, 1, side));
            cu!(cuStreamEndCapture(side, &mut null_mut()), CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
        });
        assert_eq!(unjoined, Err(CUDA_ERROR_STREAM_CAPTURE_UNJOINED));
        cu!(
            cuStreamBeginCapture_v2(null_mut(), CU_STREAM_CAPTURE_MODE_GLOBAL),
            CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
        );
        let relaxed = capture(stream, || {
            let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
            cu!(cuThreadExchangeStreamCaptureMode(&mut mode));
            assert_eq!(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
            cu!(cuMemAlloc_v2(&mut 0, 4));
        });
        assert!(relaxed.is_ok());
    });
}

#[test]
fn external_events_order_replays_with_other_work() {
    test(&[], || {
        let gpu = Gpu::new(0);
        let (append, wait, digits, gate) =
            (gpu.kernel(APPEND), gpu.kernel(WAIT), Flag::new(), Flag::new());
        let (side, baton) = (gpu.context.new_stream().unwrap(), event());
        let graph = capture(gpu.raw(), || {
            cu!(cuStreamWaitEvent(gpu.raw(), baton, 1));
            launch(&gpu.stream, &append, 1, 1, [digits.address(), 2]);
            cu!(cuEventRecordWithFlags(baton, gpu.raw(), 1));
        });
        launch(&side, &wait, 1, 1, [gate.address(), 0]);
        launch(&side, &append, 1, 1, [digits.address(), 1]);
        cu!(cuEventRecord(baton, side.cu_stream()));
        cu!(cuGraphLaunch(instantiate(graph.unwrap()), gpu.raw()));
        cu!(cuStreamWaitEvent(side.cu_stream(), baton, 0));
        launch(&side, &append, 1, 1, [digits.address(), 3]);
        gate.set();
        side.synchronize().unwrap();
        assert_eq!(digits.get(), 123);
    });
}

#[test]
fn a_user_object_outlives_its_graph_until_the_last_launch_ends() {
    test(&[], || {
        let gpu = Gpu::new(0);
        let (wait, gate, destroyed) = (gpu.kernel(WAIT), Flag::new(), Flag::new());
        let graph =
            capture(gpu.raw(), || launch(&gpu.stream, &wait, 1, 1, [gate.address(), 0])).unwrap();
        let object = out(|to| unsafe {
            cuUserObjectCreate(to, destroyed.0.as_ptr().cast(), Some(append_nine), 1, 1)
        });
        cu!(cuGraphRetainUserObject(graph, object, 1, 1));
        cu!(cuUserObjectRelease(object, 1), CUDA_ERROR_INVALID_VALUE);
        let executable = instantiate(graph);
        cu!(cuGraphLaunch(executable, gpu.raw()));
        cu!(cuGraphExecDestroy(executable));
        // Destructors share a thread with host functions, so one that was due would run before this.
        let (side, passed) = (gpu.context.default_stream(), AtomicU32::new(0));
        cu!(cuLaunchHostFunc(side.cu_stream(), Some(append_nine), passed.as_ptr().cast()));
        side.synchronize().unwrap();
        assert_eq!(destroyed.get(), 0);
        gate.set();
        destroyed.wait();
    });
}

#[test]
fn nodes_can_be_added_by_hand() {
    test(&[], || {
        let (gpu, digits) = (Gpu::new(0), Flag::new());
        let (graph, scratch, context) =
            (out(|to| unsafe { cuGraphCreate(to, 0) }), gpu.upload(&[0u32]), gpu.context.cu_ctx());
        let fill = CUDA_MEMSET_NODE_PARAMS {
            dst: scratch,
            pitch: 0,
            value: 5,
            elementSize: 4,
            width: 1,
            height: 1,
        };
        let fill =
            out(|node| unsafe { cuGraphAddMemsetNode(node, graph, null(), 0, &fill, context) });
        let copy = CUDA_MEMCPY3D {
            srcXInBytes: 0,
            srcY: 0,
            srcZ: 0,
            srcLOD: 0,
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
            srcHost: null(),
            srcDevice: scratch,
            srcArray: null_mut(),
            reserved0: null_mut(),
            srcPitch: 0,
            srcHeight: 0,
            dstXInBytes: 0,
            dstY: 0,
            dstZ: 0,
            dstLOD: 0,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_HOST,
            dstHost: digits.0.as_ptr().cast(),
            dstDevice: 0,
            dstArray: null_mut(),
            reserved1: null_mut(),
            dstPitch: 0,
            dstHeight: 0,
            WidthInBytes: 4,
            Height: 1,
            Depth: 1,
        };
        let copy =
            out(|node| unsafe { cuGraphAddMemcpyNode(node, graph, &fill, 1, &copy, context) });
        let host =
            CUDA_HOST_NODE_PARAMS { fn_: Some(append_nine), userData: digits.0.as_ptr().cast() };
        cu!(cuGraphAddHostNode(&mut null_mut(), graph, &copy, 1, &host));
        assert_eq!(out(|count| unsafe { cuGraphGetNodes(graph, null_mut(), count) }), 3);
        cu!(cuGraphLaunch(instantiate(graph), gpu.raw()));
        gpu.stream.synchronize().unwrap();
        assert_eq!(digits.get(), 59);
    });
}
