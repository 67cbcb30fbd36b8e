//! Stream capture, graphs and user objects.

use super::launch::{HostFunction, KernelCall, host_work};
use super::{In, Out, api, check_flags};
use crate::engine::{
    Action, Call, CaptureMode, CaptureStatus, Handle, Pointer, Work, exchange_capture_mode,
};
use crate::error::{Result, bail, ensure};

/// `CUDA_HOST_NODE_PARAMS`
#[repr(C)]
struct HostCall {
    function: HostFunction,
    data: usize,
}

/// `CUDA_MEMSET_NODE_PARAMS`
#[repr(C)]
struct Fill {
    address: u64,
    pitch: usize,
    value: u32,
    element_size: u32,
    width: usize,
    height: usize,
}

/// `CUDA_MEMCPY3D`
#[repr(C)]
struct Copy3d {
    from: CopyEnd,
    to: CopyEnd,
    size: [usize; 3],
}

#[repr(C)]
struct CopyEnd {
    x: u64,
    y_z_level: [usize; 3],
    memory_type: u32,
    host: u64,
    device: u64,
    array_reserved_pitch_height: [usize; 4],
}

impl CopyEnd {
    fn pointer(&self) -> Result<Pointer> {
        Ok(match (self.memory_type, self.y_z_level) {
            (1, [0, 0, 0]) => Pointer::Host(self.host + self.x),
            (2, [0, 0, 0]) => Pointer::Device(self.device + self.x),
            (4, [0, 0, 0]) => Pointer::Unified(self.device + self.x),
            _ => bail!(NotSupported, "only linear copies are simulated"),
        })
    }
}

