//! The forms that a setting's text can take, each with its parser.

use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;

use super::{Backends, Info};

/// A way to write a `T`.
pub(super) trait Value<T> {
    /// Describes the form. An error message puts the word "give" in front of it.
    const ACCEPTS: &'static str;

    /// Whether `parse` gets the text as it was written, and not in lower case.
    const KEEPS_CASE: bool = false;

    /// Reads text that is trimmed and not empty.
    fn parse(text: &str) -> Option<T>;

    fn show(value: &T) -> String;
}

/// A whole number.
pub(super) struct Count;
/// A whole number above zero.
pub(super) struct Positive;
/// A count of things that are all made at the start, and which therefore has a low limit.
pub(super) struct SmallCount;
/// A number of devices.
pub(super) struct DeviceCount;
/// A count for which `off` means zero.
pub(super) struct CountOrOff;
/// A bit mask, as a number.
pub(super) struct Bits;
/// A size, with an optional unit.
pub(super) struct Bytes;
/// How much memory to keep. `off` means none.
pub(super) struct PoolSize;
/// A size at which something stops growing. `off` means no limit.
pub(super) struct SizeLimit;
/// On or off.
pub(super) struct Switch;
/// Any text.
pub(super) struct Text;
/// One of the flag types, each of which has its own form.
pub(super) struct Flags;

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

impl Value<u32> for Count {
    const ACCEPTS: &'static str = "a whole number from 0 to 4294967295";

    fn parse(text: &str) -> Option<u32> {
        number(text)?.try_into().ok()
    }

    fn show(value: &u32) -> String {
        value.to_string()
    }
}

impl Value<u32> for Positive {
    const ACCEPTS: &'static str = "a whole number from 1 to 1048576";

    fn parse(text: &str) -> Option<u32> {
        Count::parse(text).filter(|count| (1..=1 << 20).contains(count))
    }

    fn show(value: &u32) -> String {
        value.to_string()
    }
}

impl Value<u32> for SmallCount {
    const ACCEPTS: &'static str = "a whole number from 0 to 65536";

    fn parse(text: &str) -> Option<u32> {
        Count::parse(text).filter(|&count| count <= 1 << 16)
    }

    fn show(value: &u32) -> String {
        value.to_string()
    }
}

impl Value<u32> for DeviceCount {
    const ACCEPTS: &'static str = "a whole number from 0 to 1024";

    fn parse(text: &str) -> Option<u32> {
        if is_off(text) { Some(0) } else { Count::parse(text).filter(|&count| count <= 1024) }
    }

    fn show(value: &u32) -> String {
        value.to_string()
    }
}

impl Value<u32> for CountOrOff {
    const ACCEPTS: &'static str = "a whole number from 0 to 4294967295, off or unlimited";

    fn parse(text: &str) -> Option<u32> {
        match text {
            _ if is_off(text) => Some(0),
            _ if is_unlimited(text) => Some(u32::MAX),
            _ => Count::parse(text),
        }
    }

    fn show(value: &u32) -> String {
        value.to_string()
    }
}

impl Value<u32> for Bits {
    const ACCEPTS: &'static str = "a sum of bits such as 48 or 0x30, or all";

    fn parse(text: &str) -> Option<u32> {
        CountOrOff::parse(text).or_else(|| text.parse().ok().map(i32::cast_unsigned))
    }

    fn show(value: &u32) -> String {
        value.to_string()
    }
}

impl<T: TryFrom<u64> + ToString> Value<T> for Bytes {
    const ACCEPTS: &'static str = "a size in bytes that is in range, such as 4096, 64K or 1.5GiB";

    fn parse(text: &str) -> Option<T> {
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

    fn show(value: &T) -> String {
        value.to_string()
    }
}

impl Value<usize> for PoolSize {
    const ACCEPTS: &'static str = "a size in bytes such as 4096, 64K or 1.5GiB, off or unlimited";

    fn parse(text: &str) -> Option<usize> {
        match text {
            _ if is_off(text) => Some(0),
            _ if is_unlimited(text) => Some(usize::MAX),
            _ => Bytes::parse(text),
        }
    }

    fn show(value: &usize) -> String {
        value.to_string()
    }
}

impl<T: TryFrom<u64> + ToString> Value<T> for SizeLimit {
    const ACCEPTS: &'static str = PoolSize::ACCEPTS;

    fn parse(text: &str) -> Option<T> {
        if is_off(text) || is_unlimited(text) {
            (usize::MAX as u64).try_into().ok()
        } else {
            Bytes::parse(text)
        }
    }

    fn show(value: &T) -> String {
        value.to_string()
    }
}

impl Value<bool> for Switch {
    const ACCEPTS: &'static str = "on, true, yes or 1, or else off, false, no or 0";

    fn parse(text: &str) -> Option<bool> {
        match text {
            "on" | "true" | "yes" | "y" | "t" | "all" | "enable" | "enabled" => Some(true),
            _ if is_off(text) => Some(false),
            _ => number(text).map(|number| number != 0),
        }
    }

    fn show(value: &bool) -> String {
        if *value { "on" } else { "off" }.into()
    }
}

impl Value<String> for Text {
    const ACCEPTS: &'static str = "any text";
    const KEEPS_CASE: bool = true;

    fn parse(text: &str) -> Option<String> {
        Some(text.into())
    }

    fn show(value: &String) -> String {
        value.clone()
    }
}

impl Value<Info> for Flags {
    const ACCEPTS: &'static str = Bits::ACCEPTS;

    fn parse(text: &str) -> Option<Info> {
        Bits::parse(text).map(Info::from_bits_truncate)
    }

    fn show(value: &Info) -> String {
        format!("{:#x}", value.bits())
    }
}

impl Value<Backends> for Flags {
    const ACCEPTS: &'static str = "a comma-separated list out of cuda, amdgpu and host, or all";

    fn parse(text: &str) -> Option<Backends> {
        let named = |name: &str| match name {
            "all" => Some(Backends::all()),
            "none" => Some(Backends::empty()),
            _ => Backends::from_name(&name.to_ascii_uppercase()),
        };
        let mut names = text.split([',', ' ']).filter(|name| !name.is_empty()).peekable();
        names.peek()?;
        names.map(named).collect()
    }

    fn show(value: &Backends) -> String {
        let names: Vec<&str> = value.iter_names().map(|(name, _)| name).collect();
        if names.is_empty() { "none".into() } else { names.join(",").to_ascii_lowercase() }
    }
}

impl<T, F: Value<T>> Value<Option<T>> for Option<F> {
    const ACCEPTS: &'static str = F::ACCEPTS;
    const KEEPS_CASE: bool = F::KEEPS_CASE;

    fn parse(text: &str) -> Option<Option<T>> {
        F::parse(text).map(Some)
    }

    fn show(value: &Option<T>) -> String {
        value.as_ref().map_or_else(|| "unset".into(), F::show)
    }
}
