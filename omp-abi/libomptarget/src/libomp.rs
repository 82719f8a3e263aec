//! The parts of the program's libomp that offloading needs. They are looked up by name, so that
//! one build serves every release, and a program with no libomp at all.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use offramp_omp_abi::Ident;

/// `kmp_depend_info_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Dependence([usize; 3]);

/// The start of a `kmp_task_t`.
#[repr(C)]
struct Task {
    shareds: *mut *mut Job,
    rest: [usize; 4],
}

type Job = Box<dyn FnOnce()>;
type Entry = unsafe extern "C" fn(c_int, *mut Task) -> c_int;
type Dependences = *mut Dependence;

pub(crate) struct Libomp {
    pub(crate) thread_number: extern "C" fn(&Ident) -> c_int,
    pub(crate) target_offload: extern "C" fn() -> c_int,
    pub(crate) default_device: extern "C" fn() -> c_int,
    set_default_device: extern "C" fn(c_int),
    set_defaults: unsafe extern "C" fn(*const c_char),
    wait_for: unsafe extern "C" fn(&Ident, c_int, c_int, Dependences, c_int, Dependences),
    new_task: unsafe extern "C" fn(&Ident, c_int, c_int, usize, usize, Entry, i64) -> *mut Task,
    start_task: unsafe extern "C" fn(
        &Ident,
        c_int,
        *mut Task,
        c_int,
        Dependences,
        c_int,
        Dependences,
    ) -> c_int,
    has_task_team: Option<extern "C" fn(c_int) -> bool>,
    handle_slot: Option<extern "C" fn(c_int) -> *mut *mut c_void>,
}

/// # Safety
/// `F` is the type of the function with this name.
pub(crate) unsafe fn function<F>(name: &CStr) -> Option<F> {
    // SAFETY: the name ends in a NUL, and the caller vouches for the type.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

pub(crate) fn libomp() -> Option<&'static Libomp> {
    static FOUND: OnceLock<Option<Libomp>> = OnceLock::new();
    // Looked up outside the cell: `dlsym` waits for a thread in `dlopen`, which may come here too.
    if FOUND.get().is_none() {
        let _ = FOUND.set(Libomp::find());
    }
    FOUND.get()?.as_ref()
}

impl Libomp {
    fn find() -> Option<Self> {
        // SAFETY: each field has the type that `omp.h` or `kmp.h` gives its function.
        unsafe {
            Some(Self {
                thread_number: function(c"__kmpc_global_thread_num")?,
                target_offload: function(c"__kmpc_get_target_offload")?,
                default_device: function(c"omp_get_default_device")?,
                set_default_device: function(c"omp_set_default_device")?,
                set_defaults: function(c"kmp_set_defaults")?,
                wait_for: function(c"__kmpc_omp_wait_deps")?,
                new_task: function(c"__kmpc_omp_target_task_alloc")?,
                start_task: function(c"__kmpc_omp_task_with_deps")?,
                has_task_team: function(c"__kmpc_omp_has_task_team"),
                handle_slot: function(c"__kmpc_omp_get_target_async_handle_ptr"),
            })
        }
    }

    fn thread(&self) -> c_int {
        (self.thread_number)(&Ident::UNKNOWN)
    }

    /// Sets the default device of this thread, of its teams, and of threads that have yet to start.
    pub(crate) fn make_default_everywhere(&self, device: c_int) {
        let setting = format!("OMP_DEFAULT_DEVICE={device}\0");
        // SAFETY: the text ends in a NUL.
        unsafe { (self.set_defaults)(setting.as_ptr().cast()) };
        (self.set_default_device)(device);
    }

    /// Where the running task can leave a handle, so that libomp polls it and does not end the task.
    pub(crate) fn free_handle_slot(&self) -> Option<*mut *mut c_void> {
        let thread = self.thread();
        let slot = self.has_task_team?(thread).then(|| Some(self.handle_slot?(thread)))??;
        // SAFETY: the slot is in the running task.
        (!slot.is_null() && unsafe { (*slot).is_null() }).then_some(slot)
    }
}

/// Waits for the tasks that a list of dependences names.
///
/// # Safety
/// `list` has `count` dependences.
pub(crate) unsafe fn wait_for(count: c_int, list: *mut Dependence) {
    if let Some(libomp) = libomp().filter(|_| count > 0) {
        // SAFETY: the caller's promise.
        unsafe {
            (libomp.wait_for)(&Ident::UNKNOWN, libomp.thread(), count, list, 0, ptr::null_mut())
        };
    }
}

/// Runs `job` as a deferred target task, with the dependences of `count` depend objects.
///
/// # Safety
/// `objects` has that many, and `job` may run on another thread.
pub(crate) unsafe fn defer(count: c_int, objects: *const *const Dependence, job: Job) {
    const TIED: c_int = 1;
    unsafe extern "C" fn run(_thread: c_int, task: *mut Task) -> c_int {
        // SAFETY: `defer` left the job there, and libomp runs a task once.
        unsafe { Box::from_raw(*(*task).shareds)() };
        0
    }
    let Some(libomp) = libomp() else { return job() };
    let mut list = Vec::new();
    // SAFETY: the caller's promise. A depend object is an array whose length is in the record
    // before it, and the task has room for one pointer of shared data.
    unsafe {
        for index in 0..count.max(0) as usize {
            let object = *objects.add(index);
            list.extend_from_slice(std::slice::from_raw_parts(object, (*object.sub(1)).0[0]));
        }
        let (here, thread) = (&Ident::UNKNOWN, libomp.thread());
        let task =
            (libomp.new_task)(here, thread, TIED, size_of::<Task>(), size_of::<usize>(), run, -1);
        *(*task).shareds = Box::into_raw(Box::new(job));
        let (count, list) = (list.len() as c_int, list.as_mut_ptr());
        (libomp.start_task)(here, thread, task, count, list, 0, ptr::null_mut());
    }
}
