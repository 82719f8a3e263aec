//! Code objects, executables and symbols.

use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;

use offramp_testing_support::start_up;

use super::{Attribute, Out, enter, enter_fallible, list, required};
use crate::code::{self, Executable, Source, Symbol};
use crate::config::{CONFIG, Release};
use crate::events::UserData;
use crate::gpu::Queue;
use crate::state::State;
use crate::status::{Error, Status, require};
use crate::topology::Agent;
use crate::{copy, pages};

versioned!(
    hsa_code_object_reader_create_from_memory,
    hsa_code_object_reader_destroy,
    hsa_code_object_deserialize,
    hsa_code_object_destroy,
    hsa_executable_create,
    hsa_executable_create_alt,
    hsa_executable_load_agent_code_object,
    hsa_executable_load_code_object,
    hsa_executable_freeze,
    hsa_executable_validate,
    hsa_executable_destroy,
    hsa_executable_get_symbol_by_name,
    hsa_executable_iterate_symbols,
    hsa_executable_symbol_get_info,
);

type Options = *const c_char;

fn add_source(bytes: &[u8], borrowed: bool, out: Out<'_, u64>) -> Status {
    let mut state = enter_fallible()?;
    require(!bytes.is_empty(), Error::INVALID_ARGUMENT)?;
    let handle = *required(out)?.write(state.code.new_handle());
    let borrowed_from = borrowed.then_some(bytes.as_ptr() as u64);
    state.code.sources.insert(handle, Source { bytes: bytes.into(), borrowed_from });
    Ok(())
}

