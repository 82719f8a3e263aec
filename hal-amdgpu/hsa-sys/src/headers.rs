//! Has a C compiler check every binding against AMD's headers.

use core::ffi::{c_char, c_void};
use std::io::Write;
use std::process::{Command, Stdio};
use std::string::String;
use std::{format, vec};

/// A Rust type with a counterpart in C.
pub(crate) trait CType {
    fn c_type() -> String;
}

c_type!(() = "void", c_void = "void", c_char = "char", i32 = "int", i64 = "int64_t");
c_type!(bool = "_Bool", u16 = "uint16_t", u32 = "uint32_t", u64 = "uint64_t", usize = "size_t");

impl<T: CType> CType for *mut T {
    fn c_type() -> String {
        format!("{} *", T::c_type())
    }
}

impl<T: CType> CType for *const T {
    fn c_type() -> String {
        format!("{} const *", T::c_type())
    }
}

impl<T: CType, const N: usize> CType for [T; N] {
    fn c_type() -> String {
        format!("{}[{N}]", T::c_type())
    }
}

/// A function pointer that may be null.
impl<T: CType> CType for Option<T> {
    fn c_type() -> String {
        T::c_type()
    }
}

macro_rules! function_pointers {
    ($($first:ident $($rest:ident)*)?) => {
        impl<R: CType, $($first: CType, $($rest: CType),*)?> CType
            for unsafe extern "C" fn($($first, $($rest),*)?) -> R
        {
            fn c_type() -> String {
                let parameters: vec::Vec<String> = vec![$($first::c_type(), $($rest::c_type()),*)?];
                format!("__typeof__({} (*)({}))", R::c_type(), parameters.join(", "))
            }
        }
        $(function_pointers!($($rest)*);)?
    };
}

function_pointers!(A B C D E F G H);

/// C source that compiles only if every claim holds.
#[derive(Default)]
pub(crate) struct Claims(String);

impl Claims {
    fn claim(&mut self, truth: &str) {
        self.0 += &format!("_Static_assert({truth}, \"{truth}\");\n");
    }

    fn has_type<T: CType>(&mut self, value: &str) {
        self.claim(&format!("__builtin_types_compatible_p(__typeof__({value}), {})", T::c_type()));
    }

    pub(crate) fn layout<T: CType>(&mut self) {
        let name = T::c_type();
        let size = size_of::<T>();
        let align = align_of::<T>();
        self.claim(&format!("sizeof({name}) == {size} && _Alignof({name}) == {align}"));
    }

    pub(crate) fn field<T: CType, F: CType>(&mut self, field: &str, offset: usize) {
        self.claim(&format!("offsetof({}, {field}) == {offset}", T::c_type()));
        self.has_type::<F>(&format!("(({} *)0)->{field}", T::c_type()));
    }

    pub(crate) fn constant(&mut self, name: &str, value: u32, since: u32) {
        self.0 += &format!("#if HSA_AMD_INTERFACE_VERSION_MINOR >= {since}\n");
        self.claim(&format!("(uint32_t){name} == {value}u"));
        self.0 += "#endif\n";
    }

    pub(crate) fn function<F: CType>(&mut self, name: &str) {
        self.has_type::<F>(&format!("&{name}"));
    }

    /// The compiler's complaints, if it has any. `CPATH` selects other headers than the system's.
    fn check(&self) -> Result<(), String> {
        let mut compiler = Command::new("cc")
            .args(["-fsyntax-only", "-xc", "-"])
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .expect("this test needs a C compiler named cc");
        let source = format!("#include <hsa/hsa.h>\n#include <hsa/hsa_ext_amd.h>\n{}", self.0);
        // A compiler that stops reading has failed, and says why below.
        let _ = compiler.stdin.take().unwrap().write_all(source.as_bytes());
        let output = compiler.wait_with_output().unwrap();
        output.status.success().then_some(()).ok_or(String::from_utf8_lossy(&output.stderr).into())
    }
}

#[test]
fn every_binding_matches_the_headers() {
    if let Err(why) = Claims::default().check() {
        panic!("the HSA headers are missing; install libhsa-runtime-dev\n{why}");
    }
    let mut claims = Claims::default();
    crate::values::enumeration_claims(&mut claims);
    crate::structs::structure_claims(&mut claims);
    crate::api::function_claims(&mut claims);
    claims.check().unwrap_or_else(|why| panic!("{why}"));
}

#[test]
fn a_wrong_binding_is_caught() {
    let wrong: [fn(&mut Claims); 4] = [
        |claims| claims.constant("HSA_STATUS_INFO_BREAK", 2, 0),
        |claims| claims.field::<crate::Queue, u32>("size", 28),
        |claims| claims.field::<crate::Queue, u64>("size", 24),
        |claims| claims.function::<unsafe extern "C" fn(u64) -> i64>("hsa_signal_load_scacquire"),
    ];
    for state in wrong {
        let mut claims = Claims::default();
        state(&mut claims);
        let complaint = claims.check().unwrap_err();
        assert!(complaint.contains("static assertion failed"), "{complaint}");
    }
}
