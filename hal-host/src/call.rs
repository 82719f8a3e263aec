//! Calls a C function with any number of 64-bit arguments.

use std::arch::naked_asm;

const IN_REGISTERS: usize = 6;

/// Calls the function at the address `function`.
///
/// # Safety
/// `function` follows the System V ABI, and is sound with these integer or pointer arguments.
#[inline]
pub(crate) unsafe fn call(function: usize, arguments: &[u64]) {
    let mut padded = [0; IN_REGISTERS];
    let words = if arguments.len() < IN_REGISTERS {
        padded[..arguments.len()].copy_from_slice(arguments);
        &padded
    } else {
        arguments
    };
    // SAFETY: there are at least six words, and a function ignores registers that it does not take.
    // The caller vouches for the function.
    unsafe { call_with_words(function, words.as_ptr(), words.len()) }
}

/// Calls `function` with the first six of `count` words in registers, and the rest on the stack.
/// `count` is at least six.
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Stores its arguments 1 to 7, and then the stack pointer's remainder by 16, at argument 0.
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
        for count in 0..12 {
            let mut seen = [u64::MAX; 8];
            let words: Vec<u64> = [seen.as_mut_ptr() as u64].into_iter().chain(1..=count).collect();
            // SAFETY: `echo` writes eight words, and reads no further than the caller's frame.
            unsafe { call(echo as *const () as usize, &words) };
            let shown = count.min(7) as usize;
            assert_eq!(seen[..shown], words[1..=shown]);
            assert_eq!(seen[7], 0, "{count} words");
        }
    }
}
