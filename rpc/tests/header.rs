//! `offramp/rpc.h` against the server, with a CPU thread in place of a wave.

mod support;

use std::ffi::{CStr, CString, c_char, c_int};
use std::fs;

use offramp_rpc::{Cause, Fault, File, FileOp, Generation, HeapBuffer, Host, StdioHost};
use support::{clang, layout, scratch, serve};

/// Keeps what is printed and passes the rest on.
struct Capture(StdioHost, Vec<u8>);

impl Host for Capture {
    type Bytes = Vec<u8>;

    fn report(&mut self, fault: Fault) {
        self.1.extend(if let Cause::BadFile(_) = fault.cause { b"stale\n" } else { b"other\n" });
    }

    fn write(&mut self, file: File, bytes: &[u8]) -> Result<usize, Cause> {
        if file != File::Stdout {
            return self.0.write(file, bytes);
        }
        self.1.extend(bytes);
        Ok(bytes.len())
    }

    fn read(&mut self, file: File, bytes: &mut [u8]) -> Result<usize, Cause> {
        self.0.read(file, bytes)
    }

    fn open(&mut self, path: &CStr, mode: &CStr) -> Result<u64, Cause> {
        self.0.open(path, mode)
    }

    fn control(&mut self, file: File, op: FileOp) -> Result<i64, Cause> {
        self.0.control(file, op)
    }

    fn call(&mut self, function: u64, argument: &[u8]) -> Result<u64, Cause> {
        self.0.call(function, argument)
    }
}

#[test]
fn c_and_cpp_share_one_client_and_every_call_works() {
    let paths = [scratch("header.so"), scratch("header-file")];
    let flags = "-O1 -Wall -Wextra -Werror -shared -fPIC -DOFFRAMP_RPC_ON_CPU -I../../../include";
    let target = format!("--target={}-linux-gnu", std::env::consts::ARCH);
    clang(&format!("{target} {flags} header_calls.c -x c++ header_calls.c"), &paths[0]);
    let [library, file] =
        paths.each_ref().map(|path| CString::new(path.to_str().unwrap()).unwrap());

    let buffer = HeapBuffer::new(layout(Generation::Offramp, 3, 32));
    type Calls = extern "C" fn(*const c_char) -> c_int;
    // SAFETY: the library was just built from a source with these symbols, types and host calls.
    let (entries, stdio) = unsafe {
        let library = libc::dlopen(library.as_ptr(), libc::RTLD_NOW);
        let find =
            |name: &CStr| std::ptr::NonNull::new(libc::dlsym(library, name.as_ptr())).unwrap();
        let image = buffer.client_image();
        find(c"__offramp_rpc_client").as_ptr().copy_from(image.as_ptr().cast(), image.len());
        let entries = [c"calls_from_c", c"calls_from_cpp"].map(find);
        (
            std::mem::transmute::<[std::ptr::NonNull<libc::c_void>; 2], [Calls; 2]>(entries),
            StdioHost::new(drop).with_host_calls(),
        )
    };
    let mut host = Capture(stdio, Vec::new());
    serve(&buffer, &mut host, || {
        assert_eq!(entries.map(|calls| calls(file.as_ptr())), [0, 0], "lines that failed");
    });
    let expected = "stale\nheader\n-1 -5000000000 0.25 1e+100 text ab c 0x10\n";
    assert_eq!(String::from_utf8_lossy(&host.1), expected.repeat(2));
    paths.iter().for_each(|path| fs::remove_file(path).unwrap());
}
