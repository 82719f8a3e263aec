//! The macro with which the two C libraries define their entry points.

/// Defines C functions with LLVM's symbol version, which the library's version script must name.
/// The functions are `unsafe`: their contract is LLVM's ABI, or for `omp_*` routines the OpenMP
/// specification.
///
/// `fn a | b(...)` defines two functions that do the same. Trailing parameters that a function does
/// not read may be left out, since the C calling convention allows a caller to pass more.
#[doc(hidden)]
#[macro_export]
macro_rules! export {
    (@one $name:ident { $(#[$meta:meta])* ($($parameters:tt)*) $($rest:tt)* }) => {
        $(#[$meta])*
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameters)*) $($rest)*

        // `.symver` works only in the object file that defines the function, so it has to be in the
        // same module.
        core::arch::global_asm!(concat!(
            ".symver ", stringify!($name), ", ", stringify!($name), "@@VERS1.0"
        ));
    };
    (@each [$($name:ident)+] $definition:tt) => { $($crate::export!(@one $name $definition);)+ };
    ($($(#[$meta:meta])* fn $($name:ident)|+ ($($parameters:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        $crate::export!(@each [$($name)+] { $(#[$meta])* ($($parameters)*) $(-> $result)? $body });
    )*};
}
