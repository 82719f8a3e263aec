//! Allocating, copying and pinning memory.

use std::ffi::c_int;

use offramp_core::hal::{Address, Direction, MemoryKind};
use offramp_core::stream::{Piece, Rect};
use offramp_omp::observe::Site;
use offramp_omp_abi::export;

use super::{SUCCESS, on_device, status};
use crate::placement::start_of;
use crate::queue::{AsyncInfo, Download};

/// Two values of `TargetAllocTy`. The other two both mean the device's own memory.
const HOST: c_int = 1;
const SHARED: c_int = 2;

/// # Safety
/// Both sides of the piece stay valid until the work has finished.
unsafe fn upload(id: c_int, piece: Piece, info: Option<&mut AsyncInfo>) -> c_int {
    status(id, |plugin, device| {
        // SAFETY: the caller keeps both sides valid until the queue has finished.
        plugin.queues(device).issue(device, info, |_, work| unsafe { work.stream.upload(&[piece]) })
    })
}

/// Issues a download, and records it for an event that may follow.
///
/// # Safety
/// Both sides of the piece stay valid until the work has finished.
unsafe fn download(id: c_int, piece: Piece, info: Option<&mut AsyncInfo>) -> c_int {
    status(id, |plugin, device| {
        plugin.queues(device).issue(device, info, |queue, work| {
            let bytes = piece.device..piece.device + piece.size as Address;
            let unfinished_kernels = plugin.queues(device).kernels_using(bytes, queue);
            work.last_download = Some(Download { piece, unfinished_kernels });
            // SAFETY: the caller keeps both sides valid until the queue has finished.
            unsafe { work.stream.download(&[piece]) }
        })
    })
}

/// Copies between two devices, and waits for the copy. It first waits for the work in `info`, which
/// belongs to the source device.
///
/// # Safety
/// Both sides of `rect` are valid.
unsafe fn exchange([from, to]: [c_int; 2], rect: &Rect, info: Option<&mut AsyncInfo>) -> c_int {
    status(from, |plugin, source| {
        if let Some(info) = info {
            plugin.queues(source).return_if_idle(source.context()?, info, true)?;
        }
        // SAFETY: both sides are valid now, and these copies finish before they return.
        unsafe {
            if from == to {
                source.copy(&Site::default(), Direction::Within, rect)
            } else {
                plugin.device(to)?.copy_from(&Site::default(), source, rect)
            }
        }
    })
}

export! {
    fn __tgt_rtl_data_alloc(id: c_int, size: usize, host: usize, kind: c_int) -> Address {
        let kind = match kind {
            HOST => MemoryKind::Pinned,
            SHARED => MemoryKind::Managed,
            _ => MemoryKind::Device,
        };
        let address = on_device(id, |plugin, device| {
            let address = if kind == MemoryKind::Device && host != 0 {
                plugin.placements(device).allocate(device, host, size)
            } else {
                device.allocate(&Site::default(), kind, size)
            };
            address.map_err(|error| error.context(format_args!("cannot allocate {size} bytes")))
        });
        address.unwrap_or(0)
    }

    fn __tgt_rtl_data_delete(id: c_int, address: Address, _kind: c_int) -> c_int {
        status(id, |plugin, device| {
            // libomp's allocators pass the current default device, which may not be the one that
            // allocated. So every device is asked whether it owns the address.
            let mut owners = [device].into_iter().chain(plugin.runtime.known_devices());
            let found = owners.find_map(|device| Some((device, start_of(device, address)?)));
            let (owner, start) = found.unwrap_or((device, address));
            // SAFETY: LLVM has waited for the work that used it.
            unsafe { owner.free(&Site::default(), start) }
        })
    }

    fn __tgt_rtl_data_submit(id: c_int, to: Address, from: *mut u8, size: usize) -> c_int {
        // SAFETY: LLVM keeps both sides valid until it has waited for the copy.
        unsafe { upload(id, Piece::new(from, to, size), None) }
    }

    fn __tgt_rtl_data_submit_async(
        id: c_int, to: Address, from: *mut u8, size: usize, info: Option<&mut AsyncInfo>,
    ) -> c_int {
        // SAFETY: LLVM keeps both sides valid until it has waited for the copy.
        unsafe { upload(id, Piece::new(from, to, size), info) }
    }

    fn __tgt_rtl_data_retrieve(id: c_int, to: *mut u8, from: Address, size: usize) -> c_int {
        // SAFETY: LLVM keeps both sides valid until it has waited for the copy.
        unsafe { download(id, Piece::new(to, from, size), None) }
    }

    fn __tgt_rtl_data_retrieve_async(
        id: c_int, to: *mut u8, from: Address, size: usize, info: Option<&mut AsyncInfo>,
    ) -> c_int {
        // SAFETY: LLVM keeps both sides valid until it has waited for the copy.
        unsafe { download(id, Piece::new(to, from, size), info) }
    }

    /// Any two devices can exchange data. Those with no direct path copy through the host.
    fn __tgt_rtl_is_data_exchangable(_source: c_int, _target: c_int) -> c_int {
        1
    }

    fn __tgt_rtl_data_exchange(source: c_int, from: Address, target: c_int, to: Address, size: usize) -> c_int {
        // SAFETY: LLVM keeps both sides valid until it has waited for the copy.
        unsafe { exchange([source, target], &Rect::new(to, from, size), None) }
    }

    fn __tgt_rtl_data_exchange_async(
        source: c_int, from: Address, target: c_int, to: Address, size: usize,
        info: Option<&mut AsyncInfo>,
    ) -> c_int {
        // SAFETY: LLVM keeps both sides valid until it has waited for the copy.
        unsafe { exchange([source, target], &Rect::new(to, from, size), info) }
    }

    fn __tgt_rtl_data_lock(id: c_int, host: usize, size: usize, locked: &mut Address) -> c_int {
        // SAFETY: the program keeps the range until it unlocks it.
        status(id, |_, device| unsafe { device.pin(host, size) }.map(|address| *locked = address))
    }

    fn __tgt_rtl_data_unlock(id: c_int, host: usize) -> c_int {
        // SAFETY: the program has waited for the work that used the range.
        status(id, |_, device| unsafe { device.unpin(host) })
    }

    /// LLVM offers the plugin a chance to pin mapped memory. Copies are staged, so there is no
    /// need.
    fn __tgt_rtl_data_notify_mapped | __tgt_rtl_data_notify_unmapped() -> c_int {
        SUCCESS
    }
}
