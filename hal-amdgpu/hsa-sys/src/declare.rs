//! Macros that declare each binding together with its C name.
//!
//! In a test build, each macro also generates C assertions about its bindings, which `headers.rs`
//! compiles against AMD's headers. So no binding can go unchecked.

/// Declares C enumerations as integer newtypes. Each group of constants gives its C prefix. A group
/// that ROCr 5.2 lacks also gives a minor version of AMD's interface that has it.
macro_rules! enumerations {
    ($($(#[$doc:meta])* $name:ident: $c:literal {
        $($prefix:literal $(since $minor:literal)? { $($constant:ident = $value:expr),* $(,)? })*
    })*) => {
        $(
            $(#[$doc])*
            #[doc = concat!("\n\n`", $c, "`")]
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            #[repr(transparent)]
            pub struct $name(pub u32);

            impl $name {
                $($(
                    #[doc = concat!("`", $prefix, stringify!($constant), "`")]
                    pub const $constant: Self = Self($value);
                )*)*
            }

            #[cfg(test)]
            c_type!($name = $c);
        )*

        #[cfg(test)]
        pub(crate) fn enumeration_claims(claims: &mut crate::headers::Claims) {
            $(
                claims.layout::<$name>();
                $(
                    let since = 0 $(+ $minor)?;
                    $(claims.constant(concat!($prefix, stringify!($constant)), $value, since);)*
                )*
            )*
        }
    };
}

/// Declares C structures. A field gives its C name with `as` if that differs from its Rust name.
macro_rules! structures {
    ($($(#[$attribute:meta])* $name:ident: $c:literal {
        $($field:ident $(as $c_field:literal)?: $ty:ty),* $(,)?
    })*) => {
        $(
            $(#[$attribute])*
            #[doc = concat!("\n\n`", $c, "`")]
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            #[repr(C)]
            pub struct $name {
                $(#[doc = concat!("`", c_name!($field $($c_field)?), "`")] pub $field: $ty,)*
            }

            #[cfg(test)]
            c_type!($name = $c);
        )*

        #[cfg(test)]
        pub(crate) fn structure_claims(claims: &mut crate::headers::Claims) {
            $(
                claims.layout::<$name>();
                $(claims.field::<$name, $ty>(
                    c_name!($field $($c_field)?),
                    core::mem::offset_of!($name, $field),
                );)*
            )*
        }
    };
}

/// Declares the table of functions.
macro_rules! functions {
    ($(fn $name:ident($($parameter:ident: $ty:ty),* $(,)?) $(-> $result:ty)?;)*) => {
        /// The runtime's functions, each under its C name. ROCr 5.2 has them all.
        #[derive(Clone, Copy, Debug)]
        #[non_exhaustive]
        pub struct Api {
            $(
                #[doc = concat!("`", stringify!($name), "`")]
                pub $name: unsafe extern "C" fn($($parameter: $ty),*) $(-> $result)?,
            )*
        }

        impl Api {
            /// Looks every function up, or names the first that is missing.
            ///
            /// # Safety
            /// `lookup` gives the symbols of an HSA runtime that outlives the table.
            pub unsafe fn load(
                mut lookup: impl FnMut(&CStr) -> Option<NonNull<c_void>>,
            ) -> Result<Self, MissingSymbol> {
                let mut find = |name: &'static str| {
                    let symbol = CStr::from_bytes_with_nul(name.as_bytes()).ok();
                    symbol.and_then(&mut lookup).ok_or(MissingSymbol(name.trim_end_matches('\0')))
                };
                Ok(Self {$(
                    // SAFETY: the caller vouches that the symbol is this function.
                    $name: unsafe {
                        core::mem::transmute_copy(&find(concat!(stringify!($name), "\0"))?)
                    },
                )*})
            }
        }

        #[cfg(test)]
        pub(crate) fn function_claims(claims: &mut crate::headers::Claims) {
            $(claims.function::<unsafe extern "C" fn($($ty),*) $(-> $result)?>(stringify!($name));)*
        }
    };
}

macro_rules! c_name {
    ($field:ident) => {
        stringify!($field)
    };
    ($field:ident $c_field:literal) => {
        $c_field
    };
}

#[cfg(test)]
macro_rules! c_type {
    ($($ty:ty = $c:literal),*) => {$(
        impl crate::headers::CType for $ty {
            fn c_type() -> std::string::String {
                $c.into()
            }
        }
    )*};
}
