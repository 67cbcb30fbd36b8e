//! Deadlocks are reported and broken; long waits are not.

use std::thread;
use std::time::Duration;

use crate::support::*;

const IMPATIENT: (&str, &str) = ("CCL_SIM_DEADLOCK_SECONDS", "0.05");
const LONG: Duration = Duration::from_millis(500);

#[test]
fn loading_a_kernel_stalls_the_call_that_a_running_kernel_awaits() {
    let messages = [
        "GPU: deadlock: on device 0, block 0 of kernel k waits",
        "loading a kernel",
        "the context lock",
    ];
    reports(&[IMPATIENT], &messages, || {
        let gpu = Gpu::new(0);
        let (kernel, flag, side) =
            (gpu.kernel(WAIT), gpu.upload(&[0u32]), gpu.context.new_stream().unwrap());
        launch(&gpu.stream, &kernel, 1, 1, [flag, 0]);
        let progress = thread::spawn(move || {
            thread::sleep(LONG);
            unsafe { cuMemsetD32Async(flag, 1, 1, side.cu_stream()) }
        });
        let text = module("", "") + "\0";
        cu!(
            cuModuleLoadData(&mut std::ptr::null_mut(), text.as_ptr().cast()),
            CUDA_ERROR_LAUNCH_TIMEOUT
        );
        assert_eq!(progress.join().unwrap(), CUDA_ERROR_LAUNCH_TIMEOUT);
    });
}

#[test]
fn freeing_memory_waits_for_a_kernel_that_waits_for_the_caller() {
    reports(
        &[IMPATIENT],
        &["GPU: deadlock:", "freeing device memory waits for all work in the context"],
        || {
            let gpu = Gpu::new(0);
            let (kernel, flag, unrelated) = (gpu.kernel(WAIT), Flag::new(), gpu.upload(&[0u8]));
            launch(&gpu.stream, &kernel, 1, 1, [flag.address(), 0]);
            cu!(cuMemFree_v2(unrelated), CUDA_ERROR_LAUNCH_TIMEOUT);
        },
    );
}

/// A kernel and its successor wait for a kernel on a second stream.
fn side_stream() -> CUresult {
    let gpu = Gpu::new(0);
    let (wait, signal, flag) = (gpu.kernel(WAIT), gpu.kernel(SIGNAL), gpu.upload(&[0u32]));
    let side = gpu.context.new_stream().unwrap();
    launch(&gpu.stream, &wait, 1, 1, [flag, 0]);
    launch(&gpu.stream, &wait, 1, 1, [flag, 0]);
    launch(&side, &signal, 1, 1, [flag, 0]);
    unsafe { cuStreamSynchronize(gpu.raw()) }
}

#[test]
fn streams_that_share_a_hardware_queue() {
    let variables = [IMPATIENT, ("CUDA_DEVICE_MAX_CONNECTIONS", "1")];
    reports(&variables, &["GPU: deadlock:", "behind another stream's in a hardware queue"], || {
        assert_eq!(side_stream(), CUDA_ERROR_LAUNCH_TIMEOUT);
    });
}

#[test]
fn streams_with_queues_of_their_own_overlap() {
    ccl_sim_gpu::test(&[], || assert_eq!(side_stream(), CUDA_SUCCESS));
}

#[test]
fn an_order_made_by_waiting_for_a_value() {
    let variables = [IMPATIENT, ("CUDA_DEVICE_MAX_CONNECTIONS", "1")];
    reports(
        &variables,
        &["GPU: deadlock:", "a stream waits for a value", "in a hardware queue"],
        || {
            let gpu = Gpu::new(0);
            let (flag, side) = (gpu.upload(&[0u32]), gpu.context.new_stream().unwrap());
            cu!(cuStreamWriteValue32_v2(side.cu_stream(), flag, 1, 0));
            cu!(cuStreamWaitValue32_v2(gpu.raw(), flag, 1, 0));
            gpu.stream.synchronize().unwrap();
            cu!(cuStreamWaitValue32_v2(gpu.raw(), flag, 2, 0));
            cu!(cuStreamWriteValue32_v2(side.cu_stream(), flag, 2, 0));
            cu!(cuStreamSynchronize(gpu.raw()), CUDA_ERROR_LAUNCH_TIMEOUT);
        },
    );
}

