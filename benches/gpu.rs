//! The GPU path against its two targets. It prints a line per row of `gpu-check`'s table.
//!
//! `cargo bench --bench gpu -- [BYTES]`, where BYTES, by default 1G, is the size of the largest buffers.

use std::error::Error;
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::time::Instant;
use std::{env, thread};

use ccl::cuda::cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use ccl::raw::{Call, Operation, Stream};
use ccl::{Collective, Communicator, DataType, Op, Options};
use libloading::Library;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Takes a rank, its buffer, a count of floats and its stream.
type AllReduce<'a> = dyn Fn(usize, *mut c_void, usize, &CudaStream) -> Result<()> + Sync + 'a;

const LEAST_SHARE_OF_COPY: f64 = 0.9;
const ROUNDS: usize = 5;

fn main() -> Result<()> {
    let size = env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let largest = ccl::parse::size(size.as_deref().unwrap_or("1G"))?;
    match ccl::cuda::open(0) {
        Ok(gpu) => println!("GPU\t{}\t-", gpu.name()?),
        Err(error) => {
            println!("GPU\t{error}\tskipped");
            return Ok(());
        }
    }
    reduction(largest)?;
    two_ranks(&[8, largest >> 10, largest >> 2])
}

/// Seconds per call: the best of some rounds, after one to warm up.
fn time(stream: &CudaStream, bytes: usize, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let (calls, mut best) =
        (if bytes < 4 << 20 && !cfg!(debug_assertions) { 200 } else { 4 }, f64::INFINITY);
    for round in 0..=ROUNDS {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        stream.synchronize()?;
        best = if round == 0 {
            best
        } else {
            best.min(start.elapsed().as_secs_f64() / f64::from(calls))
        };
    }
    Ok(best)
}

fn address(buffer: &CudaSlice<u8>) -> *mut c_void {
    buffer.device_ptr(buffer.stream()).0 as _
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "pass" } else { "MISSED" }
}

/// Bytes read and written per second, by a sum of two buffers and by a copy.
fn reduction(bytes: usize) -> Result<()> {
    let (comm, stream) =
        (Options::from_env()?.join_threads(1)?.remove(0), ccl::cuda::open(0)?.new_stream()?);
    comm.attach(stream.context())?;
    let (one, other, mut sum) =
        (stream.alloc_zeros(bytes)?, stream.alloc_zeros(bytes)?, stream.alloc_zeros(bytes)?);
    let copy =
        2.0 * bytes as f64 / time(&stream, bytes, || Ok(stream.memcpy_dtod(&one, &mut sum)?))?;
    let (inputs, output) = ([&one, &other].map(|input| address(input).cast_const()), address(&sum));
    for data_type in [DataType::F32, DataType::Bf16] {
        let (shape, raw) =
            ((bytes / data_type.size(), data_type), Stream::new(stream.cu_stream().cast()));
        let seconds = time(&stream, bytes, || {
            // SAFETY: all three buffers hold `bytes` bytes, and `time` waits for the stream.
            Ok(unsafe { comm.combine_raw(&inputs, output, shape, Op::Sum, raw) }?)
        })?;
        let speed = 3.0 * bytes as f64 / seconds;
        let figures = format!("{:.1} GB/s, {:.0}% of a copy", speed / 1e9, 100.0 * speed / copy);
        println!(
            "{data_type} sum, whole GPU\t{figures}\t{}",
            verdict(speed >= LEAST_SHARE_OF_COPY * copy)
        );
    }
    Ok(comm.synchronize()?)
}

