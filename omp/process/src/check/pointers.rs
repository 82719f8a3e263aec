//! Finds pointers that reach a region but do not point to live device memory.
//!
//! The checker knows no types, so a pointer in mapped data is a word that has the address of
//! writable host memory.

use std::collections::VecDeque;
use std::ops::Range;

use offramp_core::Result;
use offramp_core::hal::{Address, QueueModel};
use offramp_core::memory::RangeMap;
use offramp_core::platform::{self, Access};
use offramp_core::sync::Mutex;
use offramp_omp::Device;
use offramp_omp::check::{Use, UseKind};

use super::blocks::POINTER;
use super::finding::{Finding, Place, Subject, Variable};
use super::probe::{Probe, overlapping};
use super::shadow::{Ended, Shadow, Shadows};
use super::{heap, host};

/// Only this many bytes at each end of an upload are searched. An array of structures shows its
/// pointers there.
const SEARCHED: usize = 32 << 10;
/// The most pointers that are kept for one mapping.
const MOST_POINTERS: usize = 64;
/// The most words of one search about which the system is asked.
const MOST_QUESTIONS: usize = 256;
/// How many of the blocks that the program has freed are remembered.
const REMEMBERED: usize = 64;

/// The memory that the program has had from routines such as `omp_target_alloc`, on any device.
#[derive(Default)]
pub(super) struct Allocations {
    live: RangeMap<()>,
    freed: VecDeque<Range<Address>>,
}

impl Allocations {
    pub(super) fn add(&mut self, bytes: Range<Address>) {
        self.live.insert(bytes, ());
    }

    pub(super) fn remove(&mut self, bytes: Range<Address>) {
        self.live.remove(bytes.start);
        self.freed.truncate(REMEMBERED - 1);
        self.freed.push_front(bytes);
    }

    /// The address just past a block counts as being in it.
    fn has(&self, address: Address) -> bool {
        [address, address.saturating_sub(1)].into_iter().any(|it| self.live.holding(it).is_some())
    }
}

/// Tells what addresses are to one device.
#[derive(Clone, Copy)]
pub(super) struct Addresses<'a> {
    pub(super) device: &'a Device,
    pub(super) allocations: &'a Mutex<Allocations>,
}

/// Whether a word of unknown type is likely to be a pointer, if it is an address. Two small
/// integers side by side can make one too, so the low half must be large.
fn looks_like_pointer(word: u64) -> bool {
    word < 1 << 48 && (word >> 32 != 0 && word as u32 >= 1 << 16 || heap::is_block(word as usize))
}

