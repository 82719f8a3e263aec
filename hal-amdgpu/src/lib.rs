//! The AMD GPU back end of offramp, over HSA.
