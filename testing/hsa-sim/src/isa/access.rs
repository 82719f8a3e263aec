//! Loads, stores and atomics. Every kind of addressing first becomes a flat address for each lane.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use super::bus::{Bus, LDS_APERTURE, PRIVATE_APERTURE, Window};
use super::instruction::{Field, Operand};
use super::lanes::Lane;
use super::wave::{LANES, Wave, lanes_of};

#[derive(Clone, Copy)]
pub(super) enum Addressing {
    /// A vector pair.
    Flat {
        address: u16,
    },
    /// A scalar pair plus a vector register.
    Global {
        base: u8,
        offset: u16,
    },
    Lds {
        address: u16,
    },
    Private {
        base: Operand,
        offset: Option<u16>,
    },
    /// Private memory through its buffer resource, where scalar offsets count all lanes' bytes.
    Buffer {
        resource: u8,
        base: Operand,
        offset: Option<u16>,
    },
    /// One address for the wave.
    Scalar {
        base: u8,
        offset: Operand,
    },
}

/// The new value, from the old one, the operand, and the value to compare with.
type Update = fn(u64, u64, u64) -> u64;

#[derive(Clone, Copy)]
pub(super) enum Transfer {
    Load {
        words: u8,
    },
    Store {
        words: u8,
    },
    /// One or two bytes, extended to fill `field`.
    LoadNarrow {
        bytes: u8,
        signed: bool,
        field: Field,
    },
    StoreNarrow {
        field: Field,
    },
    Atomic {
        wide: bool,
        update: Update,
    },
}

#[derive(Clone)]
pub(super) struct Access {
    pub(super) addressing: Addressing,
    pub(super) transfer: Transfer,
    pub(super) offset: i32,
    /// The offset and the data of a paired LDS access's second half.
    pub(super) second: Option<(i32, u16)>,
    pub(super) data: u16,
    pub(super) compare: u16,
    /// An atomic may have none.
    pub(super) destination: Option<u16>,
}

impl Transfer {
    /// From a mnemonic without its prefix, such as `load_dwordx2` or `read_b64`.
    pub(super) fn parse(name: &str) -> Option<Self> {
        let (name, field) = match name.split_once("_d16") {
            Some((name, half)) => (name, Field::half(half == "_hi")),
            None => (name, Field::WHOLE),
        };
        let (verb, shape) = name.split_once('_')?;
        let words = match shape {
            "dword" | "b32" => Some(1),
            "b64" => Some(2),
            "b96" => Some(3),
            "b128" => Some(4),
            _ => shape.strip_prefix("dwordx").and_then(|count| count.parse().ok()),
        };
        let narrow = |bytes, signed| Self::LoadNarrow { bytes, signed, field };
        Some(match (verb, shape) {
            ("load" | "read", "ubyte" | "u8") => narrow(1, false),
            ("load" | "read", "sbyte" | "i8") => narrow(1, true),
            ("load" | "read", "ushort" | "short" | "u16") => narrow(2, false),
            ("load" | "read", "sshort" | "i16") => narrow(2, true),
            ("load" | "read" | "read2" | "read2st64", _) => Self::Load { words: words? },
            ("store" | "write", "byte" | "b8") => {
                Self::StoreNarrow { field: Field { bits: 8, ..field } }
            }
            ("store" | "write", "short" | "b16") => {
                Self::StoreNarrow { field: Field { bits: 16, ..field } }
            }
            ("store" | "write" | "write2" | "write2st64", _) => Self::Store { words: words? },
            _ => {
                let name = name.strip_prefix("atomic_").unwrap_or(name).replace("_rtn", "");
                let wide = name.ends_with("64") || name.ends_with("_x2");
                let (verb, kind) = name.split_once('_').unwrap_or((&name, ""));
                Self::Atomic { wide, update: update(verb, kind, wide)? }
            }
        })
    }

    pub(super) fn bytes(self) -> u64 {
        match self {
            Self::Load { words } | Self::Store { words } => 4 * u64::from(words),
            Self::LoadNarrow { bytes, .. } => bytes.into(),
            Self::StoreNarrow { field } => u64::from(field.bits) / 8,
            Self::Atomic { wide, .. } => 4 << u8::from(wide),
        }
    }
}

