//! The device data environment as the OpenMP specification describes it, word by word and with no
//! regard for speed. Addresses are indices into the host's words.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use offramp_omp::MapType;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Word {
    /// The specification leaves it open.
    Undefined,
    Value(u64),
    /// An attached pointer: what the mapping with this serial number calls this host address.
    Attached {
        to: usize,
        host: u64,
    },
}

/// One list item, after mappers have been replaced by what they map.
#[derive(Clone, Debug)]
pub(crate) struct ListItem {
    pub(crate) words: Range<usize>,
    pub(crate) map_type: MapType,
    /// Its base pointer.
    pub(crate) pointer: Option<(usize, Attachment)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Attachment {
    /// Up to clang 19, for a member: attached whenever it is mapped.
    Member,
    /// Up to clang 19, for a pointer on its own, which gets storage if it has none.
    Lone,
    /// From clang 22: attached if either side is new, or always.
    Separate { always: bool },
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Mapping {
    pub(crate) words: Range<usize>,
    pub(crate) device: Vec<Word>,
    /// The dynamic and the hold reference count.
    pub(crate) counts: [u32; 2],
    pub(crate) associated: bool,
    /// How often each lone pointer in it has entered. These keep it, but do not make it mapped.
    pointers: BTreeMap<usize, u32>,
}

impl Mapping {
    fn is_mapped(&self) -> bool {
        self.counts != [0, 0] || self.associated
    }

    fn is_kept(&self) -> bool {
        self.is_mapped() || !self.pointers.is_empty()
    }
}

/// Why a construct does not happen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// The runtime must report an error.
    Error,
    /// The program does not conform, and anything may happen.
    Unspecified,
}

/// What a construct refers to: for each item its mapping, and the counts that it moves.
#[derive(Default)]
pub(crate) struct References {
    pub(crate) of_item: Vec<Vec<usize>>,
    counts: BTreeSet<(usize, usize)>,
    deleted: BTreeSet<(usize, usize)>,
}

impl References {
    fn names(&self, serial: usize) -> bool {
        self.counts.iter().any(|&(named, _)| named == serial)
    }
}

#[derive(Clone, Default)]
pub(crate) struct Model {
    pub(crate) host: Vec<Word>,
    /// By serial number.
    pub(crate) mappings: BTreeMap<usize, Mapping>,
    made: usize,
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

impl ListItem {
    fn is(&self, flags: MapType) -> bool {
        self.map_type.contains(flags)
    }

    fn counter(&self) -> usize {
        self.is(MapType::HOLD).into()
    }
}

impl Model {
    pub(crate) fn new(host: &[u64]) -> Self {
        Self { host: host.iter().copied().map(Word::Value).collect(), ..Self::default() }
    }

    pub(crate) fn overlapping(&self, words: &Range<usize>) -> Vec<usize> {
        let touches = |mapping: &Mapping| !overlap(&mapping.words, words).is_empty();
        self.mappings.iter().filter(|(_, it)| touches(it)).map(|(&serial, _)| serial).collect()
    }

    pub(crate) fn containing(&self, words: &Range<usize>) -> Option<usize> {
        let holds = |serial: &usize| overlap(&self.mappings[serial].words, words) == *words;
        self.overlapping(words).into_iter().find(holds)
    }

    /// An implicit item makes do with the one part of it that is mapped.
    fn corresponding(&self, item: &ListItem) -> Result<Option<usize>, Refusal> {
        let found = match self.overlapping(&item.words)[..] {
            _ if !item.is(MapType::IMPLICIT) => self.containing(&item.words),
            [] => None,
            [part] => Some(part),
            _ => return Err(Refusal::Unspecified),
        };
        if found.is_none() && item.is(MapType::PRESENT) { Err(Refusal::Error) } else { Ok(found) }
    }

    fn mapping(&mut self, serial: usize) -> &mut Mapping {
        self.mappings.get_mut(&serial).unwrap()
    }

