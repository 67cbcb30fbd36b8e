//! Finds and loads the HIP runtime.

use std::env;
use std::ffi::{CStr, c_uint};
use std::path::PathBuf;
use std::sync::OnceLock;

use ccl_gpu::{Error, Result};
use libloading::os::unix::{Library, RTLD_LAZY};

use crate::sys::{DmaBufFunctions, Functions, GraphFunctions, hipSuccess};

const LIBRARIES: [&str; 4] =
    ["libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"];

pub struct Api {
    pub functions: Functions,
    /// Or the name of one that is missing.
    pub graphs: Result<GraphFunctions, &'static str>,
    pub dma_buf: Option<DmaBufFunctions>,
    version: (i32, i32),
}

/// Calls a function of the runtime, and turns its status into a `Result`.
macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $api.check(stringify!($name), ($api.functions.$name)($($argument),*))
    };
}
pub(crate) use call;

impl Api {
    /// The runtime, or why there is none.
    pub fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        API.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        let library: &Library = Box::leak(Box::new(open_library().ok_or_else(|| {
            Error::Device("ROCm is not installed: libamdhip64.so cannot be loaded".into())
        })?));
        let functions = Functions::find(library).map_err(|name| {
            Error::Device(format!("the HIP runtime lacks {name}: ROCm 5.2 or later is needed"))
        })?;
        let mut number = 0;
        // SAFETY: it writes one integer. Without a GPU it may fail, and then the version does not matter.
        unsafe { (functions.hipRuntimeGetVersion)(&mut number) };
        Ok(Self {
            functions,
            graphs: GraphFunctions::find(library),
            dma_buf: DmaBufFunctions::find(library).ok(),
            version: (number / 10_000_000, number / 100_000 % 100),
        })
    }

    /// Picks the value for this runtime.
    pub fn by_version(&self, rocm5: c_uint, rocm6: c_uint) -> c_uint {
        if self.version.0 < 6 { rocm5 } else { rocm6 }
    }

    pub fn check(&self, function: &str, status: c_uint) -> Result<()> {
        if status == hipSuccess {
            return Ok(());
        }
        self.forget_error();
        // SAFETY: it gives a static C string for any number.
        let name = unsafe { CStr::from_ptr((self.functions.hipGetErrorName)(status)) };
        Err(Error::Device(format!("{} ({status}) from {function}", name.to_string_lossy())))
    }

    /// HIP keeps each thread's last error, which the program would take for its own.
    pub fn forget_error(&self) {
        // SAFETY: it has no preconditions.
        unsafe { (self.functions.hipGetLastError)() };
    }
}

/// A runtime that is loaded already, such as PyTorch's own, comes first: no other knows its streams.
fn open_library() -> Option<Library> {
    let rocm = env::var_os("ROCM_PATH").map_or(PathBuf::from("/opt/rocm"), PathBuf::from);
    let loaded = LIBRARIES.map(|name| (PathBuf::from(name), libc::RTLD_NOLOAD));
    let on_path = LIBRARIES.map(|name| (PathBuf::from(name), 0));
    let installed = LIBRARIES.map(|name| (rocm.join("lib").join(name), 0));
    [loaded, on_path, installed].into_iter().flatten().find_map(|(path, flags)| {
        // SAFETY: loading the runtime runs no code that depends on us.
        unsafe { Library::open(Some(path.as_os_str()), RTLD_LAZY | flags) }.ok()
    })
}

/// The runtime's version, as major and minor.
pub fn runtime_version() -> Result<(i32, i32)> {
    Ok(Api::get()?.version)
}

/// Whether the runtime can export GPU memory as a dma-buf, if Linux lets it.
pub fn exports_dma_buf() -> bool {
    Api::get().is_ok_and(|api| api.dma_buf.is_some())
}
