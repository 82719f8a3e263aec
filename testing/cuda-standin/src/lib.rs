//! A strict stand-in for libcuda.so.1.
