//! The CPU as an offramp device with its own memory.
