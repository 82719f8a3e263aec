//! Asks the HSA runtime who owns an address, and which agents can use it.
//!
//! The runtime returns that list of agents in memory from an allocator that we supply.

use alloc::alloc::{alloc, dealloc};
use alloc::vec::Vec;
use core::alloc::Layout;
use core::ffi::c_void;
use core::ptr::{self, null_mut};

use hsa_sys::{Agent, PointerInfo};
use offramp_core::Result;

use crate::fault;
use crate::hsa::Hsa;

/// Returns what the runtime knows of an address, and the agents that have access to it.
pub(crate) fn inspect(hsa: &Hsa, address: *const c_void) -> Result<(PointerInfo, Vec<Agent>)> {
    fault::check_not_forked()?;
    let mut info = PointerInfo { size: size_of::<PointerInfo>() as u32, ..Default::default() };
    let mut count = 0;
    let mut list = null_mut();
    // SAFETY: `info.size` tells the runtime how much it may write. It either leaves `list` null, or
    // fills a list from `allocate_list` with `count` agents.
    unsafe {
        let allocator = Some(allocate_list as _);
        call!(hsa, hsa_amd_pointer_info(address, &mut info, allocator, &mut count, &mut list))?;
        Ok((info, take_list(list, count as usize)))
    }
}

/// The layout of a list of `size` bytes. A word before the list holds that size, for freeing it.
fn list_layout(size: usize) -> Option<Layout> {
    Layout::array::<usize>(1 + size.div_ceil(size_of::<usize>())).ok()
}

extern "C" fn allocate_list(size: usize) -> *mut c_void {
    // SAFETY: the layout is never empty, and has room for the word that is written.
    unsafe {
        let block = list_layout(size).map_or(null_mut(), |layout| alloc(layout).cast::<usize>());
        if block.is_null() {
            return null_mut();
        }
        block.write(size);
        block.add(1).cast()
    }
}

/// Copies a list of agents and frees it.
///
/// # Safety
/// `list` is null, or came from [`allocate_list`] and holds `count` agents.
unsafe fn take_list(list: *mut Agent, count: usize) -> Vec<Agent> {
    if list.is_null() {
        return Vec::new();
    }
    // SAFETY: the caller promises that the list holds `count` agents and came from `allocate_list`,
    // which put its size in the word before it.
    unsafe {
        let agents = (*ptr::slice_from_raw_parts(list, count)).to_vec();
        let block = list.cast::<usize>().sub(1);
        if let Some(layout) = list_layout(block.read()) {
            dealloc(block.cast(), layout);
        }
        agents
    }
}
