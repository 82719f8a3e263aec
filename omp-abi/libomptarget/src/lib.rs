//! offramp as `libomptarget.so`.
//!
//! Each export turns its C arguments into one call of `offramp-omp`. A panic cannot unwind out of
//! an `extern "C"` function: it ends the process with its message.

/// Defines C functions at LLVM's symbol version. Their safety contract is the compiler's ABI, or
/// the OpenMP specification's for `omp_*` routines.
macro_rules! export {
    ($($(#[$meta:meta])* fn $name:ident($($parameters:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        $(#[$meta])*
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameters)*) $(-> $result)? $body

        // This only takes effect in the object file that has the function, hence in its module.
        core::arch::global_asm!(concat!(
            ".symver ", stringify!($name), ", ", stringify!($name), "@@VERS1.0"
        ));
    )*};
}

mod constructs;
mod data;
mod devices;
mod initial_thread;
mod interop;
mod kernels;
mod libomp;
mod memory;
mod nowait;
mod policy;
mod process;
mod refused;
mod transfers;
