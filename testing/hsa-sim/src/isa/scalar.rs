//! The scalar unit: arithmetic, branches, and control of the wave.

use std::sync::LazyLock;
use std::time::Instant;

use super::Stop;
use super::bus::{LDS_APERTURE, PRIVATE_APERTURE};
use super::instruction::{Action, Instruction, Operand, Operation, relation};
use super::integer::{count_sign_bits, extract_signed, extract_unsigned, or_none};
use super::lanes::Lane;
use super::wave::{EXEC, M0, VCC, Wave};
use crate::config::CONFIG;

#[inline(always)]
fn operands<A: Lane, B: Lane>(wave: &Wave, instruction: &Instruction) -> (A, B) {
    (wave.uniform(instruction.sources[0].operand), wave.uniform(instruction.sources[1].operand))
}

#[inline(always)]
fn write<T: Lane>(wave: &mut Wave, instruction: &Instruction, value: T) {
    let register = instruction.destination as u8;
    if T::FORMAT.is_wide() {
        wave.set_pair(register, value.bits());
    } else {
        wave.scalars[usize::from(register)] = value.bits() as u32;
    }
}

/// An operation that gives a result and a new SCC, from two operands and the old SCC.
macro_rules! with_scc {
    (|$a:ident: $ta:ty, $b:ident: $tb:ty $(, $scc:ident)?| $body:expr) => {
        |wave, instruction| {
            let ($a, $b): ($ta, $tb) = operands(wave, instruction);
            $(let $scc = wave.scc;)?
            let (value, scc) = $body;
            write(wave, instruction, value);
            wave.scc = scc;
        }
    };
}

/// An operation that leaves SCC alone.
macro_rules! plain {
    (|$a:ident: $ta:ty| $body:expr) => {
        plain!(|$a: $ta, _b: ()| $body)
    };
    (|$a:ident: $ta:ty, $b:ident: $tb:ty| $body:expr) => {
        with_scc!(|$a: $ta, $b: $tb, scc| ($body, scc))
    };
}

/// An operation that sets SCC if its result is not zero.
macro_rules! nonzero {
    (|$a:ident: $ta:ty| $body:expr) => {
        nonzero!(|$a: $ta, _b: ()| $body)
    };
    (|$a:ident: $ta:ty, $b:ident: $tb:ty| $body:expr) => {
        with_scc!(|$a: $ta, $b: $tb| {
            let value = $body;
            (value, value != 0)
        })
    };
}

macro_rules! save_exec {
    (|$source:ident, $exec:ident| $body:expr) => {
        |wave, instruction| {
            let (($source, ()), $exec): ((u64, ()), _) = (operands(wave, instruction), wave.exec());
            let mask = $body;
            write(wave, instruction, $exec);
            wave.set_pair(EXEC, mask);
            wave.scc = mask != 0;
        }
    };
}

macro_rules! branch_if {
    (|$wave:ident| $condition:expr) => {
        |$wave, instruction| {
            if $condition {
                $wave.pc = $wave.pc.wrapping_add_signed(4 * i64::from(instruction.immediate));
            }
        }
    };
}

/// Where an encoding has one source, the old value of the destination is the second operand.
pub(super) fn action(name: &str, instruction: &mut Instruction) -> Option<Action> {
    const DEBUG_TRAP: i32 = 3;
    Some(match name {
        "s_nop" | "s_waitcnt" | "s_setprio" | "s_wakeup" | "s_icache_inv" | "s_dcache_inv"
        | "s_dcache_inv_vol" | "s_dcache_wb" | "s_dcache_wb_vol" => Action::Nothing,
        "s_trap" if instruction.immediate == DEBUG_TRAP => Action::Nothing,
        "s_trap" => Action::Stop(Stop::Trap),
        "s_endpgm" => Action::Stop(Stop::End),
        "s_barrier" => Action::Stop(Stop::Barrier),
        "s_sleep" => Action::Stop(Stop::Sleep),
        _ => Action::Scalar(
            arithmetic(name)
                .or_else(|| bitwise(name))
                .or_else(|| control(name))
                .or_else(|| comparison(name, instruction))?,
        ),
    })
}

fn shift_add(a: u32, shift: u32, b: u32) -> (u32, bool) {
    let sum = (u64::from(a) << shift) + u64::from(b);
    (sum as u32, sum >> 32 != 0)
}

