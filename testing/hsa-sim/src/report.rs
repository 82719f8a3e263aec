//! Messages on stderr. Each is one `write`, so it works in signal handlers and during exit.

use std::fmt::Arguments;

pub(crate) fn write(text: &str) {
    // SAFETY: the pointer and length are those of `text`.
    unsafe { libc::write(libc::STDERR_FILENO, text.as_ptr().cast(), text.len()) };
}

/// Explains something that HSA allows, such as a kernel's fault.
pub(crate) fn note(message: Arguments<'_>) {
    write(&format!("hsa-sim note: {message}\n"));
}

#[cold]
pub(crate) fn abort(message: Arguments<'_>) -> ! {
    write(&format!("hsa-sim: {message}\n"));
    std::process::abort()
}
