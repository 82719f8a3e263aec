//! Reads a descriptor, whose layout is `CFI_cdesc_t` in flang's `ISO_Fortran_binding.h`.

use core::ops::Range;
use core::slice;

pub(super) const MAX_RANK: usize = 15;
/// The size of a scalar's descriptor, which has no dimensions.
pub(super) const SMALLEST: usize = size_of::<Header>();
/// After its dimensions, the descriptor of a derived type has two more words.
pub(super) const LARGEST: usize = SMALLEST + MAX_RANK * size_of::<Bounds>() + 16;

#[repr(C)]
struct Header {
    data: usize,
    element_size: usize,
    /// A date, such as 20240719.
    version: u32,
    rank: u8,
}

/// One dimension.
#[repr(C)]
pub(super) struct Bounds {
    pub(super) lower: isize,
    pub(super) extent: usize,
    /// Bytes from one element to the next. It may be negative.
    pub(super) stride: isize,
}

pub(super) struct Descriptor<'a> {
    header: &'a Header,
    /// The dimension whose elements are the closest comes first.
    pub(super) bounds: &'a [Bounds],
}

impl Descriptor<'_> {
    /// Returns `None` unless `bytes` hold a descriptor.
    ///
    /// # Safety
    /// The bytes are readable, and do not change while the result is used.
    #[inline]
    pub(super) unsafe fn read(bytes: Range<usize>) -> Option<Self> {
        let room = bytes.len().checked_sub(SMALLEST)? / size_of::<Bounds>();
        let start = Some(bytes.start as *const Header).filter(|it| it.is_aligned())?;
        // SAFETY: the header lies within the bytes, and any values are valid for it.
        let header = unsafe { start.as_ref() }?;
        let rank = usize::from(header.rank);
        let is_date = (20_000_000..21_000_000).contains(&header.version);
        // SAFETY: there is room for this many dimensions after the header.
        let bounds = || unsafe { slice::from_raw_parts(start.add(1).cast(), rank) };
        (is_date && rank <= room.min(MAX_RANK)).then(|| Self { header, bounds: bounds() })
    }

    /// The address of the first element, or zero.
    pub(super) fn data(&self) -> usize {
        self.header.data
    }

    pub(super) fn element_size(&self) -> usize {
        self.header.element_size
    }
}