api! {
    fn cuStreamBeginCapture_v2(&call, stream: Handle, mode: u32) {
        let stream = call.enter_stream(stream)?;
        call.begin_capture(stream, capture_mode(mode)?)
    }

    fn cuStreamEndCapture(&call, stream: Handle, graph: Out<Handle>) {
        graph.set(0)?;
        let stream = call.enter_stream(stream)?;
        graph.set(call.end_capture(stream)?)
    }

    fn cuThreadExchangeStreamCaptureMode(mode: *mut u32) {
        Out(mode).set(exchange_capture_mode(capture_mode(*In(mode).get()?)?) as u32)
    }

    fn cuStreamIsCapturing(&call, stream: Handle, status: Out<u32>) {
        capture_info(call, stream, status).map(drop)
    }

    fn cuStreamGetCaptureInfo(&call, stream: Handle, status: Out<u32>, id: Out<Handle>) {
        capture_info(call, stream, status)?.inspect(|(graph, _)| id.set_if_wanted(*graph));
        Ok(())
    }

    fn cuStreamGetCaptureInfo_v2(
        &call, stream: Handle, status: Out<u32>, id: Out<Handle>, graph: Out<Handle>, after: Out<*const Handle>,
        count: Out<usize>
    ) {
        if let Some((handle, nodes)) = capture_info(call, stream, status)? {
            [id, graph].iter().for_each(|out| out.set_if_wanted(handle));
            after.set_if_wanted(nodes.as_ptr());
            count.set_if_wanted(nodes.len());
        }
        Ok(())
    }

    fn cuStreamGetCaptureInfo_v3(
        &call, stream: Handle, status: Out<u32>, id: Out<Handle>, graph: Out<Handle>, after: Out<*const Handle>,
        edges: Out<*const u64>, count: Out<usize>
    ) {
        static PLAIN_EDGES: [u64; 1024] = [0; 1024];
        if let Some((handle, nodes)) = capture_info(call, stream, status)? {
            ensure!(nodes.len() <= PLAIN_EDGES.len(), NotSupported, "too many dependencies");
            [id, graph].iter().for_each(|out| out.set_if_wanted(handle));
            after.set_if_wanted(nodes.as_ptr());
            edges.set_if_wanted(PLAIN_EDGES.as_ptr());
            count.set_if_wanted(nodes.len());
        }
        Ok(())
    }

    fn cuStreamUpdateCaptureDependencies(&call, stream: Handle, nodes: In<Handle>, count: usize, flags: u32) {
        update_capture(call, stream, nodes.array(count)?.to_vec(), flags)
    }

    fn cuStreamUpdateCaptureDependencies_v2(
        &call, stream: Handle, nodes: In<Handle>, _edges: usize, count: usize, flags: u32
    ) {
        update_capture(call, stream, nodes.array(count)?.to_vec(), flags)
    }

    fn cuGraphCreate(&call, graph: Out<Handle>, flags: u32) {
        check_flags(flags, 0)?;
        graph.set(call.create_graph())
    }

    fn cuGraphDestroy(&call, graph: Handle) {
        call.destroy_graph(graph)
    }

    fn cuGraphGetNodes(&call, graph: Handle, nodes: Out<Handle>, count: *mut usize) {
        let mut all = call.nodes(graph)?;
        if !nodes.0.is_null() {
            let room = *In(count).get()?;
            all.truncate(room);
            nodes.set_all(all.iter().copied().chain(std::iter::repeat(0)).take(room))?;
        }
        Out(count).set(all.len())
    }

    fn cuGraphAddEmptyNode(&call, node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize) {
        node.set(add(call, graph, after.array(count)?, Action::Work(Work::Marker))?)
    }

    fn cuGraphAddKernelNode | cuGraphAddKernelNode_v2(
        &call, node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, kernel: In<KernelCall>
    ) {
        let owner = call.current()?;
        let work = kernel.get()?.work(call, &owner)?;
        node.set(add(call, graph, after.array(count)?, Action::Work(work))?)
    }

    fn cuGraphAddHostNode(
        &call, node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, host: In<HostCall>
    ) {
        let work = host_work(host.get()?.function, host.get()?.data)?;
        node.set(add(call, graph, after.array(count)?, Action::Work(work))?)
    }

    fn cuGraphAddMemsetNode(
        &call, node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, fill: In<Fill>, _context: Handle
    ) {
        let &Fill { address, value, element_size, width, height, .. } = fill.get()?;
        ensure!(matches!(element_size, 1 | 2 | 4), InvalidValue, "an element has 1, 2 or 4 bytes");
        ensure!(height == 1, NotSupported, "only linear fills are simulated");
        let work = Work::fill(address, value.into(), element_size as usize, width)?;
        node.set(add(call, graph, after.array(count)?, Action::Work(work))?)
    }

    fn cuGraphAddMemcpyNode(
        &call, node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, copy: In<Copy3d>, _context: Handle
    ) {
        let &Copy3d { ref from, ref to, size: [size, 1, 1] } = copy.get()? else {
            bail!(NotSupported, "only linear copies are simulated");
        };
        // SAFETY: cuda.h requires a node's host memory to be valid whenever the graph runs.
        let work = unsafe { Work::copy(to.pointer()?, from.pointer()?, size)? };
        node.set(add(call, graph, after.array(count)?, Action::Work(work))?)
    }

    fn cuGraphAddEventRecordNode(
        &call, node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, event: Handle
    ) {
        node.set(add(call, graph, after.array(count)?, Action::Record(event))?)
    }

    fn cuGraphAddEventWaitNode(
        &call, node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, event: Handle
    ) {
        node.set(add(call, graph, after.array(count)?, Action::Wait(event))?)
    }

    fn cuGraphInstantiateWithFlags(&call, executable: Out<Handle>, graph: Handle, flags: u64) {
        // AUTO_FREE_ON_LAUNCH and USE_NODE_PRIORITY change nothing here.
        check_flags(flags, 1 | 8)?;
        call.current()?;
        executable.set(call.instantiate(graph)?)
    }

    fn cuGraphExecDestroy(&call, executable: Handle) {
        call.destroy_executable(executable)
    }

    fn cuGraphUpload(&call, executable: Handle, stream: Handle) {
        call.enter_stream(stream)?;
        call.executable(executable).map(drop)
    }

    fn cuGraphLaunch(&call, executable: Handle, stream: Handle) {
        let stream = call.enter_stream(stream)?;
        call.launch_graph(executable, stream)
    }

    fn cuUserObjectCreate(&call, object: Out<Handle>, data: usize, destroy: HostFunction, count: u32, flags: u32) {
        let (Some(destroy), 1) = (destroy, flags) else {
            bail!(InvalidValue, "a user object needs a destructor and CU_USER_OBJECT_NO_DESTRUCTOR_SYNC");
        };
        object.set(call.create_user_object(references(count)?, move || destroy(data)))
    }

    fn cuUserObjectRetain(&call, object: Handle, count: u32) {
        call.adjust_user_object(object, references(count)?.into()).map(drop)
    }

    fn cuUserObjectRelease(&call, object: Handle, count: u32) {
        call.adjust_user_object(object, -i64::from(references(count)?)).map(drop)
    }

    fn cuGraphRetainUserObject(&call, graph: Handle, object: Handle, count: u32, flags: u32) {
        check_flags(flags, 1)?;
        call.graph_retain(graph, object, references(count)?, flags == 1)
    }

    fn cuGraphReleaseUserObject(&call, graph: Handle, object: Handle, count: u32) {
        call.graph_release(graph, object, references(count)?)
    }
}

fn references(count: u32) -> Result<u32> {
    ensure!(count as i32 > 0, InvalidValue, "{count} is not a valid number of references");
    Ok(count)
}

fn capture_mode(mode: u32) -> Result<CaptureMode> {
    Ok(match mode {
        0 => CaptureMode::Global,
        1 => CaptureMode::ThreadLocal,
        2 => CaptureMode::Relaxed,
        _ => bail!(InvalidValue, "there is no capture mode {mode}"),
    })
}

/// Sets the status, and returns the graph and the stream's last nodes if the capture is active.
fn capture_info(
    call: &mut Call,
    stream: Handle,
    status: Out<u32>,
) -> Result<Option<(Handle, &[Handle])>> {
    let stream = call.enter_stream(stream)?;
    match call.capture_status(stream)? {
        CaptureStatus::None => status.set(0).map(|()| None),
        CaptureStatus::Active(graph, after) => status.set(1).map(|()| Some((graph, after))),
        CaptureStatus::Invalidated => status.set(2).map(|()| None),
    }
}

/// The nodes are a copy, since the caller may pass back the stream's own array.
fn update_capture(call: &mut Call, stream: Handle, nodes: Vec<Handle>, flags: u32) -> Result {
    check_flags(flags, 1)?;
    let stream = call.enter_stream(stream)?;
    call.update_capture(stream, &nodes, flags == 1)
}

fn add(call: &mut Call, graph: Handle, after: &[Handle], action: Action) -> Result<Handle> {
    let owner = call.current()?;
    call.add_node(graph, owner, after, action)
}
