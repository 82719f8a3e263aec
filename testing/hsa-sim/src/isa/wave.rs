//! The registers of one wave, and their values when it starts.

use super::bus::{PACKET_APERTURE, PRIVATE_APERTURE, QUEUE_OFFSET};
use super::instruction::Operand;
use super::lanes::{Format, Lane};
use crate::code::Kernel;
use crate::config::{CONFIG, Processor};

pub(super) const LANES: usize = 64;
pub(super) const VCC: u8 = 106;
pub(super) const M0: u8 = 124;
pub(super) const EXEC: u8 = 126;
/// The first accumulation register's row.
pub(super) const ACCUMULATORS: u16 = 256;
/// Rows past the program's own: a pair for each source operand, and a pair for DPP.
pub(super) const SPARE_ROWS: usize = 516;

/// One vector register.
pub(super) type Row = [u32; LANES];

/// What a vector operation computed, before EXEC has its say.
pub(super) struct Results {
    pub(super) rows: [Row; 2],
    pub(super) flags: [u8; LANES],
}

#[repr(C, align(64))]
pub(super) struct VectorFile {
    pub(super) rows: [Row; SPARE_ROWS + 8],
    pub(super) results: Results,
}

pub(crate) struct Wave {
    pub(crate) pc: u64,
    pub(super) scc: bool,
    /// Sized so that any register number, and its pair, is in range.
    pub(super) scalars: Box<[u32; 257]>,
    pub(super) vectors: Box<VectorFile>,
    /// Whether M0 offsets the vector operands, after `s_set_gpr_idx_on`.
    pub(super) indexing: bool,
    pub(super) mode: u32,
    pub(super) hardware_id: u32,
    /// Each lane's private bytes, one lane after another.
    pub(super) private: Vec<u64>,
    pub(super) private_bytes: u64,
}

/// What a group's waves start from.
pub(crate) struct Launch<'a> {
    pub(crate) kernel: &'a Kernel,
    pub(crate) kernarg: u64,
    pub(crate) packet_index: u64,
    pub(crate) private_bytes: u32,
    pub(crate) group: [u32; 3],
    /// Smaller than the packet's at the grid's edge.
    pub(crate) group_size: [u32; 3],
    pub(crate) compute_unit: u32,
}

impl Wave {
    pub(crate) fn new() -> Self {
        Self {
            pc: 0,
            scc: false,
            scalars: Box::new([0; _]),
            // SAFETY: the register file holds only integers. Zeroing it on the heap spares the
            // pages of registers that no kernel uses.
            vectors: unsafe { Box::new_zeroed().assume_init() },
            indexing: false,
            mode: 0,
            hardware_id: 0,
            private: Vec::new(),
            private_bytes: 0,
        }
    }

    /// Becomes wave `index` of a group. Other registers keep their old values, as on hardware.
    pub(crate) fn start(&mut self, launch: &Launch<'_>, index: u32) {
        const DENORMALS_AND_IEEE: u32 = 0x3F0;
        (self.pc, self.indexing, self.mode) = (launch.kernel.entry, false, DENORMALS_AND_IEEE);
        self.hardware_id = (launch.compute_unit % 16) << 8 | index;
        self.private_bytes = u64::from(launch.private_bytes).next_multiple_of(16);
        let private_words = self.private_bytes as usize / 8 * LANES;
        if self.private.len() < private_words {
            self.private = vec![0; private_words];
        }
        self.set_up_scalars(launch, index);

        let [width, height, depth] = launch.group_size;
        let first = index * LANES as u32;
        let lanes = (width * height * depth - first).min(LANES as u32);
        self.set_pair(EXEC, u64::MAX >> (LANES as u32 - lanes));
        for (id, item) in self.vectors.rows[0].iter_mut().zip(first..first + lanes) {
            *id = match height * depth {
                1 => item,
                _ => (item % width) | (item / width % height) << 10 | (item / width / height) << 20,
            };
        }
    }

