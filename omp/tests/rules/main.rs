//! `offramp-omp` through its public interface, on a mock device.

mod faults;
mod fixture;
mod libraries;
mod model;
mod races;
mod random;
mod repeats;
mod steps;
mod threads;
mod warm;