impl Addresses<'_> {
    /// Whether the address is that of device memory in use, or of host memory that is meant for it.
    fn is_for_device(self, address: Address, shadows: &Shadows) -> bool {
        let device = self.device;
        if self.allocations.lock().has(address)
            || shadows.holding(address).is_some_and(|it| it.mapping(device).is_some())
        {
            return true;
        }
        match device.started_context().map(|it| it.device()) {
            Some(gpu) if device.info().queues != QueueModel::Immediate => {
                gpu.pinned_address(address as _, 1).is_some() || gpu.is_device_memory(address)
            }
            _ => !heap::is_block(address as usize) && device.has_copy_at(address),
        }
    }

    fn is_on_host(self, address: Address, least: Access, shadows: &Shadows) -> bool {
        !self.is_for_device(address, shadows)
            && platform::current().access(address as usize) >= least
    }

    /// The offsets and values of the words in `bytes` of the host data at `start` that look like
    /// pointers. Those at the
    /// sorted offsets of `attached` are left out.
    fn search(
        self,
        start: usize,
        bytes: Range<usize>,
        attached: &[(usize, u64)],
        shadows: &Shadows,
    ) -> Vec<(usize, u64)> {
        // A driver's allocation may begin where the low half is zero.
        let is_candidate = |word: u64| {
            let may_begin_block = (1 << 32..1 << 48).contains(&word) && word.is_multiple_of(256);
            looks_like_pointer(word) || may_begin_block && self.has_been_on_device(word, shadows)
        };
        let first = (start + bytes.start).next_multiple_of(POINTER) - start;
        let head = first..bytes.end.min(first + SEARCHED);
        let tail = (start + bytes.end.saturating_sub(SEARCHED).max(head.end))
            .next_multiple_of(POINTER)
            - start..bytes.end;
        let mut words = Vec::new();
        for part in [head, tail].into_iter().filter(|it| it.len() >= POINTER) {
            let mut buffer = vec![0; part.len()];
            if host::read(start + part.start, &mut buffer) {
                let values = buffer.as_chunks().0.iter().map(|&it| u64::from_ne_bytes(it));
                words.extend(part.step_by(POINTER).zip(values).filter(|it| is_candidate(it.1)));
            }
        }
        words.retain(|word| attached.binary_search_by_key(&word.0, |it| it.0).is_err());
        words.truncate(MOST_QUESTIONS);
        words
    }

    /// Whether the address is that of device memory that the checker has seen in use.
    fn has_been_on_device(self, address: Address, shadows: &Shadows) -> bool {
        shadows.holding(address).is_some()
            || self.allocations.lock().has(address)
            || self.dangling(Subject::default(), address, shadows).is_some()
    }

    /// If the address is that of device memory which is no longer in use, says so in `subject`.
    fn dangling(self, subject: Subject, address: Address, shadows: &Shadows) -> Option<Subject> {
        let subject = match shadows.ended.iter().rfind(|it| it.device.contains(&address)) {
            Some(ended) => noting_end(subject, ended),
            None if self.allocations.lock().freed.iter().any(|it| it.contains(&address)) => {
                subject.noting(format_args!("{address:#x} has been freed with `omp_target_free`"))
            }
            None => return None,
        };
        let is_in_use = shadows.holding(address).is_some()
            || self.allocations.lock().has(address)
            || heap::is_block(address as usize)
            || self.device.has_copy_at(address);
        (!is_in_use).then_some(subject)
    }

    /// The unattached pointers that a mapping will have after `uploads`: those to the host's
    /// memory, and those to the device's.
    pub(super) fn after_upload(
        self,
        shadow: &Shadow,
        uploads: &[Range<usize>],
        shadows: &Shadows,
    ) -> [Vec<(usize, u64)>; 2] {
        let stays =
            |&&(at, _): &&(usize, u64)| overlapping(uploads, &(at..at + POINTER)).is_empty();
        let [mut to_host, mut to_device] = [&shadow.host_pointers, &shadow.device_pointers]
            .map(|it| Vec::from_iter(it.iter().filter(stays).copied()));
        let attached = shadow.attached(self.device);
        // Only the first word of a descriptor points to data.
        let end = if shadow.is_descriptor { POINTER } else { usize::MAX };
        for bytes in uploads.iter().take(MOST_POINTERS) {
            for word in
                self.search(shadow.host, bytes.start..bytes.end.min(end), &attached, shadows)
            {
                if self.has_been_on_device(word.1, shadows) {
                    to_device.extend((to_device.len() < MOST_POINTERS).then_some(word));
                } else if to_host.len() < MOST_POINTERS
                    && self.is_on_host(word.1, Access::Write, shadows)
                {
                    to_host.push(word);
                }
            }
        }
        [to_host, to_device]
    }

    /// The finding for a device address that the program has put in a mapping itself, if that
    /// memory is no longer in use.
    pub(super) fn dangling_value(
        self,
        at: Place,
        (shadow, variable): (&Shadow, Variable),
        shadows: &Shadows,
    ) -> Option<Finding> {
        shadow.device_pointers.iter().find_map(|&(offset, value)| {
            let subject = shadow
                .subject_at(offset, variable)
                .exactly(offset as i64..(offset + POINTER) as i64);
            Some(Finding::after_unmap(at, self.dangling(subject, value, shadows)?))
        })
    }

    /// The finding for an argument that has the address of device memory which is no longer in use.
    /// The region must not have mapped anything yet, since that may reuse the memory.
    pub(super) fn dangling_argument(
        self,
        at: Place,
        (item, variable): (&Use, Variable),
        shadows: &Shadows,
    ) -> Option<Finding> {
        let subject = self.dangling(Subject::item(variable), argument(item)?, shadows)?;
        Some(Finding::after_unmap(at, subject))
    }

    /// The finding for an argument that has the address of host memory.
    pub(super) fn host_argument(
        self,
        at: Place,
        (item, variable): (&Use, Variable),
        shadows: &Shadows,
    ) -> Option<Finding> {
        // A value with the address of code or of a constant may only stand for it.
        let least = if item.kind == UseKind::Value { Access::Write } else { Access::Read };
        let address =
            argument(item).filter(|&it| item.kind != UseKind::Value || looks_like_pointer(it));
        let address = address.filter(|&it| self.is_on_host(it, least, shadows))?;
        let subject = Subject::item(variable);
        let mapping = self.device.mapping_of(address as usize);
        let ended = shadows.ended.iter().rfind(|it| it.host.contains(&(address as usize)));
        Some(match (item.kind, ended) {
            (UseKind::Value, _) if mapping.is_some() => Finding::host_value(
                at,
                subject.noting(format_args!("{address:#x} is mapped, but was not translated")),
            ),
            (UseKind::Value, _) => Finding::host_value(at, noting_target(subject, address)),
            (_, Some(ended)) => Finding::host_argument(at, noting_end(subject, ended)),
            (_, None) => Finding::host_argument(at, noting_target(subject, address)),
        })
    }

    /// The finding for a pointer that a lambda has captured, or that is in a `firstprivate` copy.
    /// `captures` are the host addresses of the captured pointers, which the runtime translates.
    pub(super) fn in_private_data(
        self,
        at: Place,
        (item, variable): (&Use, Variable),
        captures: &[(usize, u64)],
        shadows: &Shadows,
    ) -> Option<Finding> {
        let (start, size) = (item.item.begin, item.item.size);
        if item.kind != UseKind::Private || item.item.name.is_fortran() {
            return None;
        }
        let pointers = self.search(start, 0..size, &[], shadows);
        let is_translated =
            |&(offset, value): &(usize, u64)| captures.contains(&(start + offset, value));
        let pointer = pointers
            .into_iter()
            .find(|it| !is_translated(it) && self.is_on_host(it.1, Access::Write, shadows))?;
        Some(self.member(at, Subject::item(variable), pointer))
    }

    fn member(self, at: Place, subject: Subject, (offset, value): (usize, u64)) -> Finding {
        let subject = subject.exactly(offset as i64..(offset + POINTER) as i64);
        match self.device.mapping_of(value as usize) {
            Some(mapping) => {
                let name = mapping.range.name;
                Finding::unattached(
                    at,
                    subject.noting(format_args!("it has the host's address of {name}")),
                )
            }
            None => Finding::host_member(at, noting_target(subject, value)),
        }
    }

    /// The findings for the host pointers in a mapping, with one of each kind at most.
    pub(super) fn in_mapping(self, at: Place, shadow: &Shadow, variable: Variable) -> Vec<Finding> {
        let is_mapped =
            |pointer: &&(usize, u64)| self.device.mapping_of(pointer.1 as usize).is_some();
        let pointers = &shadow.host_pointers;
        let chosen = [pointers.iter().find(is_mapped), pointers.iter().find(|it| !is_mapped(it))];
        let finding = |&pointer: &(usize, u64)| {
            self.member(at, shadow.subject_at(pointer.0, variable), pointer)
        };
        chosen.into_iter().flatten().map(finding).collect()
    }

    /// The finding for an attached pointer whose data has been unmapped since it was attached.
    pub(super) fn dangling_member(
        self,
        at: Place,
        (shadow, variable): (&Shadow, Variable),
        (offset, value): (usize, u64),
        shadows: &Shadows,
    ) -> Option<Finding> {
        let mut later = shadows
            .ended
            .iter()
            .take_while(|_| shadow.sent_at.is_some())
            .filter(|it| Some(it.time) > shadow.sent_at);
        let ended = later.find(|it| it.device.contains(&value))?;
        // The data may have been mapped again, in the same place.
        let is_back = shadows
            .holding(value)
            .is_some_and(|it| it.host == ended.host.start && it.device == ended.device.start);
        let subject =
            shadow.subject_at(offset, variable).exactly(offset as i64..(offset + POINTER) as i64);
        (!is_back).then(|| Finding::after_unmap(at, noting_end(subject, ended)))
    }
}

