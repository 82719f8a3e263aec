//! Runs random programs on the runtime and on the model, and compares them after every step.
//! `PROPTEST_CASES` and `PROPTEST_RNG_SEED` choose other programs.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::ops::Range;

use offramp_core::ErrorKind;
use offramp_core::hal::{MemoryKind, QueueModel};
use offramp_omp::observe::Site;
use offramp_omp::{Dimension, Item, MapList, MapType, Name};
use offramp_testing_support::mock;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::fixture::{ConstructKind, Fixture, Script, TO_FROM, Touch, WORD, padding, scramble};
use crate::model::{Attachment, ListItem, Model, References, Refusal, Word};
use crate::steps::{Clause, Failure, Form, POINTER_SPACING, Section, Step, UNITS, program};

/// One clause as the compiler would pass it.
enum Compiled {
    Item(Item),
    Mapped(Item, Vec<Item>),
    Strided(Item, Vec<Dimension>),
}

/// How a region reaches some words.
struct Parameter {
    base: usize,
    words: Range<usize>,
    reach: Reach,
}

enum Reach {
    /// Through the model's item with this index.
    Item(usize),
    /// Through the pointer at `base`.
    Pointer,
    Lookup,
    Private,
}

/// A construct, for the runtime and for the model.
#[derive(Default)]
struct Directive {
    compiled: Vec<Compiled>,
    items: Vec<ListItem>,
    parameters: Vec<Parameter>,
}

impl Directive {
    fn fill(&self, list: &mut MapList) {
        for compiled in &self.compiled {
            match compiled {
                Compiled::Item(item) => list.push(*item),
                Compiled::Mapped(item, parts) => {
                    list.push_mapped(*item, |list| parts.iter().for_each(|&it| list.push(it)));
                }
                Compiled::Strided(item, dimensions) => list.push_strided(*item, dimensions.clone()),
            }
        }
    }
}

struct Trial {
    fixture: Fixture,
    model: Model,
    host: Vec<u64>,
    /// Words in a unit.
    unit: usize,
    /// Device memory that is associated, by the first host word.
    associated: BTreeMap<usize, u64>,
    writes: u64,
}

impl Trial {
    fn address(&mut self, word: usize) -> usize {
        self.host.as_mut_ptr() as usize + word * WORD
    }

    fn item(&mut self, base: usize, words: &Range<usize>, map_type: MapType) -> Item {
        Item::new(self.address(base), self.address(words.start), words.len() * WORD, map_type)
    }

    fn write(&mut self, at: usize, value: u64) {
        self.host[at] = value;
        self.model.host[at] = Word::Value(value);
    }

    fn is_pointer(&self, word: usize) -> bool {
        word.is_multiple_of(POINTER_SPACING * self.unit)
    }

    fn words(&self, Section { within, skip, length }: Section) -> Range<usize> {
        let mappings = &self.model.mappings;
        let chosen = within.and_then(|n| mappings.values().nth(n % mappings.len().max(1)));
        let bounds = chosen.map_or(0..self.host.len(), |mapping| mapping.words.clone());
        let start = bounds.start + skip * self.unit % bounds.len();
        start..bounds.end.min(start + length * self.unit)
    }

