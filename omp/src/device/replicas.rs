//! Keeping one value for a `declare target` variable that several images define.
//!
//! An inline variable in a header exists once on the host, but each library's image has its own
//! copy, or *replica*, on the device. The mapping table knows only the first. So whenever the
//! device passes from one *user* to another, the replicas are *reconciled*: bytes that have changed
//! in any of them are written to the others. A user is one library's kernels, or everything that
//! goes through the table.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::{AtomicBool, Ordering};

use offramp_core::hal::Address;
use offramp_core::memory::RangeMap;
use offramp_core::stream::Piece;
use offramp_core::sync::Mutex;
use offramp_core::{Context, Result};

use crate::Item;
use crate::program::read;

/// Something that reads and writes one replica of each variable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum User {
    /// The constructs and routines that reach a variable by its host address.
    Table,
    /// The kernels of the library with this identity.
    Library(usize),
}

/// One library's definition of a `declare target` variable.
#[derive(Clone, Copy)]
pub(super) struct Global {
    pub(super) host: usize,
    pub(super) device: Address,
    pub(super) size: usize,
    pub(super) library: usize,
    /// The generation of libraries in which it was loaded.
    pub(super) loaded_in: u64,
}

/// One image's copy of a variable.
struct Replica {
    global: Global,
    /// The replica's bytes when it was last reconciled.
    reconciled: Vec<u8>,
}

#[derive(Default)]
struct State {
    /// The replicas of each variable, by its host bytes. The one that the table knows is first.
    variables: RangeMap<Vec<Replica>, usize>,
    /// The users that may have changed a replica since the last reconciling.
    writers: Vec<User>,
}

/// The variables of one device that have more than one replica.
#[derive(Default)]
pub(crate) struct Replicas {
    /// Whether there are any. Most programs have none, and never take the lock.
    any: AtomicBool,
    state: Mutex<State>,
}

impl Replica {
    /// Updates the replica, whose bytes are `now`, with each byte that `wanted` has a value for.
    fn write(&mut self, context: &Context, mut now: Vec<u8>, wanted: &[Option<u8>]) -> Result<()> {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for (at, byte) in wanted.iter().enumerate().filter_map(|(at, byte)| Some((at, (*byte)?))) {
            if core::mem::replace(&mut now[at], byte) != byte {
                match runs.last_mut() {
                    Some(run) if run.end == at => run.end += 1,
                    _ => runs.push(at..at + 1),
                }
            }
        }
        // A kernel may be writing the bytes between the runs, so those are overwritten only if the
        // alternative is very many copies.
        if runs.len() > 256 {
            runs[0].end = runs[runs.len() - 1].end;
            runs.truncate(1);
        }
        self.reconciled = now;
        let start = self.reconciled.as_mut_ptr();
        let mut stream = context.stream()?;
        let device = self.global.device;
        let piece = |run: Range<usize>| {
            Piece::new(start.wrapping_add(run.start), device + run.start as u64, run.len())
        };
        // SAFETY: each run is within the variable, and `reconciled` outlives the stream.
        unsafe { stream.upload(&runs.into_iter().map(piece).collect::<Vec<Piece>>()) }?;
        stream.synchronize()
    }
}

impl State {
    /// Reads every replica, and writes each byte that has changed in one of them to the others.
    fn reconcile(&mut self, context: &Context) -> Result<()> {
        for (host, copies) in self.variables.iter_mut() {
            let size = host.len();
            let now = copies.iter().map(|copy| read(context, copy.global.device, size));
            let now = now.collect::<Result<Vec<Vec<u8>>>>()?;
            if copies.iter().zip(&now).all(|(copy, now)| copy.reconciled == *now) {
                continue;
            }
            let changed = |at: usize| {
                let mut pairs = copies.iter().zip(&now);
                pairs.find_map(|(copy, now)| (copy.reconciled[at] != now[at]).then_some(now[at]))
            };
            let wanted: Vec<Option<u8>> = (0..size).map(changed).collect();
            for (copy, now) in copies.iter_mut().zip(now) {
                copy.write(context, now, &wanted)?;
            }
        }
        self.writers.clear();
        Ok(())
    }
}

impl Replicas {
    /// Adds the replica `new` of the variable that the table knows as `first`.
    pub(super) fn add(&self, context: &Context, first: Global, new: Global) -> Result<()> {
        let mut state = self.state.lock();
        state.reconcile(context)?;
        let value = read(context, first.device, new.size)?;
        let own = read(context, new.device, new.size)?;
        let mut replica = Replica { global: new, reconciled: own.clone() };
        // Libraries of one generation are loaded together, before any region can use their
        // variables. An older copy may have been used, so the new one takes its value.
        if first.loaded_in != new.loaded_in {
            let wanted: Vec<Option<u8>> = value.iter().copied().map(Some).collect();
            replica.write(context, own, &wanted)?;
        }
        if let Some(copies) = state.variables.get_mut(new.host) {
            copies.push(replica);
        } else {
            let first = Replica { global: first, reconciled: value };
            state.variables.insert(new.host..new.host + new.size, vec![first, replica]);
        }
        self.any.store(true, Ordering::Release);
        Ok(())
    }

    /// Forgets the replicas of a library that is being unloaded. For each variable whose first
    /// replica that was, returns the next one.
    pub(super) fn remove(&self, context: &Context, library: usize) -> Vec<Global> {
        let mut state = self.state.lock();
        let mut successors = Vec::new();
        // An error is ignored, because a device that cannot do this has lost its data anyway.
        drop(state.reconcile(context));
        for (_, copies) in state.variables.iter_mut() {
            let was_first = copies[0].global.library == library;
            successors.extend(copies.get(1).filter(|_| was_first).map(|next| next.global));
            copies.retain(|copy| copy.global.library != library);
        }
        state.variables.remove_if(.., |copies| copies.len() < 2);
        self.any.store(!state.variables.is_empty(), Ordering::Release);
        successors
    }

    #[inline]
    pub(crate) fn any(&self) -> bool {
        self.any.load(Ordering::Acquire)
    }

    /// Whether any item has a byte of a replicated variable, or is reached through one.
    #[inline]
    pub(crate) fn overlap_any(&self, items: &[Item]) -> bool {
        self.any() && {
            let state = self.state.lock();
            let overlaps = |bytes| state.variables.overlapping(bytes).is_some();
            items.iter().any(|it| overlaps(it.begin..it.end()) || overlaps(it.base..it.base))
        }
    }

    /// Reconciles the replicas if a user other than `user` [has written](Self::note_written) to
    /// one.
    #[inline]
    pub(crate) fn prepare_for(&self, context: &Context, user: User) -> Result<()> {
        if !self.any() {
            return Ok(());
        }
        let mut state = self.state.lock();
        if state.writers.iter().any(|&writer| writer != user) {
            state.reconcile(context)?;
        }
        Ok(())
    }

    /// Records that work of `user` has finished, and may have changed a replica.
    #[inline]
    pub(crate) fn note_written(&self, user: User) {
        if self.any()
            && let mut state = self.state.lock()
            && !state.writers.contains(&user)
        {
            state.writers.push(user);
        }
    }
}