    fn set_up_scalars(&mut self, launch: &Launch<'_>, index: u32) {
        const SWIZZLED: u64 = 1 << 63;
        let Kernel { properties, resources, .. } = *launch.kernel;
        let pair = |value: u64| [value as u32, (value >> 32) as u32];
        let [low, high] = pair(PRIVATE_APERTURE | SWIZZLED);
        let user: [&[u32]; 7] = [
            &[low, high, u32::MAX, 0x00EA_4FAC],
            &pair(PACKET_APERTURE),
            &pair(PACKET_APERTURE + QUEUE_OFFSET),
            &pair(launch.kernarg),
            &pair(launch.packet_index),
            &pair(PRIVATE_APERTURE),
            &[launch.private_bytes],
        ];
        let wanted = user.into_iter().enumerate().filter(|(bit, _)| properties >> bit & 1 != 0);
        for (register, &value) in self.scalars.iter_mut().zip(wanted.flat_map(|(_, words)| words)) {
            *register = value;
        }

        let [x, y, z] = launch.group;
        let waves = launch.group_size.iter().product::<u32>().div_ceil(LANES as u32);
        let information = u32::from(index == 0) << 31 | index << 6 | waves;
        // Each wave has private memory of its own, so its offset, the last of these, is 0.
        let system = [(7, x), (8, y), (9, z), (10, information), (0, 0)];
        let system = &system[..if CONFIG.processor == Processor::Gfx90a { 5 } else { 4 }];
        let wanted = system.iter().filter(|(bit, _)| resources >> bit & 1 != 0);
        let user_count = resources as usize >> 1 & 31;
        for (register, (_, value)) in self.scalars[user_count..].iter_mut().zip(wanted) {
            *register = *value;
        }
    }

    pub(super) fn pair(&self, register: u8) -> u64 {
        let register = usize::from(register);
        u64::from(self.scalars[register]) | u64::from(self.scalars[register + 1]) << 32
    }

    pub(super) fn set_pair(&mut self, register: u8, value: u64) {
        let register = usize::from(register);
        (self.scalars[register], self.scalars[register + 1]) = (value as u32, (value >> 32) as u32);
    }

    pub(super) fn exec(&self) -> u64 {
        self.pair(EXEC)
    }

    pub(super) fn row(&self, register: u16) -> &Row {
        &self.vectors.rows[usize::from(register)]
    }

    pub(super) fn row_mut(&mut self, register: u16) -> &mut Row {
        &mut self.vectors.rows[usize::from(register)]
    }

    /// The value of an operand that is the same for every lane.
    #[inline(always)]
    pub(super) fn uniform<T: Lane>(&self, operand: Operand) -> T {
        T::from_bits(match operand {
            Operand::Scalar(register) => self.pair(register),
            Operand::Constant(value) => value,
            _ => self.uniform_bits(operand, T::FORMAT),
        })
    }

    /// Bits beyond the format's width are unspecified.
    pub(super) fn uniform_bits(&self, operand: Operand, format: Format) -> u64 {
        match (operand, format) {
            (Operand::Scalar(register), _) => self.pair(register),
            (Operand::Constant(value), _) => value,
            (Operand::Float(value), _) => format.float_bits(value),
            (Operand::Literal(word), Format::F64) => u64::from(word) << 32,
            (Operand::Literal(word), Format::I64) => word as i32 as u64,
            (Operand::Literal(word), _) => word.into(),
            (Operand::VccIsZero, _) => (self.pair(VCC) == 0).into(),
            (Operand::ExecIsZero, _) => (self.exec() == 0).into(),
            (Operand::Scc, _) => self.scc.into(),
            (Operand::Vector(_), _) => violation!("a scalar operand names a vector register"),
        }
    }
}

/// The numbers of the bits that are set.
pub(super) fn lanes_of(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % LANES);
        mask &= mask.wrapping_sub(1);
        lane
    })
}
