//! Reads the metadata of a code object's kernels from its ELF notes.
//!
//! We cannot just ask the runtime. It does not report a kernel's arguments or its largest group,
//! and ROCr 5.2 never reports a dynamic stack.

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::vec::Vec;
use core::ops::Range;

use offramp_core::{Result, error};

use super::msgpack::Value;

const NOTE_OWNER: &[u8] = b"AMDGPU\0";
const NOTE_METADATA: usize = 32;
/// In code object version 4, the compiler adds this much to a stack whose depth it cannot tell.
const GUESSED_STACK: u32 = 16 << 10;

/// What an argument holds. All but `Parameter` are hidden arguments, which the compiler adds and
/// the host must fill in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ArgumentKind {
    Parameter,
    /// The number of groups along an axis.
    Groups(usize),
    /// The number of threads that a group has along an axis.
    Threads(usize),
    Dimensions,
    DynamicLds,
    Queue,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Argument {
    pub(super) kind: ArgumentKind,
    /// Where the argument is in the argument segment.
    pub(super) bytes: Range<usize>,
}

/// How much of a kernel's stack its private size covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stack {
    /// All of it, because the compiler knows the stack's depth.
    Fixed,
    /// The fixed part, and perhaps the compiler's guess at the rest.
    Guessed,
    /// Only the fixed part. The host must add room for the rest.
    Dynamic,
}

/// What a code object says of one kernel.
#[derive(Clone, Debug)]
pub(crate) struct KernelMetadata {
    pub(super) symbol: String,
    pub(crate) argument_bytes: usize,
    /// The arguments, except for the hidden ones that we leave at zero.
    pub(super) arguments: Vec<Argument>,
    /// The kernel's static shared memory, which AMD calls "local data share".
    pub(super) lds_bytes: u32,
    pub(super) private_bytes: u32,
    pub(super) stack: Stack,
    pub(super) wave_size: u32,
    pub(super) max_threads: u32,
    /// Each thread's vector registers, with the accumulation registers where they share a file.
    pub(super) registers: Option<u32>,
}

/// Reads the kernels, by name, from the note section of a code object of this `version`.
///
/// Every code object has that section. One without it is damaged, and must not reach ROCr's loader,
/// which checks little.
pub(super) fn read(notes: Option<&[u8]>, version: u32) -> Result<BTreeMap<String, KernelMetadata>> {
    notes.and_then(|notes| kernels(notes, version)).ok_or_else(|| {
        error!(InvalidImage, "the device image's kernel metadata is damaged; rebuild the program")
    })
}

fn kernels(mut notes: &[u8], version: u32) -> Option<BTreeMap<String, KernelMetadata>> {
    let mut kernels = BTreeMap::new();
    // There may be several metadata notes, because the linker keeps that of each object file.
    while !notes.is_empty() {
        let mut word = || Some(u32::from_le_bytes(notes.split_off(..4)?.try_into().ok()?) as usize);
        let owner_size = word()?;
        let size = word()?;
        let note_type = word()?;
        let owner = notes.split_off(..owner_size.next_multiple_of(4))?;
        let body = notes.split_off(..size.next_multiple_of(4))?;
        if note_type == NOTE_METADATA && owner.starts_with(NOTE_OWNER) {
            for entry in Value::parse(body)?.get("amdhsa.kernels")?.elements()? {
                kernels.insert(entry.get(".name")?.text()?.into(), kernel(entry, version)?);
            }
        }
    }
    Some(kernels)
}

fn kernel(entry: Value<'_>, version: u32) -> Option<KernelMetadata> {
    let number = |key| entry.get(key)?.number();
    let argument_bytes = number(".kernarg_segment_size")? as usize;
    let mut arguments = Vec::new();
    for argument in entry.get(".args").and_then(Value::elements).into_iter().flatten() {
        let start = argument.get(".offset")?.number()? as usize;
        let bytes = start..start + argument.get(".size")?.number()? as usize;
        match kind(argument.get(".value_kind")?.text()?) {
            Some(kind) if bytes.end <= argument_bytes => arguments.push(Argument { kind, bytes }),
            Some(ArgumentKind::Parameter) => return None,
            // Hidden arguments may be listed beyond the segment, which ends after the last one that
            // the kernel reads.
            _ => {}
        }
    }
    let private_bytes = number(".private_segment_fixed_size")?;
    Some(KernelMetadata {
        symbol: entry.get(".symbol")?.text()?.into(),
        argument_bytes,
        arguments,
        lds_bytes: number(".group_segment_fixed_size")?,
        private_bytes,
        stack: if version == 4 && private_bytes >= GUESSED_STACK {
            Stack::Guessed
        } else if entry.get(".uses_dynamic_stack").is_some_and(Value::is_true) {
            Stack::Dynamic
        } else {
            Stack::Fixed
        },
        wave_size: number(".wavefront_size").filter(|size| matches!(size, 32 | 64))?,
        max_threads: number(".max_flat_workgroup_size").filter(|&threads| threads > 0)?,
        registers: number(".vgpr_count"),
    })
}

/// Classifies an argument. Returns `None` for a hidden argument that we leave at zero: a grid
/// offset, a remainder, or a service of another runtime such as HIP's `printf`.
fn kind(value_kind: &str) -> Option<ArgumentKind> {
    let Some(hidden) = value_kind.strip_prefix("hidden_") else {
        return Some(ArgumentKind::Parameter);
    };
    let axis = |name: &str| ["x", "y", "z"].iter().position(|&axis| axis == name);
    match hidden.rsplit_once('_')? {
        ("block_count", name) => axis(name).map(ArgumentKind::Groups),
        ("group_size", name) => axis(name).map(ArgumentKind::Threads),
        ("grid", "dims") => Some(ArgumentKind::Dimensions),
        ("dynamic_lds", "size") => Some(ArgumentKind::DynamicLds),
        ("queue", "ptr") => Some(ArgumentKind::Queue),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use offramp_core::image::Image;

    use super::*;
    use crate::compile;

    fn notes(processor: &str) -> Vec<u8> {
        Image::parse(&compile::kernels(processor, 5)).unwrap().section(".note").unwrap().into()
    }

    #[test]
    fn the_wave_size_is_the_kernels_own() {
        for (processor, size) in [("gfx942", 64), ("gfx1100", 32)] {
            let kernels = read(Some(&notes(processor)), 5).unwrap();
            assert_eq!(kernels["recurse"].wave_size, size);
            assert_eq!(
                (kernels["recurse"].stack, kernels["add"].stack),
                (Stack::Dynamic, Stack::Fixed)
            );
        }
    }

    #[test]
    fn damage_never_puts_an_argument_outside_its_segment() {
        let intact = notes("gfx90a");
        let mut refused = 0;
        for index in (0..1500).step_by(3) {
            assert!(read(Some(&intact[..=index]), 5).is_err());
            let mut notes = intact.clone();
            notes[index] ^= 1 << (index % 8);
            let kernels = read(Some(&notes), 5).inspect_err(|_| refused += 1).unwrap_or_default();
            for kernel in kernels.values() {
                assert!(kernel.arguments.iter().all(|it| it.bytes.end <= kernel.argument_bytes));
            }
        }
        assert!(refused > 0 && read(None, 5).is_err());
    }
}
