c_compiler: [gcc]
c_compiler_version: ["14"]
# The package runs on this release of glibc and on later ones.
c_stdlib: [sysroot]
c_stdlib_version: ["2.28"]
rust_compiler: [rust]
rust_compiler_version: ["1.95"]
