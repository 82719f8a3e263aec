//! A host that records what it is asked, and a server thread to test clients against.
#![allow(dead_code, unreachable_pub, reason = "each test file uses a part")]

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use offramp_rpc::{Cause, Demand, Fault, File, Generation, HeapBuffer, Host, Layout, Server};

pub fn layout(generation: Generation, ports: u32, lanes: u32) -> Layout {
    Layout::new(generation, Demand { resident_waves: ports, lanes, ports_per_wave: 1 }).unwrap()
}

#[derive(Default)]
pub struct Recorder {
    pub writes: Vec<Vec<u8>>,
    pub faults: Vec<Cause>,
    pub calls: usize,
}

/// What `Recorder` answers to a host call. Every bit of the input matters.
pub fn digest(function: u64, argument: &[u8]) -> u64 {
    let mix = |sum: u64, &byte| (sum ^ u64::from(byte)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    argument.iter().fold(!function, mix)
}

impl Host for Recorder {
    type Bytes = Vec<u8>;

    fn report(&mut self, fault: Fault) {
        self.faults.push(fault.cause);
    }

    fn write(&mut self, _: File, bytes: &[u8]) -> Result<usize, Cause> {
        self.writes.push(bytes.into());
        Ok(bytes.len())
    }

    fn read(&mut self, _: File, bytes: &mut [u8]) -> Result<usize, Cause> {
        bytes.fill(bytes.len() as u8);
        Ok(bytes.len())
    }

    fn call(&mut self, function: u64, argument: &[u8]) -> Result<u64, Cause> {
        self.calls += 1;
        Ok(digest(function, argument))
    }
}

/// Runs `device` while another thread serves `buffer`.
pub fn serve(buffer: &HeapBuffer, host: &mut (impl Host + Send), device: impl FnOnce()) {
    struct StopOnDrop<'a>(&'a AtomicBool);
    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut server = Server::on_heap(buffer.ports());
            while !stop.load(Relaxed) {
                match server.poll(host) {
                    Ok(0) => thread::yield_now(),
                    Ok(_) => {}
                    Err(fault) => {
                        // The client would wait for ever.
                        eprintln!("{fault}");
                        std::process::exit(1);
                    }
                }
            }
        });
        let _stop = StopOnDrop(&stop);
        device();
    });
}

/// A path for this process alone.
pub fn scratch(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("rpc-{}-{name}", std::process::id()))
}

/// Runs `clang-19` in `tests/c`.
pub fn clang(arguments: &str, output: &Path) {
    let status = Command::new("clang-19")
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/c"))
        .args(arguments.split_whitespace())
        .arg("-o")
        .arg(output)
        .status()
        .expect("these tests need clang-19; `cargo xtask test` installs it");
    assert!(status.success(), "clang-19 {arguments} failed");
}
