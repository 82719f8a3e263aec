//! The error type of every layer: a kind for code to branch on, and a message for people.

use alloc::boxed::Box;
use alloc::format;
use alloc::string::{String, ToString};
use core::fmt;

/// The result of anything in offramp that can fail.
pub type Result<T> = core::result::Result<T, Error>;

/// What went wrong, in terms that hold for every vendor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(all(feature = "defmt", target_os = "none"), derive(defmt::Format))]
#[non_exhaustive]
pub enum ErrorKind {
    /// There is no such driver or device.
    Unavailable,
    /// The device or offramp can never do this.
    Unsupported,
    /// Device or pinned memory has run out.
    OutOfMemory,
    /// An image is damaged.
    InvalidImage,
    /// An image is intact, but was built for another device.
    IncompatibleImage,
    /// An image has no such kernel or variable.
    NotFound,
    /// A setting is malformed or out of range.
    InvalidSetting,
    /// The caller broke a rule.
    InvalidArgument,
    /// Work failed on the device, whose memory can no longer be trusted.
    DeviceFault,
    /// The driver failed in another way.
    Driver,
}

/// A failure, with the driver call and status behind it if there was one.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    call: Option<(&'static str, i64)>,
    address: Option<u64>,
    /// Text that follows the message and the call.
    notes: String,
}

impl Error {
    /// Makes an error. Its message should give the cause and, where there is one, the remedy.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let message = message.to_string();
        Self(Box::new(Details { kind, message, call: None, address: None, notes: String::new() }))
    }

    /// Records the driver function that failed and the status that it returned.
    #[must_use]
    pub fn with_call(mut self, call: &'static str, status: i64) -> Self {
        self.0.call = Some((call, status));
        self
    }

    /// Records the device address at which a kernel faulted.
    #[doc(hidden)]
    #[must_use]
    pub fn with_address(mut self, address: u64) -> Self {
        self.0.address = Some(address);
        self
    }

    /// The device address at which a kernel faulted, if the driver has said.
    #[doc(hidden)]
    pub fn address(&self) -> Option<u64> {
        self.0.address
    }

    /// Adds a clause at the very end of the text.
    #[doc(hidden)]
    #[must_use]
    pub fn with_note(mut self, note: String) -> Self {
        self.0.notes += &format!("; {note}");
        self
    }

    /// Puts what was being done in front of the message.
    #[cold]
    #[must_use]
    pub fn context(mut self, doing: impl fmt::Display) -> Self {
        self.0.message = format!("{doing}: {}", self.0.message);
        self
    }

    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The driver function that failed.
    pub fn call(&self) -> Option<&'static str> {
        self.0.call.map(|(call, _)| call)
    }

    /// The vendor's own status code.
    pub fn status(&self) -> Option<i64> {
        self.0.call.map(|(_, status)| status)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        if let Some((call, status)) = self.0.call {
            write!(f, " ({call} returned {status})")?;
        }
        f.write_str(&self.0.notes)
    }
}

impl core::error::Error for Error {}

#[cfg(all(feature = "defmt", target_os = "none"))]
impl defmt::Format for Error {
    fn format(&self, f: defmt::Formatter<'_>) {
        defmt::write!(f, "{}: {=str} {}", self.0.kind, self.0.message.as_str(), self.0.call);
    }
}

/// Builds an [`Error`] from the name of an [`ErrorKind`] and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, ::core::format_args!($($message)+))
    };
}