#[test]
fn more_blocks_meet_than_can_be_resident() {
    let variables = [IMPATIENT, ("CCL_SIM_RESIDENT_BLOCKS", "4")];
    reports(
        &variables,
        &["GPU: deadlock:", "1 more blocks cannot start, since only 4 can be resident"],
        || {
            let gpu = Gpu::new(0);
            let meet = gpu.kernel(
            "red.add.u32 [%a], 1;
            again: ld.volatile.u32 %r0, [%a]; mov.u32 %r1, %nctaid.x; setp.lt.u32 %p0, %r0, %r1; @%p0 bra again;",
        );
            assert_eq!(gpu.run(&meet, 4, 1, [gpu.upload(&[0u32]), 0]), CUDA_SUCCESS);
            assert_eq!(gpu.run(&meet, 5, 1, [gpu.upload(&[0u32]), 0]), CUDA_ERROR_LAUNCH_TIMEOUT);
        },
    );
}

#[test]
fn a_long_wait_for_another_process_is_no_deadlock() {
    let output = ccl_sim_gpu::test_output(&[IMPATIENT], || {
        let gpu = Gpu::new(0);
        if let Some(handle) = handed_over() {
            let flag = out(|address| unsafe { cuIpcOpenMemHandle_v2(address, handle, 1) });
            assert_eq!(gpu.run(&gpu.kernel(SIGNAL), 1, 1, [flag + 4, 0]), CUDA_SUCCESS);
            thread::sleep(LONG);
            return assert_eq!(gpu.run(&gpu.kernel(SIGNAL), 1, 1, [flag, 0]), CUDA_SUCCESS);
        }
        let flag = gpu.upload(&[0u32; 2]);
        let mut peer = second_process(&export(flag)).spawn().unwrap();
        while gpu.download::<u32>(flag + 4, 1) == [0] {
            assert!(peer.try_wait().unwrap().is_none_or(|status| status.success()));
            thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(gpu.run(&gpu.kernel(WAIT), 1, 64, [flag, 0]), CUDA_SUCCESS);
        assert!(peer.wait().unwrap().success());
    });
    output.inspect(|output| {
        assert!(output.status.success() && output.stderr.is_empty(), "{}", stderr(output))
    });
}

#[test]
fn a_long_wait_for_a_thread_that_is_awake_is_no_deadlock() {
    ccl_sim_gpu::test(&[IMPATIENT], || {
        let gpu = Gpu::new(0);
        let (kernel, flag) = (gpu.kernel(WAIT), Flag::new());
        launch(&gpu.stream, &kernel, 1, 1, [flag.address(), 0]);
        thread::spawn(move || {
            thread::sleep(LONG);
            flag.set();
        });
        gpu.context.synchronize().unwrap();
    });
}

#[test]
fn a_hazard_that_may_resolve_itself_gets_a_warning() {
    reports(
        &[IMPATIENT],
        &["possible deadlock, still waiting", "freeing device memory waits"],
        || {
            let gpu = Gpu::new(0);
            let (kernel, flag, unrelated) = (gpu.kernel(WAIT), Flag::new(), gpu.upload(&[0u8]));
            launch(&gpu.stream, &kernel, 1, 1, [flag.address(), 0]);
            thread::spawn(move || {
                thread::sleep(4 * LONG);
                flag.set();
            });
            cu!(cuMemFree_v2(unrelated));
        },
    );
}

#[test]
fn a_kernel_that_watches_the_clock_is_no_deadlock() {
    ccl_sim_gpu::test(&[IMPATIENT], || {
        let gpu = Gpu::new(0);
        let kernel = gpu.kernel(
            "mov.u64 %d0, %globaltimer; add.u64 %d0, %d0, %a;
            again: nanosleep.u32 100; mov.u64 %d1, %globaltimer; setp.lt.u64 %p0, %d1, %d0; @%p0 bra again;",
        );
        assert_eq!(gpu.run(&kernel, 1, 1, [LONG.as_nanos() as u64, 0]), CUDA_SUCCESS);
    });
}
