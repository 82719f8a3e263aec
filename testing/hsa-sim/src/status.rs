//! `hsa_status_t`.

use std::ffi::CStr;
use std::num::NonZeroU32;

/// Any status but success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Error(NonZeroU32);

/// Has the ABI of `hsa_status_t`, with `Ok` as 0.
pub(crate) type Status = Result<(), Error>;

macro_rules! errors {
    ($($name:ident = $code:literal,)*) => {
        impl Error {
            $(pub(crate) const $name: Self = Self(NonZeroU32::new($code).unwrap());)*
        }

        pub(crate) fn describe(status: Status) -> Option<&'static CStr> {
            let text = match status {
                Ok(()) => "HSA_STATUS_SUCCESS\0",
                Err(Error(NonZeroU32::MIN)) => "HSA_STATUS_INFO_BREAK\0",
                $(Err(Error::$name) => concat!("HSA_STATUS_ERROR_", stringify!($name), "\0"),)*
                Err(_) => return None,
            };
            CStr::from_bytes_with_nul(text.as_bytes()).ok()
        }
    };
}

errors! {
    INVALID_MEMORY_POOL = 40,
    MEMORY_APERTURE_VIOLATION = 41,
    GENERIC = 0x1000,
    INVALID_ARGUMENT = 0x1001,
    INVALID_QUEUE_CREATION = 0x1002,
    INVALID_ALLOCATION = 0x1003,
    INVALID_AGENT = 0x1004,
    OUT_OF_RESOURCES = 0x1008,
    NOT_INITIALIZED = 0x100B,
    INCOMPATIBLE_ARGUMENTS = 0x100D,
    INVALID_ISA = 0x100F,
    INVALID_CODE_OBJECT = 0x1010,
    INVALID_EXECUTABLE = 0x1011,
    FROZEN_EXECUTABLE = 0x1012,
    INVALID_SYMBOL_NAME = 0x1013,
    VARIABLE_UNDEFINED = 0x1015,
    EXCEPTION = 0x1016,
    INVALID_EXECUTABLE_SYMBOL = 0x1019,
    INVALID_CODE_OBJECT_READER = 0x1021,
}

pub(crate) fn require(condition: bool, otherwise: Error) -> Status {
    if condition { Ok(()) } else { Err(otherwise) }
}
