//! Devices, contexts, streams and events behave as cuda.h says.

use std::ptr::null_mut;

use ccl_sim_gpu::test;
use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::nvrtc::Ptx;

use crate::support::*;

#[test]
fn the_machine_is_as_the_variables_say() {
    let variables = [
        ("CCL_SIM_DEVICES", "4"),
        ("CUDA_VISIBLE_DEVICES", "3, 1,7,0"),
        ("CCL_SIM_DRIVER_VERSION", "12040"),
        ("CCL_SIM_MEMORY_MIB", "8"),
        ("CCL_SIM_COMPUTE_CAPABILITY", "8.6"),
        ("CCL_SIM_RESIDENT_BLOCKS", "5"),
        ("CCL_SIM_DMA_BUF", "0"),
    ];
    test(&variables, || {
        cu!(cuDeviceGetCount(&mut 0), CUDA_ERROR_NOT_INITIALIZED);
        assert_eq!(out(|version| unsafe { cuDriverGetVersion(version) }), 12040);
        let (other, Gpu { context, .. }) = (Gpu::new(1), Gpu::new(0));
        assert_eq!(CudaContext::new(2).unwrap_err().0, CUDA_ERROR_INVALID_DEVICE);
        assert_eq!(context.compute_capability().unwrap(), (8, 6));
        assert_eq!(context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT).unwrap(), 5);
        assert_eq!(context.attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED).unwrap(), 0);
        assert_ne!(context.uuid().unwrap().bytes, other.context.uuid().unwrap().bytes);
        let bus: [u8; 13] =
            out(|text: *mut [u8; 13]| unsafe { cuDeviceGetPCIBusId(text.cast(), 13, 0) });
        assert_eq!(&bus, b"0000:20:00.0\0");

        context.bind_to_thread().unwrap();
        let first = out(|address| unsafe { cuMemAlloc_v2(address, 5 << 20) });
        cu!(cuMemAlloc_v2(&mut 0, 5 << 20), CUDA_ERROR_OUT_OF_MEMORY);
        cu!(cuMemAllocAsync(&mut 0, usize::MAX, null_mut()), CUDA_ERROR_OUT_OF_MEMORY);
        cu!(
            cuMemGetHandleForAddressRange((&mut 0i32 as *mut i32).cast(), first, 4096, DMA_BUF, 0),
            CUDA_ERROR_NOT_SUPPORTED
        );
        cu!(cuMemFree_v2(first));
        cu!(cuMemAlloc_v2(&mut 0, 5 << 20));

        let load = |from, to| {
            context
                .load_module(Ptx::from_src(module("", "").replace(from, to)))
                .map(drop)
                .map_err(|e| e.0)
        };
        assert_eq!(load("8.0", "8.4"), Ok(()));
        assert_eq!(load("8.0", "8.5"), Err(CUDA_ERROR_UNSUPPORTED_PTX_VERSION));
        assert_eq!(load("sm_80", "sm_90"), Err(CUDA_ERROR_NO_BINARY_FOR_GPU));
    });
}

#[test]
fn a_machine_with_no_device() {
    test(&[("CCL_SIM_DEVICES", "0")], || {
        let error = CudaContext::new(0).unwrap_err();
        assert_eq!(error.error_name().unwrap(), c"CUDA_ERROR_NO_DEVICE");
        assert_eq!(error.error_string().unwrap(), c"no CUDA-capable device is detected");
    });
}

#[test]
fn a_bad_setting_is_named() {
    reports(
        &[("CCL_SIM_DEVICES", "two")],
        &["CCL_SIM_DEVICES is \"two\", but must be a number from 0 to 64"],
        || {
            cu!(cuInit(0), CUDA_ERROR_INVALID_VALUE);
        },
    );
}

#[test]
fn contexts_stack_and_own_their_objects() {
    test(&[], || {
        let gpu = Gpu::new(0);
        let current = || out(|context| unsafe { cuCtxGetCurrent(context) });
        let created = out(|context| unsafe { cuCtxCreate_v4(context, null_mut(), 0, 1) });
        assert_eq!((current(), out(|device| unsafe { cuCtxGetDevice(device) })), (created, 1));
        let (buffer, event) =
            (out(|to| unsafe { cuMemAlloc_v2(to, 4) }), out(|to| unsafe { cuEventCreate(to, 0) }));
        cu!(cuEventRecord(event, gpu.raw()), CUDA_ERROR_INVALID_HANDLE);
        cu!(cuCtxPushCurrent_v2(gpu.context.cu_ctx()));
        assert_eq!(out(|context| unsafe { cuCtxPopCurrent_v2(context) }), gpu.context.cu_ctx());
        cu!(cuCtxDestroy_v2(created));
        assert_eq!(current(), gpu.context.cu_ctx());
        cu!(cuMemFree_v2(buffer), CUDA_ERROR_INVALID_VALUE);
        cu!(cuEventQuery(event), CUDA_ERROR_INVALID_HANDLE);
        cu!(cuDevicePrimaryCtxRelease_v2(1), CUDA_ERROR_INVALID_CONTEXT);
    });
}

