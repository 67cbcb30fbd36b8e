//! Faults that hardware may let pass are caught, and explained.

use std::os::unix::process::ExitStatusExt;
use std::ptr::null_mut;

use crate::support::*;

#[test]
fn a_misaligned_vector_access() {
    reports(
        &[],
        &["kernel k, block 0: PTX line 8: misaligned access: thread 0 reads 16 bytes"],
        || {
            let gpu = Gpu::new(0);
            let (kernel, buffer) = (
                gpu.kernel("ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%a];"),
                gpu.upload(&[0u8; 64]),
            );
            assert_eq!(gpu.run(&kernel, 1, 1, [buffer + 16, 0]), CUDA_SUCCESS);
            assert_eq!(gpu.run(&kernel, 1, 1, [buffer + 8, 0]), CUDA_ERROR_MISALIGNED_ADDRESS);
        },
    );
}

#[test]
fn an_overrun_by_one_byte() {
    reports(
        &[],
        &["thread 33 writes 1 bytes: overrun: 1 bytes at offset 33 of an allocation of 33"],
        || {
            let gpu = Gpu::new(0);
            let kernel = gpu.kernel("cvt.u64.u32 %d0, %t; add.u64 %d0, %d0, %a; st.u8 [%d0], 1;");
            let buffer = gpu.upload(&[0u8; 33]);
            assert_eq!(gpu.run(&kernel, 1, 33, [buffer, 0]), CUDA_SUCCESS);
            cu!(cuMemsetD8Async(buffer, 0, 34, gpu.raw()), CUDA_ERROR_INVALID_VALUE);
            assert_eq!(gpu.run(&kernel, 1, 34, [buffer, 0]), CUDA_ERROR_ILLEGAL_ADDRESS);
        },
    );
}

#[test]
fn an_overrun_of_shared_memory() {
    reports(&[], &["overrun: thread 0 writes 4 bytes at 64 of 64 bytes (Shared)"], || {
        let gpu = Gpu::new(0);
        let kernel = gpu.kernel(".shared .align 4 .b8 s[64]; st.shared.u32 [s+64], 1;");
        assert_eq!(gpu.run(&kernel, 1, 1, [0, 0]), CUDA_ERROR_ILLEGAL_ADDRESS);
    });
}

#[test]
fn a_use_after_free() {
    reports(&[], &["use after free"], || {
        let gpu = Gpu::new(0);
        let (kernel, buffer) = (gpu.kernel(SIGNAL), gpu.upload(&[0u32]));
        cu!(cuMemFree_v2(buffer));
        gpu.upload(&[0u32]);
        assert_eq!(gpu.run(&kernel, 1, 1, [buffer, 0]), CUDA_ERROR_ILLEGAL_ADDRESS);
    });
}

#[test]
fn a_free_on_another_stream_under_a_running_kernel() {
    reports(&[], &["use after free"], || {
        let gpu = Gpu::new(0);
        let (kernel, other) = (gpu.kernel(WAIT), gpu.context.new_stream().unwrap());
        let buffer = out(|address| unsafe { cuMemAllocAsync(address, 4, gpu.raw()) });
        cu!(cuMemsetD32Async(buffer, 0, 1, gpu.raw()));
        gpu.stream.synchronize().unwrap();
        launch(&gpu.stream, &kernel, 1, 1, [buffer, 0]);
        cu!(cuMemFreeAsync(buffer, other.cu_stream()));
        cu!(cuStreamSynchronize(gpu.raw()), CUDA_ERROR_ILLEGAL_ADDRESS);
    });
}

#[test]
fn the_cpu_touching_a_device_pointer() {
    let output = ccl_sim_gpu::test_output(&[], || {
        let gpu = Gpu::new(0);
        unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0) };
        unsafe { (gpu.upload(&[0u8]) as *const u8).read_volatile() };
    });
    let output = output.expect("the read ends the process");
    assert_eq!(output.status.signal(), Some(libc::SIGSEGV));
    assert!(stderr(&output).contains("the CPU touched a device pointer"));
}

/// Each thread writes its own word, and reads that of the thread `%b` away.
fn exchange(between: &str) -> String {
    format!(
        ".shared .align 4 .b8 s[256]; mov.u32 %r0, s; mad.lo.u32 %r1, %t, 4, %r0; st.shared.u32 [%r1], %t; {between}
        cvt.u32.u64 %r2, %b; xor.b32 %r2, %r2, %t; mad.lo.u32 %r2, %r2, 4, %r0; ld.shared.u32 %r3, [%r2];"
    )
}

