//! Asks Linux whether the process may read or write an address, without the risk of a crash.

use core::ptr;

use super::Access;

/// Probes the word that holds `address` with futex calls. The kernel reads or writes the word for
/// them, and returns `EFAULT` where the process itself would crash.
pub(super) fn of(address: usize) -> Access {
    let word = address & !3;
    let unused = 0u32;
    let reaches = |operation: i32, [first, second]: [usize; 2], value: i32| {
        let operation = operation | libc::FUTEX_PRIVATE_FLAG;
        // SAFETY: the kernel checks both addresses. It adds zero to a word atomically or reads it,
        // and at worst wakes a waiter early, which every user of a futex allows for.
        let status =
            unsafe { libc::syscall(libc::SYS_futex, first, operation, 0, 0, second, value) };
        status >= 0 || std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
    };
    let unused = ptr::from_ref(&unused) as usize;
    let add_zero = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0x555);
    if reaches(libc::FUTEX_WAKE_OP, [unused, word], add_zero) {
        Access::Write
    } else if reaches(libc::FUTEX_CMP_REQUEUE, [word, unused], 0) {
        Access::Read
    } else {
        Access::None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_constants_and_null_are_told_apart() {
        let variable = [7u8; 3];
        let constant = "constant";
        assert_eq!(of(variable.as_ptr() as usize + 1), Access::Write);
        assert_eq!(of(constant.as_ptr() as usize), Access::Read);
        assert_eq!([of(0), of(4000)], [Access::None; 2]);
    }
}