fn arithmetic(name: &str) -> Option<Operation> {
    Some(match name {
        "s_mov_b32" | "s_movk_i32" => plain!(|a: u32| a),
        "s_mov_b64" => plain!(|a: u64| a),
        "s_cselect_b32" | "s_cmov_b32" | "s_cmovk_i32" => {
            with_scc!(|a: u32, b: u32, scc| (if scc { a } else { b }, scc))
        }
        "s_cselect_b64" | "s_cmov_b64" => {
            with_scc!(|a: u64, b: u64, scc| (if scc { a } else { b }, scc))
        }
        "s_add_u32" => with_scc!(|a: u32, b: u32| a.overflowing_add(b)),
        "s_sub_u32" => with_scc!(|a: u32, b: u32| a.overflowing_sub(b)),
        "s_add_i32" | "s_addk_i32" => with_scc!(|a: i32, b: i32| a.overflowing_add(b)),
        "s_sub_i32" => with_scc!(|a: i32, b: i32| a.overflowing_sub(b)),
        "s_addc_u32" => with_scc!(|a: u32, b: u32, scc| a.carrying_add(b, scc)),
        "s_subb_u32" => with_scc!(|a: u32, b: u32, scc| a.borrowing_sub(b, scc)),
        "s_min_i32" => with_scc!(|a: i32, b: i32| (a.min(b), a < b)),
        "s_min_u32" => with_scc!(|a: u32, b: u32| (a.min(b), a < b)),
        "s_max_i32" => with_scc!(|a: i32, b: i32| (a.max(b), a > b)),
        "s_max_u32" => with_scc!(|a: u32, b: u32| (a.max(b), a > b)),
        "s_mul_i32" | "s_mulk_i32" => plain!(|a: u32, b: u32| a.wrapping_mul(b)),
        "s_mul_hi_u32" => plain!(|a: u32, b: u32| a.carrying_mul(b, 0).1),
        "s_mul_hi_i32" => plain!(|a: i32, b: i32| ((i64::from(a) * i64::from(b)) >> 32) as i32),
        "s_abs_i32" => nonzero!(|a: i32| a.wrapping_abs()),
        "s_absdiff_i32" => nonzero!(|a: i32, b: i32| a.wrapping_sub(b).wrapping_abs()),
        "s_lshl1_add_u32" => with_scc!(|a: u32, b: u32| shift_add(a, 1, b)),
        "s_lshl2_add_u32" => with_scc!(|a: u32, b: u32| shift_add(a, 2, b)),
        "s_lshl3_add_u32" => with_scc!(|a: u32, b: u32| shift_add(a, 3, b)),
        "s_lshl4_add_u32" => with_scc!(|a: u32, b: u32| shift_add(a, 4, b)),
        "s_sext_i32_i8" => plain!(|a: u32| i32::from(a as i8)),
        "s_sext_i32_i16" => plain!(|a: u32| i32::from(a as i16)),
        "s_pack_ll_b32_b16" => plain!(|a: u32, b: u32| a & 0xFFFF | b << 16),
        "s_pack_lh_b32_b16" => plain!(|a: u32, b: u32| a & 0xFFFF | b & !0xFFFF),
        "s_pack_hh_b32_b16" => plain!(|a: u32, b: u32| a >> 16 | b & !0xFFFF),
        _ => return None,
    })
}

