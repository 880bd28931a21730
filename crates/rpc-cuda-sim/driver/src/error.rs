//! The `CUresult` codes that the stand-in knows by name.

use cudarc::driver::sys::CUresult;

/// A `CUresult` as a number, so that a test can inject codes that the bindings lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Error(pub(crate) u32);

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;

macro_rules! codes {
    ($($name:ident: $text:literal,)*) => {
        $(pub(crate) const $name: Error = Error(CUresult::$name as u32);)*

        /// Each code with its name and description, both ending in a NUL.
        const CODES: &[(Error, &str, &str)] =
            &[$(($name, concat!(stringify!($name), "\0"), concat!($text, "\0")),)*];
    };
}

codes! {
    CUDA_SUCCESS: "no error",
    CUDA_ERROR_INVALID_VALUE: "an argument is not valid",
    CUDA_ERROR_OUT_OF_MEMORY: "out of memory",
    CUDA_ERROR_NOT_INITIALIZED: "the driver is not initialized",
    CUDA_ERROR_DEINITIALIZED: "the driver is shutting down",
    CUDA_ERROR_STUB_LIBRARY: "the driver is a stub library",
    CUDA_ERROR_DEVICE_UNAVAILABLE: "the device is busy or unavailable",
    CUDA_ERROR_NO_DEVICE: "there is no device",
    CUDA_ERROR_INVALID_DEVICE: "no device has this ordinal",
    CUDA_ERROR_INVALID_IMAGE: "the module image is not valid",
    CUDA_ERROR_INVALID_CONTEXT: "the context is missing or not valid",
    CUDA_ERROR_MAP_FAILED: "the memory could not be mapped",
    CUDA_ERROR_ALREADY_MAPPED: "the memory is already mapped",
    CUDA_ERROR_ECC_UNCORRECTABLE: "an ECC error could not be corrected",
    CUDA_ERROR_PEER_ACCESS_UNSUPPORTED: "these devices cannot reach each other",
    CUDA_ERROR_INVALID_PTX: "the PTX could not be compiled",
    CUDA_ERROR_JIT_COMPILER_NOT_FOUND: "the PTX compiler is missing",
    CUDA_ERROR_UNSUPPORTED_PTX_VERSION: "the PTX is newer than the driver",
    CUDA_ERROR_OPERATING_SYSTEM: "a system call failed",
    CUDA_ERROR_INVALID_HANDLE: "the handle is not valid",
    CUDA_ERROR_ILLEGAL_STATE: "the resource is in the wrong state",
    CUDA_ERROR_NOT_FOUND: "not found",
    CUDA_ERROR_NOT_READY: "the work has not finished",
    CUDA_ERROR_ILLEGAL_ADDRESS: "a kernel used an illegal address",
    CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES: "the launch needs too many resources",
    CUDA_ERROR_LAUNCH_TIMEOUT: "a kernel ran for too long",
    CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED: "peer access is already enabled",
    CUDA_ERROR_PEER_ACCESS_NOT_ENABLED: "peer access is not enabled",
    CUDA_ERROR_CONTEXT_IS_DESTROYED: "the context has been destroyed",
    CUDA_ERROR_ASSERT: "a kernel's assertion failed",
    CUDA_ERROR_TOO_MANY_PEERS: "the device has too many peers",
    CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED: "the host memory is already registered",
    CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED: "the host memory is not registered",
    CUDA_ERROR_ILLEGAL_INSTRUCTION: "a kernel ran an illegal instruction",
    CUDA_ERROR_MISALIGNED_ADDRESS: "a kernel used a misaligned address",
    CUDA_ERROR_LAUNCH_FAILED: "a kernel failed",
    CUDA_ERROR_NOT_PERMITTED: "the operation is not permitted",
    CUDA_ERROR_NOT_SUPPORTED: "the operation is not supported",
    CUDA_ERROR_SYSTEM_NOT_READY: "the system is not ready",
    CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: "the library does not match the kernel's driver",
    CUDA_ERROR_UNKNOWN: "an unknown error",
}

impl Error {
    /// The name and the description, both ending in a NUL.
    pub(crate) fn texts(self) -> Result<(&'static str, &'static str)> {
        let known = CODES.iter().find(|(code, ..)| *code == self);
        let (_, name, text) = known.ok_or(CUDA_ERROR_INVALID_VALUE)?;
        Ok((name, text))
    }
}

pub(crate) fn require(condition: bool, otherwise: Error) -> Result {
    condition.then_some(()).ok_or(otherwise)
}