fn check_still_lent(source: &Source) {
    let Some(address) = source.borrowed_from else { return };
    let size = source.bytes.len();
    let intact = pages::is_mapped(address, size as u64)
        // SAFETY: the range is mapped, and its owner promised to leave it alone.
        && unsafe { list(address as *const u8, size) } == source.bytes;
    if !intact {
        violation!("a code object's bytes changed or were freed before its reader was destroyed");
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hsa_code_object_reader_create_from_memory(
    bytes: *const u8,
    size: usize,
    reader: Out<'_, u64>,
) -> Status {
    // SAFETY: the caller passes `size` bytes.
    add_source(unsafe { list(bytes, size) }, true, reader)
}

#[unsafe(no_mangle)]
extern "C" fn hsa_code_object_reader_destroy(reader: u64) -> Status {
    let source = enter()?.code.sources.remove(&reader);
    check_still_lent(&source.ok_or(Error::INVALID_CODE_OBJECT_READER)?);
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hsa_code_object_deserialize(
    bytes: *const u8,
    size: usize,
    _: Options,
    code_object: Out<'_, u64>,
) -> Status {
    // SAFETY: the caller passes `size` bytes.
    add_source(unsafe { list(bytes, size) }, false, code_object)
}

#[unsafe(no_mangle)]
extern "C" fn hsa_code_object_destroy(code_object: u64) -> Status {
    require(enter()?.code.sources.remove(&code_object).is_some(), Error::INVALID_CODE_OBJECT)
}

#[unsafe(no_mangle)]
extern "C" fn hsa_executable_create_alt(
    profile: u32,
    rounding: u32,
    _: Options,
    executable: Out<'_, u64>,
) -> Status {
    let mut state = enter_fallible()?;
    require(profile <= 1 && rounding <= 2, Error::INVALID_ARGUMENT)?;
    let handle = *required(executable)?.write(state.code.new_handle());
    state.code.executables.insert(handle, Executable::default());
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn hsa_executable_create(
    profile: u32,
    _state: u32,
    options: Options,
    executable: Out<'_, u64>,
) -> Status {
    hsa_executable_create_alt(profile, 0, options, executable)
}

#[unsafe(no_mangle)]
extern "C" fn hsa_executable_load_agent_code_object(
    executable: u64,
    agent: u64,
    reader: u64,
    _: Options,
    loaded: Out<'_, u64>,
) -> Status {
    let mut state = enter_fallible()?;
    let State { code, memory, .. } = &mut *state;
    require(!code.executable(executable)?.frozen, Error::FROZEN_EXECUTABLE)?;
    let gpu = Agent::from_handle(agent)?.gpu().ok_or(Error::INCOMPATIBLE_ARGUMENTS)?;
    let source = code.sources.get(&reader).ok_or(Error::INVALID_CODE_OBJECT_READER)?;
    check_still_lent(source);
    start_up::start_gpu(gpu);
    start_up::log("load");
    let (base, symbols) = code::load(memory, gpu, &source.bytes)?;
    let executable = code.executable(executable)?;
    executable.images.push(base);
    executable.symbols.extend(symbols);
    if let Some(loaded) = loaded {
        loaded.write(base);
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn hsa_executable_load_code_object(
    executable: u64,
    agent: u64,
    code_object: u64,
    options: Options,
) -> Status {
    hsa_executable_load_agent_code_object(executable, agent, code_object, options, None)
}

#[unsafe(no_mangle)]
extern "C" fn hsa_executable_freeze(executable: u64, _: Options) -> Status {
    let mut state = enter_fallible()?;
    if let Some(gpu) = state.code.executable(executable)?.symbols.first().map(|it| it.gpu) {
        state = copy::wait_as_loader(state, gpu);
    }
    let executable = state.code.executable(executable)?;
    require(!std::mem::replace(&mut executable.frozen, true), Error::FROZEN_EXECUTABLE)?;
    let symbols = executable.symbols.iter();
    let kernels: Vec<_> = symbols.filter_map(|it| Some((it.address, it.kernel.clone()?))).collect();
    kernels.iter().for_each(|_| start_up::log("kernel"));
    state.code.kernels.extend(kernels);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn hsa_executable_validate(executable: u64, problems: Out<'_, u32>) -> Status {
    enter()?.code.executable(executable)?;
    // Loading has already refused whatever could be wrong.
    required(problems)?.write(0);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn hsa_executable_destroy(executable: u64) -> Status {
    let mut state = enter()?;
    let executable = state.code.executables.remove(&executable).ok_or(Error::INVALID_EXECUTABLE)?;
    for symbol in &executable.symbols {
        let Some(kernel) = state.code.kernels.remove(&symbol.address) else { continue };
        let mut dispatches = state.queues.values().flat_map(Queue::dispatches);
        if dispatches.any(|dispatch| Arc::ptr_eq(&dispatch.kernel, &kernel)) {
            violation!("an executable was destroyed while its kernel {} is in flight", kernel.name);
        }
    }
    for base in executable.images {
        state.check_unused(base, "unloaded");
        state.memory.remove(base);
        start_up::log("unload");
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hsa_executable_get_symbol_by_name(
    handle: u64,
    name: *const c_char,
    agent: Option<&u64>,
    symbol: Out<'_, u64>,
) -> Status {
    let mut state = enter()?;
    require(!name.is_null(), Error::INVALID_ARGUMENT)?;
    // SAFETY: the caller passes a C string.
    let name = unsafe { CStr::from_ptr(name) };
    let executable = state.code.executable(handle)?;
    if !executable.frozen {
        violation!("{name:?} was looked up before its executable was frozen");
    }
    let gpu = agent.and_then(|&agent| Agent::from_handle(agent).ok()?.gpu());
    let matches = |it: &Symbol| Some(it.gpu) == gpu && it.name.as_bytes() == name.to_bytes();
    let position = executable.symbols.iter().position(matches).ok_or(Error::INVALID_SYMBOL_NAME)?;
    required(symbol)?.write(handle + position as u64);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn hsa_executable_iterate_symbols(
    executable: u64,
    visitor: Option<extern "C" fn(u64, u64, UserData) -> Status>,
    data: UserData,
) -> Status {
    let count = enter()?.code.executable(executable)?.symbols.len() as u64;
    let visitor = required(visitor)?;
    (0..count).try_for_each(|position| visitor(executable, executable + position, data))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hsa_executable_symbol_get_info(
    symbol: u64,
    attribute: u32,
    value: *mut c_void,
) -> Status {
    let state = enter()?;
    let symbol = state.code.symbol(symbol)?;
    let answer: Attribute = match (attribute, &symbol.kernel) {
        (0 /* TYPE */, kernel) => u32::from(kernel.is_some()).into(),
        (1 /* NAME_LENGTH */, _) => (symbol.name.len() as u32).into(),
        (2 /* NAME */, _) => Attribute(symbol.name.clone().into()),
        (9 /* VARIABLE_SIZE */, _) => (symbol.size as u32).into(),
        (11 /* KERNARG_SEGMENT_SIZE */, Some(kernel)) => kernel.metadata.kernarg_bytes.into(),
        (12 /* KERNARG_SEGMENT_ALIGNMENT */, Some(_)) => 16u32.into(),
        (13 /* GROUP_SEGMENT_SIZE */, Some(kernel)) => kernel.lds_bytes.into(),
        (14 /* PRIVATE_SEGMENT_SIZE */, Some(kernel)) => kernel.private_bytes.into(),
        (15 /* DYNAMIC_CALLSTACK */, Some(kernel)) => {
            (kernel.dynamic_stack && CONFIG.release > Release::V5_2).into()
        }
        (20 /* AGENT */, _) => Agent::Gpu(symbol.gpu).handle().into(),
        (21 /* VARIABLE_ADDRESS */, _) | (22 /* KERNEL_OBJECT */, Some(_)) => symbol.address.into(),
        _ => return Err(Error::INVALID_ARGUMENT),
    };
    // SAFETY: the caller gives room for the attribute that it asks for.
    unsafe { answer.write(value) }
}
