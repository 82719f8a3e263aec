//! Gives the library the real driver's name.

fn main() {
    // Never unloaded, because stream threads outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1,-z,nodelete");
    // The back end looks its functions up by name, also where a test has them linked in.
    println!("cargo::rustc-link-arg-tests=-Wl,--export-dynamic");
    println!("cargo::rerun-if-changed=build.rs");
}
