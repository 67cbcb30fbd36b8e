//! Modules, functions and launches.

use std::ffi::c_char;
use std::sync::Arc;

use super::device::SHARED_BYTES;
use super::{In, Out, api};
use crate::config::config;
use crate::engine::{Call, Handle, Shape, Work};
use crate::error::{Result, bail, ensure, error};
use crate::memory::Owner;

pub type HostFunction = Option<extern "C" fn(usize)>;

const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
const PREFERRED_SHARED_MEMORY_CARVEOUT: u32 = 9;

/// `CUDA_KERNEL_NODE_PARAMS`, as far as its versions agree.
#[repr(C)]
pub struct KernelCall {
    function: Handle,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    arguments: In<In<u8>>,
    extra: In<usize>,
}

/// `CUlaunchConfig`
#[repr(C)]
struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: Handle,
    attributes: usize,
    attribute_count: u32,
}

api! {
    fn cuModuleLoadData(&call, module: Out<Handle>, image: In<c_char>) {
        module.set(call.load_module(image.bytes()?)?)
    }

    fn cuModuleLoadDataEx(&call, module: Out<Handle>, image: In<c_char>, _count: u32, _options: usize, _values: usize) {
        module.set(call.load_module(image.bytes()?)?)
    }

    fn cuModuleLoad(&call, module: Out<Handle>, path: In<c_char>) {
        let path = path.text()?;
        let image = std::fs::read(path).map_err(|cause| error!(FileNotFound, "{path}: {cause}"))?;
        module.set(call.load_module(&image)?)
    }

    fn cuModuleUnload(&call, module: Handle) {
        call.unload_module(module)
    }

    fn cuModuleGetFunction(&call, function: Out<Handle>, module: Handle, name: In<c_char>) {
        function.set(call.get_function(module, name.text()?)?)
    }

    fn cuModuleGetGlobal_v2(&call, address: Out<u64>, size: Out<usize>, module: Handle, name: In<c_char>) {
        let found = call.global(module, name.text()?)?;
        address.set_if_wanted(found.0);
        size.set_if_wanted(found.1);
        Ok(())
    }

    fn cuFuncLoad(&call, function: Handle) {
        call.function(function).map(drop)
    }

    fn cuFuncGetAttribute(&call, value: Out<i32>, attribute: u32, function: Handle) {
        let (program, kernel, dynamic_shared_limit) = call.function(function)?;
        value.set(match attribute {
            0 => kernel.max_threads.min(1024) as i32, // MAX_THREADS_PER_BLOCK
            1 => program.shared_bytes as i32,         // SHARED_SIZE_BYTES
            3 => program.frame_bytes as i32,          // LOCAL_SIZE_BYTES
            4 => 64,                                  // NUM_REGS: as many as a full block can have
            5 => program.architecture as i32,         // PTX_VERSION
            6 => config().architecture as i32,        // BINARY_VERSION
            MAX_DYNAMIC_SHARED_SIZE_BYTES => *dynamic_shared_limit as i32,
            _ => bail!(NotSupported, "function attribute {attribute} is not simulated"),
        })
    }

    fn cuFuncSetAttribute(&call, function: Handle, attribute: u32, value: i32) {
        let (program, _, dynamic_shared_limit) = call.function(function)?;
        match attribute {
            MAX_DYNAMIC_SHARED_SIZE_BYTES if (0..=SHARED_BYTES - program.shared_bytes as i32).contains(&value) => {
                *dynamic_shared_limit = value as usize;
            }
            PREFERRED_SHARED_MEMORY_CARVEOUT if (-1..=100).contains(&value) => {}
            _ => bail!(InvalidValue, "function attribute {attribute} cannot be set to {value}"),
        }
        Ok(())
    }

    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
        &call, blocks: Out<i32>, function: Handle, threads: u32, shared: usize
    ) {
        let (_, kernel, dynamic_shared_limit) = call.function(function)?;
        blocks.set((threads <= kernel.max_threads.min(1024) && shared <= *dynamic_shared_limit).into())
    }

    fn cuOccupancyMaxPotentialBlockSize(
        &call, blocks: Out<i32>, threads: Out<u32>, function: Handle, _shared_for: usize, _shared: usize, limit: u32
    ) {
        threads.set(call.function(function)?.1.max_threads.min(if limit == 0 { 1024 } else { limit.min(1024) }))?;
        blocks.set(config().resident_blocks as i32)
    }

    fn cuLaunchKernel(
        &call, function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: Handle, arguments: In<In<u8>>, extra: In<usize>
    ) {
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        KernelCall { function, grid, block, shared_bytes, arguments, extra }.launch(call, stream)
    }

    fn cuLaunchKernelEx(&call, config: In<LaunchConfig>, function: Handle, arguments: In<In<u8>>, extra: In<usize>) {
        let &LaunchConfig { grid, block, shared_bytes, stream, attribute_count, .. } = config.get()?;
        ensure!(attribute_count == 0, NotSupported, "launch attributes are not simulated");
        KernelCall { function, grid, block, shared_bytes, arguments, extra }.launch(call, stream)
    }

    fn cuLaunchHostFunc(&call, stream: Handle, function: HostFunction, data: usize) {
        let stream = call.enter_stream(stream)?;
        call.submit(stream, host_work(function, data)?)
    }
}

pub fn host_work(function: HostFunction, data: usize) -> Result<Work> {
    let Some(function) = function else { bail!(InvalidValue, "the host function is null") };
    Ok(Work::Host(Arc::new(move || function(data))))
}

impl KernelCall {
    fn launch(&self, call: &mut Call, stream: Handle) -> Result {
        // Hardware goes by the stream's context, but code that forgets its own breaks on the default stream.
        call.current()?;
        let stream = call.enter_stream(stream)?;
        let owner = call.stream_owner(stream)?;
        let work = self.work(call, &owner)?;
        call.submit(stream, work)
    }

    pub fn work(&self, call: &mut Call, owner: &Owner) -> Result<Work> {
        let shape = Shape {
            grid: self.grid,
            block: self.block,
            dynamic_shared_bytes: self.shared_bytes as usize,
        };
        let launch = call.prepare(owner, self.function, shape, |kernel, block| {
            if !self.extra.0.is_null() {
                ensure!(self.arguments.0.is_null(), InvalidValue, "the arguments are given twice");
                return self.copy_packed(block);
            }
            for (&(offset, size), argument) in
                kernel.parameters.iter().zip(self.arguments.array(kernel.parameters.len())?)
            {
                block[offset..offset + size].copy_from_slice(argument.array(size)?);
            }
            Ok(())
        });
        launch.map(Work::Kernel)
    }

    /// `extra` lists keys and values up to a zero: 1 for the buffer of arguments, and 2 for its size.
    fn copy_packed(&self, block: &mut [u8]) -> Result {
        let (mut buffer, mut size) = (In(std::ptr::null()), 0);
        for pair in (0..).map(|index| In(self.extra.0.wrapping_add(2 * index))) {
            match *pair.get()? {
                0 => break,
                1 => buffer = In(pair.array(2)?[1] as *const u8),
                2 => size = *In(pair.array(2)?[1] as *const usize).get()?,
                key => bail!(InvalidValue, "unknown launch option {key}"),
            }
        }
        ensure!(
            size >= block.len(),
            InvalidValue,
            "{size} bytes of arguments, but the kernel takes {}",
            block.len()
        );
        block.copy_from_slice(buffer.array(block.len())?);
        Ok(())
    }
}
