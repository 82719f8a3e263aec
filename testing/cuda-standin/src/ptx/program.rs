//! A loaded module: decoded functions, and the memory of its variables.

use std::collections::HashMap;
use std::sync::Arc;

use super::Type;
use crate::context::Context;
use crate::memory::Region;

pub(crate) const WARP_SIZE: usize = 32;
/// One register, for each lane of a warp. Bits above a value's width mean nothing.
pub(crate) type Row = [u64; WARP_SIZE];
/// One bit for each lane.
pub(crate) type Lanes = u32;
pub(crate) type Register = usize;
/// Computes the given lanes of a result from up to four operands.
pub(crate) type Alu = Box<dyn Fn(&mut Row, [&Row; 4], Lanes) + Send + Sync>;
/// What an atomic operation stores, given the old value and two operands.
pub(crate) type Update = Box<dyn Fn(u64, u64, u64) -> u64 + Send + Sync>;

/// Where dynamic shared memory starts in the shared space, clear of the static variables.
pub(crate) const DYNAMIC_SHARED: u64 = 1 << 23;
/// A function's address is this plus its index.
pub(crate) const FIRST_FUNCTION: u64 = 0x7c0d_e000_0000;

/// The indices of the set bits.
#[inline]
pub(crate) fn each(mut lanes: Lanes) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (lanes != 0).then(|| lanes.trailing_zeros() as usize % WARP_SIZE);
        lanes &= lanes.wrapping_sub(1);
        lane
    })
}

/// Applies a scalar function to a warp's lanes, so that one dispatch serves them all.
pub(super) fn lanewise(scalar: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static) -> Alu {
    Box::new(move |result, [a, b, c, d], lanes| {
        let compute = |lane: usize| result[lane] = scalar([a[lane], b[lane], c[lane], d[lane]]);
        if lanes == Lanes::MAX {
            (0..WARP_SIZE).for_each(compute)
        } else {
            each(lanes).for_each(compute)
        }
    })
}

pub(crate) struct Program {
    pub(crate) context: Arc<Context>,
    pub(crate) callees: Vec<Callee>,
    pub(crate) kernels: HashMap<String, Arc<Function>>,
    pub(crate) globals: HashMap<String, Arc<Region>>,
    /// All kernels' static shared variables, laid out together.
    pub(crate) shared_size: usize,
}

impl Program {
    pub(crate) fn callee_at(&self, address: u64) -> Option<&Callee> {
        self.callees.get(address.checked_sub(FIRST_FUNCTION)? as usize)
    }

    /// Frees the variables.
    pub(crate) fn unload(&self) {
        self.globals.values().for_each(|global| global.free());
    }

    /// The static shared memory that `kernel` needs, and whether it can call `malloc`.
    pub(crate) fn needs_of(&self, kernel: &Function) -> (u32, bool) {
        let mut seen = vec![false; self.callees.len()];
        let (mut shared, mut allocates) = (HashMap::new(), false);
        let mut unvisited = vec![kernel];
        while let Some(function) = unvisited.pop() {
            shared.extend(function.shared.iter().map(|slot| (slot.offset, slot.size)));
            for &index in &function.mentions {
                match &self.callees[index] {
                    _ if std::mem::replace(&mut seen[index], true) => {}
                    Callee::Defined(callee) => unvisited.push(callee),
                    Callee::External(name) => allocates |= name == "malloc",
                }
            }
        }
        (shared.values().sum::<usize>() as u32, allocates)
    }
}

#[derive(Clone)]
pub(crate) enum Callee {
    Defined(Arc<Function>),
    /// Left for the driver to supply.
    External(String),
}

/// A variable's place in its state space.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    pub(crate) offset: usize,
    pub(crate) size: usize,
}