#[test]
fn a_missing_barrier() {
    reports(&[], &["missing barrier: thread", "of shared memory, which thread"], || {
        let gpu = Gpu::new(0);
        assert_eq!(gpu.run(&gpu.kernel(&exchange("bar.sync 0;")), 1, 64, [0, 32]), CUDA_SUCCESS);
        assert_eq!(
            gpu.run(&gpu.kernel(&exchange("bar.warp.sync -1;")), 1, 64, [0, 32]),
            CUDA_ERROR_LAUNCH_FAILED
        );
    });
}

#[test]
fn a_missing_barrier_within_a_warp() {
    reports(
        &[],
        &["missing barrier: thread 0 reads byte 4 of shared memory, which thread 1 wrote"],
        || {
            let gpu = Gpu::new(0);
            assert_eq!(
                gpu.run(&gpu.kernel(&exchange("bar.warp.sync -1;")), 1, 32, [0, 1]),
                CUDA_SUCCESS
            );
            assert_eq!(
                gpu.run(&gpu.kernel(&exchange("")), 1, 32, [0, 1]),
                CUDA_ERROR_LAUNCH_FAILED
            );
        },
    );
}

#[test]
fn a_barrier_that_some_threads_never_reach() {
    reports(&[], &["deadlock at a barrier"], || {
        let gpu = Gpu::new(0);
        let kernel = gpu.kernel("setp.lt.u32 %p0, %t, 32; @%p0 bar.sync 0; @!%p0 bar.sync 1;");
        assert_eq!(gpu.run(&kernel, 1, 64, [0, 0]), CUDA_ERROR_LAUNCH_FAILED);
    });
}

#[test]
fn a_missing_context() {
    reports(&[], &["cuMemAlloc_v2: no context is current in this thread"], || {
        let _gpu = Gpu::new(0);
        std::thread::spawn(|| cu!(cuMemAlloc_v2(&mut 0, 4), CUDA_ERROR_INVALID_CONTEXT))
            .join()
            .unwrap();
    });
}

#[test]
fn a_host_function_that_calls_the_driver() {
    extern "C" fn call_driver(result: *mut std::ffi::c_void) {
        unsafe { *result.cast() = cuStreamQuery(null_mut()) };
    }
    reports(&[], &["a host function or destructor may not call the driver"], || {
        let (gpu, mut result) = (Gpu::new(0), CUDA_SUCCESS);
        cu!(cuLaunchHostFunc(gpu.raw(), Some(call_driver), (&raw mut result).cast()));
        gpu.stream.synchronize().unwrap();
        assert_eq!(result, CUDA_ERROR_NOT_PERMITTED);
    });
}

#[test]
fn a_fault_sticks_to_its_context_until_that_is_reset() {
    reports(&[], &["the kernel executed `trap`"], || {
        let (other, gpu) = (Gpu::new(1), Gpu::new(0));
        assert_eq!(gpu.run(&gpu.kernel("trap;"), 1, 1, [0, 0]), CUDA_ERROR_LAUNCH_FAILED);
        cu!(cuMemAlloc_v2(&mut 0, 4), CUDA_ERROR_LAUNCH_FAILED);
        cu!(cuStreamQuery(gpu.raw()), CUDA_ERROR_LAUNCH_FAILED);
        assert_eq!(other.download::<u8>(other.upload(&[7u8]), 1), [7]);
        drop(gpu);
        let gpu = Gpu::new(0);
        assert_eq!(gpu.download::<u8>(gpu.upload(&[8u8]), 1), [8]);
    });
}

#[test]
fn ptx_that_is_not_understood_fails_to_load() {
    let messages = [
        "PTX line 8: unknown opcode `frob`",
        "unknown modifier `.odd` in `add.odd.u32`",
        "unknown name `%r8`",
    ];
    reports(&[], &messages, || {
        let _gpu = Gpu::new(0);
        let load = |text: &str| unsafe {
            cuModuleLoadData(&mut null_mut(), format!("{text}\0").as_ptr().cast())
        };
        for body in [
            "frob.u32 %r0, %r1;",
            "add.odd.u32 %r0, %r1, %r2;",
            "add.u32 %r8, %r1, %r2;",
            "add.u32 %r0, %r1;",
            "add.u32 %r0, %r1, %r2, %r3;",
            "add.u32 1, %r1, %r2;",
            "ld.acquire.u32 %r0, [%a];",
            "ld.v2.u32 {%r0}, [%a];",
            "prmt.b32.f4e %r0, %r1, %r2, %r3;",
            "bra nowhere;",
            ".surprise 1;",
        ] {
            assert_eq!(load(&module("", body)), CUDA_ERROR_INVALID_PTX, "{body}");
        }
        assert_eq!(
            load(&module(".extern .func missing();", "call missing;")),
            CUDA_ERROR_INVALID_PTX
        );
        let whole = module("", WAIT);
        for length in whole.find("k(").unwrap()..whole.len() {
            assert_eq!(load(&whole[..length]), CUDA_ERROR_INVALID_PTX);
        }
    });
}
