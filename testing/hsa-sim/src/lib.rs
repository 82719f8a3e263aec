//! A simulated AMD GPU behind the HSA API.
