//! A small kernel that takes the place of a copy inside a graph.
//!
//! For a few kilobytes, a kernel is faster than handing over to a copy engine and back.

use core::ffi::CStr;
use core::ptr;

use offramp_core::Result;

use crate::driver::{Driver, get};
use crate::sys::{Handle, KernelNode, Shape};
use crate::transfer::Transfer;

const WORD: usize = 4;
const THREADS: usize = 256;

/// Each thread copies one 4-byte word.
const CODE: &CStr = c"
.version 6.0
.target sm_50
.address_size 64
.visible .entry offramp_copy(.param .u64 to, .param .u64 from, .param .u64 size) {
    .reg .pred %past;
    .reg .u32 %index, %group, %width, %word;
    .reg .u64 %offset, %size, %to, %from;
    mov.u32 %index, %tid.x;
    mov.u32 %group, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mad.lo.u32 %index, %group, %width, %index;
    mul.wide.u32 %offset, %index, 4;
    ld.param.u64 %size, [size];
    setp.ge.u64 %past, %offset, %size;
    @%past ret;
    ld.param.u64 %from, [from];
    ld.param.u64 %to, [to];
    add.u64 %from, %from, %offset;
    add.u64 %to, %to, %offset;
    ld.volatile.u32 %word, [%from];
    st.u32 [%to], %word;
    ret;
}";

/// The kernel, loaded in one context.
#[derive(Clone, Copy)]
pub(crate) struct CopyKernel {
    pub(crate) module: Handle,
    function: Handle,
}

impl CopyKernel {
    /// Has the driver compile and load the kernel in the current context. That is slow until the
    /// driver's cache on disk has the result.
    pub(crate) fn load(driver: &Driver) -> Result<Self> {
        // SAFETY: the code and the name end in a NUL, and the driver writes only the results.
        unsafe {
            let module = get!(driver.cuModuleLoadData(_, CODE.as_ptr().cast()))?;
            let function = get!(driver.cuModuleGetFunction(_, module, c"offramp_copy".as_ptr()))
                .inspect_err(|_| _ = (driver.cuModuleUnload)(module))?;
            Ok(Self { module, function })
        }
    }

    /// Calls `add` with the graph node that makes this copy. Returns `None` if the addresses or the
    /// size are not multiples of a word.
    pub(crate) fn with_node<T>(self, copy: Transfer, add: impl Fn(&KernelNode) -> T) -> Option<T> {
        let mut arguments = [copy.to, copy.from, copy.size as u64];
        if arguments.iter().any(|number| !number.is_multiple_of(WORD as u64)) {
            return None;
        }
        let mut pointers = arguments.each_mut().map(|it| ptr::from_mut(it).cast());
        let groups = [copy.size.div_ceil(WORD * THREADS) as u32, 1, 1];
        let shape = Shape { groups, threads: [THREADS as u32, 1, 1], shared_bytes: 0 };
        Some(add(&KernelNode::new(self.function, shape, &mut pointers)))
    }
}
