//! What LLVM's device runtime expects of the host.

pub(super) mod launch;
