//! Initialisation, errors and the properties of devices.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::{Out, api, check_flags};
use crate::config::{self, config};
use crate::engine;
use crate::error::{Code, Result, bail};

/// The most shared memory that a block can ask for.
pub const SHARED_BYTES: i32 = 163 << 10;

api! {
    fn cuInit(flags: u32) {
        check_flags(flags, 0)?;
        engine::initialise()
    }

    fn cuDriverGetVersion(version: Out<i32>) {
        version.set(config::checked()?.driver_version)
    }

    // NVRTC calls this in any driver that it finds, to reach a cache, and manages without.
    fn cuGetExportTable(table: Out<usize>, _id: usize) {
        table.set(0)?;
        Err(Code::NotSupported.into())
    }

    fn cuGetErrorName(error: u32, name: Out<*const u8>) {
        explain(error, name, |name, _| name)
    }

    fn cuGetErrorString(error: u32, text: Out<*const u8>) {
        explain(error, text, |_, text| text)
    }

    fn cuDeviceGetCount(&_call, count: Out<i32>) {
        count.set(config().devices.len() as i32)
    }

    fn cuDeviceGet(&call, device: Out<i32>, ordinal: i32) {
        device.set(call.check_device(ordinal)? as i32)
    }

    fn cuDeviceGetName(&call, name: Out<u8>, capacity: i32, device: i32) {
        call.check_device(device)?;
        name.set_text(capacity, &format!("ccl simulated GPU (sm_{})", config().architecture))
    }

    fn cuDeviceGetUuid | cuDeviceGetUuid_v2(&call, uuid: Out<[u8; 16]>, device: i32) {
        // The same in every process of a machine, and different between machines.
        let mut machine = DefaultHasher::new();
        std::fs::read("/proc/sys/kernel/random/boot_id").ok().hash(&mut machine);
        let number = config().devices[call.check_device(device)?];
        uuid.set((u128::from(machine.finish()) << 64 | number as u128).to_be_bytes())
    }

    fn cuDeviceGetPCIBusId(&call, text: Out<u8>, capacity: i32, device: i32) {
        text.set_text(capacity, &format!("0000:{:02X}:00.0", bus(call.check_device(device)?)))
    }

    fn cuDeviceTotalMem_v2(&call, bytes: Out<u64>, device: i32) {
        call.check_device(device)?;
        bytes.set(config().memory_bytes)
    }

    fn cuDeviceGetAttribute(&call, value: Out<i32>, attribute: u32, device: i32) {
        value.set(attribute_of(call.check_device(device)?, attribute)?)
    }

    fn cuDeviceCanAccessPeer(&call, can: Out<i32>, device: i32, peer: i32) {
        can.set((call.check_device(device)? != call.check_device(peer)? && config().peer_access).into())
    }
}

fn explain(
    error: u32,
    result: Out<*const u8>,
    pick: fn(&'static str, &'static str) -> &'static str,
) -> Result {
    let known = Code::ALL.iter().find(|entry| entry.0 == error);
    result.set(known.map_or(std::ptr::null(), |entry| pick(entry.1, entry.2).as_ptr()))?;
    known.map(drop).ok_or(Code::InvalidValue.into())
}

fn bus(device: usize) -> i32 {
    0x1a + 2 * config().devices[device] as i32
}

fn attribute_of(device: usize, attribute: u32) -> Result<i32> {
    let config = config();
    Ok(match attribute {
        1..=3 => 1024,                         // MAX_THREADS_PER_BLOCK, MAX_BLOCK_DIM_X and _Y
        4 => 64,                               // MAX_BLOCK_DIM_Z
        5 => i32::MAX,                         // MAX_GRID_DIM_X
        6 | 7 => 65535,                        // MAX_GRID_DIM_Y and _Z
        8 => 48 << 10,                         // MAX_SHARED_MEMORY_PER_BLOCK
        9 | 12 | 82 => 65536,                  // TOTAL_CONSTANT_MEMORY, MAX_REGISTERS_PER_*
        10 => 32,                              // WARP_SIZE
        13 | 36 => 1_000_000,                  // CLOCK_RATE, MEMORY_CLOCK_RATE
        16 => config.resident_blocks as i32,   // MULTIPROCESSOR_COUNT: each holds one block
        33 => bus(device),                     // PCI_BUS_ID
        37 => 64,                              // GLOBAL_MEMORY_BUS_WIDTH
        38 => 1 << 20,                         // L2_CACHE_SIZE
        39 => 1024,                            // MAX_THREADS_PER_MULTIPROCESSOR
        75 => config.architecture as i32 / 10, // COMPUTE_CAPABILITY_MAJOR
        76 => config.architecture as i32 % 10, // COMPUTE_CAPABILITY_MINOR
        81 | 97 => SHARED_BYTES, // MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, _PER_BLOCK_OPTIN
        106 => 1,                // MAX_BLOCKS_PER_MULTIPROCESSOR
        118 if config.architecture >= 90 => 100, // GPU_DIRECT_RDMA_WRITES_ORDERING: OWNER
        124 => config.dma_buf.into(), // DMA_BUF_SUPPORTED
        131 | 134 => -1,         // NUMA_ID, HOST_NUMA_ID
        15 | 19 | 31 | 40 | 41 => 1, // overlap, mapped host memory, unified addressing
        78 | 99 | 115 | 116 | 122 | 123 => 1, // priorities, registration, pools, GPUDirect, stream values
        _ if (1..=147).contains(&attribute) => 0, // every other feature is absent
        _ => bail!(InvalidValue, "there is no device attribute {attribute}"),
    })
}
