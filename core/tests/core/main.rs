//! `offramp-core` through its public interface, on a mock device.

mod fuzz;
mod images;
mod mock;
mod pool;
mod settings;
mod streams;
mod typed;
