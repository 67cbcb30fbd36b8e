//! Who can reach which memory.

use std::fs::File;
use std::io::Seek;
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;

use ccl_sim_gpu::test;
use cudarc::driver::sys::CUpointer_attribute::*;

use crate::support::*;

/// Zero for an attribute that the pointer lacks.
fn attribute(address: u64, mut attribute: CUpointer_attribute) -> u64 {
    out(|value: *mut u64| unsafe {
        cuPointerGetAttributes(1, &mut attribute, &mut value.cast(), address)
    })
}

fn pool_memory(gpu: &Gpu) -> u64 {
    out(|address| unsafe { cuMemAllocAsync(address, 4096, gpu.raw()) })
}

#[test]
fn pointers_say_what_they_are() {
    test(&[("CCL_SIM_REUSE_ADDRESSES", "1")], || {
        let gpu = Gpu::new(1);
        let (device, pool, pinned) =
            (gpu.upload(&[0u8; 100]), pool_memory(&gpu), Flag::new().address());
        let all = |name| {
            [device + 99, pool, pinned, &raw const gpu as u64]
                .map(|address| attribute(address, name))
        };
        assert_eq!(all(CU_POINTER_ATTRIBUTE_MEMORY_TYPE), [2, 2, 1, 0]);
        assert_eq!(all(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL), [1, 1, 1, 0]);
        assert_eq!(all(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE), [1, 0, 0, 0]);
        assert_eq!(all(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR), [device, pool, pinned, 0]);
        assert_eq!(
            out(|size| unsafe { cuMemGetAddressRange_v2(null_mut(), size, device + 50) }),
            100
        );
        cu!(cuMemGetAddressRange_v2(null_mut(), null_mut(), device + 100), CUDA_ERROR_NOT_FOUND);
        assert_eq!(gpu.download::<u8>(pool, 2), [0xa5; 2]);

        let id = attribute(device, CU_POINTER_ATTRIBUTE_BUFFER_ID);
        cu!(cuMemFree_v2(device + 1), CUDA_ERROR_INVALID_VALUE);
        cu!(cuMemFree_v2(device));
        cu!(cuMemFree_v2(device), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(gpu.upload(&[0u8; 100]), device);
        assert_ne!(attribute(device, CU_POINTER_ATTRIBUTE_BUFFER_ID), id);
    });
}

#[test]
fn fills_have_the_width_of_their_element() {
    test(&[], || {
        let gpu = Gpu::new(0);
        let buffer = gpu.upload(&[0u8; 12]);
        cu!(cuMemsetD32_v2(buffer, 0x0403_0201, 3));
        cu!(cuMemsetD16_v2(buffer + 2, 0x0605, 2));
        cu!(cuMemsetD8_v2(buffer + 7, 9, 2));
        cu!(cuMemsetD16_v2(buffer + 1, 0, 1), CUDA_ERROR_INVALID_VALUE);
        let bytes = out(|bytes: *mut [u8; 12]| unsafe { cuMemcpy(bytes as u64, buffer, 12) });
        assert_eq!(bytes, [1, 2, 5, 6, 5, 6, 3, 9, 9, 2, 3, 4]);
    });
}

#[test]
fn registered_memory_has_a_device_address_of_its_own() {
    reports(&[], &["is in no allocation that the device can reach"], || {
        let (gpu, mut words) = (Gpu::new(0), vec![0u32; 100]);
        let (kernel, host) = (gpu.kernel(SIGNAL), words.as_mut_ptr());
        cu!(cuMemHostRegister_v2(host.cast(), 400, 0));
        cu!(cuMemHostGetDevicePointer_v2(&mut 0, host.cast(), 0), CUDA_ERROR_INVALID_VALUE);
        cu!(
            cuMemHostRegister_v2(host.add(99).cast(), 4, 0),
            CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
        );
        cu!(cuMemHostUnregister(host.cast()));
        cu!(cuMemHostUnregister(host.cast()), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
        cu!(cuMemHostRegister_v2(host.cast(), 400, CU_MEMHOSTREGISTER_DEVICEMAP));
        let device =
            out(|address| unsafe { cuMemHostGetDevicePointer_v2(address, host.add(7).cast(), 0) });
        assert_eq!(gpu.run(&kernel, 1, 1, [device, 0]), CUDA_SUCCESS);
        assert_eq!(words[6..9], [0, 1, 0]);
        assert_eq!(gpu.run(&kernel, 1, 1, [host as u64, 0]), CUDA_ERROR_ILLEGAL_ADDRESS);
    });
}

#[test]
fn peer_access_goes_one_way_and_spares_pools() {
    reports(&[("CCL_SIM_DEVICES", "3")], &["no peer access"], || {
        let [home, guest, stranger] = [0, 1, 2].map(Gpu::new);
        let (buffer, pool) = (home.upload(&[0u32]), pool_memory(&home));
        cu!(cuCtxEnablePeerAccess(stranger.context.cu_ctx(), 0));
        assert_eq!(
            stranger.run(&stranger.kernel(SIGNAL), 1, 1, [buffer, 0]),
            CUDA_ERROR_ILLEGAL_ADDRESS
        );
        let kernel = guest.kernel(SIGNAL);
        cu!(cuCtxEnablePeerAccess(home.context.cu_ctx(), 0));
        cu!(
            cuCtxEnablePeerAccess(home.context.cu_ctx(), 0),
            CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
        );
        assert_eq!(guest.run(&kernel, 1, 1, [buffer, 0]), CUDA_SUCCESS);
        assert_eq!(home.download::<u32>(buffer, 1), [1]);
        assert_eq!(guest.run(&kernel, 1, 1, [pool, 0]), CUDA_ERROR_ILLEGAL_ADDRESS);
    });
}

#[test]
fn a_machine_without_peer_access() {
    test(&[("CCL_SIM_PEER_ACCESS", "0")], || {
        let (home, _guest) = (Gpu::new(0), Gpu::new(1));
        assert_eq!(out(|can| unsafe { cuDeviceCanAccessPeer(can, 1, 0) }), 0);
        cu!(cuCtxEnablePeerAccess(home.context.cu_ctx(), 0), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
        match handed_over() {
            Some(handle) => {
                cu!(cuIpcOpenMemHandle_v2(&mut 0, handle, 1), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)
            }
            None => {
                assert!(second_process(&export(home.upload(&[0u8]))).status().unwrap().success())
            }
        }
    });
}

#[test]
fn ipc_shares_memory_until_the_exporter_frees_it() {
    reports(&[], &["was freed by the process that exported it"], || {
        if let Some(handle) = handed_over() {
            let gpu = Gpu::new(1);
            let (signal, wait) = (gpu.kernel(SIGNAL), gpu.kernel(WAIT));
            let [buffer, again] = [(); 2]
                .map(|()| out(|address| unsafe { cuIpcOpenMemHandle_v2(address, handle, 1) }));
            assert_eq!(buffer, again);
            cu!(cuIpcCloseMemHandle(again));
            assert_eq!(gpu.download::<u32>(buffer, 3), [0, 0, 42]);
            launch(&gpu.stream, &signal, 1, 1, [buffer, 0]);
            launch(&gpu.stream, &wait, 1, 1, [buffer + 4, 0]);
            return cu!(cuStreamSynchronize(gpu.raw()), CUDA_ERROR_ILLEGAL_ADDRESS);
        }
        let gpu = Gpu::new(0);
        let buffer = gpu.upload(&[0u32, 0, 42]);
        let mut own = out(|handle| unsafe { cuIpcGetMemHandle(handle, buffer) });
        cu!(cuIpcOpenMemHandle_v2(&mut 0, own, 1), CUDA_ERROR_INVALID_CONTEXT);
        cu!(cuIpcGetMemHandle(&mut own, pool_memory(&gpu)), CUDA_ERROR_INVALID_VALUE);
        let mut peer = second_process(&export(buffer)).spawn().unwrap();
        while gpu.download::<u32>(buffer, 1) == [0] {
            assert!(peer.try_wait().unwrap().is_none());
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        cu!(cuMemFree_v2(buffer));
        assert!(peer.wait().unwrap().success());
    });
}

#[test]
fn a_dma_buf_is_a_file_positioned_at_its_range() {
    test(&[], || {
        let (gpu, page) = (Gpu::new(0), unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64);
        let buffer = gpu.upload(&vec![0u8; 3 * page as usize]);
        let export = |to: *mut i32, address, size| unsafe {
            cuMemGetHandleForAddressRange(to.cast(), address, size as usize, DMA_BUF, 0)
        };
        for (address, size) in
            [(buffer + 8, page), (buffer, 8), (buffer + page, 3 * page), (pool_memory(&gpu), page)]
        {
            assert_eq!(export(&mut 0, address, size), CUDA_ERROR_INVALID_VALUE);
        }
        let mut file = unsafe { File::from_raw_fd(out(|to| export(to, buffer + page, 2 * page))) };
        assert_eq!(file.stream_position().unwrap(), page);
        file.write_all_at(&[7], page + 1).unwrap();
        assert_eq!(gpu.download::<u8>(buffer + page, 3), [0, 7, 0]);
    });
}
