//! The flat address space that a wave sees.

use super::wave::Wave;

pub(crate) const LDS_APERTURE: u64 = 1 << 48;
pub(crate) const PRIVATE_APERTURE: u64 = 2 << 48;
/// The dispatch packet, whose slot in the queue is free as soon as the kernel starts.
pub(super) const PACKET_APERTURE: u64 = 3 << 48;
/// Where the queue's `amd_queue_t` is in that aperture.
pub(super) const QUEUE_OFFSET: u64 = 4096;

/// Of `amd_queue_t`, code reads only the apertures.
static QUEUE: [u32; 32] = {
    let mut queue = [0; 32];
    (queue[16], queue[17]) = ((LDS_APERTURE >> 32) as u32, (PRIVATE_APERTURE >> 32) as u32);
    queue
};

/// A range of addresses, and the host memory behind it.
#[derive(Clone, Copy)]
pub(crate) struct Window {
    start: u64,
    length: u64,
    backing: u64,
    /// How far apart the lanes' copies are, in private memory.
    lane_stride: u64,
}

impl Window {
    pub(super) const EMPTY: Self = Self::new(0, 0, 0);

    pub(crate) const fn new(start: u64, length: u64, backing: u64) -> Self {
        Self { start, length, backing, lane_stride: 0 }
    }

    #[inline(always)]
    pub(crate) fn holds(&self, address: u64, size: u64) -> bool {
        address.wrapping_sub(self.start) < (self.length + 1).saturating_sub(size)
    }

    #[inline(always)]
    pub(super) fn pointer(&self, address: u64, lane: usize) -> *mut u8 {
        let lane_start = self.backing.wrapping_add(self.lane_stride.wrapping_mul(lane as u64));
        lane_start.wrapping_add(address.wrapping_sub(self.start)) as *mut u8
    }
}

pub(crate) trait GlobalMemory {
    /// A window that holds `size` bytes at `address`. It stays mapped until the next call.
    fn window(&mut self, address: u64, size: u64, write: bool) -> Option<Window>;
}

pub(crate) struct Bus<'a> {
    pub(crate) lds: &'a mut [u64],
    pub(crate) packet: &'a [u32; 16],
    pub(crate) global: &'a mut dyn GlobalMemory,
}

impl Bus<'_> {
    /// Fails with the address if the wave may not touch it.
    pub(super) fn window(
        &mut self,
        wave: &mut Wave,
        address: u64,
        size: u64,
        write: bool,
    ) -> Result<Window, u64> {
        let read_only = |start, words: &[u32]| {
            (!write).then(|| Window::new(start, size_of_val(words) as u64, words.as_ptr() as u64))
        };
        let window = match address & !0xFFFF_FFFF {
            LDS_APERTURE => Some(Window::new(
                LDS_APERTURE,
                size_of_val(self.lds) as u64,
                self.lds.as_mut_ptr() as u64,
            )),
            PRIVATE_APERTURE => Some(Window {
                lane_stride: wave.private_bytes,
                ..Window::new(
                    PRIVATE_APERTURE,
                    wave.private_bytes,
                    wave.private.as_mut_ptr() as u64,
                )
            }),
            PACKET_APERTURE if address < PACKET_APERTURE + QUEUE_OFFSET => {
                read_only(PACKET_APERTURE, self.packet)
            }
            PACKET_APERTURE => read_only(PACKET_APERTURE + QUEUE_OFFSET, &QUEUE),
            _ => self.global.window(address, size, write),
        };
        window.filter(|window| window.holds(address, size)).ok_or(address)
    }
}
