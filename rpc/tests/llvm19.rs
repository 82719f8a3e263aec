//! Our client against a server that we did not write: the one in Debian's `libllvmlibc-19-dev`.

mod support;

use std::ffi::CString;
use std::io::{BufRead, BufReader, Read};
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicU32;
use std::{fs, ptr, thread};

use offramp_rpc::client::{Arg, Client, Thread};
use offramp_rpc::{File, FileOp, Generation, Ports};
use support::{clang, layout, scratch};

const LLVM: &str = "/usr/lib/llvm-19";

#[test]
fn our_client_and_layout_suit_llvm_19s_server() {
    let archive = format!("{LLVM}/lib/libllvmlibc_rpc_server.a");
    assert!(fs::exists(&archive).unwrap(), "{archive} is missing: install libllvmlibc-19-dev");
    let program = scratch("llvm19-server");
    let shared = scratch("llvm19-buffer");
    // LLVM's libc comes last, to supply only the server's printf.
    let libraries = format!("{archive} -lstdc++ -lc {LLVM}/lib/libllvmlibc.a");
    clang(&format!("llvm19_server.c -idirafter {LLVM}/include {libraries}"), &program);
    let mut server = Command::new(&program).arg(&shared).stdout(Stdio::piped()).spawn().unwrap();
    let mut output = BufReader::new(server.stdout.take().unwrap());
    let mut line = String::new();
    output.read_line(&mut line).unwrap();
    let numbers = Vec::from_iter(line.split_whitespace().map(|n| n.parse::<u64>().unwrap()));
    let [address, size, function, client_size, ref fields @ ..] = numbers[..] else { panic!() };

    let layout = layout(Generation::Llvm19, 5, 32);
    let image = layout.client_image(address, 0);
    assert_eq!((layout.buffer_bytes() as u64, image.len() as u64), (size, client_size));
    assert_eq!(image[..40], Vec::from_iter(fields.iter().flat_map(|field| field.to_le_bytes())));

    let file = fs::File::options().read(true).write(true).open(&shared).unwrap();
    // SAFETY: a fresh mapping of the whole buffer, which is never unmapped.
    let ports = unsafe {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let descriptor = file.as_raw_fd();
        let at =
            libc::mmap(ptr::null_mut(), size as usize, access, libc::MAP_SHARED, descriptor, 0);
        assert_ne!(at, libc::MAP_FAILED);
        Ports::from_raw(&layout, at.cast())
    };
    // Not joined: the server exits without answering the last step.
    thread::spawn(move || make_calls(ports, function));

    let mut printed = String::new();
    output.read_to_string(&mut printed).unwrap();
    assert_eq!(server.wait().unwrap().code(), Some(7));
    assert_eq!(printed, "called\n");
    [program, shared].iter().for_each(|path| fs::remove_file(path).unwrap());
}

fn make_calls(ports: Ports, function: u64) {
    let locks = [const { AtomicU32::new(0) }; 5];
    let mut caller = Client::new(ports, &locks).into_caller(Thread { home: 3 });
    let path = CString::new(scratch("llvm19-file").to_str().unwrap()).unwrap();
    let file: File = caller.open(&path, c"w+").unwrap();

    let args = [Arg::Int(-4), Arg::Double(2.5), Arg::Str(c"one"), Arg::Int(7), Arg::Str(c"two")];
    assert_eq!(caller.printf(file, c"%d %.1f %s %d %s\n", args), 17);
    let long = Vec::from_iter(0..=255);
    assert_eq!(caller.write(file, &long), 256);
    assert_eq!(caller.control(file, FileOp::Flush), 0);
    assert_eq!(caller.control(file, FileOp::Tell), 273);
    assert_eq!(caller.control(file, FileOp::Seek { offset: -272, whence: 2 }), 0);
    assert_eq!(caller.control(file, FileOp::Unget(b'+'.into())), b'+'.into());
    let mut bytes = [0; 300];
    assert_eq!(caller.read_line(file, &mut bytes), Some(&b"+4 2.5 one 7 two\n"[..]));
    assert_eq!(caller.read(file, &mut bytes), 256);
    assert_eq!(bytes[..256], long);
    assert_eq!((caller.control(file, FileOp::Eof), caller.control(file, FileOp::Error)), (1, 0));
    caller.control(file, FileOp::ClearError);
    assert_eq!((caller.control(file, FileOp::Eof), caller.control(file, FileOp::Close)), (0, 0));
    assert_eq!(caller.remove(&path), 0);
    caller.host_call(function, b"called\0");
    caller.exit(7);
}