/// Narrow values arrive zero-extended, and the result is cut to their width.
fn update(verb: &str, kind: &str, wide: bool) -> Option<Update> {
    fn on<T: Lane>(old: u64, data: u64, operation: impl Fn(T, T) -> T) -> u64 {
        operation(T::from_bits(old), T::from_bits(data)).bits()
    }
    Some(match (verb, kind, wide) {
        ("add", "f32", _) => |old, data, _| on(old, data, |a: f32, b| a + b),
        ("add", "f64", _) => |old, data, _| on(old, data, |a: f64, b| a + b),
        ("min", "f32", _) => |old, data, _| on(old, data, f32::min),
        ("max", "f32", _) => |old, data, _| on(old, data, f32::max),
        ("min", "f64", _) => |old, data, _| on(old, data, f64::min),
        ("max", "f64", _) => |old, data, _| on(old, data, f64::max),
        (_, "f32" | "f64", _) => return None,
        ("smin", _, false) | ("min", "i32", _) => |old, data, _| on(old, data, i32::min),
        ("smax", _, false) | ("max", "i32", _) => |old, data, _| on(old, data, i32::max),
        ("smin", ..) | ("min", "i64", _) => |old, data, _| on(old, data, i64::min),
        ("smax", ..) | ("max", "i64", _) => |old, data, _| on(old, data, i64::max),
        ("umin" | "min", ..) => |old, data, _| old.min(data),
        ("umax" | "max", ..) => |old, data, _| old.max(data),
        ("swap" | "wrxchg", ..) => |_, data, _| data,
        ("cmpswap" | "cmpst", ..) => |old, data, expected| if old == expected { data } else { old },
        ("add", ..) => |old, data, _| old.wrapping_add(data),
        ("sub", ..) => |old, data, _| old.wrapping_sub(data),
        ("rsub", ..) => |old, data, _| data.wrapping_sub(old),
        ("and", ..) => |old, data, _| old & data,
        ("or", ..) => |old, data, _| old | data,
        ("xor", ..) => |old, data, _| old ^ data,
        ("inc", ..) => |old, limit, _| if old >= limit { 0 } else { old + 1 },
        ("dec", ..) => |old, limit, _| if old == 0 || old > limit { limit } else { old - 1 },
        _ => return None,
    })
}

type Addresses = [u64; LANES];

impl Access {
    /// Fails with the address that faulted.
    pub(super) fn run(&self, wave: &mut Wave, bus: &mut Bus<'_>) -> Result<(), u64> {
        if let Addressing::Scalar { base, offset } = self.addressing {
            return self.load_scalars(
                wave,
                bus,
                wave.pair(base).wrapping_add(wave.uniform::<u32>(offset).into()),
            );
        }
        let addresses = self.addresses(wave, self.offset);
        let Some((offset, data)) = self.second else {
            return self.transfer(wave, bus, &addresses, self.data, self.destination);
        };
        // The first half may overwrite the address register.
        let second_addresses = self.addresses(wave, offset);
        self.transfer(wave, bus, &addresses, self.data, self.destination)?;
        let destination = self.destination.map(|first| first + self.transfer.bytes() as u16 / 4);
        self.transfer(wave, bus, &second_addresses, data, destination)
    }

    fn load_scalars(&self, wave: &mut Wave, bus: &mut Bus<'_>, base: u64) -> Result<(), u64> {
        let (address, size) =
            (base.wrapping_add_signed(self.offset.into()) & !3, self.transfer.bytes());
        let source = bus.window(wave, address, size, false)?.pointer(address, 0);
        let registers =
            &mut wave.scalars[self.destination.unwrap_or(0).into()..][..size as usize / 4];
        // SAFETY: the window holds `size` bytes, which is the size of `registers`.
        unsafe { source.copy_to_nonoverlapping(registers.as_mut_ptr().cast(), size as usize) };
        Ok(())
    }

