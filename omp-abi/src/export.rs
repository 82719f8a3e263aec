//! The macro with which the two C libraries define their entry points.

/// Defines C functions with LLVM's symbol version, which the library's version script must name.
/// The functions are `unsafe`: their contract is LLVM's ABI, or for `omp_*` routines the OpenMP
/// specification.
#[doc(hidden)]
#[macro_export]
macro_rules! export {
    ($($(#[$meta:meta])* fn $name:ident($($parameters:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        $(#[$meta])*
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameters)*) $(-> $result)? $body

        // `.symver` works only in the object file that defines the function, so it has to be in the
        // same module.
        core::arch::global_asm!(concat!(
            ".symver ", stringify!($name), ", ", stringify!($name), "@@VERS1.0"
        ));
    )*};
}
