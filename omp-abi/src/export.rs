//! How the libraries beside this crate define their entry points.

/// Defines C functions at LLVM's symbol version, which the library's version script must name.
/// Their safety contract is LLVM's ABI, or the OpenMP specification's for `omp_*` routines.
#[doc(hidden)]
#[macro_export]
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
