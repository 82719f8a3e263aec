//! Calls from an image's kernels to the host: its clients, their ports, and the rules for launches.

#[cfg_attr(not(feature = "std"), path = "no_server.rs")]
mod server;

use alloc::sync::Arc;
use alloc::vec::Vec;

use offramp_core::hal::{Address, DeviceInfo, Global, Launch, MemoryKind};
use offramp_core::image::{Format, Image, Symbols};
use offramp_core::sync::Mutex;
use offramp_core::{Context, Result, Settings, Stream, error};
use offramp_rpc::{Demand, Generation, Layout, Teams};

use self::server::Server;
#[cfg(feature = "std")]
pub use self::server::rpc_handlers;
use super::heap::{self, Heaps};
use super::{Program, may_use};
use crate::{Entry, Geometry, Mode, Request};

/// offramp's C header has no `malloc`, so few of its images use their heap.
const SMALL_HEAP: usize = 8 << 20;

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
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let (device, size) = (self.context.device(), self.layout.buffer_bytes());
        // SAFETY: the program's kernels have finished, and its server has stopped.
        let _ = unsafe { device.free(MemoryKind::Pinned, self.address, size) };
    }
}

/// The host's side of all the clients in one image.
pub(super) struct Rpc {
    /// First, so that it stops before the buffers go.
    server: Server,
    buffers: Vec<Buffer>,
    /// Kernels take turns where there are fewer ports than the device holds waves.
    one_kernel_at_a_time: Option<Mutex<()>>,
    oversubscribe: bool,
}

impl Rpc {
    /// Connects the image's clients, if it has any that it can use.
    pub(super) fn connect(
        program: &Program,
        settings: &Settings,
        image: &Image<'_>,
        symbols: &Symbols<'_>,
        entries: &[Entry],
    ) -> Result<Option<Self>> {
        // From clang 20 on, the device runtime brings a client whether or not anything calls it.
        // One that is left unconnected has null mailboxes, so a call would fault and not hang.
        let is_spare =
            |name: &str| name == Generation::Llvm22.symbol() && !may_use(image, entries, name);
        let mut buffers = Vec::new();
        for &name in Generation::SYMBOLS {
            if (image.format() != Format::Elf || symbols.get(name).is_some())
                && !is_spare(name)
                && let Some(symbol) = program.global(name)?
            {
                buffers.push(program.connect_client(settings, name, symbol)?);
            }
        }
        if buffers.is_empty() {
            return Ok(None);
        }
        let heap_size = match buffers.iter().any(is_llvm_client) {
            true => heap::size_for_llvm(&program.info, settings),
            false => settings.heap_size.unwrap_or(SMALL_HEAP),
        };
        let (heaps, watch) = (Heaps::of(&program.context), Arc::clone(&program.watch));
        // SAFETY: the buffers are dropped after the server. `Program::load` was promised that the
        // image is sound, and so are its host calls.
        let server = unsafe { Server::start(&buffers, watch, heaps, heap_size, settings) }?;
        let bounded = buffers.iter().any(|buffer| buffer.layout.bounds_launches());
        let oversubscribe = settings.rpc_oversubscribe;
        let one_kernel_at_a_time = (bounded && !oversubscribe).then(Mutex::default);
        Ok(Some(Self { server, buffers, one_kernel_at_a_time, oversubscribe }))
    }

    /// Cuts the teams to what the ports serve, where the program leaves their number open.
    pub(super) fn limit_teams(
        &self,
        mut geometry: Geometry,
        request: &Request,
        mode: Mode,
    ) -> Geometry {
        if request.teams[0] == 0 && !matches!(mode, Mode::Bare | Mode::SpmdNoLoop) {
            for Buffer { layout, .. } in &self.buffers {
                let wanted = Teams::AtMost(geometry.teams[0].into());
                // If not even one team fits, the launch says so.
                geometry.teams[0] =
                    layout.fit_launch(wanted, geometry.threads[0]).unwrap_or(1) as u32;
            }
        }
        geometry
    }

    fn check_launch(&self, launch: &Launch<'_>) -> Result<()> {
        let teams = launch.groups.into_iter().map(u64::from).fold(1, u64::saturating_mul);
        let threads = launch.threads.into_iter().fold(1, u32::saturating_mul);
        for Buffer { layout, .. } in &self.buffers {
            layout.fit_launch(Teams::Exactly(teams), threads).map_err(|why| {
                error!(
                    InvalidArgument,
                    "{why}, or set OFFRAMP_RPC_OVERSUBSCRIBE=1 to take the risk"
                )
            })?;
        }
        Ok(())
    }

    /// Has `issue` add `launch` to `stream`, and serves its calls.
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
        // A kernel can end before LLVM's client has had an answer to `exit` or `free`.
        let waits = guard.is_some() || self.buffers.iter().any(is_llvm_client);
        self.server.serve(stream, waits, issue)
    }
}

fn is_llvm_client(buffer: &Buffer) -> bool {
    buffer.layout.generation() != Generation::Offramp
}

impl Program {
    /// Gives the client at `symbol` its ports.
    fn connect_client(&self, settings: &Settings, name: &str, symbol: Global) -> Result<Buffer> {
        let generation = Generation::recognise(name, symbol.size as u64)
            .map_err(|why| error!(Unsupported, "{why}"))?;
        let layout = rpc_layout(generation, &self.info, settings)?;
        let buffer = Buffer::new(&self.context, layout)?;
        let locks = match layout.lock_bytes() {
            0 => 0,
            size => self.store(&alloc::vec![0; size.div_ceil(8)])?,
        };
        let client =
            if generation.symbol_is_pointer() { self.read_pointer(name)? } else { symbol.address };
        let bytes = layout.client_image(buffer.address, locks);
        let words: Vec<u64> = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        self.write(client, &words, bytes.len()).map(|()| buffer)
    }
}
