//! The forms that a setting's text can take, each with its parser.

use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;

use super::{Backends, EarlyStart, Info};
use crate::{Result, error};

/// A way to write a `T`. It serves fields of the types `T` and `Option<T>`.
pub(super) struct Form<T> {
    /// Describes the form. An error message puts the word "give" in front of it.
    accepts: &'static str,
    /// Whether `parse` gets the text as it was written, and not in lower case.
    keeps_case: bool,
    /// Reads text that is trimmed and not empty.
    parse: fn(&str) -> Option<T>,
    show: fn(&T) -> String,
}

impl<T> Form<T> {
    /// Parses the `text` of `variable`, and stores it in `field`. Blank text changes nothing.
    pub(super) fn assign(
        &self,
        field: &mut impl From<T>,
        variable: &str,
        text: &str,
    ) -> Result<()> {
        if text.trim().is_empty() {
            return Ok(());
        }
        let folded = if self.keeps_case { text.into() } else { text.to_ascii_lowercase() };
        let value = (self.parse)(folded.trim()).ok_or_else(|| {
            error!(InvalidSetting, "{variable}={text:?} is not valid: give {}", self.accepts)
        })?;
        *field = value.into();
        Ok(())
    }

    /// The value of a field, as text for a user.
    pub(super) fn describe(&self, field: impl Into<Option<T>>) -> String {
        field.into().as_ref().map_or_else(|| "unset".into(), self.show)
    }
}

/// A form that ignores case, and whose values are shown as Rust prints them.
const fn form<T: ToString>(accepts: &'static str, parse: fn(&str) -> Option<T>) -> Form<T> {
    Form { accepts, keeps_case: false, parse, show: T::to_string }
}

pub(super) const COUNT: Form<u32> = form("a whole number from 0 to 4294967295", count);

pub(super) const POSITIVE: Form<u32> = form("a whole number from 1 to 1048576", |text| {
    count(text).filter(|count| (1..=1 << 20).contains(count))
});

/// A count of things that are all made at the start, and which therefore has a low limit.
pub(super) const SMALL_COUNT: Form<u32> =
    form("a whole number from 0 to 65536", |text| count(text).filter(|&count| count <= 1 << 16));

pub(super) const DEVICE_COUNT: Form<u32> =
    form("a whole number from 0 to 1024", |text| count_or_off(text).filter(|&count| count <= 1024));

/// A count for which `off` means zero.
pub(super) const COUNT_OR_OFF: Form<u32> =
    form("a whole number from 0 to 4294967295, off or unlimited", count_or_off);

/// A bit mask, as a number.
pub(super) const BITS: Form<u32> = form("a sum of bits such as 48 or 0x30, or all", |text| {
    count_or_off(text).or_else(|| text.parse().ok().map(i32::cast_unsigned))
});

/// A size, with an optional unit.
pub(super) const BYTES: Form<usize> =
    form("a size in bytes that is in range, such as 4096, 64K or 1.5GiB", bytes);

/// A size below 4 GiB.
pub(super) const SMALL_BYTES: Form<u32> = form(BYTES.accepts, bytes);

/// How much memory to keep. `off` means none.
pub(super) const POOL_SIZE: Form<usize> =
    form("a size in bytes such as 4096, 64K or 1.5GiB, off or unlimited", |text| {
        if is_off(text) { Some(0) } else { size_limit(text) }
    });

/// A size at which memory stops growing. `off` means no limit.
pub(super) const MEMORY_LIMIT: Form<usize> = form(POOL_SIZE.accepts, size_limit);

/// A size at which a file stops growing. `off` means no limit.
pub(super) const FILE_LIMIT: Form<u64> = form(POOL_SIZE.accepts, size_limit);

pub(super) const SWITCH: Form<bool> = Form {
    show: |&is_on| if is_on { "on" } else { "off" }.into(),
    ..form("on, true, yes or 1, or else off, false, no or 0", |text| match text {
        "on" | "true" | "yes" | "y" | "t" | "all" | "enable" | "enabled" => Some(true),
        _ if is_off(text) => Some(false),
        _ => number(text).map(|number| number != 0),
    })
};

pub(super) const EARLY_START: Form<EarlyStart> = Form {
    accepts: "auto, on or off",
    keeps_case: false,
    parse: |text| match (text, (SWITCH.parse)(text)) {
        ("auto" | "default", _) => Some(EarlyStart::Auto),
        (_, is_on) => Some(if is_on? { EarlyStart::On } else { EarlyStart::Off }),
    },
    show: |choice| format!("{choice:?}").to_ascii_lowercase(),
};

pub(super) const TEXT: Form<String> =
    Form { keeps_case: true, ..form("any text", |text| Some(text.into())) };

pub(super) const INFO: Form<Info> = Form {
    accepts: BITS.accepts,
    keeps_case: false,
    parse: |text| (BITS.parse)(text).map(Info::from_bits_truncate),
    show: |info| format!("{:#x}", info.bits()),
};

pub(super) const BACKENDS: Form<Backends> = Form {
    accepts: "a comma-separated list out of cuda, amdgpu and host, or all",
    keeps_case: false,
    parse: |text| {
        let named = |name: &str| match name {
            "all" => Some(Backends::all()),
            "none" => Some(Backends::empty()),
            _ => Backends::from_name(&name.to_ascii_uppercase()),
        };
        let mut names = text.split([',', ' ']).filter(|name| !name.is_empty()).peekable();
        names.peek()?;
        names.map(named).collect()
    },
    show: |backends| {
        let names: Vec<&str> = backends.iter_names().map(|(name, _)| name).collect();
        if names.is_empty() { "none".into() } else { names.join(",").to_ascii_lowercase() }
    },
};

fn is_off(text: &str) -> bool {
    matches!(text, "off" | "false" | "no" | "n" | "f" | "none" | "disable" | "disabled")
}

fn is_unlimited(text: &str) -> bool {
    matches!(text, "unlimited" | "all" | "max" | "inf" | "-1")
}

fn number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

fn count(text: &str) -> Option<u32> {
    number(text)?.try_into().ok()
}

fn count_or_off(text: &str) -> Option<u32> {
    match text {
        _ if is_off(text) => Some(0),
        _ if is_unlimited(text) => Some(u32::MAX),
        _ => count(text),
    }
}

fn bytes<T: TryFrom<u64>>(text: &str) -> Option<T> {
    let bytes = number(text).or_else(|| {
        let amount = text.trim_end_matches(char::is_alphabetic);
        let unit: u64 = match &text[amount.len()..] {
            "" | "b" | "bytes" => 1,
            "k" | "kb" | "ki" | "kib" => 1 << 10,
            "m" | "mb" | "mi" | "mib" => 1 << 20,
            "g" | "gb" | "gi" | "gib" => 1 << 30,
            "t" | "tb" | "ti" | "tib" => 1 << 40,
            _ => return None,
        };
        let bytes = amount.trim_end().parse::<f64>().ok()? * unit as f64;
        (0.0..u64::MAX as f64).contains(&bytes).then_some(bytes as u64)
    })?;
    bytes.try_into().ok()
}

fn size_limit<T: TryFrom<u64>>(text: &str) -> Option<T> {
    if is_off(text) || is_unlimited(text) {
        (usize::MAX as u64).try_into().ok()
    } else {
        bytes(text)
    }
}
