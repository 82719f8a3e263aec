//! The routines that count, identify and describe devices.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char, c_int};
use std::fmt::Write;
use std::ptr;

use offramp_core::sync::Mutex;
use offramp_omp_abi::describe;
use offramp_omp_process::{INVALID_DEVICE, Memory};

use crate::state::PROCESS;

/// `omp_access_cgroup`, the only access group that has memory of its own.
const CONTENTION_GROUP: c_int = 0;

/// The uid of the device or host with this number.
fn uid(number: usize) -> Option<&'static str> {
    match PROCESS.device_count() {
        count if number < count => Some(&PROCESS.runtime().device(number)?.info().uid),
        count => (number == count).then_some("HOST"),
    }
}

/// `text` as a C string that is never freed. The same text always gives the same pointer.
fn interned(text: &str) -> *const c_char {
    static TEXTS: Mutex<BTreeSet<CString>> = Mutex::new(BTreeSet::new());
    let text = CString::new(text).unwrap_or_default();
    let mut texts = TEXTS.lock();
    texts.insert(text.clone());
    texts.get(&text).map_or(ptr::null(), |text| text.as_ptr())
}

/// Prints through C's `stdout`, so that the text stays in order with the program's own output.
fn print(text: String) {
    let text = CString::new(text).unwrap_or_default();
    // SAFETY: the format takes one string, which ends in a NUL.
    unsafe { libc::printf(c"%s".as_ptr(), text.as_ptr()) };
}

export! {
    /// libomp's own `omp_get_num_devices` looks the second name up first, on every call.
    fn omp_get_num_devices | __tgt_get_num_devices() -> c_int {
        PROCESS.count_devices_and_prepare() as c_int
    }

    /// Both return the host's number, since this is the host's version of `omp_get_device_num`.
    fn omp_get_initial_device | omp_get_device_num() -> c_int {
        PROCESS.device_count() as c_int
    }

    fn omp_get_uid_from_device(number: c_int) -> *const c_char {
        let number = if number == -1 { Some(PROCESS.device_count()) } else { number.try_into().ok() };
        number.and_then(uid).map_or(ptr::null(), interned)
    }

    fn omp_get_device_from_uid(wanted: *const c_char) -> c_int {
        // SAFETY: the program passes null or a C string.
        let wanted = (!wanted.is_null()).then(|| unsafe { CStr::from_ptr(wanted) }.to_bytes());
        let found = (0..=PROCESS.device_count()).find(|&number| uid(number).map(str::as_bytes) == wanted);
        found.map_or(INVALID_DEVICE, |number| number as c_int)
    }

    /// The most shared memory that a team can have, static and dynamic together.
    fn omp_get_gprivate_limit(number: c_int, group: c_int) -> usize {
        match PROCESS.routine_device("omp_get_gprivate_limit", number) {
            Some(Memory::Device(device)) if group == CONTENTION_GROUP => device.info().max_shared_bytes as usize,
            _ => 0,
        }
    }

    /// Returns whether there was such a device.
    fn __tgt_print_device_info(number: i64) -> c_int {
        let Some(Memory::Device(device)) = PROCESS.routine_device("__tgt_print_device_info", number as c_int)
        else {
            return 0;
        };
        print(describe(device));
        1
    }

    fn ompx_dump_mapping_tables() {
        for device in PROCESS.runtime().known_devices() {
            let mappings = device.mappings();
            let mut text = format!("Device {} has {} mappings\n", device.number(), mappings.len());
            mappings.iter().for_each(|mapping| _ = writeln!(text, "    {mapping}"));
            print(text);
        }
    }
}