    fn compile(&mut self, kind: ConstructKind, clause: &Clause, to: &mut Directive) {
        let words = self.words(clause.section);
        let map_type = clause.map_type;
        let base = words.start.saturating_sub(clause.lower_bound * self.unit);
        let parameter =
            if kind == ConstructKind::Target { MapType::PARAMETER } else { MapType::empty() };
        let mut item = self.item(base, &words, map_type | parameter);
        let mut pass = |base, words: &Range<usize>, reach| {
            to.parameters.push(Parameter { base, words: words.clone(), reach });
        };
        let listed = |words: &Range<usize>, map_type| ListItem {
            words: words.clone(),
            map_type,
            pointer: None,
        };
        match clause.form {
            Form::Plain => {
                pass(base, &words, Reach::Item(to.items.len()));
                to.items.push(listed(&words, map_type));
            }
            Form::ZeroLength => {
                pass(words.start, &words, Reach::Lookup);
                item = self.item(words.start, &(words.start..words.start), parameter);
            }
            Form::FirstPrivate => {
                pass(base, &words, Reach::Private);
                item.map_type = MapType::PRIVATE | MapType::TO | parameter;
            }
            Form::Pointee { pointer, attachment, structure } => {
                let at = pointer * POINTER_SPACING * self.unit;
                self.write(at, item.base as u64);
                if let Some(map_type) = structure {
                    let structure = at..at + self.unit;
                    pass(at, &words, Reach::Pointer);
                    to.compiled.push(Compiled::Item(self.item(
                        at,
                        &structure,
                        map_type | parameter,
                    )));
                    to.items.push(listed(&structure, map_type));
                }
                item.map_type = map_type - MapType::IMPLICIT;
                let pointer = Some((at, attachment));
                to.items.push(ListItem { pointer, ..listed(&words, item.map_type) });
                if let Attachment::Separate { always } = attachment {
                    let always = if always { MapType::ALWAYS } else { MapType::empty() };
                    let attach =
                        self.item(at, &(words.start..words.start + 1), MapType::ATTACH | always);
                    to.compiled
                        .extend((kind != ConstructKind::Exit).then_some(Compiled::Item(attach)));
                } else {
                    item.base = self.address(at);
                    item.map_type |= MapType::POINTER_AND_OBJECT;
                    item.map_type.set(MapType::MEMBER, attachment == Attachment::Member);
                    // An `alloc` item right before a member would be the span that clang adds.
                    to.compiled.push(Compiled::Item(Item::new(0, 0, 0, MapType::LITERAL)));
                }
            }
            Form::Mapper(ref motions) => {
                item.map_type -= MapType::IMPLICIT | MapType::PRESENT;
                let modifiers = item.map_type - TO_FROM - parameter;
                let starts = words.clone().step_by(self.unit).zip(motions.iter().cycle());
                let mut parts: Vec<_> = starts
                    .map(|(start, &motion)| (start..words.end.min(start + self.unit), motion))
                    .collect();
                if kind == ConstructKind::Update {
                    parts.retain(|&(_, motion)| !motion.is_empty());
                    parts.iter_mut().for_each(|(_, motion)| *motion = map_type & TO_FROM);
                } else {
                    pass(base, &words, Reach::Item(to.items.len()));
                    parts.insert(0, (words, MapType::empty()));
                }
                to.items.extend(parts.iter().map(|(words, it)| listed(words, *it | modifiers)));
                let parts = parts.iter().map(|(words, motion)| self.item(base, words, *motion));
                return to.compiled.push(Compiled::Mapped(item, parts.collect()));
            }
            Form::Strided(shape) => return self.compile_strided(words.start, map_type, shape, to),
        }
        to.compiled.push(Compiled::Item(item));
    }

    fn compile_strided(
        &mut self,
        array: usize,
        map_type: MapType,
        shape: [[usize; 3]; 2],
        to: &mut Directive,
    ) {
        const TEXTS: [&CStr; 2] = [c";a[i:m:1][j:n:s];;0;0;;", c";a[i:m:2][j:n:s];;0;0;;"];
        let sizes = [4 * self.unit, self.unit];
        let unit = self.unit;
        let offsets = |n: usize| {
            let [first, count, step] = shape[n];
            (0..count).map(move |index| (first + index * step) * sizes[n])
        };
        let starts: Vec<_> =
            offsets(0).flat_map(|row| offsets(1).map(move |it| array + row + it)).collect();
        let elements = starts.iter().map(|&start| start..start + unit);
        to.items.extend(elements.map(|words| ListItem { words, map_type, pointer: None }));
        let mut item = self.item(array, &(array..array + unit), map_type);
        // SAFETY: the text is static.
        item.name = unsafe { Name::from_ptr(TEXTS[shape[0][2] - 1].as_ptr()) };
        let dimension = |([first, count, step], size): ([usize; 3], usize)| Dimension {
            first,
            count,
            stride: step * size * WORD,
        };
        to.compiled
            .push(Compiled::Strided(item, shape.into_iter().zip(sizes).map(dimension).collect()));
    }

    /// Runs a kernel in the model, on the first, middle and last word that each parameter reaches.
    /// Returns the same for the runtime, and what it must see.
    fn model_kernel(
        &mut self,
        parameters: &[Parameter],
        references: &References,
        private: &[Word],
    ) -> (Script, Vec<Word>) {
        let mut script = Script::default();
        let mut seen = Vec::new();
        let origin = self.address(0);
        for (parameter, Parameter { base, words, reach }) in parameters.iter().enumerate() {
            let mut base = *base;
            let pointer_mapping = self.model.containing(&(base..base + 1));
            let through = matches!(reach, Reach::Pointer).then_some(0);
            let mapping = match (reach, pointer_mapping) {
                (Reach::Item(index), _) => references.of_item[*index].first().copied(),
                (Reach::Pointer, Some(pointer_mapping)) => {
                    match *self.model.device_word(pointer_mapping, base) {
                        Word::Attached { to, host } => {
                            base = (host as usize - origin) / WORD;
                            Some(to)
                        }
                        _ => None,
                    }
                }
                (Reach::Lookup, pointer_mapping) => pointer_mapping,
                _ => None,
            };
            let mut chosen = vec![words.start, words.start.midpoint(words.end), words.end - 1];
            chosen.dedup();
            chosen.retain(|&at| at < words.end && !self.is_pointer(at));
            for at in chosen {
                let live = mapping.filter(|it| self.model.containing(&(at..at + 1)) == Some(*it));
                if let Some(mapping) = live {
                    let word = self.model.device_word(mapping, at);
                    seen.push(*word);
                    if let Word::Value(value) = word {
                        *value = scramble(*value);
                    }
                } else if matches!(reach, Reach::Private) {
                    seen.push(private[at]);
                } else {
                    continue;
                }
                script.touches.push(Touch {
                    parameter,
                    through,
                    offset: at as isize - base as isize,
                });
            }
        }
        (script, seen)
    }