/// The operations that exist for both 32 and 64 bits, by their names without the width.
macro_rules! bit_operations {
    ($stem:expr, $unsigned:ty, $signed:ty) => {{
        const BITS: u32 = <$unsigned>::BITS;
        Some(match $stem {
            "s_and_b" => nonzero!(|a: $unsigned, b: $unsigned| a & b),
            "s_or_b" => nonzero!(|a: $unsigned, b: $unsigned| a | b),
            "s_xor_b" => nonzero!(|a: $unsigned, b: $unsigned| a ^ b),
            "s_andn2_b" => nonzero!(|a: $unsigned, b: $unsigned| a & !b),
            "s_orn2_b" => nonzero!(|a: $unsigned, b: $unsigned| a | !b),
            "s_nand_b" => nonzero!(|a: $unsigned, b: $unsigned| !(a & b)),
            "s_nor_b" => nonzero!(|a: $unsigned, b: $unsigned| !(a | b)),
            "s_xnor_b" => nonzero!(|a: $unsigned, b: $unsigned| !(a ^ b)),
            "s_not_b" => nonzero!(|a: $unsigned| !a),
            "s_lshl_b" => nonzero!(|a: $unsigned, b: u32| a.wrapping_shl(b)),
            "s_lshr_b" => nonzero!(|a: $unsigned, b: u32| a.wrapping_shr(b)),
            "s_ashr_i" => nonzero!(|a: $signed, b: u32| a.wrapping_shr(b)),
            "s_bfm_b" => {
                plain!(|a: u32, b: u32| (!<$unsigned>::MAX.wrapping_shl(a)).wrapping_shl(b))
            }
            "s_bfe_u" => nonzero!(|a: $unsigned, b: u32| {
                extract_unsigned(a.into(), b % BITS, b >> 16 & 127) as $unsigned
            }),
            "s_bfe_i" => nonzero!(|a: $signed, b: u32| {
                extract_signed(a.into(), b % BITS, b >> 16 & 127) as $signed
            }),
            "s_brev_b" => plain!(|a: $unsigned| a.reverse_bits()),
            "s_bcnt0_i32_b" => nonzero!(|a: $unsigned| a.count_zeros()),
            "s_bcnt1_i32_b" => nonzero!(|a: $unsigned| a.count_ones()),
            "s_ff0_i32_b" => plain!(|a: $unsigned| or_none(a.trailing_ones(), BITS)),
            "s_ff1_i32_b" => plain!(|a: $unsigned| or_none(a.trailing_zeros(), BITS)),
            "s_flbit_i32_b" => plain!(|a: $unsigned| or_none(a.leading_zeros(), BITS)),
            "s_flbit_i" | "s_flbit_i32_i" => plain!(|a: $signed| count_sign_bits(a.into(), BITS)),
            "s_bitset0_b" => plain!(|bit: u32, old: $unsigned| old & !(1 << (bit % BITS))),
            "s_bitset1_b" => plain!(|bit: u32, old: $unsigned| old | 1 << (bit % BITS)),
            "s_bitcmp0_b" => {
                |wave, instruction| wave.scc = !test_bit::<$unsigned>(wave, instruction, BITS)
            }
            "s_bitcmp1_b" => {
                |wave, instruction| wave.scc = test_bit::<$unsigned>(wave, instruction, BITS)
            }
            _ => return None,
        })
    }};
}

fn test_bit<T: Lane>(wave: &Wave, instruction: &Instruction, bits: u32) -> bool {
    let (value, bit): (T, u32) = operands(wave, instruction);
    value.bits() >> (bit % bits) & 1 != 0
}

fn bitwise(name: &str) -> Option<Operation> {
    match name.strip_suffix("32") {
        Some(stem) => bit_operations!(stem, u32, i32),
        None => bit_operations!(name.strip_suffix("64")?, u64, i64),
    }
}

fn comparison(name: &str, instruction: &mut Instruction) -> Option<Operation> {
    fn compare<T: Lane + PartialOrd>(wave: &mut Wave, instruction: &Instruction) {
        let (a, b): (T, T) = operands(wave, instruction);
        wave.scc = relation(a, b) & instruction.immediate != 0;
    }
    let (test, operands) =
        name.strip_prefix("s_cmp_").or(name.strip_prefix("s_cmpk_"))?.split_once('_')?;
    let accepted = ["lt", "eq", "le", "gt", "lg", "ge"].iter().position(|&it| it == test)?;
    instruction.immediate = accepted as i32 + 1;
    Some(match operands {
        "i32" => compare::<i32>,
        "u32" => compare::<u32>,
        _ => compare::<u64>,
    })
}

