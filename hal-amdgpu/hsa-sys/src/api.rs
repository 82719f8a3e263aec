//! The table of HSA's functions, and the types of their callbacks.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::fmt;
use core::ptr::NonNull;

use crate::structs::*;
use crate::values::*;

/// A callback for each item of an iteration. Any status but success stops the iteration.
pub type Visitor<T> = unsafe extern "C" fn(item: T, data: *mut c_void) -> Status;
/// A callback that the runtime calls, on a thread of its own, when a queue has stopped.
pub type QueueCallback = unsafe extern "C" fn(error: Status, queue: *mut Queue, data: *mut c_void);
/// A callback for a system event. Unless some callback returns success, the runtime aborts.
pub type EventCallback = unsafe extern "C" fn(event: *const Event, data: *mut c_void) -> Status;
/// A callback that allocates memory for a list that the runtime returns.
pub type Allocator = unsafe extern "C" fn(size: usize) -> *mut c_void;

/// The name of a function that the library lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MissingSymbol(pub &'static str);

impl fmt::Display for MissingSymbol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the HSA runtime has no {}", self.0)
    }
}

impl core::error::Error for MissingSymbol {}

functions! {
    fn hsa_init() -> Status;
    fn hsa_shut_down() -> Status;
    fn hsa_status_string(status: Status, text: *mut *const c_char) -> Status;
    fn hsa_system_get_info(attribute: SystemInfo, value: *mut c_void) -> Status;
    fn hsa_amd_register_system_event_handler(callback: EventCallback, data: *mut c_void) -> Status;

    fn hsa_iterate_agents(visitor: Visitor<Agent>, data: *mut c_void) -> Status;
    fn hsa_agent_get_info(agent: Agent, attribute: AgentInfo, value: *mut c_void) -> Status;
    fn hsa_agent_iterate_isas(agent: Agent, visitor: Visitor<Isa>, data: *mut c_void) -> Status;
    fn hsa_isa_get_info_alt(isa: Isa, attribute: IsaInfo, value: *mut c_void) -> Status;

    fn hsa_amd_agent_iterate_memory_pools(
        agent: Agent,
        visitor: Visitor<MemoryPool>,
        data: *mut c_void,
    ) -> Status;
    fn hsa_amd_memory_pool_get_info(
        pool: MemoryPool,
        attribute: PoolInfo,
        value: *mut c_void,
    ) -> Status;
    fn hsa_amd_agent_memory_pool_get_info(
        agent: Agent,
        pool: MemoryPool,
        attribute: AgentPoolInfo,
        value: *mut c_void,
    ) -> Status;
    fn hsa_amd_memory_pool_allocate(
        pool: MemoryPool,
        size: usize,
        flags: u32,
        address: *mut *mut c_void,
    ) -> Status;
    fn hsa_amd_memory_pool_free(address: *mut c_void) -> Status;
    fn hsa_amd_agents_allow_access(
        count: u32,
        agents: *const Agent,
        flags: *const u32,
        address: *const c_void,
    ) -> Status;
    fn hsa_amd_memory_lock(
        host: *mut c_void,
        size: usize,
        agents: *mut Agent,
        count: c_int,
        address: *mut *mut c_void,
    ) -> Status;
    fn hsa_amd_memory_unlock(host: *mut c_void) -> Status;
    fn hsa_amd_pointer_info(
        address: *const c_void,
        info: *mut PointerInfo,
        allocator: Option<Allocator>,
        count: *mut u32,
        accessible: *mut *mut Agent,
    ) -> Status;
    fn hsa_amd_memory_async_copy(
        to: *mut c_void,
        to_agent: Agent,
        from: *const c_void,
        from_agent: Agent,
        size: usize,
        dependency_count: u32,
        dependencies: *const Signal,
        completion: Signal,
    ) -> Status;

    fn hsa_queue_create(
        agent: Agent,
        size: u32,
        kind: QueueType,
        callback: Option<QueueCallback>,
        data: *mut c_void,
        private_segment_size: u32,
        group_segment_size: u32,
        queue: *mut *mut Queue,
    ) -> Status;
    fn hsa_queue_add_write_index_relaxed(queue: *const Queue, count: u64) -> u64;
    fn hsa_queue_load_read_index_scacquire(queue: *const Queue) -> u64;

    fn hsa_amd_signal_create(
        value: i64,
        consumer_count: u32,
        consumers: *const Agent,
        attributes: u64,
        signal: *mut Signal,
    ) -> Status;
    fn hsa_signal_destroy(signal: Signal) -> Status;
    fn hsa_signal_load_scacquire(signal: Signal) -> i64;
    fn hsa_signal_store_relaxed(signal: Signal, value: i64);
    fn hsa_signal_store_screlease(signal: Signal, value: i64);
    fn hsa_signal_wait_scacquire(
        signal: Signal,
        condition: Condition,
        operand: i64,
        timeout_ticks: u64,
        state: WaitState,
    ) -> i64;

    fn hsa_amd_profiling_set_profiler_enabled(queue: *mut Queue, enable: c_int) -> Status;
    fn hsa_amd_profiling_async_copy_enable(enable: bool) -> Status;
    fn hsa_amd_profiling_get_dispatch_time(
        agent: Agent,
        signal: Signal,
        time: *mut DispatchTime,
    ) -> Status;
    fn hsa_amd_profiling_get_async_copy_time(signal: Signal, time: *mut CopyTime) -> Status;

    fn hsa_code_object_reader_create_from_memory(
        bytes: *const c_void,
        size: usize,
        reader: *mut CodeObjectReader,
    ) -> Status;
    fn hsa_code_object_reader_destroy(reader: CodeObjectReader) -> Status;
    fn hsa_executable_create_alt(
        profile: Profile,
        rounding: Rounding,
        options: *const c_char,
        executable: *mut Executable,
    ) -> Status;
    fn hsa_executable_load_agent_code_object(
        executable: Executable,
        agent: Agent,
        reader: CodeObjectReader,
        options: *const c_char,
        loaded: *mut LoadedCodeObject,
    ) -> Status;
    fn hsa_executable_freeze(executable: Executable, options: *const c_char) -> Status;
    fn hsa_executable_destroy(executable: Executable) -> Status;
    fn hsa_executable_get_symbol_by_name(
        executable: Executable,
        name: *const c_char,
        agent: *const Agent,
        symbol: *mut Symbol,
    ) -> Status;
    fn hsa_executable_symbol_get_info(
        symbol: Symbol,
        attribute: SymbolInfo,
        value: *mut c_void,
    ) -> Status;
}
