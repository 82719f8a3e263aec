//! Sharing device memory with another process. A handle names a whole allocation, whatever address
//! within it was given.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::{Arc, Mutex, Weak};

use super::memory::free;
use super::{Out, allocating, fallible};
use crate::context::Context;
use crate::lock;
use crate::memory::{Kind, Region};
use crate::status::{Result, Status, require};

/// `CUipcMemHandle`: the process and its descriptor of a file that has the allocation's bytes.
#[repr(C)]
struct MemoryHandle {
    process: u64,
    descriptor: u64,
    len: u64,
    unused: [u64; 5],
}

/// The file of each allocation that has been given a handle, by the allocation's address.
static EXPORTED: Mutex<BTreeMap<u64, (Weak<Region>, File)>> = Mutex::new(BTreeMap::new());

fn export(region: &Region) -> Result<File> {
    // SAFETY: the name ends in a NUL.
    let descriptor = unsafe { libc::memfd_create(c"cuda-standin".as_ptr(), libc::MFD_CLOEXEC) };
    require(descriptor >= 0, "there is no descriptor for the handle")?;
    // SAFETY: the descriptor is new, and the region has `len` bytes at the located address.
    let (mut file, bytes) = unsafe {
        let start = region.locate(region.address, region.len).ok_or(Status::INVALID_VALUE)?;
        (File::from_raw_fd(descriptor), std::slice::from_raw_parts(start, region.len as usize))
    };
    file.write_all(bytes).map_err(|error| Status::OUT_OF_MEMORY.because(error))?;
    region.map_file(&file).map(|()| file)
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcGetMemHandle(handle: Out<MemoryHandle>, address: u64) -> Status {
    fallible("cuIpcGetMemHandle", || {
        Context::current()?.drain();
        let region = Region::containing(address).ok_or(Status::INVALID_VALUE)?;
        let mut exported = lock(&EXPORTED);
        exported.retain(|_, (region, _)| region.upgrade().is_some_and(|it| !it.is_freed()));
        let descriptor = match exported.get(&region.address) {
            Some((_, file)) => file.as_raw_fd(),
            None => {
                let entry = (Arc::downgrade(&region), export(&region)?);
                exported.entry(region.address).or_insert(entry).1.as_raw_fd()
            }
        };
        let (process, descriptor) = (std::process::id().into(), descriptor as u64);
        handle.put(MemoryHandle { process, descriptor, len: region.len, unused: [0; 5] })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcOpenMemHandle_v2(address: Out<u64>, handle: MemoryHandle, flags: u32) -> Status {
    allocating("cuIpcOpenMemHandle", || {
        let (context, MemoryHandle { process, descriptor, len, .. }) =
            (Context::current()?, handle);
        require(flags == 1, "the flags must be CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS")?;
        if process == u64::from(std::process::id()) {
            return Err(Status::INVALID_CONTEXT.because("the handle is this process's own"));
        }
        let path = format!("/proc/{process}/fd/{descriptor}");
        let file = File::options().read(true).write(true).open(path);
        let file = file.map_err(|error| Status::INVALID_HANDLE.because(error))?;
        let region = Region::allocate(&context, Kind::Device, len)?;
        region
            .map_file(&file)
            .and_then(|()| address.put(region.address))
            .inspect_err(|_| region.free())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcCloseMemHandle(address: u64) -> Status {
    free("cuIpcCloseMemHandle", address, &[Kind::Device])
}
