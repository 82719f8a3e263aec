//! Wraps a stream in methods that take [`Span`]s, so that checks need no `unsafe`.

use offramp_core::hal::{Device, Direction, Kernel, Launch, Rows};
use offramp_core::stream::{Piece, Rect};
use offramp_core::{Result, Stream};

use crate::memory::{OnDevice, OnHost, Span, WORD};

type HostSpan<'a> = Span<'a, OnHost>;
type DeviceSpan<'a> = Span<'a, OnDevice>;

/// A stream. Dropping it waits for its work, and every span that it is given outlives it.
pub(crate) struct TestStream<'a> {
    pub(crate) inner: Box<dyn Stream>,
    transform: &'a dyn Kernel,
}

/// A strided block, with its dimensions innermost first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape<'a> {
    pub(crate) row: usize,
    pub(crate) dimensions: &'a [Rows],
}

impl Shape<'_> {
    /// The distance from the block's first byte to its end, at the destination and at the source.
    pub(crate) fn extents(&self) -> (usize, usize) {
        self.dimensions.iter().fold((self.row, self.row), |(to, from), rows| {
            (to + (rows.count - 1) * rows.to_pitch, from + (rows.count - 1) * rows.from_pitch)
        })
    }
}

/// Host bytes, their place on the device, and whether they are joined to the pair before.
pub(crate) type Pair<'a> = (HostSpan<'a>, DeviceSpan<'a>, bool);

fn piece(&(host, device, joined): &Pair<'_>) -> Piece {
    assert_eq!(host.size, device.size);
    let mut piece = Piece::new(host.address as *mut u8, device.address, host.size);
    piece.joined = joined;
    piece
}

impl<'a> TestStream<'a> {
    pub(crate) fn new(inner: Box<dyn Stream>, transform: &'a dyn Kernel) -> Self {
        Self { inner, transform }
    }

    pub(crate) fn upload(&mut self, to: DeviceSpan<'a>, from: HostSpan<'a>) -> Result<()> {
        self.upload_all(&[(from, to, false)])
    }

    pub(crate) fn download(&mut self, to: HostSpan<'a>, from: DeviceSpan<'a>) -> Result<()> {
        self.download_all(&[(to, from, false)])
    }

    pub(crate) fn upload_all(&mut self, pairs: &[Pair<'a>]) -> Result<()> {
        // SAFETY: the spans outlive the stream.
        unsafe { self.inner.upload(&pairs.iter().map(piece).collect::<Vec<_>>()) }
    }

    pub(crate) fn download_all(&mut self, pairs: &[Pair<'a>]) -> Result<()> {
        // SAFETY: the spans outlive the stream.
        unsafe { self.inner.download(&pairs.iter().map(piece).collect::<Vec<_>>()) }
    }

    pub(crate) fn copy(&mut self, to: DeviceSpan<'a>, from: DeviceSpan<'a>) -> Result<()> {
        assert_eq!(to.size, from.size);
        // SAFETY: the spans have the same size, and outlive the stream.
        unsafe { self.inner.copy(to.address, from.address, to.size) }
    }

    pub(crate) fn copy_from_peer(
        &mut self,
        to: DeviceSpan<'a>,
        peer: &dyn Device,
        from: DeviceSpan<'a>,
    ) -> Result<()> {
        assert_eq!(to.size, from.size);
        // SAFETY: the spans have the same size, and outlive the stream.
        unsafe { self.inner.copy_from_peer(to.address, peer, from.address, to.size) }
    }

    pub(crate) fn copy_rect<To, From>(
        &mut self,
        direction: Direction,
        to: Span<'a, To>,
        from: Span<'a, From>,
        shape: Shape<'_>,
    ) -> Result<()> {
        assert_eq!((to.size, from.size), shape.extents());
        let mut rect = Rect::new(to.address, from.address, shape.row);
        shape.dimensions.iter().try_for_each(|&rows| rect.repeat(rows))?;
        // SAFETY: every row lies within spans that outlive the stream.
        unsafe { self.inner.copy_rect(direction, &rect) }
    }

    pub(crate) fn fill(&mut self, to: DeviceSpan<'a>, value: u8) -> Result<()> {
        // SAFETY: the span outlives the stream.
        unsafe { self.inner.fill(to.address, value, to.size) }
    }

    /// Runs one of the suite's kernels, with the arguments that it is documented to take.
    pub(crate) fn launch(&mut self, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: checks pass spans, and keep each kernel until they have synchronized.
        unsafe { self.inner.launch(launch) }
    }

    /// Sets each word of `to` to [`transformed`](crate::memory::transformed) of that of `from`.
    pub(crate) fn transform(
        &mut self,
        to: DeviceSpan<'a>,
        from: DeviceSpan<'a>,
        addend: u64,
    ) -> Result<()> {
        let words = to.size / WORD;
        self.transform_on(to, from, addend, words.div_ceil(64).clamp(1, 4), words.clamp(1, 64))
    }

    pub(crate) fn transform_on(
        &mut self,
        to: DeviceSpan<'a>,
        from: DeviceSpan<'a>,
        addend: u64,
        groups: usize,
        threads: usize,
    ) -> Result<()> {
        assert_eq!(to.size, from.size);
        let arguments = [to.address, from.address, (to.size / WORD) as u64, addend];
        let threads = self.transform.max_threads().min(threads as u32);
        self.launch(&Launch::new(self.transform, &arguments, groups as u32, threads))
    }
}