#[derive(Default)]
pub(crate) struct Function {
    pub(crate) name: String,
    /// In the parameter space for a kernel, and otherwise in the frame.
    pub(crate) parameters: Vec<Slot>,
    pub(crate) result: Option<Slot>,
    pub(crate) code: Vec<Instruction>,
    pub(crate) constants: Vec<Row>,
    pub(crate) registers: usize,
    /// Bytes of local memory for each call.
    pub(crate) frame_size: usize,
    /// From `.maxntid`.
    pub(crate) max_threads: Option<u32>,
    /// From `.reqntid`.
    pub(crate) required_block: Option<[u32; 3]>,
    /// The static shared variables, and the callees, that the code names.
    pub(super) shared: Vec<Slot>,
    pub(super) mentions: Vec<usize>,
}

pub(crate) struct Instruction {
    pub(crate) op: Op,
    /// Only lanes whose predicate has this value take part.
    pub(crate) guard: Option<(Register, bool)>,
    /// A branch can land here, so lanes that went separate ways may meet.
    pub(crate) is_labelled: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Value {
    Register(Register),
    /// An index into the function's constants.
    Constant(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Generic,
    /// Constant memory too.
    Global,
    Shared,
    Local,
    /// Local memory, counted from the running function's frame.
    Frame,
    /// A kernel's parameters.
    Parameter,
}

impl Space {
    /// The generic address of the space's first byte. No host pointer has these high bits.
    pub(crate) const fn window(self) -> u64 {
        match self {
            Self::Generic | Self::Global => 0,
            Self::Shared => 1 << 56,
            Self::Local | Self::Frame => 2 << 56,
            Self::Parameter => 3 << 56,
        }
    }

    /// The space that a generic address points into.
    #[inline]
    pub(crate) const fn of(address: u64) -> Self {
        match address >> 56 {
            1 => Self::Shared,
            2 => Self::Local,
            3 => Self::Parameter,
            _ => Self::Global,
        }
    }
}

pub(crate) struct Address {
    pub(crate) space: Space,
    pub(crate) base: Value,
    pub(crate) offset: u64,
}

pub(crate) enum Op {
    Compute { to: Register, operands: [Value; 4], alu: Alu },
    Read { to: Register, special: Special },
    Load { to: Vec<Register>, address: Address, ty: Type },
    Store { values: Vec<Value>, address: Address, ty: Type },
    Atomic { to: Register, address: Address, ty: Type, operands: [Value; 2], update: Update },
    Fence,
    Control(Control),
}

/// Operations after which lanes may part or wait.
pub(crate) enum Control {
    Branch(usize),
    Call {
        target: Value,
        arguments: Vec<Slot>,
        result: Option<Slot>,
    },
    Return,
    Exit,
    Trap,
    Sleep,
    Barrier {
        id: Value,
        threads: Option<Value>,
        tally: Option<Tally>,
    },
    /// Waits for `members`, each of which offers `value`.
    Collective {
        members: Value,
        value: Value,
        to: Register,
        kind: Collective,
    },
    /// Stops the process if it is ever reached.
    Unsupported(String),
}

/// What `bar.red` makes of the threads' predicates.
pub(crate) struct Tally {
    pub(crate) to: Register,
    pub(crate) predicate: Value,
    /// Takes the number of true predicates and the number of threads.
    pub(crate) result: fn(u32, u32) -> u32,
}

pub(crate) enum Collective {
    Shuffle {
        mode: Shuffle,
        lane: Value,
        bounds: Value,
        in_range: Register,
    },
    /// Takes the members whose predicate is true, and all members.
    Vote(fn(Lanes, Lanes) -> u32),
}

#[derive(Clone, Copy)]
pub(crate) enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

#[derive(Clone, Copy)]
pub(crate) enum Special {
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    /// A function of the lane's number.
    OfLane(fn(u64) -> u64),
    Warp,
    Multiprocessor,
    ActiveLanes,
    Clock,
    DynamicSharedSize,
    /// The local address of the running function's frame.
    Frame,
}
