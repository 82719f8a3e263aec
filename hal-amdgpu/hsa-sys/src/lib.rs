//! Bindings to the HSA runtime, loaded at run time.
