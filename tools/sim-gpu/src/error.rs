//! What goes wrong, and how the simulator says so.

use std::io::Write;

macro_rules! codes {
    ($($variant:ident = $number:literal $name:literal $text:literal,)*) => {
        /// Kinds of failure, numbered as in cuda.h.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Code { $($variant = $number,)* }

        impl Code {
            /// Each number with its name in cuda.h and its meaning, as C strings.
            pub const ALL: &[(u32, &str, &str)] = &[
                (0, "CUDA_SUCCESS\0", "no error\0"),
                $(($number, concat!("CUDA_ERROR_", $name, "\0"), concat!($text, "\0")),)*
            ];
        }
    };
}

codes! {
    InvalidValue = 1 "INVALID_VALUE" "invalid argument",
    OutOfMemory = 2 "OUT_OF_MEMORY" "out of memory",
    NotInitialized = 3 "NOT_INITIALIZED" "initialization error",
    NoDevice = 100 "NO_DEVICE" "no CUDA-capable device is detected",
    InvalidDevice = 101 "INVALID_DEVICE" "invalid device ordinal",
    InvalidImage = 200 "INVALID_IMAGE" "device kernel image is invalid",
    InvalidContext = 201 "INVALID_CONTEXT" "invalid device context",
    MapFailed = 205 "MAP_FAILED" "mapping of buffer object failed",
    NoBinaryForGpu = 209 "NO_BINARY_FOR_GPU" "no kernel image is available for execution on the device",
    PeerAccessUnsupported = 217 "PEER_ACCESS_UNSUPPORTED" "peer access is not supported between these two devices",
    InvalidPtx = 218 "INVALID_PTX" "a PTX JIT compilation failed",
    UnsupportedPtxVersion = 222 "UNSUPPORTED_PTX_VERSION" "the provided PTX was compiled with an unsupported toolchain",
    FileNotFound = 301 "FILE_NOT_FOUND" "file not found",
    OperatingSystem = 304 "OPERATING_SYSTEM" "an operating system call failed",
    InvalidHandle = 400 "INVALID_HANDLE" "invalid resource handle",
    IllegalState = 401 "ILLEGAL_STATE" "the operation cannot be performed in the present state",
    NotFound = 500 "NOT_FOUND" "named symbol not found",
    NotReady = 600 "NOT_READY" "device not ready",
    IllegalAddress = 700 "ILLEGAL_ADDRESS" "an illegal memory access was encountered",
    LaunchTimeout = 702 "LAUNCH_TIMEOUT" "the launch timed out and was terminated",
    PeerAccessAlreadyEnabled = 704 "PEER_ACCESS_ALREADY_ENABLED" "peer access is already enabled",
    PeerAccessNotEnabled = 705 "PEER_ACCESS_NOT_ENABLED" "peer access has not been enabled",
    ContextIsDestroyed = 709 "CONTEXT_IS_DESTROYED" "context is destroyed",
    HostMemoryAlreadyRegistered = 712 "HOST_MEMORY_ALREADY_REGISTERED" "part of the host range is already mapped",
    HostMemoryNotRegistered = 713 "HOST_MEMORY_NOT_REGISTERED" "the pointer is not in a registered host range",
    IllegalInstruction = 715 "ILLEGAL_INSTRUCTION" "an illegal instruction was encountered",
    MisalignedAddress = 716 "MISALIGNED_ADDRESS" "misaligned address",
    LaunchFailed = 719 "LAUNCH_FAILED" "unspecified launch failure",
    NotPermitted = 800 "NOT_PERMITTED" "operation not permitted",
    NotSupported = 801 "NOT_SUPPORTED" "operation not supported",
    CaptureUnsupported = 900 "STREAM_CAPTURE_UNSUPPORTED" "operation not permitted when stream is capturing",
    CaptureInvalidated = 901 "STREAM_CAPTURE_INVALIDATED" "operation failed due to a previous error during capture",
    CaptureMerge = 902 "STREAM_CAPTURE_MERGE" "operation would merge separate capture sequences",
    CaptureUnmatched = 903 "STREAM_CAPTURE_UNMATCHED" "capture was not ended in the stream where it began",
    CaptureUnjoined = 904 "STREAM_CAPTURE_UNJOINED" "capturing stream has unjoined work",
    CaptureIsolation = 905 "STREAM_CAPTURE_ISOLATION" "dependency created on uncaptured work in another stream",
    CaptureImplicit = 906 "STREAM_CAPTURE_IMPLICIT" "the legacy stream would depend on a capturing blocking stream",
    CapturedEvent = 907 "CAPTURED_EVENT" "operation not permitted on an event last recorded in a capturing stream",
    CaptureWrongThread = 908 "STREAM_CAPTURE_WRONG_THREAD" "capture was not ended in the thread where it began",
}

/// A failure. An empty message marks one that correct programs provoke, and keeps it off stderr.
#[derive(Clone, Debug)]
pub struct Error {
    pub code: Code,
    pub message: String,
}

/// Boxed, so that the result of each interpreted instruction fits in registers.
pub type Result<T = ()> = std::result::Result<T, Box<Error>>;

impl From<Code> for Box<Error> {
    fn from(code: Code) -> Self {
        Box::new(Error { code, message: String::new() })
    }
}

impl From<std::io::Error> for Box<Error> {
    fn from(cause: std::io::Error) -> Self {
        error!(OperatingSystem, "{cause}")
    }
}

macro_rules! error {
    ($code:ident, $($message:tt)+) => {
        Box::new($crate::error::Error { code: $crate::error::Code::$code, message: format!($($message)+) })
    };
}

macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::error::error!($($error)+)) };
}

macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if $condition {
        } else {
            $crate::error::bail!($($error)+)
        }
    };
}

pub(crate) use {bail, ensure, error};

/// Prints in one write, so that the reports of several ranks do not interleave.
pub fn report(message: &str) {
    let _ = std::io::stderr().write_all(format!("simulated GPU: {message}\n").as_bytes());
}