    pub(crate) fn device_word(&mut self, serial: usize, at: usize) -> &mut Word {
        let mapping = self.mapping(serial);
        &mut mapping.device[at - mapping.words.start]
    }

    fn create(&mut self, words: Range<usize>) -> usize {
        self.made += 1;
        let device = vec![Word::Undefined; words.len()];
        self.mappings.insert(self.made, Mapping { words, device, ..Mapping::default() });
        self.made
    }

    /// Copies in the direction of `TO` or `FROM`. No copy changes an attached pointer on either side.
    pub(crate) fn copy(&mut self, serial: usize, words: &Range<usize>, direction: MapType) {
        let mapping = self.mappings.get_mut(&serial).unwrap();
        for at in overlap(&mapping.words, words) {
            match &mut mapping.device[at - mapping.words.start] {
                Word::Attached { .. } => {}
                device if direction == MapType::TO => *device = self.host[at],
                device => self.host[at] = *device,
            }
        }
    }

    /// On a refusal the model is left part-way, and the caller goes back to an earlier copy.
    pub(crate) fn enter(
        &mut self,
        items: &[ListItem],
        is_region: bool,
    ) -> Result<References, Refusal> {
        let last_old = self.made;
        let mut references = References::default();
        // OpenMP has no storage that is only for pointers. The test programs cover mapping over it.
        let mut overlapped = items.iter().flat_map(|item| self.overlapping(&item.words));
        if overlapped.any(|serial| !self.mappings[&serial].is_mapped()) {
            return Err(Refusal::Unspecified);
        }
        let old: Result<Vec<_>, _> = items.iter().map(|item| self.corresponding(item)).collect();
        let absent: Vec<_> = items.iter().zip(old?).filter(|(_, old)| old.is_none()).collect();
        if absent.iter().any(|(item, _)| !self.overlapping(&item.words).is_empty()) {
            return Err(Refusal::Error);
        }
        // Items of one construct that overlap share their storage.
        for (item, _) in absent {
            let mut words = item.words.clone();
            for serial in self.overlapping(&item.words) {
                let part = self.mappings.remove(&serial).unwrap().words;
                words = words.start.min(part.start)..words.end.max(part.end);
            }
            self.create(words);
        }
        for item in items {
            let serial = self.corresponding(item)?.unwrap();
            references.of_item.push(vec![serial]);
            references.counts.insert((serial, item.counter()));
        }
        for item in items {
            let Some((at, form)) = item.pointer else { continue };
            if form != Attachment::Lone {
                continue;
            }
            let pointer_mapping =
                self.containing(&(at..at + 1)).unwrap_or_else(|| self.create(at..at + 1));
            if is_region {
                references.counts.insert((pointer_mapping, item.counter()));
            } else if !references.names(pointer_mapping)
                && !self.mappings[&pointer_mapping].associated
            {
                *self.mapping(pointer_mapping).pointers.entry(at).or_default() += 1;
            }
        }
        for (item, &data) in items.iter().zip(references.of_item.iter().flatten()) {
            if item.is(MapType::TO) && (data > last_old || item.is(MapType::ALWAYS)) {
                self.copy(data, &item.words, MapType::TO);
            }
        }
        for (item, &data) in items.iter().zip(references.of_item.iter().flatten()) {
            if let Some((at, form)) = item.pointer
                && let Some(pointer_mapping) = self.containing(&(at..at + 1))
                && (form != Attachment::Separate { always: false }
                    || data.max(pointer_mapping) > last_old)
            {
                let Word::Value(host) = self.host[at] else { unreachable!("the program set it") };
                *self.device_word(pointer_mapping, at) = Word::Attached { to: data, host };
            }
        }
        for &(serial, counter) in &references.counts {
            self.mapping(serial).counts[counter] += 1;
        }
        Ok(references)
    }

    /// Every mapping that has a part of an item that leaves or is updated.
    fn parts(&self, item: &ListItem) -> Result<Vec<usize>, Refusal> {
        let parts = self.overlapping(&item.words);
        let mapped = parts.iter().map(|it| overlap(&self.mappings[it].words, &item.words).len());
        match item.is(MapType::PRESENT) && mapped.sum::<usize>() < item.words.len() {
            true => Err(Refusal::Error),
            false => Ok(parts),
        }
    }

