//! The search for ports that have work. An idle server spends its time here.

use crate::atomic::{AtomicU32, Ordering::Relaxed};

/// How many ports the server checks with one call of [`any_pending`].
pub(super) const BATCH: usize = 64;

/// Whether the client has handed any of these ports to the server. The loads are relaxed, so the
/// caller must load a mailbox again before it reads that port.
#[inline]
pub(super) fn any_pending(inbox: &[AtomicU32], outbox: &[AtomicU32]) -> bool {
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2", not(loom)))]
    if let (Ok(inbox), Ok(outbox)) = (inbox.try_into(), outbox.try_into()) {
        return any_pending_sse2(inbox, outbox);
    }
    let differences =
        inbox.iter().zip(outbox).map(|(ours, theirs)| ours.load(Relaxed) ^ theirs.load(Relaxed));
    differences.fold(0, |all, difference| all | difference) & 1 != 0
}

/// [`any_pending`] for a whole batch. It is assembly because the compiler does not vectorise atomic
/// loads.
#[cfg(all(target_arch = "x86_64", target_feature = "sse2", not(loom)))]
#[inline]
fn any_pending_sse2(inbox: &[AtomicU32; BATCH], outbox: &[AtomicU32; BATCH]) -> bool {
    let low_bits: u32;
    // SAFETY: only the two arrays are read, and only one bit of each word counts, so the result is
    // one that relaxed loads could give.
    unsafe {
        core::arch::asm!(
            "pxor {all}, {all}",
            ".set .Loffset, 0",
            ".rept {vectors}",
            "movdqu {ours}, [{inbox} + .Loffset]",
            "movdqu {theirs}, [{outbox} + .Loffset]",
            "pxor {ours}, {theirs}",
            "por {all}, {ours}",
            ".set .Loffset, .Loffset + 16",
            ".endr",
            "pslld {all}, 31",
            "movmskps {low_bits:e}, {all}",
            vectors = const BATCH / 4,
            inbox = in(reg) inbox,
            outbox = in(reg) outbox,
            all = out(xmm_reg) _,
            ours = out(xmm_reg) _,
            theirs = out(xmm_reg) _,
            low_bits = lateout(reg) low_bits,
            options(nostack, preserves_flags),
        );
    }
    low_bits != 0
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn the_low_bit_of_every_port_counts_and_no_other_bit() {
        let inbox = [const { AtomicU32::new(1) }; BATCH];
        let outbox = [const { AtomicU32::new(0x2001) }; BATCH];
        for ports in [BATCH, BATCH - 1] {
            let (inbox, outbox) = (&inbox[..ports], &outbox[..ports]);
            for word in outbox {
                assert!(!any_pending(inbox, outbox));
                word.fetch_xor(1, Relaxed);
                assert!(any_pending(inbox, outbox));
                word.fetch_xor(1, Relaxed);
            }
        }
    }
}