/// Forgets those `pointers` of the mapping at `device` that the device has overwritten. An array
/// for results is often sent with whatever the stack held before, and that includes old pointers.
pub(super) fn confirm(
    probe: &mut Probe<'_>,
    device: Address,
    pointers: &mut Vec<(usize, u64)>,
) -> Result<()> {
    let places = pointers.iter().map(|it| (device + it.0 as u64, POINTER));
    let contents = probe.read(&Vec::from_iter(places))?;
    let mut values = contents.as_chunks().0.iter().map(|&it| u64::from_ne_bytes(it));
    pointers.retain(|it| values.next() == Some(it.1));
    Ok(())
}

/// The address that a kernel gets untranslated, if the item may be one.
fn argument(item: &Use) -> Option<Address> {
    let (base, begin) = (item.item.base as u64, item.item.begin as u64);
    match item.kind {
        UseKind::Pointer if item.mapping.is_none() && !item.item.name.is_descriptor() => {
            Some(begin).filter(|&it| it != 0)
        }
        UseKind::Value if item.item.size == POINTER => Some(base),
        _ => None,
    }
}

fn noting_end(subject: Subject, ended: &Ended) -> Subject {
    let Ended { origin, at, .. } = ended;
    subject.noting(format_args!(
        "it points into {}, which was mapped at {} and unmapped at {at}",
        origin.variable, origin.at
    ))
}

fn noting_target(subject: Subject, address: Address) -> Subject {
    match heap::block_at(address as usize) {
        Some(block) => subject
            .noting(format_args!("it points to {} bytes on the host's heap", block.requested)),
        None => subject.noting(format_args!("it points to {address:#x}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_not_taken_for_pointers() {
        let pair = |low: u32, high: u32| u64::from(high) << 32 | u64::from(low);
        let numbers =
            [0, 4096, 1.5f64.to_bits(), pair(32765, 32766), pair(1.5f32.to_bits(), 0), u64::MAX];
        assert!(!numbers.into_iter().any(looks_like_pointer));
        assert!([0x7ffe_8123_4560, 0x7ffe_0002_4560].into_iter().all(looks_like_pointer));
    }
}