    fn addresses(&self, wave: &Wave, immediate: i32) -> Addresses {
        let in_aperture = |aperture: u64, base: u32, offset: Option<u16>| {
            let base = base.wrapping_add_signed(immediate);
            let offsets = offset.map_or(&[0; LANES], |register| wave.row(register));
            std::array::from_fn(|lane| aperture | u64::from(base.wrapping_add(offsets[lane])))
        };
        match self.addressing {
            Addressing::Flat { address } => {
                let (low, high) = (wave.row(address), wave.row(address + 1));
                std::array::from_fn(|lane| {
                    (u64::from(low[lane]) | u64::from(high[lane]) << 32)
                        .wrapping_add_signed(immediate.into())
                })
            }
            Addressing::Global { base, offset } => {
                let (base, offsets) =
                    (wave.pair(base).wrapping_add_signed(immediate.into()), wave.row(offset));
                std::array::from_fn(|lane| base.wrapping_add(offsets[lane].into()))
            }
            Addressing::Lds { address } => in_aperture(LDS_APERTURE, 0, Some(address)),
            Addressing::Private { base, offset } => {
                in_aperture(PRIVATE_APERTURE, wave.uniform(base), offset)
            }
            Addressing::Buffer { resource, base, offset } => {
                let start = wave.pair(resource);
                if (start ^ PRIVATE_APERTURE) << 1 >> 33 != 0 {
                    violation!("unimplemented instruction: a buffer access outside private memory");
                }
                let base = (start as u32).wrapping_add(wave.uniform(base)) / LANES as u32;
                in_aperture(PRIVATE_APERTURE, base, offset)
            }
            Addressing::Scalar { .. } => unreachable!("a scalar load has no lanes"),
        }
    }

    fn transfer(
        &self,
        wave: &mut Wave,
        bus: &mut Bus<'_>,
        addresses: &Addresses,
        data: u16,
        destination: Option<u16>,
    ) -> Result<(), u64> {
        let target = destination.unwrap_or(0);
        let mut lanes = Lanes { wave, bus, addresses };
        match self.transfer {
            Transfer::Load { words: 1 } => lanes.load::<1>(target),
            Transfer::Load { words: 2 } => lanes.load::<2>(target),
            Transfer::Load { words: 3 } => lanes.load::<3>(target),
            Transfer::Load { .. } => lanes.load::<4>(target),
            Transfer::Store { words: 1 } => lanes.store::<1>(data),
            Transfer::Store { words: 2 } => lanes.store::<2>(data),
            Transfer::Store { words: 3 } => lanes.store::<3>(data),
            Transfer::Store { .. } => lanes.store::<4>(data),
            Transfer::LoadNarrow { bytes: 1, signed, field } => {
                lanes.load_narrow::<u8>(target, signed, field)
            }
            Transfer::LoadNarrow { signed, field, .. } => {
                lanes.load_narrow::<u16>(target, signed, field)
            }
            Transfer::StoreNarrow { field } if field.bits == 8 => {
                lanes.write(|wave, lane| field.extract(wave.row(data)[lane], false) as u8)
            }
            Transfer::StoreNarrow { field } => {
                lanes.write(|wave, lane| field.extract(wave.row(data)[lane], false) as u16)
            }
            Transfer::Atomic { wide, update } => {
                lanes.atomic(wide, update, [data, self.compare], destination)
            }
        }
    }
}

/// The active lanes, each with its address.
struct Lanes<'a, 'b> {
    wave: &'a mut Wave,
    bus: &'a mut Bus<'b>,
    addresses: &'a Addresses,
}

impl Lanes<'_, '_> {
    /// Calls `visit` with each lane and a pointer that is valid for `size` bytes.
    #[inline(always)]
    fn each(
        &mut self,
        size: u64,
        write: bool,
        mut visit: impl FnMut(&mut Wave, usize, *mut u8),
    ) -> Result<(), u64> {
        let mut window = Window::EMPTY;
        for lane in lanes_of(self.wave.exec()) {
            let address = self.addresses[lane];
            if !window.holds(address, size) {
                window = self.bus.window(self.wave, address, size, write)?;
            }
            visit(self.wave, lane, window.pointer(address, lane));
        }
        Ok(())
    }

