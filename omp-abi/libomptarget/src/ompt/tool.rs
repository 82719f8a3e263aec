//! The types of `omp-tools.h`, and the connection through libomp to the tool's callbacks.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use offramp_omp::observe::Edge;
use offramp_omp_abi::loader::{function, function_at};

/// `ompt_data_t *` or `ompt_id_t *`: a word that belongs to the tool.
pub(super) type Data = *mut u64;
pub(super) type Lookup = unsafe extern "C" fn(*const c_char) -> *mut c_void;

/// `ompt_start_tool_result_t`. An offload runtime also uses it, to connect to libomp.
#[repr(C)]
pub(crate) struct Client {
    initialize: Option<unsafe extern "C" fn(Lookup, c_int, Data) -> c_int>,
    finalize: Option<unsafe extern "C" fn(Data)>,
    data: u64,
}

/// `ompt_scope_endpoint_t`.
type Endpoint = c_int;

pub(super) fn endpoint(edge: Edge) -> Endpoint {
    if edge == Edge::Begin { 1 } else { 2 }
}

/// `ompt_target_data_op_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) enum Operation {
    Allocate = 1,
    ToDevice = 2,
    FromDevice = 3,
    Delete = 4,
    Associate = 5,
    Disassociate = 6,
}

/// A tool that libomp has started.
pub(super) struct Tool {
    lookup: Lookup,
    get_callback: unsafe extern "C" fn(c_int, *mut *mut c_void) -> c_int,
    pub(super) current_task: extern "C" fn() -> Data,
}

/// Defines a method for each callback, given its `ompt_callbacks_t` number. The method asks libomp
/// every time, because a tool may set and clear its callbacks at any time.
macro_rules! callbacks {
    ($($number:literal: $name:ident($($parameter:ty),*);)*) => {
        impl Tool {$(
            pub(super) fn $name(&self) -> Option<extern "C" fn($($parameter),*)> {
                let mut callback = ptr::null_mut();
                // SAFETY: libomp writes one pointer, whose type the specification gives.
                unsafe {
                    (self.get_callback)($number, &mut callback);
                    function_at(callback)
                }
            }
        )*}
    };
}

callbacks! {
    8: target(c_int, Endpoint, c_int, Data, u64, usize);
    9: data_op(u64, u64, Operation, usize, c_int, usize, c_int, usize, usize);
    10: submit(u64, u64, c_uint);
    12: device_initialize(c_int, *const c_char, *const c_void, Lookup, *const c_char);
    13: device_finalize(c_int);
    14: device_load(c_int, *const c_char, i64, usize, usize, *const u8, usize, u64);
    15: device_unload(c_int, u64);
    33: target_emi(c_int, Endpoint, c_int, Data, Data, Data, usize);
    34: data_op_emi(Endpoint, Data, Data, Data, Operation, usize, c_int, usize, c_int, usize, usize);
    35: submit_emi(Endpoint, Data, Data, c_uint);
}

static TOOL: OnceLock<Tool> = OnceLock::new();
static ENDED: AtomicBool = AtomicBool::new(false);

impl Tool {
    /// Asks libomp for its tool. This starts libomp, if it has not started. A second call is
    /// harmless.
    pub(super) fn connect() {
        static CLIENT: Client =
            Client { initialize: Some(on_tool_start), finalize: Some(on_tool_end), data: 0 };
        // SAFETY: the function has this type in every release of libomp, and only reads its
        // argument.
        let connect = unsafe { function(libc::RTLD_DEFAULT, c"ompt_libomp_connect") };
        connect.inspect(|connect: &extern "C" fn(&'static Client)| connect(&CLIENT));
    }

    /// The tool, if one is connected and has not ended.
    pub(super) fn get() -> Option<&'static Self> {
        TOOL.get().filter(|_| !ENDED.load(Ordering::Relaxed))
    }

    /// Stops all further callbacks.
    pub(super) fn end() {
        ENDED.store(true, Ordering::Relaxed);
    }
}

/// libomp calls this only if it has a tool. Returns zero for libomp 16, which stores no target
/// callbacks.
unsafe extern "C" fn on_tool_start(lookup: Lookup, _host: c_int, _data: Data) -> c_int {
    // SAFETY: only libomp calls this function, and it passes its own lookup function. Each field
    // has the type that libomp gives its function.
    let find = || unsafe {
        let get_callback = function_at(lookup(c"ompt_get_callback".as_ptr()))?;
        let current_task = function_at(lookup(c"ompt_get_task_data".as_ptr()))?;
        Some(Tool { lookup, get_callback, current_task })
    };
    find().map(|tool| TOOL.set(tool)).is_some().into()
}

/// libomp calls this after it has finalized the tool, so it is too late for any callback.
unsafe extern "C" fn on_tool_end(_data: Data) {
    Tool::end();
}

/// Gives one of LLVM's plugins access to the tool's callbacks, as libomp does for this library.
///
/// # Safety
/// `plugin` is null, or valid with an `initialize` that expects libomp's lookup function.
pub(crate) unsafe fn connect_plugin(plugin: *mut Client) {
    Tool::connect();
    let Some(tool) = Tool::get() else { return };
    // SAFETY: the caller passes null or a valid pointer.
    if let Some(Client { initialize: Some(initialize), data, .. }) = unsafe { plugin.as_mut() } {
        // SAFETY: `tool.lookup` is libomp's lookup function, which `initialize` expects.
        unsafe { initialize(tool.lookup, 0, data) };
    }
}
