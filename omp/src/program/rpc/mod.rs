//! Calls from an image's kernels to the host, such as `printf`.
//!
//! An image has a *client* for each RPC protocol that it uses. Each client gets a buffer of
//! *ports*, which one server thread polls. A wave holds a port during a call, so a launch with more
//! waves than ports may deadlock, and is limited here.

#[cfg_attr(not(feature = "std"), path = "no_server.rs")]
mod server;

use alloc::sync::Arc;
use alloc::vec::Vec;

use offramp_core::hal::{Address, DeviceInfo, Global, Launch, MemoryKind};
use offramp_core::image::Format;
use offramp_core::sync::Mutex;
use offramp_core::{Context, Result, Settings, Stream, error};
use offramp_rpc::{Demand, Generation, Layout, Teams};

use self::server::Server;
#[cfg(feature = "std")]
pub use self::server::{add_rpc_callback, rpc_handlers};
use super::abi::Loading;
use super::llvm::may_use;
use super::memory::write;
use crate::Geometry;

/// The ports that a client of `generation` gets on a device.
pub fn rpc_layout(
    generation: Generation,
    device: &DeviceInfo,
    settings: &Settings,
) -> Result<Layout> {
    let demand = Demand {
        resident_waves: device.resident_waves().try_into().unwrap_or(u32::MAX),
        lanes: device.wave_size,
        ports_per_wave: settings.rpc_ports_per_wave,
    };
    Layout::bounded(generation, demand).map_err(|why| error!(Unsupported, "{why}"))
}

/// One client's ports, in pinned memory.
struct Buffer {
    layout: Layout,
    address: Address,
    context: Arc<Context>,
}

impl Buffer {
    fn new(context: &Arc<Context>, layout: Layout) -> Result<Self> {
        let size = layout.buffer_bytes();
        let address = context.device().allocate(MemoryKind::Pinned, size).map_err(|error| {
            error.context(format_args!("cannot pin {size} bytes for {} RPC ports", layout.ports()))
        })?;
        // SAFETY: pinned memory is the host's, and this is new.
        unsafe { (address as *mut u8).write_bytes(0, size) };
        Ok(Self { layout, address, context: Arc::clone(context) })
    }

    /// Whether the client is LLVM's, and not offramp's own.
    fn is_for_llvm(&self) -> bool {
        self.layout.generation() != Generation::Offramp
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let device = self.context.device();
        let size = self.layout.buffer_bytes();
        // SAFETY: the program's kernels have finished, and its server has stopped.
        let _ = unsafe { device.free(MemoryKind::Pinned, self.address, size) };
    }
}

/// The host's side of all the clients in one image.
pub(super) struct Rpc {
    server: Server,
    buffers: Vec<Buffer>,
    /// Present if there are fewer ports than the device can run waves. It is held while a kernel
    /// runs, since two kernels together could need more ports than there are.
    one_kernel_at_a_time: Option<Mutex<()>>,
    /// The user has allowed launches that may need more ports than there are.
    oversubscribe: bool,
}

impl Rpc {
    /// Connects the image's clients, if it has any that it can use.
    ///
    /// # Safety
    /// The host functions that the image's kernels ask to have called are sound to call.
    pub(super) unsafe fn connect(loading: &mut Loading<'_>) -> Result<Option<Self>> {
        let mut buffers = Vec::new();
        for &name in Generation::SYMBOLS {
            // From clang 20 on, the device runtime has a client whether or not anything uses it. It
            // is safe to leave an unused one unconnected: its mailboxes are null, so a call would
            // fault and not hang.
            if (loading.image.format() != Format::Elf || loading.symbols.get(name).is_some())
                && (name != Generation::Llvm22.symbol() || may_use(loading, name))
                && let Some(symbol) = loading.memory.global(name)?
            {
                buffers.push(connect_client(loading, name, symbol)?);
            }
        }
        if buffers.is_empty() {
            return Ok(None);
        }
        // SAFETY: the buffers are freed only if the server has stopped, and the caller trusts the host calls.
        let server = unsafe { Server::start(&buffers, loading) }?;
        let bounded = buffers.iter().any(|buffer| buffer.layout.bounds_launches());
        let oversubscribe = loading.settings.rpc_oversubscribe;
        let one_kernel_at_a_time = (bounded && !oversubscribe).then(Mutex::default);
        Ok(Some(Self { server, buffers, one_kernel_at_a_time, oversubscribe }))
    }

    /// Lowers the number of teams to what the ports can serve.
    pub(super) fn limit_teams(&self, geometry: &mut Geometry) {
        for Buffer { layout, .. } in &self.buffers {
            let wanted = Teams::AtMost(geometry.teams[0].into());
            // If not even one team fits, `check_launch` will report that.
            geometry.teams[0] = layout.fit_launch(wanted, geometry.threads[0]).unwrap_or(1) as u32;
        }
    }

    /// Fails if the launch may need more ports than there are.
    fn check_launch(&self, launch: &Launch<'_>) -> Result<()> {
        let teams = launch.groups.into_iter().map(u64::from).fold(1, u64::saturating_mul);
        let threads = launch.threads.into_iter().fold(1, u32::saturating_mul);
        let fit = |it: &Buffer| it.layout.fit_launch(Teams::Exactly(teams), threads).map(drop);
        self.buffers.iter().try_for_each(fit).map_err(|why| {
            error!(InvalidArgument, "{why}, or set OFFRAMP_RPC_OVERSUBSCRIBE=1 to take the risk")
        })
    }

    /// Calls `issue`, which adds `launch` to `stream`, and has the kernel's calls served.
    pub(super) fn launch(
        &self,
        stream: &mut dyn Stream,
        launch: &Launch<'_>,
        issue: impl FnOnce(&mut dyn Stream) -> Result<()>,
    ) -> Result<()> {
        if !self.oversubscribe {
            self.check_launch(launch)?;
        }
        let guard = self.one_kernel_at_a_time.as_ref().map(Mutex::lock);
        // LLVM's client does not wait for an answer to `exit` or `free`, so such a call may still
        // be unserved when its kernel ends. The launch then waits for both.
        let waits = guard.is_some() || self.buffers.iter().any(Buffer::is_for_llvm);
        self.server.serve(stream, waits, issue)
    }
}

impl Drop for Rpc {
    fn drop(&mut self) {
        if !self.server.stop() {
            self.buffers.drain(..).for_each(core::mem::forget);
        }
    }
}

/// Gives the client in the variable `name` a buffer of ports.
fn connect_client(loading: &mut Loading<'_>, name: &str, symbol: Global) -> Result<Buffer> {
    let Loading { memory, info, settings, .. } = loading;
    let generation = Generation::recognise(name, symbol.size as u64)
        .map_err(|why| error!(Unsupported, "{why}"))?;
    let layout = rpc_layout(generation, info, settings)?;
    let buffer = Buffer::new(&memory.context, layout)?;
    let locks = match layout.lock_bytes() {
        0 => 0,
        size => memory.store(&alloc::vec![0; size.div_ceil(8)])?,
    };
    let client =
        if generation.symbol_is_pointer() { memory.read_pointer(name)? } else { symbol.address };
    let bytes = layout.client_image(buffer.address, locks);
    let words: Vec<u64> = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
    write(&memory.context, client, &words, bytes.len()).map(|()| buffer)
}
