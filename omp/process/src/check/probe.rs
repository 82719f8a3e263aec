//! Reads and writes the two sides of a mapping for the checker, in pieces of a bounded size.

use std::mem;
use std::ops::Range;
use std::time::Duration;

use offramp_core::hal::Address;
use offramp_core::stream::Piece;
use offramp_core::sync::Mutex;
use offramp_core::{Result, Stream, platform};
use offramp_omp::Device;

use super::blocks::{Layout, Seen, Window, block_size};
use super::finding::{Finding, Key, Place};
use super::host;
use super::pattern::Mark;
use super::shadow::Shadow;

/// The most bytes of one side that a thread holds. A stream copies this much without more threads.
pub(super) const CHUNK: usize = 512 << 10;
/// A scan has one more thread for each this many bytes, which keeps its buffers to 1/8 of them.
const BYTES_PER_THREAD: usize = 8 << 20;

/// The checker's access to a device during one step of a construct, and what it has found.
pub(super) struct Probe<'a> {
    pub(super) device: &'a Device,
    stream: &'a mut dyn Stream,
    threads: usize,
    /// Where the construct is.
    pub(super) at: Place,
    pub(super) findings: Vec<Finding>,
    pub(super) repeats: Vec<Key>,
    /// The time that has gone into comparing large arrays, which has an allowance of its own.
    pub(super) time_comparing: Duration,
    /// The buffers of unfinished uploads.
    uploading: Vec<Vec<u8>>,
    uploading_bytes: usize,
}

/// Fills a window's buffers.
pub(super) struct Reader<'a> {
    stream: &'a mut dyn Stream,
    host: usize,
    device: Address,
}

impl Reader<'_> {
    /// Returns false if the host's bytes cannot be read.
    pub(super) fn host(&self, window: &mut Window<'_>) -> bool {
        host::read(self.host + window.start, window.host)
    }

    pub(super) fn device(&mut self, window: &mut Window<'_>) -> Result<()> {
        let (buffer, size) = (window.device.as_mut_ptr(), window.device.len());
        let piece = Piece::new(buffer, self.device + window.start as u64, size);
        // SAFETY: the bytes are a live mapping's, and `scan` keeps the buffer even after a failure.
        unsafe { self.stream.download(&[piece]) }?;
        self.stream.synchronize()
    }
}

/// Gets a window, and those of the scan's ranges that have any of its bytes.
type Visit<'a> =
    dyn Fn(&mut Window<'_>, &mut Reader<'_>, &[Range<usize>]) -> Result<()> + Sync + 'a;

/// Those of the sorted `ranges` that have any of `bytes`.
pub(super) fn overlapping<'a>(
    ranges: &'a [Range<usize>],
    bytes: &Range<usize>,
) -> &'a [Range<usize>] {
    let rest = &ranges[ranges.partition_point(|it| it.end <= bytes.start)..];
    &rest[..rest.partition_point(|it| it.start < bytes.end)]
}

/// Each method that names device bytes needs them to be part of a mapping or of its guards. The
/// caller holds the device's shadows, so that mapping cannot end meanwhile.
impl<'a> Probe<'a> {
    pub(super) fn new(
        device: &'a Device,
        stream: &'a mut dyn Stream,
        threads: usize,
        at: Place,
    ) -> Self {
        let (findings, repeats, time_comparing, uploading) = Default::default();
        Self {
            device,
            stream,
            threads,
            at,
            findings,
            repeats,
            time_comparing,
            uploading,
            uploading_bytes: 0,
        }
    }

    /// Reports something that stays true of a mapping until its next copy. If another region has
    /// met it already, it is only counted.
    pub(super) fn report_standing(&mut self, shadow: &mut Shadow, finding: Finding) {
        match shadow.standing.iter().find(|it| it.kind == finding.kind) {
            Some(&key) => self.repeats.push(key),
            None => {
                shadow.standing.push(finding.key());
                self.findings.push(finding);
            }
        }
    }

