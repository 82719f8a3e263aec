//! Finding the kernels that construct and destroy an image's global variables.

use alloc::boxed::Box;
use alloc::format;
use alloc::vec::Vec;

use offramp_core::Result;
use offramp_core::image::Machine;

use crate::EntryKind;
use crate::program::abi::Loading;

/// Whether constructors or destructors are reached through this symbol, though no entry lists it.
pub(super) fn is_entry_point(name: &str) -> bool {
    let prefixes = ["__init_array_", "__fini_array_", "nvptx$device$", "amdgcn.device."];
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}

/// Returns the kernels that run the image's constructors or its destructors, as `kind` says, and
/// sets up the array of functions that they read.
pub(super) fn prepare(loading: &mut Loading<'_>, kind: EntryKind) -> Result<Vec<Box<str>>> {
    let phase = if kind == EntryKind::Constructor { "init" } else { "fini" };
    // Clang 16 lists a kernel for each variable among the entries.
    let listed = loading.entries.iter().filter(|entry| entry.kind == kind);
    let mut kernels: Vec<Box<str>> = listed.map(|entry| entry.name.clone()).collect();
    if kind == EntryKind::Destructor {
        kernels.reverse();
    }
    // Later releases have one kernel, which calls each function of an array.
    let has_array = build_array(loading, phase)?;
    let runner = match loading.image.target().machine {
        Machine::Nvptx if has_array => Some(format!("nvptx$device${phase}")),
        Machine::Amdgcn => Some(format!("amdgcn.device.{phase}")),
        _ => None,
    };
    kernels.extend(runner.filter(|name| loading.symbols.get(name).is_some()).map(Box::from));
    Ok(kernels)
}

/// NVIDIA's linker does not build the array, so each function's address is in a variable of its
/// own. This gathers those by priority, and returns whether there were any.
fn build_array(loading: &mut Loading<'_>, phase: &str) -> Result<bool> {
    let prefix = format!("__{phase}_array_object_");
    let mut objects: Vec<_> =
        loading.symbols.iter().filter(|symbol| symbol.name.starts_with(&prefix)).collect();
    if objects.is_empty() {
        return Ok(false);
    }
    objects.sort_by_key(|symbol| {
        let priority = symbol.name.rsplit('_').next().and_then(|n| n.parse::<u32>().ok());
        (priority, symbol.value)
    });
    let functions = objects.iter().map(|symbol| loading.memory.read_pointer(symbol.name));
    let functions = functions.collect::<Result<Vec<u64>>>()?;
    let start = loading.memory.store(&functions)?;
    let end = start + size_of_val(&*functions) as u64;
    // LLVM's loop over destructors runs backwards, and is skipped unless the last element lies
    // above the start. That would skip a lone destructor, so the start is given one byte lower.
    let start = start - u64::from(phase == "fini" && functions.len() == 1);
    loading.memory.write_global(&format!("__{phase}_array_start"), &[start])?;
    loading.memory.write_global(&format!("__{phase}_array_end"), &[end])?;
    Ok(true)
}
