//! The HSA library, with statuses turned into errors and queries made safe.

use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};
use core::ffi::{CStr, c_void};
use core::ptr;

use hsa_sys::{
    Agent, AgentInfo, AgentPoolInfo, Api, Isa, IsaInfo, MemoryPool, PoolAccess, PoolInfo, Status,
    Visitor,
};
use offramp_core::{Error, ErrorKind, Result, error, platform};

/// Where ROCm installs the library, which is often not on the loader's path.
const ROCM_LIBRARY: &CStr = c"/opt/rocm/lib/libhsa-runtime64.so.1";

/// Calls an HSA function that returns a status, and gives a `Result`.
macro_rules! call {
    ($hsa:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $hsa.check(stringify!($function), ($hsa.api.$function)($($argument),*))
    };
}

/// The type of an attribute's value.
///
/// # Safety
/// Any bytes are a valid value.
pub(crate) unsafe trait Plain: Copy {}

macro_rules! plain {
    // SAFETY: these are integers and arrays of them.
    ($($ty:ty),*) => { $(unsafe impl Plain for $ty {})* };
}

plain!(u8, u32, u64, [u32; 3], [u8; 64]);

/// Has `ask` fill room for the longest attribute, so that a wrong `T` cannot overrun anything.
pub(crate) fn query<T: Plain>(ask: impl FnOnce(*mut c_void) -> Result<()>) -> Result<T> {
    let mut buffer = [0u64; 8];
    const { assert!(size_of::<T>() <= size_of::<[u64; 8]>()) };
    ask(buffer.as_mut_ptr().cast())?;
    // SAFETY: the bytes are initialised, and there are enough of them.
    Ok(unsafe { buffer.as_ptr().cast::<T>().read_unaligned() })
}

/// The items that `iterate` shows to its visitor.
fn collect<T>(iterate: impl FnOnce(Visitor<T>, *mut c_void) -> Result<()>) -> Result<Vec<T>> {
    unsafe extern "C" fn push<T>(item: T, items: *mut c_void) -> Status {
        // SAFETY: this is the vector below, which nothing else uses during the iteration.
        unsafe { (*items.cast::<Vec<T>>()).push(item) };
        Status::SUCCESS
    }
    let mut items = Vec::new();
    iterate(push::<T>, (&raw mut items).cast())?;
    Ok(items)
}

fn text(bytes: &[u8]) -> String {
    let end = bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len());
    String::from_utf8_lossy(&bytes[..end]).trim().into()
}

/// The same error under another kind, after `explanation`.
pub(crate) fn explain(cause: &Error, kind: ErrorKind, explanation: &str) -> Error {
    let error = Error::new(kind, explanation);
    match cause.call().zip(cause.status()) {
        Some((call, status)) => error.with_call(call, status),
        None => error,
    }
}

pub(crate) fn status_of(error: &Error) -> Option<Status> {
    error.status().and_then(|status| status.try_into().ok()).map(Status)
}

pub(crate) struct Hsa {
    pub(crate) api: Api,
}

impl Hsa {
    /// Loads the library without starting it.
    pub(crate) fn load() -> Result<Self> {
        // SAFETY: the vendor's driver is sound to load.
        let open = |name| unsafe { platform::current().open_library(name) };
        let library = open(hsa_sys::SONAME)
            .or_else(|error| open(ROCM_LIBRARY).map_err(|_| error))
            .map_err(|error| error.context("there is no HSA runtime"))?;
        // SAFETY: the library of this name is an HSA runtime, and it is never unloaded.
        match unsafe { Api::load(|name| library.symbol(name)) } {
            Ok(api) => Ok(Self { api }),
            Err(missing) => Err(error!(Unsupported, "{missing}; install ROCm 5.2 or later")),
        }
    }

    #[inline]
    pub(crate) fn check(&self, call: &'static str, status: Status) -> Result<()> {
        if status == Status::SUCCESS { Ok(()) } else { Err(self.error(call, status)) }
    }

    #[cold]
    fn error(&self, call: &'static str, status: Status) -> Error {
        Error::new(ErrorKind::Driver, self.describe(status)).with_call(call, status.0.into())
    }

    pub(crate) fn describe(&self, status: Status) -> String {
        let mut message = ptr::null();
        // SAFETY: the call needs no started runtime, and gives a static C string if it succeeds.
        unsafe {
            if (self.api.hsa_status_string)(status, &mut message) == Status::SUCCESS {
                return text(CStr::from_ptr(message).to_bytes()).trim_end_matches('.').into();
            }
        }
        format!("HSA status {:#x}", status.0)
    }

    pub(crate) fn agents(&self) -> Result<Vec<Agent>> {
        // SAFETY: the visitor and its data belong together.
        collect(|visit, data| unsafe { call!(self, hsa_iterate_agents(visit, data)) })
    }

    pub(crate) fn agent_info<T: Plain>(&self, agent: Agent, what: AgentInfo) -> Result<T> {
        // SAFETY: there is room for any attribute of an agent.
        query(|buffer| unsafe { call!(self, hsa_agent_get_info(agent, what, buffer)) })
    }

    pub(crate) fn agent_text(&self, agent: Agent, what: AgentInfo) -> Result<String> {
        self.agent_info::<[u8; 64]>(agent, what).map(|bytes| text(&bytes))
    }

    pub(crate) fn isas(&self, agent: Agent) -> Result<Vec<Isa>> {
        // SAFETY: the visitor and its data belong together.
        collect(|visit, data| unsafe { call!(self, hsa_agent_iterate_isas(agent, visit, data)) })
    }

    pub(crate) fn isa_name(&self, isa: Isa) -> Result<String> {
        // SAFETY: each call has room for its answer, whether or not the length counts the NUL.
        unsafe {
            let length: u32 = query(|buffer| {
                call!(self, hsa_isa_get_info_alt(isa, IsaInfo::NAME_LENGTH, buffer))
            })?;
            let mut name = vec![0u8; length as usize + 1];
            call!(self, hsa_isa_get_info_alt(isa, IsaInfo::NAME, name.as_mut_ptr().cast()))?;
            Ok(text(&name))
        }
    }

    pub(crate) fn pools(&self, agent: Agent) -> Result<Vec<MemoryPool>> {
        // SAFETY: the visitor and its data belong together.
        collect(|visit, data| unsafe {
            call!(self, hsa_amd_agent_iterate_memory_pools(agent, visit, data))
        })
    }

    pub(crate) fn pool_info<T: Plain>(&self, pool: MemoryPool, what: PoolInfo) -> Result<T> {
        // SAFETY: there is room for any attribute of a pool.
        query(|buffer| unsafe { call!(self, hsa_amd_memory_pool_get_info(pool, what, buffer)) })
    }

    /// Whether `agent` can use memory from `pool`, if need be after a grant.
    pub(crate) fn may_access(&self, agent: Agent, pool: MemoryPool) -> Result<bool> {
        // SAFETY: there is room for the attribute.
        let access = query(|buffer| unsafe {
            call!(
                self,
                hsa_amd_agent_memory_pool_get_info(agent, pool, AgentPoolInfo::ACCESS, buffer)
            )
        })?;
        Ok(PoolAccess(access) != PoolAccess::NEVER_ALLOWED)
    }
}
