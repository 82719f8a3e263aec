//! Reads the offload wrapper: the container in which clang stores a device image.

use super::{damaged, number, slice};
use crate::{Result, error};

const MAGIC: [u8; 4] = [0x10, 0xff, 0x10, 0xad];
const HEADER_SIZE: u64 = 32;
const ENTRY_SIZE: u64 = 40;

/// Whether `bytes` begin with the signature of clang's offload wrapper.
#[doc(hidden)]
pub fn is_wrapper(bytes: &[u8]) -> bool {
    bytes.starts_with(&MAGIC)
}

/// The image in the wrapper at the start of `bytes`, and whatever follows that wrapper.
pub(super) fn open(bytes: &[u8]) -> Result<(&[u8], &[u8])> {
    let cut_short = || damaged("its wrapper is cut short");
    if !is_wrapper(bytes) {
        return Err(damaged("its wrapper has the wrong signature"));
    }
    let version = number::<4>(bytes, 4).ok_or_else(cut_short)?;
    // Version 2 has a count of entries where version 1 has the entry's size.
    if version != 1 && (version, number::<8>(bytes, 24)) != (2, Some(1)) {
        return Err(error!(
            Unsupported,
            "the device image is in a wrapper of version {version} that offramp does not know; \
             build with clang 16 to 23"
        ));
    }
    contents(bytes).ok_or_else(cut_short)
}

/// As [`open`], once the signature and version are checked. `None` means that something lies
/// outside the wrapper.
fn contents(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let size = number::<8>(bytes, 8).filter(|&size| size >= HEADER_SIZE)?;
    let whole = slice(bytes, 0, size)?;
    let entry = slice(whole, number::<8>(whole, 16)?, ENTRY_SIZE)?;
    let image = slice(whole, number::<8>(entry, 24)?, number::<8>(entry, 32)?)?;
    Some((image, &bytes[whole.len()..]))
}
