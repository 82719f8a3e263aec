//! What each built-in opcode exchanges, and which [`Host`] service it asks for.

use crate::Item::{Packet, Stream};
use crate::printf::{self, Packing};
use crate::transcript::{Reply, Request};
use crate::wire::Op;
use crate::{Cause, File, FileOp, Host, Item, Shape};

/// What the two sides send in a call of `op`.
pub(super) fn shape(op: Op) -> Shape {
    use Op::*;
    let request: &[Item] = match op {
        Noop | Read | ReadLine | Close | Malloc | Free | Eof | Error | ClearError | Seek | Tell
        | Flush | Unget => &[Packet],
        Exit | Abort => &[Packet, Packet],
        WriteStdout | WriteStderr | WriteLine | Remove | System => &[Stream],
        Write => &[Packet, Stream],
        Open | HostCall => &[Stream, Packet],
        Rename | PrintfStdout | PrintfStderr | PrintfStdoutPacked | PrintfStderrPacked
        | PrintfSlots => &[Stream, Stream],
        Printf | PrintfPacked => &[Packet, Stream, Stream],
    };
    Shape {
        request,
        reply_stream: matches!(op, Read | ReadLine),
        reply_packet: !matches!(op, Noop | Exit | Abort | Free | ReadLine),
    }
}

/// Serves one lane of a built-in call.
///
/// If the host refuses and the C function has a failure result, the lane gets that result and this
/// returns `Ok(Some(cause))`. `Err` means that the lane cannot be told.
pub(super) fn serve(
    op: Op,
    request: Request,
    reply: &mut Reply,
    host: &mut impl Host,
) -> Result<Option<Cause>, Cause> {
    use Op::*;
    let (result, refusal) = match (call_service(op, request, reply, host), op) {
        (Ok(result), _) => (result, None),
        (Err(cause), Exit | Abort | HostCall) => return Err(cause),
        (Err(cause), WriteStdout | WriteStderr | Write | WriteLine | Read | Open | Malloc) => {
            (0, Some(cause))
        }
        (Err(cause), _) => (-1, Some(cause)),
    };
    if refusal.is_some() {
        reply.truncate(0);
    }
    reply.packet[0] = result as u64;
    Ok(refusal)
}

/// Decodes the lane's arguments, calls the host, and returns the C function's result.
fn call_service(
    op: Op,
    request: Request,
    reply: &mut Reply,
    host: &mut impl Host,
) -> Result<i64, Cause> {
    let [word0, word1, word2, ..] = request.packet(0);
    let file = File::decode(word0);
    Ok(match op {
        Op::Noop => 0,
        Op::Exit => host.exit(request.packet(1)[0] as i32).map(|()| 0)?,
        Op::Abort => host.abort().map(|()| 0)?,
        Op::WriteStdout => host.write(File::Stdout, request.stream(0))? as i64,
        Op::WriteStderr => host.write(File::Stderr, request.stream(0))? as i64,
        Op::Write => host.write(file, request.stream(1))? as i64,
        Op::WriteLine => {
            reply.append(request.stream(0))?;
            reply.append(b"\n")?;
            host.write(File::Stdout, reply.stream())? as i64
        }
        Op::Read => {
            let length = host.read(File::decode(word1), reply.extend(word0)?)?;
            reply.truncate(length);
            length as i64
        }
        Op::ReadLine => {
            // The size is a C `int`.
            let room = u64::try_from(word0 as i32).unwrap_or(0);
            let length = host.read_line(File::decode(word1), reply.extend(room)?)?;
            reply.truncate(length);
            0
        }
        Op::Open => host.open(request.text(0)?, request.text(1)?)? as i64,
        Op::Close => host.control(file, FileOp::Close)?,
        Op::Eof => host.control(file, FileOp::Eof)?,
        Op::Error => host.control(file, FileOp::Error)?,
        Op::ClearError => host.control(file, FileOp::ClearError)?,
        Op::Seek => {
            host.control(file, FileOp::Seek { offset: word1 as i64, whence: word2 as i32 })?
        }
        Op::Tell => host.control(file, FileOp::Tell)?,
        Op::Flush => host.control(file, FileOp::Flush)?,
        Op::Unget => host.control(File::decode(word1), FileOp::Unget(word0 as i32))?,
        Op::Malloc => host.allocate(word0)? as i64,
        Op::Free if word0 == 0 => 0,
        Op::Free => host.free(word0).map(|()| 0)?,
        Op::HostCall => host.call(request.packet(1)[0], request.stream(0))? as i64,
        Op::Remove => host.remove(request.text(0)?)?.into(),
        Op::Rename => host.rename(request.text(0)?, request.text(1)?)?.into(),
        Op::System => host.system(request.text(0)?)?.into(),
        _ => PrintfCall::of(op).ok_or(Cause::UnknownOpcode)?.print(request, reply, host)?,
    })
}

/// One of the `printf` opcodes.
///
/// The client sends the file (unless the opcode implies it), the format, the arguments, and then
/// each string that the server asks for.
#[derive(Clone, Copy)]
pub(super) struct PrintfCall {
    file: Option<File>,
    packing: Packing,
}

impl PrintfCall {
    pub(super) fn of(op: Op) -> Option<Self> {
        let (file, packing) = match op {
            Op::PrintfStdout => (Some(File::Stdout), Packing::Aligned),
            Op::PrintfStderr => (Some(File::Stderr), Packing::Aligned),
            Op::Printf => (None, Packing::Aligned),
            Op::PrintfStdoutPacked => (Some(File::Stdout), Packing::Packed),
            Op::PrintfStderrPacked => (Some(File::Stderr), Packing::Packed),
            Op::PrintfPacked => (None, Packing::Packed),
            Op::PrintfSlots => (Some(File::Stdout), Packing::Slots),
            _ => return None,
        };
        Some(Self { file, packing })
    }

    /// The number of the request's item that holds the format.
    fn format_item(self) -> usize {
        self.file.is_none().into()
    }

    /// The packet that asks a lane for its next item, once it has sent `received` items, or `None`
    /// if there is nothing to ask.
    ///
    /// After the format, the packet gives the size of the arguments. After those, it gives a
    /// string's address and the most bytes of it that will be printed.
    ///
    /// Nothing is asked for a bad format, which `print` then refuses.
    pub(super) fn ask_for_next(self, request: Request, received: usize) -> Option<[u64; 3]> {
        let format = request.text(self.format_item()).ok()?.to_bytes();
        match received.checked_sub(self.format_item() + 1)? {
            0 => Some([printf::argument_bytes(format, self.packing).ok()? as u64, 0, 0]),
            after_format => {
                let arguments = request.stream(self.format_item() + 1);
                let mut strings = printf::strings(format, arguments, self.packing);
                let (address, limit) = strings.nth(after_format - 1)?;
                Some([0, address, limit])
            }
        }
    }

    fn print(self, request: Request, out: &mut Reply, host: &mut impl Host) -> Result<i64, Cause> {
        let file = self.file.unwrap_or_else(|| File::decode(request.packet(0)[0]));
        let format = request.text(self.format_item())?.to_bytes();
        // A bad format got no arguments. Check it first, so that the error is about the format and
        // not about missing arguments.
        printf::argument_bytes(format, self.packing)?;
        let arguments = request.stream(self.format_item() + 1);
        let strings = request.items().skip(self.format_item() + 2);
        printf::render(format, arguments, self.packing, strings, out)?;
        let text = out.stream();
        Ok(if host.write(file, text)? == text.len() { text.len() as i64 } else { -1 })
    }
}
