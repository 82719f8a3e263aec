//! The forms that a setting's text can take.

use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;

use super::{Backends, Info};

/// A way to write a `T`.
pub(super) trait Value<T> {
    /// Completes "give ...".
    const ACCEPTS: &'static str;

    /// Whether `parse` gets the text as it was written, and not in lower case.
    const KEEPS_CASE: bool = false;

    /// Reads text that is trimmed and not empty.
    fn parse(text: &str) -> Option<T>;

    fn show(value: &T) -> String;
}

pub(super) struct Count;
pub(super) struct Positive;
/// A count of things that are all made at once.
pub(super) struct Few;
pub(super) struct Bytes;
pub(super) struct Switch;
pub(super) struct Text;
/// A type with a form of its own.
pub(super) struct Word;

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

impl Value<u32> for Few {
    const ACCEPTS: &'static str = "a whole number from 0 to 65536";

    fn parse(text: &str) -> Option<u32> {
        Count::parse(text).filter(|&count| count <= 1 << 16)
    }

    fn show(value: &u32) -> String {
        value.to_string()
    }
}

impl<T: TryFrom<u64> + ToString> Value<T> for Bytes {
    const ACCEPTS: &'static str = "a size in bytes that is in range, such as 4096, 64K or 1MiB";

    fn parse(text: &str) -> Option<T> {
        let bytes = number(text).or_else(|| {
            let (digits, unit) = text.split_at(text.find(char::is_alphabetic)?);
            let shift = match unit {
                "b" => 0,
                "k" | "kb" | "kib" => 10,
                "m" | "mb" | "mib" => 20,
                "g" | "gb" | "gib" => 30,
                "t" | "tb" | "tib" => 40,
                _ => return None,
            };
            number(digits.trim_end())?.checked_mul(1 << shift)
        })?;
        bytes.try_into().ok()
    }

    fn show(value: &T) -> String {
        value.to_string()
    }
}

impl Value<bool> for Switch {
    const ACCEPTS: &'static str = "on, true, yes or 1, or else off, false, no or 0";

    fn parse(text: &str) -> Option<bool> {
        match text {
            "on" | "true" | "yes" | "1" => Some(true),
            "off" | "false" | "no" | "0" => Some(false),
            _ => None,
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

impl Value<Info> for Word {
    const ACCEPTS: &'static str = "a sum of bits such as 48 or 0x30, or -1 for all";

    fn parse(text: &str) -> Option<Info> {
        let bits = if text == "-1" { u32::MAX } else { Count::parse(text)? };
        Some(Info::from_bits_truncate(bits))
    }

    fn show(value: &Info) -> String {
        format!("{:#x}", value.bits())
    }
}

impl Value<Backends> for Word {
    const ACCEPTS: &'static str = "a comma-separated list out of cuda, amdgpu and host";

    fn parse(text: &str) -> Option<Backends> {
        text.split(',').map(|name| Backends::from_name(&name.trim().to_ascii_uppercase())).collect()
    }

    fn show(value: &Backends) -> String {
        let names: Vec<&str> = value.iter_names().map(|(name, _)| name).collect();
        names.join(",").to_ascii_lowercase()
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
