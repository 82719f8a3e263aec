//! The driver's status codes, and how the stand-in objects to a misuse.

use std::ffi::CStr;
use std::fmt::Display;
use std::io::Write;

/// A `CUresult`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Status(i32);

macro_rules! statuses {
    ($($name:ident = $code:literal, $text:literal;)*) => {
        impl Status {
            pub(crate) const SUCCESS: Self = Self(0);
            $(pub(crate) const $name: Self = Self($code);)*

            /// The name and the description, both ending in a NUL.
            pub(crate) fn texts(self) -> Option<(&'static str, &'static CStr)> {
                match self {
                    Self::SUCCESS => Some(("CUDA_SUCCESS\0", c"no error")),
                    $(Self::$name => Some((concat!("CUDA_ERROR_", stringify!($name), "\0"), $text)),)*
                    _ => None,
                }
            }
        }
    };
}

statuses! {
    INVALID_VALUE = 1, c"invalid argument";
    OUT_OF_MEMORY = 2, c"out of memory";
    NOT_INITIALIZED = 3, c"initialization error";
    DEVICE_UNAVAILABLE = 46, c"the device is busy or unavailable";
    NO_DEVICE = 100, c"no CUDA-capable device is detected";
    INVALID_DEVICE = 101, c"invalid device ordinal";
    INVALID_IMAGE = 200, c"device kernel image is invalid";
    INVALID_CONTEXT = 201, c"invalid device context";
    NO_BINARY_FOR_GPU = 209, c"no kernel image is available for execution on the device";
    UNSUPPORTED_LIMIT = 215, c"limit is not supported on this architecture";
    INVALID_PTX = 218, c"a PTX JIT compilation failed";
    INVALID_HANDLE = 400, c"invalid resource handle";
    NOT_FOUND = 500, c"named symbol not found";
    NOT_READY = 600, c"device not ready";
    ILLEGAL_ADDRESS = 700, c"an illegal memory access was encountered";
    LAUNCH_OUT_OF_RESOURCES = 701, c"too many resources requested for launch";
    PEER_ACCESS_ALREADY_ENABLED = 704, c"peer access is already enabled";
    PEER_ACCESS_NOT_ENABLED = 705, c"peer access has not been enabled";
    CONTEXT_IS_DESTROYED = 709, c"context is destroyed";
    ASSERT = 710, c"device-side assert triggered";
    HOST_MEMORY_ALREADY_REGISTERED = 712, c"part or all of the requested memory range is already mapped";
    HOST_MEMORY_NOT_REGISTERED = 713, c"pointer does not correspond to a registered memory region";
    MISALIGNED_ADDRESS = 716, c"misaligned address";
    INVALID_PC = 718, c"invalid program counter";
    LAUNCH_FAILED = 719, c"unspecified launch failure";
    NOT_PERMITTED = 800, c"operation not permitted";
    STREAM_CAPTURE_UNSUPPORTED = 900, c"operation not permitted during a capture";
    STREAM_CAPTURE_INVALIDATED = 901, c"an earlier error spoiled the capture";
    UNKNOWN = 999, c"unknown error";
}

impl Status {
    /// This status as the answer to a misuse, which gets printed.
    #[cold]
    pub(crate) fn because(self, complaint: impl Display) -> Error {
        Error { status: self, complaint: Some(complaint.to_string()) }
    }
}

/// Why a call or a kernel failed. Answers that a correct program can get carry no complaint.
#[derive(Debug)]
pub(crate) struct Error {
    pub(crate) status: Status,
    pub(crate) complaint: Option<String>,
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        Self { status, complaint: None }
    }
}

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;

/// Refuses an argument unless `holds`.
pub(crate) fn require(holds: bool, complaint: impl Display) -> Result {
    if holds { Ok(()) } else { Err(Status::INVALID_VALUE.because(complaint)) }
}

pub(crate) fn report(message: impl Display) {
    // One write, so that threads' lines do not mix. A closed stderr is no reason to stop.
    let _ = std::io::stderr().write_all(format!("cuda-standin: {message}\n").as_bytes());
}

/// Stops at a misuse whose status a caller might well ignore.
pub(crate) fn abort(message: impl Display) -> ! {
    report(message);
    std::process::abort()
}
