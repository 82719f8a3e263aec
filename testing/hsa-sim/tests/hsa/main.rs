//! Drives the built library through its C ABI. Each scenario runs in a process of its own.

/// Tests that each scenario aborts with its message.
macro_rules! rejects {
    ($($name:ident, $message:literal, $scenario:expr;)*) => {$(
        #[test]
        fn $name() {
            crate::process::expect_violation($message, $scenario);
        }
    )*};
}

mod behaviour;
mod client;
mod image;
mod process;
mod rules;
