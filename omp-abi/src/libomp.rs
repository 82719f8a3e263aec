//! The functions of the program's libomp that offloading needs. They are looked up by name at run
//! time, so that one build works with every release of libomp, and in a program that has none.

mod successor;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{mem, ptr};

pub use self::successor::Successor;
use crate::{Ident, loader};

/// `kmp_depend_info_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Dependence([usize; 3]);

/// `kmp_task_t`.
#[repr(C)]
struct Task {
    shareds: *mut *mut Job,
    entry: Option<Entry>,
    part: c_int,
    destructors: usize,
    priority: usize,
}

/// The work of a deferred task.
pub type Job = Box<dyn FnOnce()>;

type Entry = unsafe extern "C" fn(c_int, *mut Task) -> c_int;
type Dependences = *mut Dependence;
type Getter = extern "C" fn() -> c_int;
type Setter = extern "C" fn(c_int);
type TaskStep = unsafe extern "C" fn(&Ident, c_int, *mut Task);

/// The flag of a task that stays on the thread that starts it.
const TIED: c_int = 1;

/// Declares [`Libomp`] from two lists of functions: those that every release has, and those that
/// only later releases have.
macro_rules! table {
    (
        { $($vis:vis $field:ident = $name:literal: $type:ty,)* }
        { $($optional_vis:vis $optional:ident = $optional_name:literal: $optional_type:ty,)* }
    ) => {
        /// libomp's functions.
        pub struct Libomp {
            $(#[doc = stringify!($name)] $vis $field: $type,)*
            $(#[doc = stringify!($optional_name)] $optional_vis $optional: Option<$optional_type>,)*
        }

        impl Libomp {
            fn find() -> Option<Self> {
                let library = library()?;
                // SAFETY: each field has the type that `omp.h` or `kmp.h` gives its function.
                unsafe {
                    Some(Self {
                        $($field: loader::function(library, $name)?,)*
                        $($optional: loader::function(library, $optional_name),)*
                    })
                }
            }
        }
    };
}

table! {
    {
        pub target_offload = c"__kmpc_get_target_offload": Getter,
        pub default_device = c"omp_get_default_device": Getter,
        pub(crate) set_default_device = c"omp_set_default_device": Setter,
        pub(crate) level = c"omp_get_level": Getter,
        pub(crate) num_teams = c"omp_get_num_teams": Getter,
        pub(crate) num_procs = c"omp_get_num_procs": Getter,
        pub(crate) thread_limit = c"omp_get_thread_limit": Getter,
        pub(crate) max_threads = c"omp_get_max_threads": Getter,
        pub(crate) set_num_threads = c"omp_set_num_threads": Setter,
        pub(crate) dynamic = c"omp_get_dynamic": Getter,
        pub(crate) set_dynamic = c"omp_set_dynamic": Setter,
        pub(crate) max_active_levels = c"omp_get_max_active_levels": Getter,
        pub(crate) set_max_active_levels = c"omp_set_max_active_levels": Setter,
        pub(crate) schedule = c"omp_get_schedule": extern "C" fn(&mut c_int, &mut c_int),
        pub(crate) set_schedule = c"omp_set_schedule": extern "C" fn(c_int, c_int),
        pub(crate) default_allocator = c"omp_get_default_allocator": extern "C" fn() -> usize,
        pub(crate) set_default_allocator = c"omp_set_default_allocator": extern "C" fn(usize),
        pub(crate) stack_size = c"kmp_get_stacksize_s": extern "C" fn() -> usize,
        num_threads = c"omp_get_num_threads": Getter,
        thread_num = c"omp_get_thread_num": Getter,
        in_final = c"omp_in_final": Getter,
        cancellation = c"omp_get_cancellation": Getter,
        set_defaults = c"kmp_set_defaults": unsafe extern "C" fn(*const c_char),
        global_thread_num = c"__kmpc_global_thread_num": extern "C" fn(&Ident) -> c_int,
        wait_deps = c"__kmpc_omp_wait_deps":
            unsafe extern "C" fn(&Ident, c_int, c_int, Dependences, c_int, Dependences),
        wait_for_children = c"__kmpc_omp_taskwait": unsafe extern "C" fn(&Ident, c_int) -> c_int,
        yield_task = c"__kmpc_omp_taskyield": extern "C" fn(&Ident, c_int, c_int) -> c_int,
        new_task = c"__kmpc_omp_task_alloc":
            unsafe extern "C" fn(&Ident, c_int, c_int, usize, usize, Option<Entry>) -> *mut Task,
        begin_task = c"__kmpc_omp_task_begin_if0": TaskStep,
        complete_task = c"__kmpc_omp_task_complete_if0": TaskStep,
        new_target_task = c"__kmpc_omp_target_task_alloc":
            unsafe extern "C" fn(&Ident, c_int, c_int, usize, usize, Entry, i64) -> *mut Task,
        queue_task = c"__kmpc_omp_task_with_deps": unsafe extern "C" fn(
            &Ident, c_int, *mut Task, c_int, Dependences, c_int, Dependences,
        ) -> c_int,
    }
    {
        // From release 16.
        in_explicit_task = c"omp_in_explicit_task": Getter,
        has_task_team = c"__kmpc_omp_has_task_team": extern "C" fn(c_int) -> bool,
        handle_slot = c"__kmpc_omp_get_target_async_handle_ptr":
            extern "C" fn(c_int) -> *mut *mut c_void,
        // From release 18.
        dependence_node = c"__kmpc_task_get_depnode":
            unsafe extern "C" fn(*mut Task) -> *const successor::Node,
        set_thread_limit = c"__kmpc_set_thread_limit": unsafe extern "C" fn(&Ident, c_int, c_int),
        // From release 19. It is never called, and serves only to detect that release.
        dispatch_deinit = c"__kmpc_dispatch_deinit": unsafe extern "C" fn(&Ident, c_int),
    }
}

/// The path of the libomp that clang's code calls. The search asks for libomp's own symbol version,
/// as that code does. A search by name alone would find GCC's libgomp if that was loaded first.
fn path() -> Option<&'static CStr> {
    let name = c"__kmpc_global_thread_num".as_ptr();
    // SAFETY: the names end in a NUL, and libomp stays loaded while its path is in use.
    unsafe { loader::library_at(libc::dlvsym(libc::RTLD_DEFAULT, name, c"VERSION".as_ptr())) }
}

/// The loader's handle for that libomp.
fn library() -> Option<*mut c_void> {
    // SAFETY: the path ends in a NUL, and no code is loaded.
    let handle = unsafe { libc::dlopen(path()?.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    (!handle.is_null()).then_some(handle)
}

/// Whether the process names an OMPT tool, which libomp may not have started yet.
pub fn is_tool_named() -> bool {
    // SAFETY: the names end in a NUL, and the libraries' paths are only compared.
    let is_defined = |scope| unsafe {
        let owner = loader::library_at(libc::dlsym(scope, c"ompt_start_tool".as_ptr()));
        owner.is_some() && owner != path()
    };
    // libomp has a definition of its own, and a tool's may come before or after that.
    std::env::var_os("OMP_TOOL_LIBRARIES").is_some_and(|list| !list.is_empty())
        || [libc::RTLD_DEFAULT, libc::RTLD_NEXT].into_iter().any(is_defined)
}

static FOUND: OnceLock<Libomp> = OnceLock::new();
static IS_ABSENT: AtomicBool = AtomicBool::new(false);

/// The process's libomp, if it has one.
#[inline]
pub fn libomp() -> Option<&'static Libomp> {
    // The lookup happens outside the cell. `dlsym` waits for any thread that is in `dlopen`, and
    // that thread may be calling this function too.
    if FOUND.get().is_none() && !IS_ABSENT.load(Ordering::Relaxed) {
        match Libomp::find() {
            Some(libomp) => _ = FOUND.set(libomp),
            None => IS_ABSENT.store(true, Ordering::Relaxed),
        }
    }
    FOUND.get()
}

/// Makes [`libomp`] search again. A library that has just been loaded may have brought libomp
/// along.
pub fn retry_lookup() {
    IS_ABSENT.store(false, Ordering::Relaxed);
}

impl Libomp {
    /// libomp's global number for the calling thread.
    fn thread(&self) -> c_int {
        (self.global_thread_num)(&Ident::UNKNOWN)
    }

    /// Sets the default device of this thread, of its teams, and of threads that have yet to start.
    pub fn make_default_everywhere(&self, device: c_int) {
        let setting = format!("OMP_DEFAULT_DEVICE={device}\0");
        // SAFETY: the text ends in a NUL.
        unsafe { (self.set_defaults)(setting.as_ptr().cast()) };
        (self.set_default_device)(device);
    }

    pub(crate) fn in_explicit_task(&self) -> bool {
        self.in_explicit_task.is_some_and(|ask| ask() != 0)
    }

    /// Whether libomp may make its helper threads out of threads that a team has released. Releases
    /// before 19 do, and then fail an assertion when such a thread ends a task.
    pub(crate) fn reuses_team_threads_as_helpers(&self) -> bool {
        self.dispatch_deinit.is_none()
    }

    /// Runs `work` in a new undeferred task, and passes it the thread's number and the task.
    fn in_new_task<T>(&self, work: impl FnOnce(c_int, *mut Task) -> T) -> T {
        let location = &Ident::UNKNOWN;
        let thread = self.thread();
        // SAFETY: these are the calls that clang emits for an undeferred task. libomp never calls
        // such a task's entry, so it can be null.
        unsafe {
            let task = (self.new_task)(location, thread, TIED, size_of::<Task>(), 0, None);
            (self.begin_task)(location, thread, task);
            let result = work(thread, task);
            (self.complete_task)(location, thread, task);
            result
        }
    }

    /// Whether this thread has a task team. Outside parallel regions a thread gets one with its
    /// first deferred target task or detachable task, and then keeps it.
    pub(crate) fn thread_has_task_team(&self) -> bool {
        // libomp answers for the running task, and only an explicit task records its thread's task
        // team. So the question is asked from within a new one.
        self.has_task_team.is_some_and(|ask| self.in_new_task(|thread, _| ask(thread)))
    }

    /// Runs `work` under a thread limit, if there is one. A limit cannot be lifted again, so it is
    /// set on a new task.
    pub(crate) fn with_thread_limit(&self, limit: Option<c_int>, work: impl FnOnce()) {
        let Some((set_thread_limit, limit)) = self.set_thread_limit.zip(limit) else {
            return work();
        };
        self.in_new_task(|thread, _| {
            // SAFETY: `thread` is libomp's number for the calling thread.
            unsafe { set_thread_limit(&Ident::UNKNOWN, thread, limit) };
            work();
        });
    }

    /// Waits for the tasks that a `depend` clause names.
    ///
    /// # Safety
    /// `list` has `count` dependences.
    pub unsafe fn wait_for(&self, count: c_int, list: *mut Dependence) {
        // SAFETY: the caller's promise.
        unsafe { (self.wait_deps)(&Ident::UNKNOWN, self.thread(), count, list, 0, ptr::null_mut()) }
    }

    /// Runs `job` as a deferred target task, with the dependences of `count` depend objects.
    ///
    /// # Safety
    /// `objects` has `count` valid depend objects, and it is sound to run `job` on another thread.
    pub unsafe fn defer(&self, count: c_int, objects: *const *const Dependence, job: Job) {
        unsafe extern "C" fn run(_thread: c_int, task: *mut Task) -> c_int {
            // SAFETY: `defer` stored the boxed job in the task's shared data, and libomp runs a
            // task only once.
            unsafe { Box::from_raw(*(*task).shareds)() };
            0
        }
        let mut list = Vec::new();
        // SAFETY: `objects` has `count` depend objects. Each is an array whose length is in the
        // record before it. The task is allocated with room for one pointer of shared data.
        unsafe {
            for index in 0..count.max(0) as usize {
                let object = *objects.add(index);
                list.extend_from_slice(std::slice::from_raw_parts(object, (*object.sub(1)).0[0]));
            }
            let location = &Ident::UNKNOWN;
            let thread = self.thread();
            let shared = size_of::<*mut Job>();
            let task =
                (self.new_target_task)(location, thread, TIED, size_of::<Task>(), shared, run, -1);
            *(*task).shareds = Box::into_raw(Box::new(job));
            let count = list.len() as c_int;
            let list = list.as_mut_ptr();
            (self.queue_task)(location, thread, task, count, list, 0, ptr::null_mut());
        }
    }

    /// The running task, if it can be suspended: libomp will then queue it again, and wait for it.
    pub fn suspendable_task(&self) -> Option<SuspendableTask> {
        // libomp does not track the task of a lone thread, or one within a final task: without
        // helper threads, it counts as done once it returns. Cancellation must be off too, because
        // a cancelled task is never polled, and is queued again for ever.
        let is_tracked = (self.num_threads)() > 1 && (self.in_final)() == 0;
        let has_task_team = self.has_task_team?;
        if !is_tracked || (self.cancellation)() != 0 || !has_task_team(self.thread()) {
            return None;
        }
        // SAFETY: the slot is in the record of the running task, which is live.
        self.running_task().filter(|task| unsafe { (*task.slot).is_null() })
    }

    /// A number for the running task, which no other unfinished task has.
    pub fn running_task_id(&self) -> Option<usize> {
        self.running_task().map(|task| task.task.addr())
    }

    fn running_task(&self) -> Option<SuspendableTask> {
        // libomp gives only the address of the handle's slot, but we need the task too. The slot is
        // in libomp's own record, right before the task. The distance is measured once, on a new
        // task.
        static DISTANCE: OnceLock<usize> = OnceLock::new();
        let slot_of = self.handle_slot?;
        let measure = || self.in_new_task(|thread, task| task.addr() - slot_of(thread).addr());
        let distance = *DISTANCE.get_or_init(measure);
        let slot = slot_of(self.thread());
        let task = slot.wrapping_byte_add(distance).cast();
        (!slot.is_null()).then_some(SuspendableTask { slot, task, destructors: 0 })
    }

    /// Lets this thread run tasks that are queued.
    pub fn run_other_tasks(&self) {
        (self.yield_task)(&Ident::UNKNOWN, self.thread(), 0);
    }

    /// How many helper threads run deferred target tasks, if this thread is one of them.
    pub fn helper_count(&self) -> Option<usize> {
        // The helpers' team has the global thread numbers from 1 up. Its first thread only sleeps.
        (self.thread() == (self.thread_num)() + 1).then(|| (self.num_threads)() as usize - 1)
    }
}

/// A running task that can be suspended. It leaves a handle in its slot, and libomp then polls that
/// handle instead of ending the task.
pub struct SuspendableTask {
    slot: *mut *mut c_void,
    task: *mut Task,
    /// While it is suspended, the compiler's function that destroys the task's private objects.
    destructors: usize,
}

impl SuspendableTask {
    /// The address of the compiler's function that is the task's body.
    ///
    /// # Safety
    /// This thread is running or polling the task.
    pub unsafe fn function(&self) -> usize {
        // SAFETY: the task is live.
        unsafe { (*self.task).entry }.map_or(0, |entry| entry as usize)
    }

    /// Suspends the task, and leaves `handle` for libomp to poll.
    ///
    /// # Safety
    /// This thread is still running the task, which is not suspended.
    pub unsafe fn suspend(&mut self, handle: *mut c_void) {
        // libomp runs the destructors of a task's private objects each time that the task returns.
        // This stands in for them until the task is released.
        extern "C" fn keep_privates(_thread: c_int, _task: *mut Task) -> c_int {
            0
        }
        let stand_in = keep_privates as Entry as usize;
        // SAFETY: this thread is running the task, so the task and its slot are live and nobody
        // else uses them. libomp reads the field only if the compiler has set it.
        unsafe {
            self.destructors = mem::replace(&mut (*self.task).destructors, stand_in);
            self.slot.write(handle);
        }
    }

    /// Removes the handle and restores the destructors, so that the task ends when this poll
    /// returns.
    ///
    /// # Safety
    /// The task is suspended, and this thread is polling it.
    pub unsafe fn release(self) {
        // SAFETY: this thread is polling the task, so the task and its slot are live.
        unsafe {
            (*self.task).destructors = self.destructors;
            self.slot.write(ptr::null_mut());
        }
    }
}
