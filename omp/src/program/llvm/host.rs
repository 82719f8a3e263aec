//! Making `omp_get_device_num` work on the host device.
//!
//! Code for the host device links to the program's own libomp, whose `omp_get_device_num` returns
//! the number of the host itself. So before such an image is loaded, its import of that function is
//! rewritten to point to one of ours.

use alloc::vec::Vec;
use core::ffi::{CStr, c_int};

use offramp_core::image::Image;

/// The size of an `Elf64_Sym`.
const SYMBOL_SIZE: usize = 24;

extern "C" fn device_number<const HIGH: c_int, const LOW: c_int>() -> c_int {
    HIGH * 8 + LOW
}

macro_rules! table {
    ($($high:literal)*) => { [$(table!($high: 0 1 2 3 4 5 6 7)),*] };
    ($high:literal: $($low:literal)*) => { [$(device_number::<$high, $low>),*] };
}

/// A function for each of the first 64 devices, which returns that device's number.
static DEVICE_NUMBER_FUNCTIONS: [[extern "C" fn() -> c_int; 8]; 8] = table!(0 1 2 3 4 5 6 7);

/// A copy of `image` in which `omp_get_device_num` returns `number`. It is `None` if the image is
/// not for the CPU or does not import that function.
pub(super) fn with_device_number(image: &Image<'_>, number: usize) -> Option<Vec<u8>> {
    let is_cpu = image.target().machine.is_cpu();
    let function = DEVICE_NUMBER_FUNCTIONS.as_flattened().get(number).filter(|_| is_cpu)?;
    let symbols = image.section(".dynsym")?;
    let names = image.section(".dynstr")?;
    let is_import = |symbol: &&[u8; SYMBOL_SIZE]| {
        let name = u32::from_le_bytes([symbol[0], symbol[1], symbol[2], symbol[3]]) as usize;
        let name = names.get(name..).and_then(|name| CStr::from_bytes_until_nul(name).ok());
        name == Some(c"omp_get_device_num") && symbol[6..8] == [0, 0]
    };
    let import = symbols.as_chunks().0.iter().find(is_import)?;
    let at = import.as_ptr() as usize - image.bytes().as_ptr() as usize;
    let mut bytes = image.bytes().to_vec();
    // Make the symbol a hidden function at an absolute address, which the loader binds with no
    // search.
    bytes[at + 4..at + 8].copy_from_slice(&[0x12, 2, 0xf1, 0xff]);
    bytes[at + 8..at + 16].copy_from_slice(&(*function as usize as u64).to_le_bytes());
    Some(bytes)
}
