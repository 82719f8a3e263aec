//! The 64 bytes of an AQL packet.

pub(super) const INVALID: u8 = 1;
pub(super) const DISPATCH: u8 = 2;
pub(super) const BARRIER_AND: u8 = 3;

/// What a free slot holds after its header, since slots come back dirty.
pub(super) const DIRT: u32 = 0xDDDD_DDDD;
const SYSTEM_SCOPE: u32 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Packet(pub(super) [u32; 16]);

impl Packet {
    pub(super) fn kind(&self) -> u8 {
        self.0[0] as u8
    }

    pub(super) fn waits_for_earlier_packets(&self) -> bool {
        self.0[0] & 1 << 8 != 0
    }

    pub(super) fn acquires_system(&self) -> bool {
        self.0[0] >> 9 & 3 == SYSTEM_SCOPE
    }

    pub(super) fn releases_system(&self) -> bool {
        self.0[0] >> 11 & 3 == SYSTEM_SCOPE
    }

    fn quad(&self, offset: usize) -> u64 {
        u64::from(self.0[offset / 4]) | u64::from(self.0[offset / 4 + 1]) << 32
    }

    pub(super) fn completion(&self) -> u64 {
        self.quad(56)
    }

    pub(super) fn dimensions(&self) -> u32 {
        self.0[0] >> 16
    }

    pub(super) fn group_size(&self) -> [u32; 3] {
        [self.0[1] & 0xFFFF, self.0[1] >> 16, self.0[2] & 0xFFFF]
    }

    /// In work-items.
    pub(super) fn grid(&self) -> [u32; 3] {
        [self.0[3], self.0[4], self.0[5]]
    }

    pub(super) fn private_bytes(&self) -> u32 {
        self.0[6]
    }

    pub(super) fn lds_bytes(&self) -> u32 {
        self.0[7]
    }

    pub(super) fn kernel_object(&self) -> u64 {
        self.quad(32)
    }

    pub(super) fn kernarg(&self) -> u64 {
        self.quad(40)
    }

    pub(super) fn dependencies(&self) -> Vec<u64> {
        (8..48).step_by(8).map(|offset| self.quad(offset)).filter(|&handle| handle != 0).collect()
    }

    /// Rejects a packet that its producer did not finish.
    pub(super) fn check_complete(&self, index: u64) {
        let reserved = match self.kind() {
            DISPATCH => self.0[0] >> 18 | self.0[2] >> 16,
            BARRIER_AND => self.0[0] >> 16 | self.0[1],
            kind => violation!("packet {index} has the unsupported type {kind}"),
        };
        if let Some(word) = self.0.iter().position(|&word| word == DIRT) {
            violation!("packet {index} is half-published: byte {} was never written", 4 * word);
        }
        if reserved != 0 || self.quad(48) != 0 || self.0[0] >> 13 & 7 != 0 {
            violation!("packet {index} has a reserved field that is not zero");
        }
    }
}
