//! Proves that a function runs no code outside its image.
//!
//! Such a kernel cannot call libomp, so it can skip the cost of being placed on a thread.
//!
//! On x86-64 we do not decode instructions. Instead, every byte is taken as the possible start of a
//! branch. On aarch64 every word is, even one that holds data. That finds each real branch and some
//! false ones. So we may wrongly conclude that a function can leave its image, but never that it
//! cannot.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::image::{Image, Machine, SymbolKind, Symbols};

/// Which functions of an image call which.
pub(crate) struct CallGraph {
    /// For each function's start address, the functions that it may branch to. A function is left
    /// out if it may branch to anything but the start of a function in this image.
    callees: BTreeMap<u64, Vec<u64>>,
}

/// The code of an image's functions, by start address.
struct Functions<'a> {
    machine: Machine,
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
        let stripped = image.section(".symtab").is_none();
        Functions { machine: Machine::HOST, functions, end, stripped }.scan()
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
        match self.machine {
            Machine::X86_64 => self.x86_64_callees(start, bytes),
            Machine::Aarch64 => self.aarch64_callees(start, bytes),
            _ => None,
        }
    }

    fn aarch64_callees(&self, start: u64, bytes: &[u8]) -> Option<Vec<u64>> {
        let body = start..start.checked_add(bytes.len() as u64)?;
        let (words, []) = bytes.as_chunks() else { return None };
        let mut callees = Vec::new();
        for (at, &word) in body.clone().step_by(4).zip(words) {
            let word = u32::from_le_bytes(word);
            let field =
                |low: u32, bits: u32| (word << (32 - low - bits)).cast_signed() >> (32 - bits);
            let distance = match word >> 24 {
                // `b` and `bl`.
                0x14..=0x17 | 0x94..=0x97 => field(0, 26),
                // `b.cond`, `cbz` and `cbnz`.
                0x54 | 0x34 | 0x35 | 0xb4 | 0xb5 => field(5, 19),
                // `tbz` and `tbnz`.
                0x36 | 0x37 | 0xb6 | 0xb7 => field(5, 14),
                // Armv9.6's branches that compare two values.
                0x74 | 0x75 | 0xf4 | 0xf5 => field(5, 9),
                // `ret`, `retaa` and `retab`, which go to the link register.
                _ if matches!(word, 0xd65f_03c0 | 0xd65f_0bff | 0xd65f_0fff) => continue,
                // Any other call or jump through a register.
                0xd6 | 0xd7 => return None,
                _ => continue,
            };
            let target = at.wrapping_add_signed(4 * i64::from(distance));
            if self.functions.contains_key(&target) {
                callees.push(target);
            } else if !body.contains(&target) {
                return None;
            }
        }
        Some(callees)
    }

    fn x86_64_callees(&self, start: u64, bytes: &[u8]) -> Option<Vec<u64>> {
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

    /// Judges `instruction` and a `ret` at 0x1000, with an indirect jump at 0xff0 and a leaf at
    /// 0x1040.
    fn stays_on_aarch64(instruction: u32) -> bool {
        let [ret, indirect] = [0xd65f_03c0, 0xd61f_0220].map(u32::to_le_bytes);
        let body = [instruction.to_le_bytes(), ret];
        let functions = [(0xff0, &indirect[..]), (0x1000, body.as_flattened()), (0x1040, &ret)];
        let functions = functions.into();
        let image =
            Functions { machine: Machine::Aarch64, functions, end: 0x2000, stripped: false };
        image.scan().is_self_contained(0x1000)
    }

    #[test]
    fn every_kind_of_aarch64_branch_is_followed() {
        // b, bl, b.ne, cbz w0, cbnz x0, tbz w0, tbnz x0 and cbgt, with the place of their distance.
        let branches = [
            (0x1400_0000, 0, 26),
            (0x9400_0000, 0, 26),
            (0x5400_0001, 5, 19),
            (0x3400_0000, 5, 19),
            (0xb500_0000, 5, 19),
            (0x3608_0000, 5, 14),
            (0xb708_0000, 5, 14),
            (0xf401_0000, 5, 9),
        ];
        for (opcode, low, bits) in branches {
            let stays = |bytes: i32| {
                stays_on_aarch64(opcode | ((bytes / 4).cast_unsigned() % (1 << bits)) << low)
            };
            assert!(stays(4) && stays(0x40), "{opcode:#x}");
            assert!(!stays(-0x10) && !stays(0x80), "{opcode:#x}");
        }
        // nop and retaa stay. blr x8, br x17, ret x1 and blraa x8, x9 may leave.
        assert!([0xd503_201f, 0xd65f_0bff].into_iter().all(stays_on_aarch64));
        let indirect = [0xd63f_0100, 0xd61f_0220, 0xd65f_0020, 0xd73f_0909];
        assert!(!indirect.into_iter().any(stays_on_aarch64));
    }

    const LEAF: &[u8] = &[0x48, 0xff, 0x06, 0xc3];
    const INDIRECT: &[u8] = &[0xff, 0xe0];

    /// Judges `bytes` at 0x1000, with a leaf at 0x1040 and an indirect jump at 0x1050.
    fn contained(bytes: &[u8], stripped: bool) -> bool {
        let functions = [(0x1000, bytes), (0x1040, LEAF), (0x1050, INDIRECT)].into();
        Functions { machine: Machine::X86_64, functions, end: 0x2000, stripped }
            .scan()
            .is_self_contained(0x1000)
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
