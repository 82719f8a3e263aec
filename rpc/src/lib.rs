//! Calls from GPU code to the host.
