//! Device, queue, stream and signal traits, and all that GPU vendors share.
