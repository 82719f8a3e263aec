//! Explains why the HSA runtime has no GPU for us.
//!
//! ROCr gives the same answer whether there is no AMD GPU or there is one that cannot be used. Only
//! the second case deserves a warning, so we look at the driver's device file to tell them apart.

use offramp_core::ErrorKind::{self, Driver, Unavailable};

/// The result of opening the amdgpu driver's device file.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "std"), allow(dead_code, reason = "only `std` can open the file"))]
enum Access {
    Absent,
    Denied,
    Granted,
}

/// Returns the kind of error, and the reason why the runtime did not start or found no GPU.
#[cfg(feature = "std")]
pub(crate) fn explain() -> (ErrorKind, &'static str) {
    let access = match std::fs::File::options().read(true).write(true).open("/dev/kfd") {
        Ok(_) => Access::Granted,
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => Access::Denied,
        Err(_) => Access::Absent,
    };
    diagnose(access, std::env::var("ROCR_VISIBLE_DEVICES").ok().as_deref())
}

/// Without `std` we cannot open the file, so we assume that there is no driver.
#[cfg(not(feature = "std"))]
pub(crate) fn explain() -> (ErrorKind, &'static str) {
    diagnose(Access::Absent, None)
}

fn diagnose(access: Access, visible_devices: Option<&str>) -> (ErrorKind, &'static str) {
    // ROCr stops reading the list at the first item that is neither a number nor a GPU's UUID.
    let names_a_gpu = |list: &str| {
        list.starts_with(|first: char| first.is_ascii_digit()) || list.starts_with("GPU-")
    };
    match access {
        Access::Absent => (Unavailable, "there is no amdgpu driver, as there is no /dev/kfd"),
        _ if visible_devices.is_some_and(|list| !names_a_gpu(list.trim())) => {
            (Unavailable, "ROCR_VISIBLE_DEVICES hides every GPU")
        }
        Access::Denied => (
            Driver,
            "this user has no right to open /dev/kfd; join the group that owns it, which is \
             usually render or video",
        ),
        Access::Granted => (
            Driver,
            "the amdgpu driver is there, but this ROCm may be too old for the GPU; update ROCm, \
             and check ROCR_VISIBLE_DEVICES and the right to open /dev/dri/renderD*",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_gpu_that_is_absent_or_hidden_on_purpose_is_unavailable() {
        for access in [Access::Denied, Access::Granted] {
            for list in [None, Some("0,1"), Some("GPU-4e")] {
                assert_eq!(diagnose(access, list).0, Driver);
                assert_eq!(diagnose(Access::Absent, list).0, Unavailable);
            }
            for list in ["", "-1", "NoDevFiles"] {
                assert_eq!(diagnose(access, Some(list)).0, Unavailable);
            }
        }
    }
}