    fn construct(&mut self, kind: ConstructKind, clauses: &[Clause], failure: Option<Failure>) {
        let mut directive = Directive::default();
        clauses.iter().for_each(|clause| self.compile(kind, clause, &mut directive));
        let before = self.model.clone();
        let items = &directive.items;
        let mut script = Script::default();
        let mut to_see = Vec::new();
        let expected = match kind {
            ConstructKind::Enter => self.model.enter(items, false).map(drop),
            ConstructKind::Exit => self.model.exit(items),
            ConstructKind::Update => self.model.update(items),
            ConstructKind::Target => self.model.enter(items, true).map(|references| {
                (script, to_see) =
                    self.model_kernel(&directive.parameters, &references, &before.host);
                self.model.leave(items, &references);
            }),
        };
        if expected == Err(Refusal::Unspecified) {
            return self.model = before;
        }

        // An exit has run to its end by the time that it could be dropped.
        let dropped = matches!(failure, Some(Failure::Dropped)) && kind != ConstructKind::Exit;
        let fixture = &self.fixture;
        let made = if kind == ConstructKind::Target {
            fixture.region(&script, &[])
        } else {
            fixture.construct(&[])
        };
        let mut construct = made.unwrap();
        directive.fill(construct.list());
        if kind == ConstructKind::Target {
            padding().into_iter().for_each(|item| construct.list().push(item));
        }
        if let Some(Failure::FailedCall(ahead)) = failure {
            let mut state = fixture.mock.state();
            state.failing_call = Some(state.calls + ahead);
        }
        let result =
            if dropped { kind.start(&mut construct) } else { kind.complete(&mut construct) };
        fixture.mock.state().failing_call = None;
        drop(construct);

        match (expected, result.map_err(|error| error.kind())) {
            (Ok(()), Ok(())) if !dropped => {
                let seen = script.seen.into_inner();
                assert_eq!(seen.len(), to_see.len());
                for ((seen, to_see), touch) in seen.into_iter().zip(to_see).zip(script.touches) {
                    let right = to_see == Word::Undefined || to_see == Word::Value(seen);
                    assert!(right, "the kernel saw {seen} and not {to_see:?} at {touch:?}");
                }
            }
            (Ok(()), Ok(()) | Err(ErrorKind::Driver)) if failure.is_some() => {
                self.model = before;
                self.forget_contents(&directive);
            }
            (Err(_), Err(ErrorKind::InvalidArgument)) => self.model = before,
            (expected, got) => panic!("expected {expected:?} and got {got:?}"),
        }
    }

    /// A construct that ends part-way may have copied or changed any of its data.
    fn forget_contents(&mut self, directive: &Directive) {
        let pointers = directive.items.iter().flat_map(|it| it.pointer).map(|(at, _)| at..at + 1);
        let reached = directive.parameters.iter().map(|parameter| parameter.words.clone());
        for words in
            directive.items.iter().map(|it| it.words.clone()).chain(pointers).chain(reached)
        {
            // A strided section may run past the host's words.
            let host = self.model.host.iter_mut().take(words.end).skip(words.start);
            host.for_each(|word| *word = Word::Undefined);
            for serial in self.model.overlapping(&words) {
                self.model.copy(serial, &words, MapType::TO);
            }
        }
    }

    fn take(&mut self, step: &Step) {
        let site = &Site::default();
        match *step {
            Step::Construct(kind, ref clauses, failure) => self.construct(kind, clauses, failure),
            Step::HostWrites(section) => {
                self.writes += 1;
                for at in self.words(section) {
                    self.write(at, self.writes << 32 | at as u64);
                }
            }
            Step::Associate(section) => {
                let words = self.words(section);
                let host = self.address(words.start);
                let size = words.len() * WORD;
                let device = self.fixture.device();
                let memory = device.allocate(site, MemoryKind::Device, size).unwrap();
                // SAFETY: the memory is freed only once it is not associated.
                unsafe {
                    let associated = device.associate(site, host, memory, size).is_ok();
                    assert_eq!(associated, self.model.associate(words.clone()).is_ok());
                    match associated {
                        true => _ = self.associated.insert(words.start, memory),
                        false => device.free(site, memory).unwrap(),
                    }
                }
            }
            Step::Disassociate(section) => {
                let start = self.words(Section { skip: 0, ..section }).start;
                let host = self.address(start);
                let ended = self.fixture.device().disassociate(site, host).is_ok();
                assert_eq!(ended, self.model.disassociate(start).is_ok());
                if let Some(memory) = ended.then(|| self.associated.remove(&start)).flatten() {
                    // SAFETY: no construct is under way.
                    unsafe { self.fixture.device().free(site, memory) }.unwrap();
                }
            }
        }
    }

