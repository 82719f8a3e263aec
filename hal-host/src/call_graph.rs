//! Proves that a function runs no code outside its image.
//!
//! Such a kernel cannot call libomp, so it can skip the cost of being placed on a thread.
//!
//! We do not decode instructions. Instead, every byte is taken as the possible start of a branch.
//! That finds each real branch and some false ones. So we may wrongly conclude that a function can
//! leave its image, but never that it cannot.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::image::{Image, SymbolKind, Symbols};

/// Which functions of an image call which.
pub(crate) struct CallGraph {
    /// For each function's start address, the functions that it may branch to. A function is left
    /// out if it may branch to anything but the start of a function in this image.
    callees: BTreeMap<u64, Vec<u64>>,
}

/// The code of an image's functions, by start address.
struct Functions<'a> {
    functions: BTreeMap<u64, &'a [u8]>,
    /// No code of the image lies at or past this address.
    end: u64,
    /// Whether the image lacks a full symbol table, so that some of its functions are unknown to
    /// us.
    stripped: bool,
}

impl CallGraph {
    pub(crate) fn new(image: &Image<'_>, symbols: &Symbols<'_>) -> Self {
        let functions = symbols
            .iter()
            .filter(|symbol| symbol.kind == SymbolKind::Function && symbol.size > 0)
            .filter_map(|symbol| Some((symbol.value, symbol.bytes?)))
            .collect();
        // Find an upper bound on code addresses. All code comes from the file, and padding between
        // segments moves it up by less than 4 MiB.
        let last = symbols.iter().map(|symbol| symbol.value).max().unwrap_or_default();
        let end = last.saturating_add(image.bytes().len() as u64 + (4 << 20));
        Functions { functions, end, stripped: image.section(".symtab").is_none() }.scan()
    }

    /// Whether the function at `start`, and all that it calls, stay within the image.
    pub(crate) fn is_self_contained(&self, start: u64) -> bool {
        let mut seen = BTreeSet::from([start]);
        let mut pending = vec![start];
        while let Some(function) = pending.pop() {
            let Some(callees) = self.callees.get(&function) else { return false };
            pending.extend(callees.iter().filter(|&&callee| seen.insert(callee)));
        }
        true
    }
}

impl Functions<'_> {
    fn scan(&self) -> CallGraph {
        let known = |(&start, bytes): (&u64, &&[u8])| Some((start, self.callees(start, bytes)?));
        CallGraph { callees: self.functions.iter().filter_map(known).collect() }
    }

    /// The functions that this one may branch to, or `None` if it may also branch somewhere else.
    fn callees(&self, start: u64, bytes: &[u8]) -> Option<Vec<u64>> {
        let body = start..start.checked_add(bytes.len() as u64)?;
        let mut callees = Vec::new();
        for (offset, at) in body.clone().enumerate() {
            let (length, distance) = match bytes[offset..] {
                // A call or jump through a register or memory.
                [0xff, operand, ..] if matches!(operand >> 3 & 7, 2 | 4) => return None,
                [0xe8 | 0xe9, a, b, c, d, ..] => (5, i32::from_le_bytes([a, b, c, d])),
                [0x0f, 0x80..=0x8f, a, b, c, d, ..] => (6, i32::from_le_bytes([a, b, c, d])),
                [0x70..=0x7f | 0xe0..=0xe3 | 0xeb, a, ..] => (2, a.cast_signed().into()),
                _ => continue,
            };
            let target = at.wrapping_add_signed(length + i64::from(distance));
            // A target beyond the image means that these bytes are no branch, and a jump within the
            // function is harmless. But a call into the function's own body is how a retpoline
            // makes an indirect jump.
            if target >= self.end || (body.contains(&target) && bytes[offset] != 0xe8) {
                continue;
            }
            if self.functions.contains_key(&target) {
                callees.push(target);
            } else if length > 2 || self.stripped {
                // The target is unknown code. A short jump is exempt if all symbols are known:
                // only the assembler makes short jumps, so a real one that leaves its function
                // goes to the start of a neighbour, which the case above has handled.
                return None;
            }
        }
        Some(callees)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEAF: &[u8] = &[0x48, 0xff, 0x06, 0xc3];
    const INDIRECT: &[u8] = &[0xff, 0xe0];

    /// Judges `bytes` at 0x1000, with a leaf at 0x1040 and an indirect jump at 0x1050.
    fn contained(bytes: &[u8], stripped: bool) -> bool {
        let functions = [(0x1000, bytes), (0x1040, LEAF), (0x1050, INDIRECT)].into();
        Functions { functions, end: 0x2000, stripped }.scan().is_self_contained(0x1000)
    }

    #[test]
    fn loops_recursion_and_calls_of_leaves_stay_inside() {
        assert!(contained(LEAF, false));
        assert!(contained(&[0xff, 0xc9, 0x75, 0xfc, 0xc3], false));
        assert!(contained(&[0xe8, 0xfb, 0xff, 0xff, 0xff, 0xc3], false));
        assert!(contained(&[0xe8, 0x3b, 0, 0, 0, 0xc3], false));
        // `mov rax, rbp` ends in the opcode of a call, here to far outside the image.
        assert!(contained(&[0x48, 0x89, 0xe8, 0x48, 0x89, 0x07, 0xc3], false));
    }

    #[test]
    fn every_way_out_is_seen() {
        let to_unknown_code: [&[u8]; 3] =
            [&[0xe8, 0, 1, 0, 0, 0xc3], &[0xe9, 0, 1, 0, 0], &[0x0f, 0x84, 0, 1, 0, 0, 0xc3]];
        let through_a_neighbour: [&[u8]; 3] =
            [&[0xeb, 0x4e], &[0x74, 0x4e, 0xc3], &[0xe8, 0x4b, 0, 0, 0, 0xc3]];
        let indirect: [&[u8]; 3] =
            [INDIRECT, &[0xff, 0x15, 0, 1, 0, 0, 0xc3], &[0xe8, 0, 0, 0, 0, 0xc3]];
        for bytes in [to_unknown_code, through_a_neighbour, indirect].concat() {
            assert!(!contained(bytes, false), "{bytes:x?}");
        }
    }

    #[test]
    fn without_symbols_a_short_jump_may_go_anywhere() {
        assert!(!contained(&[0xeb, 0x1e], true));
    }
}
