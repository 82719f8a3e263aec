//! Finds the PTX in what a program hands to `cuModuleLoadData`.

use std::ffi::CStr;

use crate::settings::SETTINGS;
use crate::status::{Result, Status, abort};

const EM_CUDA: u16 = 190;
/// Where `ptxas -lineinfo` keeps its input, with a NUL in place of each line break.
const PTX_SECTION: &[u8] = b".nv_debug_ptx_txt";

/// # Safety
/// `image` points to a C string or to a whole ELF file. As with the real driver, there is no
/// length to check against.
pub(crate) unsafe fn ptx_of(image: *const u8) -> Result<String> {
    // SAFETY: an ELF header holds a NUL too.
    let text = unsafe { CStr::from_ptr(image.cast()) }.to_bytes();
    if text.starts_with(b"\x7fELF") {
        // SAFETY: the caller's promise.
        return unsafe { ptx_of_cubin(image) };
    }
    let text = str::from_utf8(text).ok().filter(|text| text.contains(".version"));
    Ok(text.ok_or(Status::INVALID_IMAGE)?.to_owned())
}

/// # Safety
/// `image` points to a whole ELF file.
unsafe fn ptx_of_cubin(image: *const u8) -> Result<String> {
    // SAFETY: every range asked for is one that the file's own headers describe.
    let bytes = |offset: usize, len| unsafe { std::slice::from_raw_parts(image.add(offset), len) };
    let field =
        |offset, len| bytes(offset, len).iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte));
    if field(18, 2) != EM_CUDA.into() {
        return Err(Status::INVALID_IMAGE.into());
    }
    // ABI version 8 moved the architecture up by one byte of the flags.
    let arch = field(if field(8, 1) < 8 { 48 } else { 49 }, 1) as u32;
    if arch / 10 != SETTINGS.arch / 10 || arch > SETTINGS.arch {
        return Err(Status::NO_BINARY_FOR_GPU.into());
    }
    let header = |index| field(40, 8) + index * field(58, 2);
    let contents = |index| bytes(field(header(index) + 24, 8), field(header(index) + 32, 8));
    let names = contents(field(62, 2));
    let mut sections = (0..field(60, 2)).filter(|&index| {
        names.get(field(header(index), 4)..).is_some_and(|name| name.starts_with(PTX_SECTION))
    });
    match (sections.next(), sections.next()) {
        (Some(only), None) => Ok(String::from_utf8_lossy(contents(only)).replace('\0', "\n")),
        (None, _) => abort("this cubin holds no PTX to run; link it with `-Xcuda-ptxas -lineinfo`"),
        _ => abort("this cubin was linked from several PTX files; build it with `-foffload-lto`"),
    }
}