    // A read or write of up to 8 bytes is one host instruction. The x86 memory model then gives
    // it the single-copy atomicity and the order that a kernel's atomic loads and stores need.
    #[inline(always)]
    fn read<T>(&mut self, mut put: impl FnMut(&mut Wave, usize, T)) -> Result<(), u64> {
        self.each(size_of::<T>() as u64, false, |wave, lane, pointer| {
            // SAFETY: the pointer is valid for a `T`, which is always made of integers.
            put(wave, lane, unsafe { pointer.cast::<T>().read_unaligned() });
        })
    }

    #[inline(always)]
    fn write<T>(&mut self, get: impl Fn(&Wave, usize) -> T) -> Result<(), u64> {
        self.each(size_of::<T>() as u64, true, |wave, lane, pointer| {
            // SAFETY: the pointer is valid for writing a `T`.
            unsafe { pointer.cast::<T>().write_unaligned(get(wave, lane)) };
        })
    }

    fn load<const WORDS: usize>(&mut self, first: u16) -> Result<(), u64> {
        if WORDS == 2 {
            return self.read(|wave, lane, value: u64| put(wave, first, lane, value, true));
        }
        self.read(|wave, lane, words: [u32; WORDS]| {
            (first..).zip(words).for_each(|(register, word)| wave.row_mut(register)[lane] = word);
        })
    }

    fn store<const WORDS: usize>(&mut self, first: u16) -> Result<(), u64> {
        if WORDS == 2 {
            return self.write(|wave, lane| get(wave, first, lane, true));
        }
        self.write::<[u32; WORDS]>(|wave, lane| {
            std::array::from_fn(|word| wave.row(first + word as u16)[lane])
        })
    }

    fn load_narrow<T: Into<u32>>(
        &mut self,
        register: u16,
        signed: bool,
        field: Field,
    ) -> Result<(), u64> {
        let loaded = Field { shift: 0, bits: 8 * size_of::<T>() as u8 };
        self.read(|wave, lane, value: T| {
            let word = &mut wave.row_mut(register)[lane];
            *word = field.insert(*word, loaded.extract(value.into(), signed));
        })
    }

    fn atomic(
        &mut self,
        wide: bool,
        update: Update,
        operands: [u16; 2],
        destination: Option<u16>,
    ) -> Result<(), u64> {
        let size = if wide { 8 } else { 4 };
        let mut addresses = lanes_of(self.wave.exec()).map(|lane| self.addresses[lane]);
        if let Some(misaligned) = addresses.find(|address| !address.is_multiple_of(size)) {
            return Err(misaligned);
        }
        self.each(size, true, |wave, lane, pointer| {
            let [data, compare] = operands.map(|register| get(wave, register, lane, wide));
            let old = if wide {
                // SAFETY: the pointer is valid, and aligned as its address is.
                let cell = unsafe { AtomicU64::from_ptr(pointer.cast()) };
                cell.update(SeqCst, SeqCst, |old| update(old, data, compare))
            } else {
                // SAFETY: as above.
                let cell = unsafe { AtomicU32::from_ptr(pointer.cast()) };
                cell.update(SeqCst, SeqCst, |old| update(old.into(), data, compare) as u32).into()
            };
            if let Some(register) = destination {
                put(wave, register, lane, old, wide);
            }
        })
    }
}

#[inline(always)]
fn get(wave: &Wave, register: u16, lane: usize, wide: bool) -> u64 {
    let high = if wide { wave.row(register + 1)[lane] } else { 0 };
    u64::from(wave.row(register)[lane]) | u64::from(high) << 32
}

#[inline(always)]
fn put(wave: &mut Wave, register: u16, lane: usize, value: u64, wide: bool) {
    wave.row_mut(register)[lane] = value as u32;
    if wide {
        wave.row_mut(register + 1)[lane] = (value >> 32) as u32;
    }
}
