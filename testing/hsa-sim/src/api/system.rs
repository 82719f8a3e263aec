//! Start-up, shut-down and system-wide queries.

use std::ffi::{c_char, c_void};
use std::sync::LazyLock;

use offramp_testing_support::start_up;

use super::{Attribute, Out, enter, inject_failure, required};
use crate::config::{CONFIG, Release};
use crate::events::{SystemCallback, UserData};
use crate::status::{self, Error, Status};
use crate::{counts, signal, state};

versioned!(
    hsa_init,
    hsa_shut_down,
    hsa_status_string,
    hsa_system_get_info,
    hsa_amd_register_system_event_handler,
);

#[unsafe(no_mangle)]
extern "C" fn hsa_init() -> Status {
    counts::CALLS.add(1);
    // The real runtime, too, reads its variables now.
    LazyLock::force(&CONFIG);
    start_up::start_driver();
    let mut state = state::lock();
    inject_failure()?;
    state.opened += 1;
    Ok(())
}

/// Releases nothing, so that what the program left behind shows in the counts.
#[unsafe(no_mangle)]
extern "C" fn hsa_shut_down() -> Status {
    let mut state = enter()?;
    state.opened -= 1;
    if state.opened == 0 {
        state.events.system_callbacks.clear();
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn hsa_status_string(code: Status, text: Out<'_, *const c_char>) -> Status {
    required(text)?.write(required(status::describe(code))?.as_ptr());
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hsa_system_get_info(attribute: u32, value: *mut c_void) -> Status {
    const VERSION_MAJOR: u32 = 0;
    const VERSION_MINOR: u32 = 1;
    const TIMESTAMP: u32 = 2;
    const TIMESTAMP_FREQUENCY: u32 = 3;
    const SIGNAL_MAX_WAIT: u32 = 4;
    const SVM_SUPPORTED: u32 = 0x201;
    const SVM_ACCESSIBLE_BY_DEFAULT: u32 = 0x202;
    const XNACK_ENABLED: u32 = 0x206;
    const EXTENSION_MAJOR: u32 = 0x207;
    const EXTENSION_MINOR: u32 = 0x208;

    drop(enter()?);
    let answer: Attribute = match (attribute, CONFIG.release) {
        (VERSION_MAJOR | VERSION_MINOR, _) => 1u16.into(),
        (TIMESTAMP, _) => signal::ticks().into(),
        (TIMESTAMP_FREQUENCY, _) => 1_000_000_000u64.into(),
        (SIGNAL_MAX_WAIT, _) => u64::MAX.into(),
        (SVM_SUPPORTED, _) => true.into(),
        (SVM_ACCESSIBLE_BY_DEFAULT, _) | (XNACK_ENABLED, Release::V6_3 | Release::V7) => {
            CONFIG.xnack.into()
        }
        (EXTENSION_MAJOR, Release::V6_3 | Release::V7) => 1u16.into(),
        (EXTENSION_MINOR, Release::V6_3) => 6u16.into(),
        (EXTENSION_MINOR, Release::V7) => 11u16.into(),
        _ => return Err(Error::INVALID_ARGUMENT),
    };
    // SAFETY: the caller gives room for the attribute that it asks for.
    unsafe { answer.write(value) }
}

#[unsafe(no_mangle)]
extern "C" fn hsa_amd_register_system_event_handler(
    callback: Option<SystemCallback>,
    data: UserData,
) -> Status {
    enter()?.events.system_callbacks.push((required(callback)?, data));
    Ok(())
}
