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
    only_for_pointer: bool,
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
    pub(crate) of_item: Vec<Option<usize>>,
    counts: BTreeSet<(usize, usize)>,
    deleted: BTreeSet<(usize, usize)>,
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
    pub(crate) fn enter(&mut self, items: &[ListItem]) -> Result<References, Refusal> {
        let (last_old, mut references) = (self.made, References::default());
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
            references.of_item.push(Some(serial));
            references.counts.insert((serial, item.counter()));
        }
        for item in items {
            let Some((at, form)) = item.pointer else { continue };
            if form == Attachment::Lone && self.containing(&(at..at + 1)).is_none() {
                let holder = self.create(at..at + 1);
                self.mapping(holder).only_for_pointer = true;
            }
            references.counts.extend(self.lone_holder(item).map(|it| (it, item.counter())));
        }
        for (item, &data) in items.iter().zip(references.of_item.iter().flatten()) {
            if item.is(MapType::TO) && (data > last_old || item.is(MapType::ALWAYS)) {
                self.copy(data, &item.words, MapType::TO);
            }
        }
        for (item, &data) in items.iter().zip(references.of_item.iter().flatten()) {
            if let Some((at, form)) = item.pointer
                && let Some(holder) = self.containing(&(at..at + 1))
                && (form != Attachment::Separate { always: false } || data.max(holder) > last_old)
            {
                let Word::Value(host) = self.host[at] else { unreachable!("the program set it") };
                *self.device_word(holder, at) = Word::Attached { to: data, host };
            }
        }
        for &(serial, counter) in &references.counts {
            self.mapping(serial).counts[counter] += 1;
        }
        Ok(references)
    }

    /// The storage that exists only for pointers such as this item's, and that they keep alive.
    fn lone_holder(&self, item: &ListItem) -> Option<usize> {
        let (at, _) = item.pointer.filter(|&(_, form)| form == Attachment::Lone)?;
        self.containing(&(at..at + 1)).filter(|holder| self.mappings[holder].only_for_pointer)
    }

    pub(crate) fn exit(&mut self, items: &[ListItem]) -> Result<(), Refusal> {
        let mut references = References::default();
        for item in items {
            let data = self.corresponding(item)?;
            references.of_item.push(data);
            for serial in data.into_iter().chain(data.and(self.lone_holder(item))) {
                references.counts.insert((serial, item.counter()));
                if item.is(MapType::DELETE) {
                    references.deleted.insert((serial, item.counter()));
                }
            }
        }
        self.leave(items, &references);
        Ok(())
    }

    /// The end of a construct that has these references.
    pub(crate) fn leave(&mut self, items: &[ListItem], references: &References) {
        for moved @ &(serial, counter) in &references.counts {
            let count = &mut self.mapping(serial).counts[counter];
            *count = if references.deleted.contains(moved) { 0 } else { count.saturating_sub(1) };
        }
        let ends = |mapping: &Mapping| mapping.counts == [0, 0] && !mapping.associated;
        for (item, &data) in items.iter().zip(&references.of_item) {
            if let Some(data) = data
                && item.is(MapType::FROM)
                && (item.is(MapType::ALWAYS) || ends(&self.mappings[&data]))
            {
                self.copy(data, &item.words, MapType::FROM);
            }
        }
        self.mappings.retain(|_, mapping| !ends(mapping));
    }

    pub(crate) fn update(&mut self, items: &[ListItem]) -> Result<(), Refusal> {
        for item in items {
            if let Some(data) = self.corresponding(item)? {
                self.copy(data, &item.words, item.map_type & (MapType::TO | MapType::FROM));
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
