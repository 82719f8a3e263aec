//! The variables through which the host and LLVM's device runtime tell each other things.

use alloc::format;
use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;

use offramp_core::image::{Format, Image, Machine, Symbols};
use offramp_core::{Result, Settings, error};

use super::heap::{self, Heaps, LeasedHeap};
use super::{LoadOptions, Program, may_use};
use crate::geometry::KernelProperties;
use crate::{Entry, EntryKind, Mode};

const KERNEL_ENVIRONMENT_SIZE: usize = 48;
/// The variable that tells the device runtime's `malloc` where its heap is.
const POOL: &str = "__omp_rtl_device_memory_pool";

fn mode_of(byte: u8, kernel: &str) -> Result<Mode> {
    match byte {
        0 => Ok(Mode::Bare),
        1 => Ok(Mode::Generic),
        2 => Ok(Mode::Spmd),
        3 => Ok(Mode::GenericSpmd),
        6 => Ok(Mode::SpmdNoLoop),
        _ => Err(error!(
            Unsupported,
            "kernel {kernel} has execution mode {byte}, which offramp does not know; build with \
             clang 16 to 22"
        )),
    }
}

impl Program {
    /// The initial value of a variable: from the file where there is one, which needs no copy.
    fn initial(
        &self,
        image: &Image<'_>,
        symbols: &Symbols<'_>,
        name: &str,
    ) -> Result<Option<Vec<u8>>> {
        if let Some(bytes) = symbols.get(name).and_then(|symbol| symbol.bytes) {
            return Ok(Some(bytes.into()));
        }
        if image.format() == Format::Elf && symbols.get(name).is_none() {
            return Ok(None);
        }
        let Some(global) = self.global(name)? else { return Ok(None) };
        let mut bytes = vec![0; global.size];
        self.read(global.address, &mut bytes).map(|()| Some(bytes))
    }

    pub(super) fn read_properties(
        &self,
        image: &Image<'_>,
        symbols: &Symbols<'_>,
        kernel: &str,
    ) -> Result<KernelProperties> {
        if image.target().machine == Machine::X86_64 {
            return Ok(KernelProperties { mode: Mode::Host, ..KernelProperties::default() });
        }
        let Some(bytes) = self.initial(image, symbols, &format!("{kernel}_kernel_environment"))?
        else {
            // Clang 16 gives the mode alone, and a bare kernel has neither.
            let mode = self.initial(image, symbols, &format!("{kernel}_exec_mode"))?;
            let mode = mode_of(mode.and_then(|bytes| bytes.first().copied()).unwrap_or(0), kernel)?;
            return Ok(KernelProperties { mode, ..KernelProperties::default() });
        };
        if bytes.len() != KERNEL_ENVIRONMENT_SIZE {
            return Err(error!(
                Unsupported,
                "kernel {kernel} has a kernel environment of {} bytes, a layout that offramp does \
                 not know (clang 23 has 40); build with clang 16 to 22",
                bytes.len()
            ));
        }
        let (fields, _) = bytes.as_chunks::<4>();
        let field = |offset: usize| i32::from_le_bytes(fields[offset / 4]).max(0).unsigned_abs();
        Ok(KernelProperties {
            mode: mode_of(bytes[2], kernel)?,
            min_threads: field(4),
            max_threads: field(8),
            reduction_bytes: field(20) as usize * field(24) as usize,
            ..KernelProperties::default()
        })
    }

    pub(super) fn set_up_runtime(
        &self,
        settings: &Settings,
        entries: &[Entry],
        options: &LoadOptions<'_>,
    ) -> Result<()> {
        let info = self.context.info();
        if let Some(global) = self.global("__omp_rtl_device_environment")? {
            let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
            let calls = self.indirect_calls(entries)?;
            let table = if calls.is_empty() { 0 } else { self.store(calls.as_flattened())? };
            // Clang 16's has only the first two words.
            let words = [
                pair(settings.device_rtl_debug, options.device_count as u32),
                pair(options.device_number as u32, settings.shared_memory_size),
                info.clock_hz,
                table,
                calls.len() as u64,
                info.resident_waves(),
            ];
            self.write(global.address, &words, global.size)?;
        }
        Ok(())
    }

    /// Gives the device runtime on AMD its part in the device's heap, if it can ever allocate.
    pub(super) fn share_heap(
        &self,
        settings: &Settings,
        image: &Image<'_>,
        symbols: &Symbols<'_>,
        entries: &[Entry],
    ) -> Result<Option<LeasedHeap>> {
        let is_there = image.target().machine == Machine::Amdgcn && symbols.get(POOL).is_some();
        if !is_there || !may_use(image, entries, POOL) {
            return Ok(None);
        }
        let (heaps, size) = (Heaps::of(&self.context), heap::size_for_llvm(&self.info, settings));
        let leased_heap = |pool| LeasedHeap::new(heaps, size, pool, Arc::clone(&self.watch));
        self.global(POOL)?.map(leased_heap).transpose()
    }

    /// Pairs of host and device addresses, sorted for the device's binary search.
    fn indirect_calls(&self, entries: &[Entry]) -> Result<Vec<[u64; 2]>> {
        let mut calls = Vec::new();
        for entry in entries.iter().filter(|entry| entry.kind == EntryKind::Indirect) {
            let (host, device) = (entry.host as u64, self.read_pointer(&entry.name)?);
            // A virtual table has a pair for each slot.
            calls.extend(
                (0..entry.size.max(8) as u64).step_by(8).map(|at| [host + at, device + at]),
            );
        }
        calls.sort_unstable();
        Ok(calls)
    }
}
