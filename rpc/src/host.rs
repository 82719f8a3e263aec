//! The services that the server needs from the program that embeds it.

use core::ffi::CStr;

use crate::{Bytes, Cause, Fault, Reply, Request};

/// A file as the device names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum File {
    /// Standard input.
    Stdin,
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
    /// A value that the device claims [`Host::open`] returned.
    Handle(u64),
}

impl File {
    /// Reads a handle that the device sent. LLVM's libc marks the standard streams in the two low
    /// bits.
    pub(crate) fn decode(word: u64) -> Self {
        match word & 3 {
            1 => Self::Stdin,
            2 => Self::Stdout,
            3 => Self::Stderr,
            _ => Self::Handle(word),
        }
    }

    pub(crate) fn encode(self) -> u64 {
        match self {
            Self::Stdin => 1,
            Self::Stdout => 2,
            Self::Stderr => 3,
            Self::Handle(handle) => handle,
        }
    }
}

/// An operation on a file that moves no data. The result is that of the C function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileOp {
    /// `fclose`.
    Close,
    /// `feof`.
    Eof,
    /// `ferror`.
    Error,
    /// `clearerr`.
    ClearError,
    /// `fseek`.
    Seek {
        /// Bytes from the origin.
        offset: i64,
        /// The origin: 0 the start, 1 the current position, 2 the end.
        whence: i32,
    },
    /// `ftell`.
    Tell,
    /// `fflush`. Handle 0 means every file.
    Flush,
    /// `ungetc` of this character.
    Unget(i32),
}

/// One part of a request, which each calling lane sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Item {
    /// Eight words.
    Packet,
    /// Any number of bytes.
    Stream,
}

/// What the two sides send during a call.
///
/// The server must not wait for the device. Knowing the shape lets it collect a request over
/// several polls, and run the service only once the request is whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// What the client sends, in order. There must be at least one item.
    pub request: &'static [Item],
    /// Whether the server then sends a stream.
    pub reply_stream: bool,
    /// Whether the server ends with a packet.
    pub reply_packet: bool,
}

/// The services that the device can call. A method that is not implemented refuses its calls.
///
/// Every argument comes from the device and may be wrong. The methods run on the polling thread
/// while a kernel waits, so they must not wait for that device.
///
/// When a method returns `Err`, the device sees the C function's usual failure, and the server
/// passes the cause to [`report`](Self::report). `exit`, `abort`, `call` and `handle` have no such
/// failure, so their errors are returned by [`poll`](crate::Server::poll).
#[allow(unused_variables, clippy::missing_errors_doc)]
pub trait Host {
    /// Memory for a call in progress.
    type Bytes: Bytes;

    /// Receives a fault for which the device was given a failure result. The kernel goes on.
    fn report(&mut self, fault: Fault);

    /// `fwrite`: returns the bytes written. A whole `printf` arrives as one write.
    fn write(&mut self, file: File, bytes: &[u8]) -> Result<usize, Cause> {
        Err(Cause::Unsupported)
    }

    /// `fread`: returns the bytes read.
    fn read(&mut self, file: File, bytes: &mut [u8]) -> Result<usize, Cause> {
        Err(Cause::Unsupported)
    }

    /// `fgets`: returns the bytes stored, with the NUL, or 0 at the end of the file.
    fn read_line(&mut self, file: File, bytes: &mut [u8]) -> Result<usize, Cause> {
        Err(Cause::Unsupported)
    }

    /// `fopen`: returns a handle whose two low bits are clear, or 0.
    fn open(&mut self, path: &CStr, mode: &CStr) -> Result<u64, Cause> {
        Err(Cause::Unsupported)
    }

    /// The other functions on an open file.
    fn control(&mut self, file: File, op: FileOp) -> Result<i64, Cause> {
        Err(Cause::Unsupported)
    }

    /// `remove`.
    fn remove(&mut self, path: &CStr) -> Result<i32, Cause> {
        Err(Cause::Unsupported)
    }

    /// `rename`.
    fn rename(&mut self, from: &CStr, to: &CStr) -> Result<i32, Cause> {
        Err(Cause::Unsupported)
    }

    /// `system`.
    fn system(&mut self, command: &CStr) -> Result<i32, Cause> {
        Err(Cause::Unsupported)
    }

    /// `malloc`: returns the address of device memory, or 0.
    fn allocate(&mut self, bytes: u64) -> Result<u64, Cause> {
        Err(Cause::Unsupported)
    }

    /// `free` of an address other than 0.
    fn free(&mut self, address: u64) -> Result<(), Cause> {
        Err(Cause::Unsupported)
    }

    /// `exit`. If this returns, the device is left to end its kernel.
    fn exit(&mut self, status: i32) -> Result<(), Cause> {
        Err(Cause::Unsupported)
    }

    /// `abort`. If this returns, the device is left to end its kernel.
    fn abort(&mut self) -> Result<(), Cause> {
        Err(Cause::Unsupported)
    }

    /// Calls `function` on a copy of the device's argument.
    fn call(&mut self, function: u64, argument: &[u8]) -> Result<u64, Cause> {
        Err(Cause::Unsupported)
    }

    /// The shape of an opcode that is not built in, or `None` if [`handle`](Self::handle) does not
    /// serve it.
    fn shape(&self, opcode: u32) -> Option<Shape> {
        None
    }

    /// Serves one lane of a call whose opcode has a [`shape`](Self::shape).
    fn handle(&mut self, opcode: u32, request: Request, reply: &mut Reply) -> Result<(), Cause> {
        Err(Cause::UnknownOpcode)
    }
}
