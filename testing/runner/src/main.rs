//! Runs built test programs and benchmarks, with no compiler.

fn main() {}