    fn compare(&mut self) {
        for (at, (&value, word)) in self.host.iter().zip(&mut self.model.host).enumerate() {
            // What was copied back undefined has some value from now on.
            let expected = std::mem::replace(word, Word::Value(value));
            assert!(
                expected == Word::Undefined || expected == *word,
                "host word {at} is {value}, not {expected:?}"
            );
        }
        let origin = self.address(0);
        let table = self.fixture.device().mappings();
        let mut expected: Vec<_> = self.model.mappings.iter().collect();
        expected.sort_by_key(|(_, mapping)| mapping.words.start);
        let rows = table.iter().map(|row| {
            let start = (row.range.host - origin) / WORD;
            (start..start + row.range.size / WORD, row.references, row.holds)
        });
        let expected_rows = expected.iter().map(|(_, it)| {
            (it.words.clone(), (!it.associated).then_some(it.counts[0]), it.counts[1])
        });
        assert_eq!(rows.collect::<Vec<_>>(), expected_rows.collect::<Vec<_>>());

        let translate = |serial: usize, host: u64| {
            let range = table[expected.iter().position(|it| *it.0 == serial)?].range;
            Some(host.wrapping_sub(range.host as u64).wrapping_add(range.device))
        };
        for (row, (_, mapping)) in table.iter().zip(&expected) {
            // SAFETY: the mock's memory is the host's, and no construct is under way.
            let device = unsafe {
                std::slice::from_raw_parts(row.range.device as *const u64, mapping.device.len())
            };
            for ((at, word), value) in mapping.words.clone().zip(&mapping.device).zip(device) {
                let known = match *word {
                    Word::Undefined => None,
                    Word::Value(value) => Some(value),
                    Word::Attached { to, host } => translate(to, host),
                };
                assert!(
                    known.is_none_or(|it| it == *value),
                    "device word {at} is {value}, not {word:?}"
                );
            }
        }
    }
}

fn run(model: QueueModel, unit: usize, variables: &[(&str, &str)], steps: &[Step]) {
    let host: Vec<u64> = (0..(UNITS * unit) as u64).collect();
    let fixture = Fixture::new(model, variables);
    let model = Model::new(&host);
    let mut trial = Trial { fixture, model, host, unit, associated: BTreeMap::new(), writes: 0 };
    for step in steps {
        trial.take(step);
        trial.compare();
    }
    // Nothing leaks: with the table emptied and the runtime gone, the driver has all its memory.
    while let Some(mapping) = trial.model.mappings.values().next() {
        let section = Section { within: Some(0), skip: 0, length: UNITS };
        let exit = |map_type| Clause { section, map_type, lower_bound: 0, form: Form::Plain };
        trial.take(&match mapping.counts {
            [0, 0] if mapping.associated => Step::Disassociate(section),
            [_, 0] => Step::Construct(ConstructKind::Exit, vec![exit(MapType::DELETE)], None),
            _ => Step::Construct(ConstructKind::Exit, vec![exit(MapType::HOLD)], None),
        });
        trial.compare();
    }
    let mock = trial.fixture.mock.clone();
    drop(trial);
    assert_eq!(mock.state().blocks, BTreeMap::new());
}

fn check(model: QueueModel) {
    const VARIABLES: &[&[(&str, &str)]] =
        &[&[], &[], &[("OFFRAMP_POOL_LIMIT", "0")], &[("OFFRAMP_STAGING_LIMIT", "0")]];
    // At the larger sizes, sections stop being packed and stop fitting a stream's own buffer.
    let unit = prop_oneof![20 => Just(1), 20 => Just(3), 4 => Just(600), 1 => Just(2500)];
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(0);
    }
    let cases = (unit, select(VARIABLES), program());
    let outcome = TestRunner::new(config).run(&cases, |(unit, variables, steps)| {
        run(model, unit, variables, &steps);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

#[test]
fn an_immediate_device_follows_the_model() {
    check(QueueModel::Immediate);
}

#[test]
fn in_order_queues_follow_the_model() {
    check(QueueModel::InOrder);
}

#[test]
fn shared_queues_follow_the_model() {
    check(mock::SHARED);
}
