//! Asks the HSA runtime who owns an address, and which agents can use it.
//!
//! The runtime returns that list of agents in memory from an allocator that we supply.

use alloc::boxed::Box;
use alloc::vec::Vec;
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

/// Allocates `size` bytes for a list of agents. One more element lies before the list. Its handle
/// is the length of the whole block, which is needed to free it.
extern "C" fn allocate_list(size: usize) -> *mut c_void {
    let length = 1 + size.div_ceil(size_of::<Agent>());
    let block = alloc::vec![Agent { handle: length as u64 }; length].into_boxed_slice();
    Box::into_raw(block).cast::<Agent>().wrapping_add(1).cast()
}

/// Copies a list of agents and frees it.
///
/// # Safety
/// `list` is null, or came from [`allocate_list`] and holds `count` agents.
unsafe fn take_list(list: *mut Agent, count: usize) -> Vec<Agent> {
    if list.is_null() {
        return Vec::new();
    }
    // SAFETY: the caller promises that the list came from `allocate_list`, which boxed it together
    // with the element before it, and put the box's length there.
    let block = unsafe {
        let start = list.sub(1);
        Box::from_raw(ptr::slice_from_raw_parts_mut(start, (*start).handle as usize))
    };
    block[1..=count].to_vec()
}
