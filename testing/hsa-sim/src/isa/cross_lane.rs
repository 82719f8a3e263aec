//! Operations that move values between lanes, or choose their registers at run time.

use super::instruction::{Action, Instruction, Operand, Operation};
use super::wave::{EXEC, LANES, M0, Row, SPARE_ROWS, Wave, lanes_of};

/// A data-parallel primitive: the first source is read from another lane.
#[derive(Clone, Copy)]
pub(super) struct Dpp {
    pub(super) control: usize,
    /// Whether a lane with nothing to read takes 0, rather than being left alone.
    pub(super) missing_is_zero: bool,
    pub(super) rows: u32,
    pub(super) banks: u32,
}

impl Dpp {
    fn source_of(self, lane: usize) -> Option<usize> {
        let (row, column, count) = (lane & !15, lane & 15, self.control & 15);
        match self.control {
            0..=0xFF => Some(lane & !3 | self.control >> (lane % 4 * 2) & 3),
            0x101..=0x10F => (column + count < 16).then_some(lane + count),
            0x111..=0x11F => column.checked_sub(count).map(|column| row + column),
            0x121..=0x12F => Some(row + (column + 16 - count) % 16),
            0x130 => (lane + 1 < LANES).then_some(lane + 1),
            0x134 => Some((lane + 1) % LANES),
            0x138 => lane.checked_sub(1),
            0x13C => Some((lane + LANES - 1) % LANES),
            0x140 => Some(lane ^ 15),
            0x141 => Some(lane ^ 7),
            0x142 => row.checked_sub(1),
            0x143 => (lane >= 32).then_some(31),
            0x150..=0x15F => Some(row + count),
            control => violation!("unimplemented instruction: DPP control {control:#x}"),
        }
    }
}

/// Runs a vector operation under DPP or register indexing.
#[cold]
pub(super) fn run_rerouted(wave: &mut Wave, instruction: &Instruction, operation: Operation) {
    let mut rerouted = instruction.clone();
    if wave.indexing {
        let m0 = wave.scalars[usize::from(M0)];
        let offset =
            |position: usize| if m0 >> (12 + position) & 1 != 0 { m0 as u16 & 0xFF } else { 0 };
        for (position, source) in rerouted.sources.iter_mut().enumerate() {
            if let Operand::Vector(register) = &mut source.operand {
                *register += offset(position);
            }
        }
        rerouted.destination += offset(3);
    }
    let (Some(dpp), Operand::Vector(register)) = (instruction.dpp, rerouted.sources[0].operand)
    else {
        return operation(wave, &rerouted);
    };

    let exec = wave.exec();
    let sources: [_; LANES] =
        std::array::from_fn(|lane| dpp.source_of(lane).filter(|source| exec >> source & 1 != 0));
    let moved = SPARE_ROWS as u16 + 6;
    for half in 0..2 {
        let row = *wave.row(register + half);
        *wave.row_mut(moved + half) = sources.map(|source| source.map_or(0, |lane| row[lane]));
    }
    let writes = |&lane: &usize| {
        dpp.rows >> (lane / 16) & dpp.banks >> (lane / 4 % 4) & 1 != 0
            && (dpp.missing_is_zero || sources[lane].is_some())
    };
    rerouted.sources[0].operand = Operand::Vector(moved);
    wave.set_pair(EXEC, lanes_of(exec).filter(writes).fold(0, |mask, lane| mask | 1 << lane));
    operation(wave, &rerouted);
    wave.set_pair(EXEC, exec);
}

fn source_row(wave: &Wave, instruction: &Instruction, position: usize) -> Row {
    match instruction.sources[position].operand {
        Operand::Vector(register) => *wave.row(register),
        operand => [wave.uniform(operand); LANES],
    }
}

fn read_lane(wave: &mut Wave, instruction: &Instruction, lane: usize) {
    wave.scalars[usize::from(instruction.destination)] = match instruction.sources[0].operand {
        Operand::Vector(register) => wave.row(register)[lane % LANES],
        operand => wave.uniform(operand),
    };
}

fn named_lane(wave: &Wave, instruction: &Instruction) -> usize {
    wave.uniform::<u32>(instruction.sources[1].operand) as usize % LANES
}

/// Each active lane reads `data` in the lane that `source_of` names. Inactive lanes give 0.
fn gather(
    wave: &mut Wave,
    instruction: &Instruction,
    data: &Row,
    source_of: impl Fn(usize) -> usize,
) {
    let exec = wave.exec();
    let destination = wave.row_mut(instruction.destination);
    for lane in lanes_of(exec) {
        let source = source_of(lane) % LANES;
        destination[lane] = if exec >> source & 1 != 0 { data[source] } else { 0 };
    }
}

fn addressed_lanes(wave: &Wave, instruction: &Instruction) -> [usize; LANES] {
    let addresses = source_row(wave, instruction, 0);
    addresses.map(|address| address.wrapping_add_signed(instruction.immediate) as usize / 4 % LANES)
}

pub(super) fn action(name: &str) -> Option<Action> {
    Some(Action::Scalar(match name {
        "v_readfirstlane_b32" => {
            |wave, it| read_lane(wave, it, wave.exec().trailing_zeros() as usize)
        }
        "v_readlane_b32" => |wave, it| read_lane(wave, it, named_lane(wave, it)),
        "v_writelane_b32" => |wave, instruction| {
            let (value, lane) =
                (wave.uniform(instruction.sources[0].operand), named_lane(wave, instruction));
            wave.row_mut(instruction.destination)[lane] = value;
        },
        "v_swap_b32" => |wave, instruction| {
            let Operand::Vector(other) = instruction.sources[0].operand else { return };
            for lane in lanes_of(wave.exec()) {
                let value = wave.row(other)[lane];
                let value =
                    std::mem::replace(&mut wave.row_mut(instruction.destination)[lane], value);
                wave.row_mut(other)[lane] = value;
            }
        },
        "ds_bpermute_b32" => |wave, instruction| {
            let (sources, data) =
                (addressed_lanes(wave, instruction), source_row(wave, instruction, 1));
            gather(wave, instruction, &data, |lane| sources[lane]);
        },
        "ds_permute_b32" => |wave, instruction| {
            let (targets, data) =
                (addressed_lanes(wave, instruction), source_row(wave, instruction, 1));
            let mut sent = [0; LANES];
            lanes_of(wave.exec()).for_each(|lane| sent[targets[lane]] = data[lane]);
            gather(wave, instruction, &sent, |lane| lane);
        },
        "ds_swizzle_b32" => |wave, instruction| {
            let (pattern, data) =
                (instruction.immediate as usize, source_row(wave, instruction, 0));
            gather(wave, instruction, &data, |lane| match pattern >> 14 {
                0 | 1 => lane & 32 | (lane & pattern | pattern >> 5) & 31 ^ pattern >> 10,
                2 => lane & !3 | pattern >> (lane % 4 * 2) & 3,
                _ => violation!("unimplemented instruction ds_swizzle_b32 in rotate or FFT mode"),
            });
        },
        _ => return None,
    }))
}
