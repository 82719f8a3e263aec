//! Calls a C function with any number of 64-bit arguments.

use std::arch::naked_asm;

const IN_REGISTERS: usize = if cfg!(target_arch = "aarch64") { 8 } else { 6 };

/// Calls the function at the address `function`.
///
/// # Safety
/// `function` follows the C ABI, and is sound with these integer or pointer arguments.
#[inline]
pub(crate) unsafe fn call(function: usize, arguments: &[u64]) {
    let mut padded = [0; IN_REGISTERS];
    let words = if arguments.len() < IN_REGISTERS {
        padded[..arguments.len()].copy_from_slice(arguments);
        &padded
    } else {
        arguments
    };
    // SAFETY: there is a word for each register, and a function ignores those that it does not
    // take. The caller vouches for the function.
    unsafe { call_with_words(function, words.as_ptr(), words.len()) }
}

/// Calls `function` with the first six of `count` words in registers, and the rest on the stack.
/// `count` is at least six.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
unsafe extern "sysv64" fn call_with_words(function: usize, words: *const u64, count: usize) {
    naked_asm!(
        // The `.cfi` directives describe this frame, so that debuggers and profilers can unwind
        // through a kernel.
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "mov r11, rdi",
        "mov r10, rsi",
        // The stack pointer must be a multiple of 16 at the call, so pad an odd number of words.
        "test dl, 1",
        "jz 3f",
        "push rax",
        "2:",
        "push qword ptr [r10 + 8 * rdx - 8]",
        "dec rdx",
        "3:",
        "cmp rdx, 6",
        "ja 2b",
        "mov rdi, [r10]",
        "mov rsi, [r10 + 8]",
        "mov rdx, [r10 + 16]",
        "mov rcx, [r10 + 24]",
        "mov r8, [r10 + 32]",
        "mov r9, [r10 + 40]",
        "xor eax, eax",
        "call r11",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
    )
}

/// Calls `function` with the first eight of `count` words in registers, and the rest on the stack.
/// `count` is at least eight.
#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
unsafe extern "C" fn call_with_words(function: usize, words: *const u64, count: usize) {
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, #-16]!",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset x29, -16",
        ".cfi_offset x30, -8",
        "mov x29, sp",
        ".cfi_def_cfa_register x29",
        "mov x16, x0",
        "mov x9, x1",
        // The stack pointer must always be a multiple of 16, so words are pushed in pairs. The last
        // of an odd number is paired with zero.
        "tbz x2, #0, 3f",
        "sub x2, x2, #1",
        "ldr x10, [x9, x2, lsl #3]",
        "stp x10, xzr, [sp, #-16]!",
        "b 3f",
        "2:",
        "sub x2, x2, #2",
        "add x10, x9, x2, lsl #3",
        "ldp x10, x11, [x10]",
        "stp x10, x11, [sp, #-16]!",
        "3:",
        "cmp x2, #8",
        "b.hi 2b",
        "ldp x0, x1, [x9]",
        "ldp x2, x3, [x9, #16]",
        "ldp x4, x5, [x9, #32]",
        "ldp x6, x7, [x9, #48]",
        "blr x16",
        "mov sp, x29",
        ".cfi_def_cfa_register sp",
        "ldp x29, x30, [sp], #16",
        ".cfi_def_cfa_offset 0",
        ".cfi_restore x29",
        ".cfi_restore x30",
        "ret",
        ".cfi_endproc",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many arguments `echo` stores.
    const ECHOED: usize = if cfg!(target_arch = "aarch64") { 11 } else { 7 };

    /// Stores its arguments 1 to 11, and then the stack pointer's remainder by 16, at argument 0.
    #[cfg(target_arch = "aarch64")]
    #[unsafe(naked)]
    unsafe extern "C" fn echo() {
        naked_asm!(
            "stp x1, x2, [x0]",
            "stp x3, x4, [x0, #16]",
            "stp x5, x6, [x0, #32]",
            "str x7, [x0, #48]",
            "ldp x1, x2, [sp]",
            "stp x1, x2, [x0, #56]",
            "ldp x1, x2, [sp, #16]",
            "stp x1, x2, [x0, #72]",
            "mov x1, sp",
            "and x1, x1, #15",
            "str x1, [x0, #88]",
            "ret",
        )
    }

    /// Stores its arguments 1 to 7, and then the stack pointer's remainder by 16, at argument 0.
    #[cfg(target_arch = "x86_64")]
    #[unsafe(naked)]
    unsafe extern "sysv64" fn echo() {
        naked_asm!(
            "mov [rdi], rsi",
            "mov [rdi + 8], rdx",
            "mov [rdi + 16], rcx",
            "mov [rdi + 24], r8",
            "mov [rdi + 32], r9",
            "mov rax, [rsp + 8]",
            "mov [rdi + 40], rax",
            "mov rax, [rsp + 16]",
            "mov [rdi + 48], rax",
            "lea rax, [rsp + 8]",
            "and eax, 15",
            "mov [rdi + 56], rax",
            "ret",
        )
    }

    #[test]
    fn words_arrive_in_order_on_an_aligned_stack() {
        for count in 0..16 {
            let mut seen = [u64::MAX; ECHOED + 1];
            let words: Vec<u64> = [seen.as_mut_ptr() as u64].into_iter().chain(1..=count).collect();
            // SAFETY: `echo` fills `seen`, and reads no further than its callers' frames.
            unsafe { call(echo as *const () as usize, &words) };
            let shown = ECHOED.min(count as usize);
            assert_eq!(seen[..shown], words[1..=shown]);
            assert_eq!(seen[ECHOED], 0, "{count} words");
        }
    }
}
