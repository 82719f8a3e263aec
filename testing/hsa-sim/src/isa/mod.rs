//! A wavefront interpreter for gfx90a and gfx942.
//!
//! An instruction is decoded the first time it runs: `decode` finds its operands and mnemonic, and
//! the mnemonic picks its meaning out of `scalar`, `integer`, `float`, `packed` or `access`.

mod access;
mod bus;
mod cross_lane;
mod decode;
mod float;
mod instruction;
mod integer;
mod lanes;
mod mnemonics;
mod packed;
mod scalar;
mod wave;

use std::sync::OnceLock;
use std::sync::atomic::{Ordering::SeqCst, fence};

pub(crate) use bus::{Bus, GlobalMemory, LDS_APERTURE, PRIVATE_APERTURE, Window};
use instruction::{Action, Instruction};
pub(crate) use wave::{Launch, Wave};

/// Why a wave stopped running.
#[derive(Clone, Copy)]
pub(crate) enum Stop {
    TurnOver,
    Sleep,
    Barrier,
    End,
    Trap,
    Fault { address: u64 },
}

/// The code segment of a loaded code object.
pub(crate) struct Program {
    base: u64,
    words: Vec<u32>,
    decoded: Vec<OnceLock<Box<Instruction>>>,
}

impl Program {
    pub(crate) fn new(base: u64, text: &[u8]) -> Self {
        let words: Vec<u32> = text.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        Self { base, decoded: words.iter().map(|_| OnceLock::new()).collect(), words }
    }

    pub(crate) fn offset_of(&self, pc: u64) -> u64 {
        pc.wrapping_sub(self.base)
    }

    fn fetch(&self, pc: u64) -> Option<&Instruction> {
        let index = self.offset_of(pc) as usize / 4;
        Some(self.decoded.get(index)?.get_or_init(|| self.decode(index)))
    }

    #[cold]
    fn decode(&self, index: usize) -> Box<Instruction> {
        let words = [self.words[index], self.words.get(index + 1).copied().unwrap_or(0)];
        Box::new(decode::decode(words).unwrap_or_else(|name| {
            violation!(
                "unimplemented instruction {name} ({:08X} {:08X}) at {:#x} in the code",
                words[0],
                words[1],
                4 * index
            )
        }))
    }
}

/// Runs up to `turn` instructions, and says how many it ran.
pub(crate) fn run(
    wave: &mut Wave,
    program: &Program,
    bus: &mut Bus<'_>,
    turn: usize,
) -> (Stop, usize) {
    for executed in 1..=turn {
        let pc = wave.pc;
        let Some(instruction) = program.fetch(pc) else {
            return (Stop::Fault { address: pc }, executed);
        };
        wave.pc += u64::from(instruction.size);
        match &instruction.action {
            Action::Nothing => {}
            Action::Scalar(operation) => operation(wave, instruction),
            Action::Vector(operation) if wave.indexing || instruction.dpp.is_some() => {
                cross_lane::run_rerouted(wave, instruction, *operation);
            }
            Action::Vector(operation) => operation(wave, instruction),
            Action::Memory(access) => {
                if let Err(address) = access.run(wave, bus) {
                    wave.pc = pc;
                    return (Stop::Fault { address }, executed);
                }
            }
            Action::Fence => fence(SeqCst),
            Action::Stop(stop) => return (*stop, executed),
        }
    }
    (Stop::TurnOver, turn)
}
