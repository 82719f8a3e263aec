//! Modules, and the kernels and variables in them.

use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use offramp_testing_support::start_up;

use super::device::write_text;
use super::handles::{Handle, Table};
use super::launch::{KERNELS, Kernel};
use super::memory::check_unused;
use super::{Out, allocating, fallible, reliable};
use crate::context::Context;
use crate::ptx::Program;
use crate::settings::SETTINGS;
use crate::status::{Result, Status, abort, require};
use crate::stream::any_pending;
use crate::work::Work;
use crate::{counts, image};

const JIT_ERROR_LOG: u32 = 5;
const JIT_ERROR_LOG_SIZE: u32 = 6;

struct Module {
    program: Arc<Program>,
    kernels: HashMap<String, Handle>,
}

static MODULES: Table<Module> = Table::new("module", Some(&counts::LIVE_MODULES));

/// # Safety
/// `image` is null, or as [`image::ptx_of`] needs.
unsafe fn load(module: Out<Handle>, image: *const u8) -> Result {
    let context = Context::current()?;
    require(!image.is_null(), "the image is null")?;
    context.drain();
    // SAFETY: the caller's promise.
    let program = Arc::new(Program::load(&unsafe { image::ptx_of(image) }?, context)?);
    let kernels = program.kernels.iter();
    let kernels = kernels
        .map(|(name, code)| (name.clone(), KERNELS.insert(Kernel::new(&program, code))))
        .collect();
    start_up::log("load");
    MODULES.create(module, Arc::new(Module { program, kernels }))
}

/// # Safety
/// `name` is null or a C string.
unsafe fn look_up<T>(names: &HashMap<String, T>, name: *const c_char) -> Result<&T> {
    require(!name.is_null(), "the name is null")?;
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    Ok(names.get(&*name).ok_or(Status::NOT_FOUND)?)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: Out<Handle>, image: *const u8) -> Status {
    // SAFETY: the caller passes a whole image.
    allocating("cuModuleLoadData", || unsafe { load(module, image) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadDataEx(
    module: Out<Handle>,
    image: *const u8,
    count: u32,
    options: *const u32,
    values: *const usize,
) -> Status {
    allocating("cuModuleLoadDataEx", || {
        require(count == 0 || !(options.is_null() || values.is_null()), "the options are null")?;
        let option = |wanted| {
            // SAFETY: both arrays have `count` items.
            (0..count as usize).find_map(|index| unsafe {
                (*options.add(index) == wanted).then(|| *values.add(index))
            })
        };
        // SAFETY: the caller passes a whole image.
        unsafe { load(module, image) }.inspect_err(|error| {
            let capacity = option(JIT_ERROR_LOG_SIZE).map(|size| size as u32);
            if let (Some(log @ 1..), Some(capacity @ 1..), Some(text)) =
                (option(JIT_ERROR_LOG), capacity, &error.complaint)
            {
                // SAFETY: the caller's log has that capacity.
                unsafe { write_text(log as *mut u8, capacity as usize, text) };
            }
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(handle: Handle) -> Status {
    reliable("cuModuleUnload", || {
        MODULES.get(handle)?.program.context.check_current("module")?;
        let Module { program, kernels } = &*MODULES.remove(handle)?;
        let runs_it = |work: &Work| matches!(work, Work::Launch(launch) if Arc::ptr_eq(&launch.program, program));
        if program.context.fault.get().is_none() && any_pending(runs_it) {
            abort("cuModuleUnload: one of the module's kernels is still queued");
        }
        program.globals.values().for_each(|global| check_unused("cuModuleUnload", global));
        kernels.values().try_for_each(|&kernel| KERNELS.remove(kernel).map(drop))?;
        program.unload();
        start_up::log("unload");
        program.context.flush_output();
        program.context.check()
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    kernel: Out<Handle>,
    module: Handle,
    name: *const c_char,
) -> Status {
    fallible("cuModuleGetFunction", || {
        let module = MODULES.get(module)?;
        module.program.context.check()?;
        // SAFETY: the caller passes a C string.
        let handle = *unsafe { look_up(&module.kernels, name) }?;
        if SETTINGS.loads_lazily && !KERNELS.get(handle)?.is_loaded.swap(true, Relaxed) {
            module.program.context.drain();
            start_up::log("kernel");
        }
        kernel.put(handle)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetGlobal_v2(
    address: Out<u64>,
    len: Out<u64>,
    module: Handle,
    name: *const c_char,
) -> Status {
    fallible("cuModuleGetGlobal", || {
        let module = MODULES.get(module)?;
        module.program.context.check()?;
        // SAFETY: the caller passes a C string.
        let global = unsafe { look_up(&module.program.globals, name) }?;
        address.offer(global.address);
        len.offer(global.len);
        Ok(())
    })
}