#[test]
fn slices_pass_through_cudarc() {
    test(&[], || {
        let Gpu { stream, context } = Gpu::new(0);
        let values: Vec<u32> = (0..1000).collect();
        let first = stream.clone_htod(&values).unwrap();
        let mut second = stream.alloc_zeros::<u32>(1001).unwrap();
        let other = context.new_stream().unwrap();
        other.memcpy_dtod(&first, &mut second.slice_mut(1..)).unwrap();
        assert_eq!(stream.clone_dtoh(&second).unwrap(), [&[0], &values[..]].concat());
        assert_eq!(stream.alloc_zeros::<u8>(0).unwrap().len(), 0);
        context.check_err().unwrap();
    });
}

#[test]
fn the_legacy_stream_takes_turns_with_blocking_streams_only() {
    test(&[], || {
        let gpu = Gpu::new(0);
        let (wait, gate, marks) = (gpu.kernel(WAIT), Flag::new(), [(); 3].map(|()| Flag::new()));
        let streams =
            [gpu.raw(), out(|stream| unsafe { cuStreamCreate(stream, 0) }), 2 as CUstream];
        launch(&gpu.context.default_stream(), &wait, 1, 1, [gate.address(), 0]);
        for (stream, mark) in streams.into_iter().zip(marks) {
            cu!(cuMemsetD32Async(mark.address(), 1, 1, stream));
        }
        gpu.stream.synchronize().unwrap();
        assert_eq!(marks.map(Flag::get), [1, 0, 0]);
        cu!(cuStreamQuery(streams[1]), CUDA_ERROR_NOT_READY);
        gate.set();
        cu!(cuStreamSynchronize(null_mut()));
        assert_eq!(marks.map(Flag::get), [1, 1, 1]);
    });
}

#[test]
fn events_order_streams_and_keep_time() {
    test(&[], || {
        let gpu = Gpu::new(0);
        let (wait, gate, mark, other) =
            (gpu.kernel(WAIT), Flag::new(), Flag::new(), gpu.context.new_stream().unwrap());
        let [start, end, untimed] =
            [0, 0, 2].map(|flags| out(|event| unsafe { cuEventCreate(event, flags) }));
        cu!(cuEventQuery(end));
        cu!(cuEventElapsedTime_v2(&mut 0.0, start, end), CUDA_ERROR_INVALID_HANDLE);
        cu!(cuEventRecord(start, gpu.raw()));
        launch(&gpu.stream, &wait, 1, 1, [gate.address(), 0]);
        [end, untimed].into_iter().for_each(|event| cu!(cuEventRecord(event, gpu.raw())));
        cu!(cuStreamWaitEvent(other.cu_stream(), end, 0));
        cu!(cuMemsetD32Async(mark.address(), 1, 1, other.cu_stream()));
        std::thread::sleep(std::time::Duration::from_millis(20));
        cu!(cuEventQuery(end), CUDA_ERROR_NOT_READY);
        cu!(cuEventElapsedTime_v2(&mut 0.0, start, end), CUDA_ERROR_NOT_READY);
        assert_eq!(mark.get(), 0);
        gate.set();
        mark.wait();
        assert!(out(|time| unsafe { cuEventElapsedTime_v2(time, start, end) }) >= 20.0);
        cu!(cuEventElapsedTime_v2(&mut 0.0, start, untimed), CUDA_ERROR_INVALID_HANDLE);
    });
}

#[test]
fn a_launch_is_checked_against_its_kernel() {
    test(&[], || {
        let gpu = Gpu::new(0);
        let text = module("", "st.u64 [%a], %b;")
            .replace("second) {", "second) .maxntid 128, 1, 1 {")
            + "\0";
        let module = out(|module| unsafe { cuModuleLoadData(module, text.as_ptr().cast()) });
        cu!(cuModuleGetFunction(&mut null_mut(), module, c"other".as_ptr()), CUDA_ERROR_NOT_FOUND);
        let kernel = out(|kernel| unsafe { cuModuleGetFunction(kernel, module, c"k".as_ptr()) });
        let blocks = |threads| {
            out(|to| unsafe { cuOccupancyMaxActiveBlocksPerMultiprocessor(to, kernel, threads, 0) })
        };
        assert_eq!((blocks(128), blocks(129)), (1, 0));

        let result = gpu.upload(&[0u64]);
        let (packed, size) = ([result, 77], 16usize);
        let mut extra = [1, packed.as_ptr() as usize, 2, &raw const size as usize, 0];
        let extra = extra.as_mut_ptr().cast();
        let launch = |blocks, threads, shared| unsafe {
            cuLaunchKernel(
                kernel,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                shared,
                gpu.raw(),
                null_mut(),
                extra,
            )
        };
        assert_eq!(
            [launch(0, 1, 0), launch(1, 129, 0), launch(1, 1, 49 << 10)],
            [CUDA_ERROR_INVALID_VALUE; 3]
        );
        assert_eq!(launch(1, 128, 48 << 10), CUDA_SUCCESS);
        assert_eq!(gpu.download::<u64>(result, 1), [77]);
        cu!(cuModuleUnload(module));
        assert_eq!(launch(1, 1, 0), CUDA_ERROR_INVALID_HANDLE);
    });
}
