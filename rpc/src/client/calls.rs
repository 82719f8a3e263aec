//! The built-in calls. Each returns what its C counterpart does.

use core::ffi::CStr;

use super::{Caller, Port, Wave};
use crate::wire::{Op, express, packet_from};
use crate::{File, FileOp, Generation};

/// An argument of [`Caller::printf`], after C's promotions.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Arg<'a> {
    /// For `%c`, `*`, and integer conversions without a modifier or with `h` or `hh`.
    Int(i32),
    /// For `%p`, and integer conversions with any other modifier.
    Long(i64),
    /// For the floating-point conversions.
    Double(f64),
    /// For `%s`.
    Str(&'a CStr),
}

impl<W: Wave> Caller<'_, W> {
    /// Runs `exchange` on a port that is opened for the built-in operation `op`.
    #[inline]
    fn builtin<R>(&mut self, op: Op, exchange: impl FnOnce(&mut Port<W>) -> R) -> R {
        self.call(op.encode(self.client.ports.generation), exchange)
    }

    /// Sends one packet, and returns the first word of the reply.
    #[inline]
    fn packet_call(&mut self, op: Op, words: &[u64]) -> u64 {
        self.builtin(op, |port| {
            port.send(words);
            receive_result(port)
        })
    }

    /// Has the host call its `uint64_t function(void *)` on a copy of `argument`.
    ///
    /// An argument of up to 24 bytes makes an express call, which takes one round trip over the
    /// bus. Such a call does not make the lane's other writes visible to the host.
    #[inline]
    pub fn host_call(&mut self, function: u64, argument: &[u8]) -> u64 {
        let fits = argument.len() <= express::MAX_ARGUMENT && function >> express::SIZE_SHIFT == 0;
        let mask = self.wave.converged();
        let mut port = Port::lock(&self.client, &self.wave, mask);
        let generation = self.client.ports.generation;
        let value = if generation == Generation::Offramp && !port.any(!fits) {
            port.call_express(function, argument)
        } else {
            port.write_header(Op::HostCall.encode(generation));
            port.send_stream(argument);
            port.send(&[function]);
            receive_result(&mut port)
        };
        port.close();
        value
    }

    /// `fprintf`, with at most 32 arguments.
    pub fn printf<const N: usize>(&mut self, file: File, format: &CStr, args: [Arg; N]) -> i32 {
        const { assert!(N <= 32, "printf takes at most 32 arguments") };
        let mut bytes = [[0; 8]; N];
        let bytes = bytes.as_flattened_mut();
        let mut length = 0usize;
        for (index, arg) in args.iter().enumerate() {
            let (word, size) = match *arg {
                Arg::Int(value) => (value as u64, 4),
                Arg::Long(value) => (value as u64, 8),
                Arg::Double(value) => (value.to_bits(), 8),
                // The server asks for a string by sending its address back. Sending the argument's
                // number instead lets us check that request.
                Arg::Str(_) => (index as u64 + 1, 8),
            };
            length = length.next_multiple_of(size) + size;
            bytes[length - size..length].copy_from_slice(&word.to_le_bytes()[..size]);
        }
        self.builtin(Op::Printf, |port| {
            port.send(&[file.encode()]);
            port.send_stream(format.to_bytes_with_nul());
            let wanted = receive_result(port) as usize;
            port.send_stream(&bytes[..length.min(wanted)]);
            // The server asks for each string in turn, and then sends the result.
            loop {
                let reply = port.receive_shared();
                let printed = reply.word(0);
                let string = reply.word(1);
                if !port.any(string != 0) {
                    return printed as i32;
                }
                port.send_stream(match args.get(string.wrapping_sub(1) as usize) {
                    Some(Arg::Str(text)) => text.to_bytes_with_nul(),
                    _ => &[],
                });
            }
        })
    }

    /// `fopen`.
    pub fn open(&mut self, path: &CStr, mode: &CStr) -> Option<File> {
        let handle = self.builtin(Op::Open, |port| {
            port.send_stream(path.to_bytes_with_nul());
            port.send(&packet_from(mode.to_bytes()));
            receive_result(port)
        });
        (handle != 0).then_some(File::Handle(handle))
    }

    /// `fwrite`: returns the bytes written.
    pub fn write(&mut self, file: File, bytes: &[u8]) -> usize {
        self.builtin(Op::Write, |port| {
            port.send(&[file.encode()]);
            port.send_stream(bytes);
            receive_result(port) as usize
        })
    }

    /// `fread`: returns the bytes read.
    pub fn read(&mut self, file: File, bytes: &mut [u8]) -> usize {
        self.builtin(Op::Read, |port| {
            port.send(&[bytes.len() as u64, file.encode()]);
            port.receive_stream(bytes);
            receive_result(port) as usize
        })
    }

    /// `fgets`: returns the line without its NUL, or `None` at the end of the file.
    pub fn read_line<'b>(&mut self, file: File, bytes: &'b mut [u8]) -> Option<&'b [u8]> {
        let length = self.builtin(Op::ReadLine, |port| {
            port.send(&[bytes.len().min(i32::MAX as usize) as u64, file.encode()]);
            port.receive_stream(bytes)
        });
        bytes.get(..length.checked_sub(1)?)
    }

    /// `fclose`, `fseek` and the other functions on an open file.
    pub fn control(&mut self, file: File, op: FileOp) -> i64 {
        let file = file.encode();
        (match op {
            FileOp::Close => self.packet_call(Op::Close, &[file]),
            FileOp::Eof => self.packet_call(Op::Eof, &[file]),
            FileOp::Error => self.packet_call(Op::Error, &[file]),
            FileOp::ClearError => self.packet_call(Op::ClearError, &[file]),
            FileOp::Seek { offset, whence } => {
                self.packet_call(Op::Seek, &[file, offset as u64, whence as u64])
            }
            FileOp::Tell => self.packet_call(Op::Tell, &[file]),
            FileOp::Flush => self.packet_call(Op::Flush, &[file]),
            FileOp::Unget(character) => self.packet_call(Op::Unget, &[character as u64, file]),
        }) as i64
    }

    /// `remove`.
    pub fn remove(&mut self, path: &CStr) -> i32 {
        self.builtin(Op::Remove, |port| {
            port.send_stream(path.to_bytes_with_nul());
            receive_result(port) as i32
        })
    }

    /// `malloc`: returns the address of device memory, or 0.
    pub fn allocate(&mut self, bytes: u64) -> u64 {
        self.packet_call(Op::Malloc, &[bytes])
    }

    /// `free`.
    pub fn free(&mut self, address: u64) {
        self.builtin(Op::Free, |port| port.send(&[address]));
    }

    /// `exit`. Returns only if the host chooses to go on.
    pub fn exit(&mut self, status: i32) {
        self.builtin(Op::Exit, |port| {
            port.send(&[]);
            port.receive_shared();
            port.send(&[status as u64]);
        });
    }
}

/// Receives a packet and reads only its first word, since each read crosses the bus.
#[inline]
fn receive_result(port: &mut Port<impl Wave>) -> u64 {
    port.receive_shared().word(0)
}
