//! Where the program called this library from. Found by unwinding, so that no export has to note it
//! for the sake of a tool that is rarely there.

use std::ffi::{c_int, c_void};

type FrameCallback = unsafe extern "C" fn(frame: *mut c_void, found: *mut usize) -> c_int;

unsafe extern "C" {
    /// The linker puts these around this library's code.
    static __ehdr_start: u8;
    static _etext: u8;

    fn _Unwind_Backtrace(visit: FrameCallback, found: *mut usize) -> c_int;
    fn _Unwind_GetIP(frame: *mut c_void) -> usize;
}

/// The innermost return address outside this library; zero if the stack cannot be walked.
pub fn return_address() -> usize {
    const CONTINUE: c_int = 0;
    const STOP: c_int = 4;
    unsafe extern "C" fn visit(frame: *mut c_void, found: *mut usize) -> c_int {
        let ours = &raw const __ehdr_start as usize..=&raw const _etext as usize;
        // SAFETY: the unwinder passes a frame of its own.
        let address = unsafe { _Unwind_GetIP(frame) };
        if ours.contains(&address) {
            return CONTINUE;
        }
        // SAFETY: the unwinder passes on the pointer that it was given.
        unsafe { *found = address };
        STOP
    }
    let mut found = 0;
    // SAFETY: `visit` writes one word through the pointer.
    unsafe { _Unwind_Backtrace(visit, &mut found) };
    found
}
