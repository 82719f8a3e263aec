//! `offramp-omp` through its public interface, on a mock device.

mod faults;
mod fixture;
#[expect(dead_code, reason = "some of it serves only core's tests")]
#[path = "../../../core/tests/core/mock.rs"]
mod mock;
mod model;
mod races;
mod random;
mod steps;
mod threads;
mod warm;