fn control(name: &str) -> Option<Operation> {
    Some(match name {
        "s_branch" => branch_if!(|wave| true),
        "s_cbranch_scc0" => branch_if!(|wave| !wave.scc),
        "s_cbranch_scc1" => branch_if!(|wave| wave.scc),
        "s_cbranch_vccz" => branch_if!(|wave| wave.pair(VCC) == 0),
        "s_cbranch_vccnz" => branch_if!(|wave| wave.pair(VCC) != 0),
        "s_cbranch_execz" => branch_if!(|wave| wave.exec() == 0),
        "s_cbranch_execnz" => branch_if!(|wave| wave.exec() != 0),
        "s_getpc_b64" => |wave, instruction| write(wave, instruction, wave.pc),
        "s_setpc_b64" => |wave, instruction| (wave.pc, ()) = operands(wave, instruction),
        "s_swappc_b64" => |wave, instruction| {
            let (target, ()) = operands(wave, instruction);
            let link = std::mem::replace(&mut wave.pc, target);
            write(wave, instruction, link);
        },
        "s_and_saveexec_b64" => save_exec!(|source, exec| source & exec),
        "s_or_saveexec_b64" => save_exec!(|source, exec| source | exec),
        "s_xor_saveexec_b64" => save_exec!(|source, exec| source ^ exec),
        "s_andn1_saveexec_b64" => save_exec!(|source, exec| !source & exec),
        "s_andn2_saveexec_b64" => save_exec!(|source, exec| source & !exec),
        "s_orn1_saveexec_b64" => save_exec!(|source, exec| !source | exec),
        "s_orn2_saveexec_b64" => save_exec!(|source, exec| source | !exec),
        "s_movrels_b32" => |wave, instruction| move_relative::<u32>(wave, instruction, true),
        "s_movrels_b64" => |wave, instruction| move_relative::<u64>(wave, instruction, true),
        "s_movreld_b32" => |wave, instruction| move_relative::<u32>(wave, instruction, false),
        "s_movreld_b64" => |wave, instruction| move_relative::<u64>(wave, instruction, false),
        "s_set_gpr_idx_on" => |wave, instruction| {
            let (index, operands): (u32, u32) = operands(wave, instruction);
            let m0 = &mut wave.scalars[usize::from(M0)];
            *m0 = *m0 & !0xF0FF | operands << 12 | index & 0xFF;
            wave.indexing = true;
        },
        "s_set_gpr_idx_off" => |wave, _| wave.indexing = false,
        "s_getreg_b32" => get_hardware_register,
        "s_setreg_b32" | "s_setreg_imm32_b32" => set_hardware_register,
        "s_memtime" | "s_memrealtime" => |wave, instruction| {
            static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
            let tick = 1_000_000_000 / CONFIG.processor.clock_hz();
            write(wave, instruction, 1 + EPOCH.elapsed().as_nanos() as u64 / tick);
        },
        _ => return None,
    })
}

/// A move whose source, or else whose destination, is offset by M0.
fn move_relative<T: Lane>(wave: &mut Wave, instruction: &Instruction, offset_source: bool) {
    let offset = wave.scalars[usize::from(M0)] as u8;
    let mut moved = instruction.clone();
    match &mut moved.sources[0].operand {
        Operand::Scalar(register) if offset_source => {
            *register = register.wrapping_add(offset);
        }
        _ => moved.destination += u16::from(offset),
    }
    let (value, ()): (T, ()) = operands(wave, &moved);
    write(wave, &moved, value);
}

const MODE: u32 = 1;

/// A hardware register's number, and the offset and width of a field in it.
fn hardware_field(instruction: &Instruction) -> (u32, u32, u32) {
    let code = instruction.immediate as u32;
    (code & 63, code >> 6 & 31, (code >> 11 & 31) + 1)
}

fn get_hardware_register(wave: &mut Wave, instruction: &Instruction) {
    const HW_ID: u32 = 4;
    const SH_MEM_BASES: u32 = 15;
    const XCC_ID: u32 = 20;
    let (register, offset, width) = hardware_field(instruction);
    let value = match register {
        MODE => wave.mode.into(),
        HW_ID => wave.hardware_id.into(),
        SH_MEM_BASES => LDS_APERTURE >> 32 | PRIVATE_APERTURE >> 48,
        XCC_ID => 0,
        _ => violation!("unimplemented instruction s_getreg_b32 of hardware register {register}"),
    };
    write(wave, instruction, extract_unsigned(value, offset, width) as u32);
}

fn set_hardware_register(wave: &mut Wave, instruction: &Instruction) {
    const ROUNDING: u32 = 0xF;
    let (register, offset, width) = hardware_field(instruction);
    let (value, ()): (u32, ()) = operands(wave, instruction);
    let mask = u32::MAX >> (32 - width) << offset;
    wave.mode = wave.mode & !mask | value << offset & mask;
    if register != MODE || wave.mode & ROUNDING != 0 {
        violation!("unimplemented instruction s_setreg_b32: only denormal modes can be set");
    }
}
