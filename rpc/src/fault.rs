//! The reasons for which the server refuses a call from the device.

use core::fmt;

use crate::wire::amd_service;

/// The widest `printf` field and the highest precision. C requires a library to support this much.
pub(crate) const MAX_FIELD: usize = 4095;
/// The most bytes of arguments that one `printf` may use.
pub(crate) const MAX_ARGUMENT_BYTES: usize = 4096;

/// A call that the server refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fault {
    /// The port that carried the call.
    pub port: u32,
    /// The call's opcode, as the client sent it.
    pub opcode: u32,
    /// Why it was refused.
    pub cause: Cause,
}

/// Why a call was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// Neither the server nor the host handles the opcode.
    UnknownOpcode,
    /// The call's lane mask is empty or has lanes that the device lacks, or an express call is
    /// malformed.
    BadHeader,
    /// The call needs this many more bytes, which would pass the server's memory limit or exhaust
    /// the host's memory.
    TooLarge(u64),
    /// This handle is not an open file.
    BadFile(u64),
    /// A path, mode or command has no terminating NUL, or a mode is not one of C's.
    BadText,
    /// A `printf` has a bad format or bad arguments.
    BadFormat(FormatError),
    /// The device freed this address, which `malloc` did not return.
    BadPointer(u64),
    /// The device asked the host to call this address, which is not host code.
    BadFunction(u64),
    /// The host does not offer the service.
    Unsupported,
    /// A [callback](crate::LlvmCallback) of the program's returned this status.
    CallbackFailed(u32),
}

impl From<FormatError> for Cause {
    fn from(error: FormatError) -> Self {
        Self::BadFormat(error)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnknownOpcode => f.write_str("no handler is registered for the opcode"),
            Self::BadHeader => {
                f.write_str("its header is corrupt; look for a stray write in the kernel")
            }
            Self::TooLarge(bytes) => {
                write!(f, "the server cannot hold {bytes} more bytes; send the data in parts")
            }
            Self::BadFile(handle) => {
                write!(f, "{handle:#x} is not a file that this device opened and has not closed")
            }
            Self::BadText => f.write_str("a path, mode or command is malformed"),
            Self::BadFormat(error) => error.fmt(f),
            Self::BadPointer(address) => {
                write!(f, "free of {address:#x}, which malloc did not return or is already freed")
            }
            Self::BadFunction(address) => write!(
                f,
                "{address:#x} is not host code; take the function's address outside the target region"
            ),
            Self::Unsupported => f.write_str("this host does not offer the service"),
            Self::CallbackFailed(status) => {
                write!(f, "the program's RPC callback failed with status {status:#x}")
            }
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { port, opcode, cause } = self;
        write!(f, "refused a call from the device (opcode {opcode:#x}, port {port}): {cause}")?;
        match amd_service(*opcode).filter(|_| *cause == Cause::UnknownOpcode) {
            Some(service) => write!(f, ". It is for AMD's {service}; use ROCm's own runtime"),
            None => Ok(()),
        }
    }
}

impl core::error::Error for Cause {}
impl core::error::Error for Fault {}

/// Why a `printf` was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FormatError {
    /// The conversion with this letter is unknown or refused, as `%n` and `%ls` are.
    Conversion(u8),
    /// The format ends inside a conversion.
    Unfinished,
    /// A width or precision is above 4095.
    FieldTooWide,
    /// The format uses more arguments than were sent.
    MissingArgument,
    /// The format uses more than 4096 bytes of arguments.
    TooManyArguments,
}

impl fmt::Display for FormatError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the printf format ")?;
        match self {
            Self::Conversion(letter) => write!(
                f,
                "has an unsupported conversion at '{}'; %n, wide characters and numbered \
                 arguments are refused",
                letter.escape_ascii()
            ),
            Self::Unfinished => {
                f.write_str("ends inside a conversion; write %% for a percent sign")
            }
            Self::FieldTooWide => write!(f, "has a width or precision above {MAX_FIELD}"),
            Self::MissingArgument => f.write_str("uses more arguments than were passed"),
            Self::TooManyArguments => {
                write!(f, "uses over {MAX_ARGUMENT_BYTES} bytes of arguments")
            }
        }
    }
}

impl core::error::Error for FormatError {}
