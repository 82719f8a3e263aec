//! Decodes what each clang generation passes to an offload runtime.
