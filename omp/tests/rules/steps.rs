//! The random programs. Sizes are in units, and a case chooses how many words a unit has.

use std::iter;

use offramp_omp::MapType;
use proptest::collection::vec;
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::select;

use crate::fixture::{ConstructKind, TO_FROM};
use crate::model::Attachment;

/// The host's memory.
pub(crate) const UNITS: usize = 32;
/// The first word of every this many units is a pointer, and the rest is data.
pub(crate) const POINTER_SPACING: usize = 4;

/// A section, which is cut down to fit whatever it is part of.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Section {
    /// One of the mappings of the moment, since a section anywhere would seldom lie within one.
    pub(crate) within: Option<usize>,
    pub(crate) skip: usize,
    pub(crate) length: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Clause {
    pub(crate) section: Section,
    pub(crate) map_type: MapType,
    /// How many units the base address is before the section.
    pub(crate) lower_bound: usize,
    pub(crate) form: Form,
}

#[derive(Clone, Debug)]
pub(crate) enum Form {
    Plain,
    /// Reached through one of the pointers, which the same construct may map with its unit.
    Pointee {
        pointer: usize,
        attachment: Attachment,
        structure: Option<MapType>,
    },
    /// A mapper gives storage to all of it, and these map types to its units in turn.
    Mapper(Vec<MapType>),
    /// A pointer into it, which maps nothing.
    ZeroLength,
    FirstPrivate,
    /// Of an array with four units to a row: a first index, count and step for rows and columns.
    Strided([[usize; 3]; 2]),
}

/// What keeps a construct from its end.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Failure {
    /// The driver call this far ahead fails, if the construct makes so many.
    FailedCall(usize),
    /// Its owner drops it after starting it.
    Dropped,
}

#[derive(Clone, Debug)]
pub(crate) enum Step {
    Construct(ConstructKind, Vec<Clause>, Option<Failure>),
    HostWrites(Section),
    Associate(Section),
    Disassociate(Section),
}

fn section(mapped: f64) -> impl Strategy<Value = Section> {
    let skip = prop_oneof![Just(0), 0..UNITS, 0..UNITS];
    let length = prop_oneof![4 => 1..5usize, 2 => 1..13usize, 1 => Just(UNITS)];
    (weighted(mapped, 0..8usize), skip, length).prop_map(|(within, skip, length)| Section {
        within,
        skip,
        length,
    })
}

fn map_type(kind: ConstructKind) -> impl Strategy<Value = MapType> {
    use MapType as M;
    const ALLOC: M = M::empty();
    let (types, modifiers): (&[M], &[M]) = match kind {
        ConstructKind::Enter => {
            (&[M::TO, M::TO, ALLOC], &[M::ALWAYS, M::HOLD, M::CLOSE, M::PRESENT])
        }
        ConstructKind::Exit => {
            (&[M::FROM, M::FROM, ALLOC, M::DELETE], &[M::ALWAYS, M::HOLD, M::FROM, M::PRESENT])
        }
        ConstructKind::Update => (&[M::TO], &[M::PRESENT]),
        ConstructKind::Target => (
            &[TO_FROM, TO_FROM, M::TO, M::FROM, ALLOC],
            &[M::ALWAYS, M::HOLD, M::IMPLICIT, M::CLOSE, M::ALWAYS, M::PRESENT],
        ),
    };
    let modifier = weighted(0.25, select(modifiers)).prop_map(Option::unwrap_or_default);
    (select(types), [modifier.clone(), modifier]).prop_map(|(it, [a, b])| it | a | b)
}

fn form(kind: ConstructKind) -> BoxedStrategy<Form> {
    const ATTACHMENTS: &[Attachment] = &[
        Attachment::Member,
        Attachment::Lone,
        Attachment::Separate { always: false },
        Attachment::Separate { always: true },
    ];
    let motion = map_type(kind).prop_map(|it| it & TO_FROM);
    let pointee =
        (0..UNITS / POINTER_SPACING, select(ATTACHMENTS), weighted(0.5, map_type(kind))).prop_map(
            |(pointer, attachment, structure)| Form::Pointee { pointer, attachment, structure },
        );
    let mapper = vec(motion, 1..4).prop_map(Form::Mapper);
    let dimension = || (0..2usize, 1..3usize, 1..3usize).prop_map(<[usize; 3]>::from);
    let strided = [dimension(), dimension()].prop_map(Form::Strided);
    let unmapped = select(vec![Form::ZeroLength, Form::FirstPrivate]);
    match kind {
        ConstructKind::Update => {
            prop_oneof![2 => Just(Form::Plain), 1 => mapper, 2 => strided].boxed()
        }
        ConstructKind::Target => {
            prop_oneof![4 => Just(Form::Plain), 3 => pointee, 1 => mapper, 2 => unmapped].boxed()
        }
        _ => prop_oneof![4 => Just(Form::Plain), 3 => pointee, 1 => mapper].boxed(),
    }
}

fn construct(kind: ConstructKind, mapped: f64) -> impl Strategy<Value = Step> {
    let clause = (section(mapped), map_type(kind), 0..3usize, form(kind)).prop_map(
        |(section, map_type, lower_bound, form)| Clause { section, map_type, lower_bound, form },
    );
    let failure =
        prop_oneof![1 => Just(Failure::Dropped), 3 => (1..8usize).prop_map(Failure::FailedCall)];
    (vec(clause, 1..5), weighted(0.1, failure), any::<bool>()).prop_map(
        move |(mut clauses, failure, from)| {
            // One direction for all, since the order of an update's clauses is not defined.
            for clause in clauses.iter_mut().filter(|_| kind == ConstructKind::Update && from) {
                clause.map_type ^= TO_FROM;
            }
            Step::Construct(kind, clauses, failure)
        },
    )
}

pub(crate) fn program() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        6 => construct(ConstructKind::Enter, 0.5),
        7 => construct(ConstructKind::Exit, 0.9),
        4 => construct(ConstructKind::Update, 0.9),
        8 => construct(ConstructKind::Target, 0.5),
        6 => section(0.5).prop_map(Step::HostWrites),
        1 => section(0.1).prop_map(Step::Associate),
        1 => section(0.9).prop_map(Step::Disassociate),
    ];
    // One region runs several times after some of the steps, as in a loop, so that its plan is saved
    // and the other steps can make that wrong.
    let steps = vec((step, prop_oneof![2 => Just(0), 1 => 1..4usize]), 1..40);
    (construct(ConstructKind::Target, 0.95), steps).prop_map(|(region, steps)| {
        let with_loop = |(step, runs)| iter::once(step).chain(iter::repeat_n(region.clone(), runs));
        steps.into_iter().flat_map(with_loop).collect()
    })
}