/// An all_reduce between two threads, on two GPUs if there are two.
fn two_ranks(sizes: &[usize]) -> Result<()> {
    let gpus = [0, 1 % ccl::cuda::device_count()?];
    let streams =
        [ccl::cuda::open(gpus[0])?.new_stream()?, ccl::cuda::open(gpus[1])?.new_stream()?];
    let largest = sizes.iter().copied().fold(8, usize::max);
    let buffers = [streams[0].alloc_zeros(largest)?, streams[1].alloc_zeros(largest)?];
    let comms: Vec<Communicator> = Options::from_env()?.join_threads(2)?;
    on_both(|rank| Ok(comms[rank].attach(streams[rank].context())?))?;
    let measure = |all_reduce: &AllReduce<'_>| {
        on_both(|rank| {
            let (stream, data) = (&streams[rank], address(&buffers[rank]));
            stream.context().bind_to_thread()?;
            sizes
                .iter()
                .map(|&bytes| time(stream, bytes, || all_reduce(rank, data, bytes / 4, stream)))
                .collect::<Result<Vec<_>>>()
        })
    };
    let ours = measure(&|rank, data, count, stream| {
        let operation = Operation::collective(
            Call::new(Collective::AllReduce, count, DataType::F32),
            data,
            data,
        );
        // SAFETY: the buffer holds the largest size, and `time` waits for the stream.
        Ok(unsafe {
            comms[rank].call_raw(operation, Some(Stream::new(stream.cu_stream().cast())))
        }?)
    })?;
    comms.iter().try_for_each(Communicator::synchronize)?;
    let theirs = Nccl::join(gpus).and_then(|nccl| {
        measure(&|rank, data, count, stream| nccl.all_reduce(rank, data, count, stream))
    });
    for (index, bytes) in sizes.iter().enumerate() {
        print!("all_reduce of {bytes} B, 2 ranks\t{:.1} us; ", ours[index] * 1e6);
        match &theirs {
            Ok(theirs) => println!(
                "NCCL {:.1} us\t{}",
                theirs[index] * 1e6,
                verdict(ours[index] <= theirs[index])
            ),
            Err(why) => println!("{why}\tskipped"),
        }
    }
    Ok(())
}

/// Rank 0's result.
fn on_both<T: Send>(work: impl Fn(usize) -> Result<T> + Sync) -> Result<T> {
    thread::scope(|scope| {
        let (other, own) = (scope.spawn(|| work(1)), work(0));
        other.join().expect("a rank does not panic").and(own)
    })
}

/// Two communicators of the machine's NCCL. They last until the process ends.
struct Nccl {
    library: &'static Library,
    comms: [usize; 2],
}

impl Nccl {
    fn join(gpus: [usize; 2]) -> Result<Self> {
        type InitAll = unsafe extern "C" fn(*mut usize, c_int, *const c_int) -> c_int;
        let mut comms = [0; 2];
        // SAFETY: the type is that of nccl.h, and both arrays have two entries.
        unsafe {
            let library =
                Box::leak(Box::new(Library::new("libnccl.so.2").map_err(|_| "no libnccl.so.2")?));
            match library.get::<InitAll>("ncclCommInitAll")?(
                comms.as_mut_ptr(),
                2,
                gpus.map(|gpu| gpu as c_int).as_ptr(),
            ) {
                0 => Ok(Self { library, comms }),
                status => Err(format!("NCCL refuses these GPUs, with status {status}").into()),
            }
        }
    }

    fn all_reduce(
        &self,
        rank: usize,
        data: *mut c_void,
        count: usize,
        stream: &CudaStream,
    ) -> Result<()> {
        type Function = unsafe extern "C" fn(
            *const c_void,
            *mut c_void,
            usize,
            c_int,
            c_int,
            usize,
            *mut c_void,
        ) -> c_int;
        static FUNCTION: OnceLock<Option<Function>> = OnceLock::new();
        // SAFETY: the type is that of nccl.h, whose types and operators have our values.
        let status = unsafe {
            let function =
                FUNCTION.get_or_init(|| self.library.get("ncclAllReduce").ok().as_deref().copied());
            let (data_type, op, stream) =
                (DataType::F32 as c_int, Op::Sum as c_int, stream.cu_stream().cast());
            function.ok_or("no ncclAllReduce")?(
                data,
                data,
                count,
                data_type,
                op,
                self.comms[rank],
                stream,
            )
        };
        if status == 0 { Ok(()) } else { Err(format!("ncclAllReduce gave status {status}").into()) }
    }
}
