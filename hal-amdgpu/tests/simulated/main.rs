//! What is particular to this back end, on the simulated GPU. The conformance suite has the rest.

#[path = "../support/child.rs"]
mod child;
#[path = "../support/compile.rs"]
mod compile;

mod cost;
mod devices;
mod faults;
mod fixture;
mod images;
mod kernels;
mod pins;
