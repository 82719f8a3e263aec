//! The vendor's handles, for LLVM's interop objects.

use std::ffi::{c_char, c_int};

use offramp_core::Stream;
use offramp_omp_abi::export;

use super::{SUCCESS, status};

/// The `__tgt_async_info` of an interop object. LLVM hands its first word to the program as the
/// vendor's stream, and never gives it back to us with work.
#[repr(C)]
struct ForeignQueue {
    native: usize,
    stream: Box<dyn Stream>,
}

/// `__tgt_device_info`.
#[repr(C)]
struct Handles {
    context: usize,
    device: usize,
}

export! {
    fn __tgt_rtl_init_async_info(id: c_int, queue: *mut Box<ForeignQueue>) -> c_int {
        status(id, |_, device| {
            let mut stream = device.context()?.stream()?;
            let native = stream.native();
            // SAFETY: LLVM passes the address of a pointer, for this call to fill in.
            unsafe { queue.write(Box::new(ForeignQueue { native, stream })) };
            Ok(())
        })
    }

    /// Dropping the stream waits for the program's work on it, and frees it.
    fn __tgt_rtl_release_async_info(_id: c_int, _queue: Option<Box<ForeignQueue>>) -> c_int {
        SUCCESS
    }

    fn __tgt_rtl_init_device_info(id: c_int, handles: &mut Handles, problem: &mut *const c_char) -> c_int {
        *problem = c"".as_ptr();
        status(id, |_, device| {
            let native = device.context()?.device().native();
            *handles = Handles { context: native.context, device: native.device };
            Ok(())
        })
    }
}
