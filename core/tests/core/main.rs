//! `offramp-core` through its public interface, on a mock device.

mod images;
mod pool;
mod settings;
mod streams;
mod typed;