    pub(crate) fn exit(&mut self, items: &[ListItem]) -> Result<(), Refusal> {
        let mut references = References::default();
        for item in items {
            if item.is(MapType::PRESENT) && self.containing(&item.words).is_none() {
                return Err(Refusal::Error);
            }
            references.of_item.push(self.parts(item)?);
            for serial in self.parts(item)? {
                references.counts.insert((serial, item.counter()));
                if item.is(MapType::DELETE) {
                    references.deleted.insert((serial, item.counter()));
                }
            }
        }
        let fell = self.lower_counts(&references);
        for (item, data) in items.iter().zip(&references.of_item).rev() {
            if let Some((at, Attachment::Lone | Attachment::Member)) = item.pointer
                && let Some(pointer_mapping) = self.containing(&(at..at + 1))
            {
                let is_gone = data.first().is_none_or(|data| !self.mappings[data].is_kept());
                let fall =
                    if is_gone { u32::MAX } else { (!references.names(pointer_mapping)).into() };
                let pointers = &mut self.mapping(pointer_mapping).pointers;
                pointers.entry(at).and_modify(|count| *count = count.saturating_sub(fall));
                pointers.retain(|_, count| *count > 0);
            }
        }
        for moved @ &(serial, _) in &references.counts {
            let is_final = !fell.contains(&serial) || references.deleted.contains(moved);
            if is_final && !self.mappings[&serial].is_mapped() {
                self.mapping(serial).pointers.clear();
            }
        }
        self.copy_back(items, &references, &fell);
        Ok(())
    }

    /// The end of a region that has these references.
    pub(crate) fn leave(&mut self, items: &[ListItem], references: &References) {
        let fell = self.lower_counts(references);
        self.copy_back(items, references, &fell);
    }

    /// Returns the mappings that had a reference to give up.
    fn lower_counts(&mut self, references: &References) -> BTreeSet<usize> {
        let mut fell = BTreeSet::new();
        for moved @ &(serial, counter) in &references.counts {
            let count = &mut self.mapping(serial).counts[counter];
            fell.extend((*count > 0).then_some(serial));
            *count = if references.deleted.contains(moved) { 0 } else { count.saturating_sub(1) };
        }
        fell
    }

    fn copy_back(&mut self, items: &[ListItem], references: &References, fell: &BTreeSet<usize>) {
        for (item, parts) in items.iter().zip(&references.of_item) {
            for data in parts.iter().filter(|_| item.is(MapType::FROM)) {
                let is_mapped = self.mappings[data].is_mapped();
                if if is_mapped { item.is(MapType::ALWAYS) } else { fell.contains(data) } {
                    self.copy(*data, &item.words, MapType::FROM);
                }
            }
        }
        self.mappings.retain(|_, mapping| mapping.is_kept());
    }

    pub(crate) fn update(&mut self, items: &[ListItem]) -> Result<(), Refusal> {
        for item in items {
            for data in self.parts(item)? {
                if item.is(MapType::TO) || self.mappings[&data].is_mapped() {
                    self.copy(data, &item.words, item.map_type & (MapType::TO | MapType::FROM));
                }
            }
        }
        Ok(())
    }

    pub(crate) fn associate(&mut self, words: Range<usize>) -> Result<(), Refusal> {
        if !self.overlapping(&words).is_empty() {
            return Err(Refusal::Error);
        }
        let serial = self.create(words);
        self.mapping(serial).associated = true;
        Ok(())
    }

    pub(crate) fn disassociate(&mut self, start: usize) -> Result<(), Refusal> {
        let is_it = |it: &Mapping| it.words.start == start && it.associated && it.counts[1] == 0;
        self.mappings.extract_if(.., |_, it| is_it(it)).next().map(drop).ok_or(Refusal::Error)
    }
}
