//! The names of constructs and variables, as the profile shows them.
//!
//! The program's own strings vanish when their library is closed, so the profiler keeps copies.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::{fmt, mem};

use offramp_core::sync::Mutex;
use offramp_omp::Name;
use offramp_omp::demangle::short_name;
use offramp_omp::observe::{Activity, Site};
use rustc_hash::{FxBuildHasher, FxHashMap};

/// Text that is stored once and never freed. The empty text means "unknown".
pub(super) type Interned = &'static str;

/// Reads the function and the line out of a kernel's symbol.
pub(super) type ParseKernel = fn(&str) -> Option<(&str, u32)>;

/// The limit on stored text. A program that keeps compiling new libraries has no end of names.
const MOST_TEXT_BYTES: usize = 4 << 20;

/// Identifies a construct in the program's source. The report has a row for each label.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ConstructLabel {
    /// The file and line, or without `-g` the kernel's line or the call's address.
    location: Interned,
    function: Interned,
    kind: Interned,
    /// Building with `-g` would give a better label.
    pub(super) lacks_line: bool,
}

/// The stored texts, and a cache of the variables' names.
struct Labels {
    texts: BTreeSet<Interned>,
    text_bytes: usize,
    variables: FxHashMap<Name, Interned>,
}

static LABELS: Mutex<Labels> = Mutex::new(Labels {
    texts: BTreeSet::new(),
    text_bytes: 0,
    variables: FxHashMap::with_hasher(FxBuildHasher),
});

pub(super) fn intern(text: &str) -> Interned {
    let mut labels = LABELS.lock();
    if let Some(label) = labels.texts.get(text) {
        return label;
    }
    if labels.text_bytes > MOST_TEXT_BYTES {
        return "(too many names)";
    }
    let label = String::leak(text.into());
    labels.text_bytes += label.len();
    labels.texts.insert(label);
    label
}

/// Empties the cache when a library is closed, because the next library may get its addresses.
pub(super) fn forget_addresses() {
    LABELS.lock().variables.clear();
}

/// The list item as the program wrote it. That is empty without `-g`.
pub(super) fn variable(name: Name) -> Interned {
    let known = LABELS.lock().variables.get(&name).copied();
    known.unwrap_or_else(|| {
        let text = intern(name.expression().unwrap_or_default());
        LABELS.lock().variables.insert(name, text);
        text
    })
}

/// Making a label may wait for the dynamic loader, so the caller should hold no lock.
impl ConstructLabel {
    /// Labels a site by its source line, or without one by the address to which its call returns.
    /// `routine` is its kind if it is no directive.
    pub(super) fn of(site: &Site, routine: Interned, return_address: usize) -> Self {
        let kind = match site.activity {
            Activity::Target => "target",
            Activity::Enter => "enter data",
            Activity::Exit => "exit data",
            Activity::Update => "update",
            _ => routine,
        };
        let source = site.source;
        let location = match (source.file(), source.line()) {
            (Some(_), Some(_)) => source.to_string(),
            (None, Some(line)) => format!("line {line}"),
            _ if site.activity == Activity::Target => "an unknown line".into(),
            // A return address may belong to the next line. The byte before it is in the call.
            _ => describe_code(return_address.saturating_sub(1)),
        };
        let function = intern(&short_name(source.function().unwrap_or_default()));
        let could_have_line = site.activity != Activity::Routine;
        let lacks_line = could_have_line && source.line().is_none();
        Self { location: intern(&location), function, kind, lacks_line }
    }

    /// Improves the label with the kernel's symbol. The symbol has the line even without `-g`, and
    /// it tells the instances of a template apart.
    pub(super) fn with_kernel(self, symbol: Interned, parse: ParseKernel) -> Self {
        let Some((function, line)) = parse(symbol) else {
            return Self { function: intern(&short_name(symbol)), ..self };
        };
        let location =
            if self.lacks_line { intern(&format!("line {line}")) } else { self.location };
        Self { location, function: intern(&short_name(function)), ..self }
    }

    /// The label that all constructs share once there are too many.
    pub(super) const OTHERS: Self =
        Self { location: "other lines", function: "", kind: "constructs", lacks_line: false };
}

impl fmt::Display for ConstructLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.kind, self.location)?;
        if self.function.is_empty() { Ok(()) } else { write!(f, " in {}", self.function) }
    }
}

/// Describes a code address as `file+offset`, in the form that `addr2line` takes.
fn describe_code(address: usize) -> String {
    // SAFETY: all zeros is a valid `Dl_info`. On success its name is a C string and its base is an
    // ELF header. Both stay valid, because the object's code is on this thread's stack.
    unsafe {
        let mut object: libc::Dl_info = mem::zeroed();
        if libc::dladdr(address as _, &mut object) == 0 || object.dli_fname.is_null() {
            return format!("{address:#x}");
        }
        let is_fixed = (*object.dli_fbase.cast::<libc::Elf64_Ehdr>()).e_type == libc::ET_EXEC;
        let offset = if is_fixed { address } else { address - object.dli_fbase as usize };
        let path = CStr::from_ptr(object.dli_fname).to_string_lossy();
        format!("{}+{offset:#x}", path.rsplit('/').next().unwrap_or_default())
    }
}
