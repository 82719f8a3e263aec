//! Loads the HSA library, turns its statuses into errors, and wraps its queries in safe functions.

use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};
use core::ffi::{CStr, c_void};
use core::fmt::Display;
use core::ptr;

use hsa_sys::{
    Agent, AgentInfo, AgentPoolInfo, Api, Isa, IsaInfo, MemoryPool, PoolAccess, PoolInfo, Status,
    Visitor,
};
use offramp_core::{Error, ErrorKind, Result, error, platform};

/// Where ROCm installs the library. That folder is often not on the loader's path.
const ROCM_LIBRARY: &CStr = c"/opt/rocm/lib/libhsa-runtime64.so.1";

/// Calls an HSA function that returns a status, and gives a `Result`.
macro_rules! call {
    ($hsa:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $hsa.check(stringify!($function), ($hsa.api.$function)($($argument),*))
    };
}

/// A type that an attribute's value can be read as.
///
/// # Safety
/// Every bit pattern is a valid value of the type.
pub(crate) unsafe trait Plain: Copy {}

macro_rules! plain {
    // SAFETY: these are integers and arrays of them.
    ($($ty:ty),*) => { $(unsafe impl Plain for $ty {})* };
}

plain!(u8, u32, u64, [u32; 3], [u8; 64]);

/// Reads an attribute through `ask`. The buffer is large enough for the longest attribute, so a
/// wrong `T` gives a wrong value but cannot overrun anything.
pub(crate) fn query<T: Plain>(ask: impl FnOnce(*mut c_void) -> Result<()>) -> Result<T> {
    let mut buffer = [0u64; 8];
    const { assert!(size_of::<T>() <= size_of::<[u64; 8]>()) };
    ask(buffer.as_mut_ptr().cast())?;
    // SAFETY: the buffer is initialised and at least as large as `T`, for which any bytes are
    // valid.
    Ok(unsafe { buffer.as_ptr().cast::<T>().read_unaligned() })
}

/// Runs one of HSA's iterations, and collects its items.
fn collect<T>(iterate: impl FnOnce(Visitor<T>, *mut c_void) -> Result<()>) -> Result<Vec<T>> {
    unsafe extern "C" fn push<T>(item: T, items: *mut c_void) -> Status {
        // SAFETY: `items` points to the vector below, which nothing else uses during the iteration.
        unsafe { (*items.cast::<Vec<T>>()).push(item) };
        Status::SUCCESS
    }
    let mut items = Vec::new();
    iterate(push::<T>, (&raw mut items).cast())?;
    Ok(items)
}

/// The text in a C string, without the NUL or any space around it.
fn text(bytes: &[u8]) -> String {
    let end = bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len());
    String::from_utf8_lossy(&bytes[..end]).trim().into()
}

/// Makes an error of `kind` with a new message, which keeps the call and the status of `cause`.
pub(crate) fn explain(cause: &Error, kind: ErrorKind, explanation: impl Display) -> Error {
    let error = Error::new(kind, explanation);
    match cause.call().zip(cause.status()) {
        Some((call, status)) => error.with_call(call, status),
        None => error,
    }
}

/// The HSA status behind an error, if a call of HSA's caused it.
pub(crate) fn status_of(error: &Error) -> Option<Status> {
    error.status().and_then(|status| status.try_into().ok()).map(Status)
}

/// The loaded HSA library.
pub(crate) struct Hsa {
    pub(crate) api: Api,
}

impl Hsa {
    /// Loads the library without starting it.
    pub(crate) fn load() -> Result<Self> {
        // SAFETY: the library of this name is AMD's runtime, whose constructors we trust.
        let open = |name| unsafe { platform::current().open_library(name) };
        let library = open(hsa_sys::SONAME)
            .or_else(|error| open(ROCM_LIBRARY).map_err(|_| error))
            .map_err(|error| error.context("there is no HSA runtime"))?;
        // SAFETY: the library of this name is an HSA runtime, and it is never unloaded.
        let api = unsafe { Api::load(|name| library.symbol(name)) }
            .map_err(|missing| error!(Unsupported, "{missing}; install ROCm 5.2 or later"))?;
        Ok(Self { api })
    }

    #[inline]
    pub(crate) fn check(&self, call: &'static str, status: Status) -> Result<()> {
        if status == Status::SUCCESS { Ok(()) } else { Err(self.error(call, status)) }
    }

    #[cold]
    fn error(&self, call: &'static str, status: Status) -> Error {
        Error::new(ErrorKind::Driver, self.describe(status)).with_call(call, status.0.into())
    }

    /// The runtime's own description of a status.
    pub(crate) fn describe(&self, status: Status) -> String {
        let mut message = ptr::null();
        // SAFETY: the call works before `hsa_init` too. If it succeeds, `message` is a static C
        // string.
        unsafe {
            if (self.api.hsa_status_string)(status, &mut message) == Status::SUCCESS {
                return text(CStr::from_ptr(message).to_bytes()).trim_end_matches('.').into();
            }
        }
        format!("HSA status {:#x}", status.0)
    }

    pub(crate) fn agents(&self) -> Result<Vec<Agent>> {
        // SAFETY: `collect` supplies a visitor together with the data that it expects.
        collect(|visit, data| unsafe { call!(self, hsa_iterate_agents(visit, data)) })
    }

    pub(crate) fn agent_info<T: Plain>(&self, agent: Agent, what: AgentInfo) -> Result<T> {
        // SAFETY: `query` supplies a buffer that is large enough for any attribute of an agent.
        query(|buffer| unsafe { call!(self, hsa_agent_get_info(agent, what, buffer)) })
    }

    pub(crate) fn agent_text(&self, agent: Agent, what: AgentInfo) -> Result<String> {
        self.agent_info::<[u8; 64]>(agent, what).map(|bytes| text(&bytes))
    }

    pub(crate) fn isas(&self, agent: Agent) -> Result<Vec<Isa>> {
        // SAFETY: `collect` supplies a visitor together with the data that it expects.
        collect(|visit, data| unsafe { call!(self, hsa_agent_iterate_isas(agent, visit, data)) })
    }

    pub(crate) fn isa_name(&self, isa: Isa) -> Result<String> {
        // SAFETY: `query`'s buffer holds the length. `name` holds the name, whether or not that
        // length counts the NUL.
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
        // SAFETY: `collect` supplies a visitor together with the data that it expects.
        collect(|visit, data| unsafe {
            call!(self, hsa_amd_agent_iterate_memory_pools(agent, visit, data))
        })
    }

    pub(crate) fn pool_info<T: Plain>(&self, pool: MemoryPool, what: PoolInfo) -> Result<T> {
        // SAFETY: `query` supplies a buffer that is large enough for any attribute of a pool.
        query(|buffer| unsafe { call!(self, hsa_amd_memory_pool_get_info(pool, what, buffer)) })
    }

    /// Whether `agent` can use memory from `pool`, either by default or once it is granted access.
    pub(crate) fn may_access(&self, agent: Agent, pool: MemoryPool) -> Result<bool> {
        let what = AgentPoolInfo::ACCESS;
        // SAFETY: `query` supplies a buffer that is large enough for the attribute.
        let access = query(|buffer| unsafe {
            call!(self, hsa_amd_agent_memory_pool_get_info(agent, pool, what, buffer))
        })?;
        Ok(PoolAccess(access) != PoolAccess::NEVER_ALLOWED)
    }
}
