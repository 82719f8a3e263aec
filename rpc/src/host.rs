//! What the server asks of its embedder.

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
    /// The standard streams are tagged in a handle's two low bits.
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

/// One thing that each lane sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Item {
    /// Eight words.
    Packet,
    /// Any number of bytes.
    Stream,
}

/// The steps of a call. Knowing them lets the server gather a request without waiting for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// What the client sends, in order. Not empty.
    pub request: &'static [Item],
    /// Whether the server then sends a stream.
    pub reply_stream: bool,
    /// Whether the server ends with a packet.
    pub reply_packet: bool,
}

/// The services behind the opcodes. Each is refused unless implemented.
///
/// Every argument comes from the device and may be wrong. The methods run on the polling thread
/// while a kernel waits, so they must not wait for that device. An `Err` from a service with a C
/// counterpart reaches the device as that function's failure and is passed to
/// [`report`](Self::report). The others have no way to fail, and end [`poll`](crate::Server::poll).
#[allow(unused_variables, clippy::missing_errors_doc)]
pub trait Host {
    /// Memory for a call in progress.
    type Bytes: Bytes;

    /// Hears of a call that was refused and whose caller was told so.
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

    /// The steps of an opcode that is not built in, if [`handle`](Self::handle) serves it.
    fn shape(&self, opcode: u32) -> Option<Shape> {
        None
    }

    /// Serves one lane of a call whose opcode has a [`shape`](Self::shape).
    fn handle(&mut self, opcode: u32, request: Request, reply: &mut Reply) -> Result<(), Cause> {
        Err(Cause::UnknownOpcode)
    }
}
