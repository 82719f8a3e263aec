//! Runs OpenMP offload programs on the offramp runtime.

fn main() {}
