//! Finds where the program called the runtime from.
//!
//! Only a tool, the profiler or the checker needs that, and most runs have none. So the entry
//! points do not record it, and it is found by unwinding the stack.

use std::ffi::{c_int, c_void};

type FrameCallback = unsafe extern "C" fn(frame: *mut c_void, found: *mut [usize; 2]) -> c_int;

unsafe extern "C" {
    /// The linker defines these at the start and the end of the code of the file that it links.
    static __ehdr_start: u8;
    static _etext: u8;

    fn _Unwind_Backtrace(visit: FrameCallback, found: *mut [usize; 2]) -> c_int;
    fn _Unwind_GetIP(frame: *mut c_void) -> usize;
    fn _Unwind_GetCFA(frame: *mut c_void) -> usize;
}

/// The innermost return address outside the library that this crate is linked into. It is zero if
/// the stack cannot be unwound.
pub fn return_address() -> usize {
    callers_frame()[0]
}

/// The stack pointer with which that call was made, or zero.
pub(crate) fn stack_pointer() -> usize {
    callers_frame()[1]
}

fn callers_frame() -> [usize; 2] {
    const CONTINUE: c_int = 0;
    const STOP: c_int = 4;
    unsafe extern "C" fn visit(frame: *mut c_void, found: *mut [usize; 2]) -> c_int {
        let ours = &raw const __ehdr_start as usize..=&raw const _etext as usize;
        // SAFETY: `frame` is the unwinder's own context, which is valid during this callback.
        let address = unsafe { _Unwind_GetIP(frame) };
        if ours.contains(&address) {
            return CONTINUE;
        }
        // SAFETY: the unwinder passes on the pointer to `callers_frame`'s own variable.
        unsafe { *found = [address, _Unwind_GetCFA(frame)] };
        STOP
    }
    let mut found = [0; 2];
    // SAFETY: `visit` only writes through the pointer, and `found` outlives the call.
    unsafe { _Unwind_Backtrace(visit, &mut found) };
    found
}
