use std::process::Output;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

pub use cudarc::driver::sys::{CUresult::*, *};
pub use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;

/// Calls the driver, which must succeed or else give the named error.
macro_rules! cu {
    ($call:expr) => {
        cu!($call, CUDA_SUCCESS)
    };
    ($call:expr, $expected:expr) => {
        assert_eq!(unsafe { $call }, $expected, stringify!($call))
    };
}
pub(crate) use cu;

/// The result that a successful call writes through its pointer.
#[track_caller]
pub fn out<T>(call: impl FnOnce(*mut T) -> CUresult) -> T {
    let mut value = std::mem::MaybeUninit::zeroed();
    assert_eq!(call(value.as_mut_ptr()), CUDA_SUCCESS);
    unsafe { value.assume_init() }
}

/// Runs `body` under the simulator, which must print all of `messages`.
pub fn reports(variables: &[(&str, &str)], messages: &[&str], body: impl FnOnce()) {
    if let Some(output) = ccl_sim_gpu::test_output(variables, body) {
        assert!(output.status.success(), "{}", stderr(&output));
        messages
            .iter()
            .for_each(|message| assert!(stderr(&output).contains(message), "{}", stderr(&output)));
    }
}

pub fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// A module whose kernel `k` has its two arguments in `%a` and `%b`, and `%tid.x` in `%t`.
pub fn module(declarations: &str, body: &str) -> String {
    format!(
        ".version 8.0\n.target sm_80\n.address_size 64\n{declarations}
        .visible .entry k(.param .u64 first, .param .u64 second) {{
            .reg .pred %p<4>; .reg .b16 %h<8>; .reg .b32 %t, %r<8>; .reg .b64 %a, %b, %d<8>;
            ld.param.u64 %a, [first]; ld.param.u64 %b, [second]; mov.u32 %t, %tid.x;
            {body}
            ret;
        }}"
    )
}

/// Spins until the word at `%a` is not zero.
pub const WAIT: &str =
    "again: ld.acquire.sys.u32 %r0, [%a]; setp.eq.u32 %p0, %r0, 0; @%p0 bra again;";
/// Sets the word at `%a`.
pub const SIGNAL: &str = "st.release.sys.u32 [%a], 1;";

pub struct Gpu {
    pub context: Arc<CudaContext>,
    pub stream: Arc<CudaStream>,
}

impl Gpu {
    pub fn new(ordinal: usize) -> Self {
        let context = CudaContext::new(ordinal).unwrap();
        assert!(context.name().unwrap().contains("simulated"));
        Self { stream: context.new_stream().unwrap(), context }
    }

    pub fn load(&self, text: &str) -> CudaFunction {
        self.context.load_module(Ptx::from_src(text)).unwrap().load_function("k").unwrap()
    }

    pub fn kernel(&self, body: &str) -> CudaFunction {
        self.load(&module("", body))
    }

    /// Device memory that holds `values`.
    pub fn upload<T: Copy>(&self, values: &[T]) -> u64 {
        self.context.bind_to_thread().unwrap();
        let address = out(|address| unsafe { cuMemAlloc_v2(address, size_of_val(values)) });
        cu!(cuMemcpyHtoD_v2(address, values.as_ptr().cast(), size_of_val(values)));
        cu!(cuStreamSynchronize(null_mut()));
        address
    }

    pub fn download<T: Copy + Default>(&self, address: u64, count: usize) -> Vec<T> {
        let mut values = vec![T::default(); count];
        cu!(cuMemcpyDtoHAsync_v2(
            values.as_mut_ptr().cast(),
            address,
            count * size_of::<T>(),
            self.raw()
        ));
        values
    }

    pub fn raw(&self) -> CUstream {
        self.stream.cu_stream()
    }

    /// Launches and waits.
    pub fn run(
        &self,
        kernel: &CudaFunction,
        blocks: u32,
        threads: u32,
        arguments: [u64; 2],
    ) -> CUresult {
        launch(&self.stream, kernel, blocks, threads, arguments);
        unsafe { cuStreamSynchronize(self.raw()) }
    }
}

pub fn launch(
    stream: &Arc<CudaStream>,
    kernel: &CudaFunction,
    blocks: u32,
    threads: u32,
    [a, b]: [u64; 2],
) {
    let config =
        LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (threads, 1, 1), shared_mem_bytes: 0 };
    unsafe { stream.launch_builder(kernel).arg(&a).arg(&b).launch(config) }.unwrap();
}

/// A word of pinned memory that starts as zero.
#[derive(Clone, Copy)]
pub struct Flag(pub &'static AtomicU32);

impl Flag {
    pub fn new() -> Self {
        let word = out(|word| unsafe { cuMemHostAlloc(word, 4, CU_MEMHOSTALLOC_DEVICEMAP) });
        let word = unsafe { AtomicU32::from_ptr(word.cast()) };
        word.store(0, SeqCst);
        Self(word)
    }

    pub fn address(self) -> u64 {
        out(|address| unsafe { cuMemHostGetDevicePointer_v2(address, self.0.as_ptr().cast(), 0) })
    }

    pub fn set(self) {
        self.0.store(1, SeqCst);
    }

    pub fn get(self) -> u32 {
        self.0.load(SeqCst)
    }

    pub fn wait(self) {
        while self.get() == 0 {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }
}

/// Runs the current test once more, in a second process that finds `value` in [`handed_over`].
pub fn second_process(value: &[u8]) -> std::process::Command {
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    let text: Vec<_> = value.iter().map(u8::to_string).collect();
    command.args(std::env::args().skip(1)).env("HANDED_OVER", text.join(" "));
    command
}

pub fn handed_over() -> Option<CUipcMemHandle> {
    let bytes: Vec<u8> =
        std::env::var("HANDED_OVER").ok()?.split(' ').map(|byte| byte.parse().unwrap()).collect();
    Some(unsafe { std::mem::transmute::<[u8; 64], CUipcMemHandle>(bytes.try_into().unwrap()) })
}

pub fn export(address: u64) -> [u8; 64] {
    unsafe {
        std::mem::transmute::<CUipcMemHandle, _>(out(|handle| cuIpcGetMemHandle(handle, address)))
    }
}

pub const DMA_BUF: CUmemRangeHandleType = CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