    /// Calls `visit` with windows that cover the sorted `ranges` of a mapping.
    pub(super) fn scan(
        &mut self,
        shadow: &mut Shadow,
        ranges: &[Range<usize>],
        visit: &Visit<'_>,
    ) -> Result<Seen> {
        let (size, host, device) = (shadow.size(), shadow.host, shadow.device);
        let block_size = block_size(size);
        let pointers = &shadow.attached(self.device);
        let layout = Layout { size, block_size, mark: shadow.mark, pointers };
        let chunks = shadow.blocks.chunks_mut(CHUNK / block_size).zip((0..).step_by(CHUNK));
        let parts = chunks.filter_map(|(blocks, start): (_, usize)| {
            let ranges = overlapping(ranges, &(start..start + CHUNK));
            let first = ranges.first()?.start.saturating_sub(start) / block_size;
            let last = (ranges.last()?.end - start).div_ceil(block_size).min(blocks.len());
            Some((start + first * block_size, &mut blocks[first..last], ranges))
        });
        let parts = Mutex::new(parts);
        let outcome = Mutex::new(Ok(Seen::default()));
        let work = |stream: &mut dyn Stream| -> Result<()> {
            let mut buffer = Vec::new();
            while let Some((start, blocks, ranges)) = { parts.lock().next() } {
                let length = (blocks.len() * block_size).min(size - start);
                buffer.resize(buffer.len().max(2 * length), 0);
                let (host_bytes, device_bytes) = buffer[..2 * length].split_at_mut(length);
                let seen = Seen::default();
                let mut window =
                    Window { layout, start, blocks, host: host_bytes, device: device_bytes, seen };
                if let Err(error) = visit(&mut window, &mut Reader { stream, host, device }, ranges)
                {
                    // A stream that has failed may still write to the buffer.
                    mem::forget(buffer);
                    return Err(error);
                }
                outcome.lock().iter_mut().for_each(|seen| seen.merge(window.seen));
            }
            Ok(())
        };
        let bytes: usize = ranges.iter().map(Range::len).sum();
        match self.threads.min(bytes / BYTES_PER_THREAD) {
            0 | 1 => work(self.stream)?,
            threads => {
                self.stream.synchronize()?;
                let context = self.device.context()?;
                platform::current().parallel(threads, &|| {
                    if let Err(error) = context.stream().and_then(|mut stream| work(&mut *stream)) {
                        *outcome.lock() = Err(error);
                    }
                });
            }
        }
        outcome.into_inner()
    }

    /// Reads each of `ranges`, and returns their bytes one after another.
    pub(super) fn read(&mut self, ranges: &[(Address, usize)]) -> Result<Vec<u8>> {
        let mut buffer = vec![0; ranges.iter().map(|it| it.1).sum()];
        let mut next = buffer.as_mut_ptr();
        let pieces = Vec::from_iter(ranges.iter().map(|&(device, size)| {
            let after = next.wrapping_add(size);
            Piece::new(mem::replace(&mut next, after), device, size)
        }));
        // SAFETY: the device bytes are live, and the buffer is kept even after a failure.
        match unsafe { self.stream.download(&pieces) }.and_then(|()| self.stream.synchronize()) {
            Ok(()) => Ok(buffer),
            Err(error) => {
                mem::forget(buffer);
                Err(error)
            }
        }
    }

    /// Starts to write `mark` over `size` bytes, at `offset` from the mapping at `device`.
    pub(super) fn write_mark(
        &mut self,
        device: Address,
        offset: isize,
        size: usize,
        mark: Mark,
    ) -> Result<()> {
        let start = device.wrapping_add_signed(offset as i64);
        let mut filled = size.min(CHUNK / 4);
        let mut buffer = vec![0; filled];
        mark.fill(&mut buffer, offset as usize);
        let piece = Piece::new(buffer.as_mut_ptr(), start, filled);
        self.uploading.push(buffer);
        self.uploading_bytes += filled;
        // SAFETY: the device bytes hold no data, and the buffer is kept until the stream is idle.
        unsafe { self.stream.upload(&[piece]) }?;
        while filled < size {
            let more = filled.min(size - filled);
            // SAFETY: both are parts of those device bytes, and they do not overlap.
            unsafe { self.stream.copy(start + filled as u64, start, more) }?;
            filled += more;
        }
        if self.uploading_bytes > CHUNK { self.wait() } else { Ok(()) }
    }

    /// Waits for the construct's copies and the checker's.
    pub(super) fn wait(&mut self) -> Result<()> {
        self.stream.synchronize()?;
        self.uploading.clear();
        self.uploading_bytes = 0;
        Ok(())
    }

    /// Ends the step, and returns its findings and repeats.
    pub(super) fn finish(mut self) -> (Result<()>, Vec<Finding>, Vec<Key>) {
        let waited = if self.uploading.is_empty() { Ok(()) } else { self.wait() };
        // A stream that has failed may still read these.
        mem::forget(self.uploading.drain(..).collect::<Box<[_]>>());
        (waited, self.findings, self.repeats)
    }
}
