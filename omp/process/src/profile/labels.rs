//! The names of constructs and variables, as the profile shows them.
//!
//! The program's own strings vanish when their library is closed, so the profiler keeps copies.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::{fmt, mem, ptr};

use offramp_core::sync::Mutex;
use offramp_omp::observe::{Activity, Site};
use offramp_omp::{Name, Source};

use crate::caller;

/// Text that is stored once and never freed. The empty text means "unknown".
pub(super) type Interned = &'static str;

/// Reads the function and the line out of a kernel's symbol.
pub(super) type ParseKernel = fn(&str) -> Option<(&str, u32)>;

/// The limit on stored text. A program that keeps compiling new libraries has no end of names.
const MOST_TEXT_BYTES: usize = 4 << 20;

/// Identifies a construct in the program's source. The report has a row for each label.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct ConstructLabel {
    /// The file and line, or without `-g` the kernel's line or the call's address.
    location: Interned,
    function: Interned,
    kind: Interned,
    /// `location` came from debug information.
    has_line: bool,
}

/// Something whose names are slow to read, and so are cached.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Source(Source),
    Name(Name),
    Caller(usize),
    Kernel(Interned),
}

/// The stored texts, and the cache of names.
struct Labels {
    texts: BTreeSet<Interned>,
    text_bytes: usize,
    /// The location and the function for each key. A variable's name is in the first of the two.
    known: BTreeMap<Key, [Interned; 2]>,
}

static LABELS: Mutex<Labels> =
    Mutex::new(Labels { texts: BTreeSet::new(), text_bytes: 0, known: BTreeMap::new() });

fn intern(text: &str) -> Interned {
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

/// The names for `key`, which `read` finds the first time. No lock is held during `read`, because
/// it may wait for the dynamic loader.
fn cached(key: Key, read: impl FnOnce() -> [String; 2]) -> [Interned; 2] {
    let known = LABELS.lock().known.get(&key).copied();
    known.unwrap_or_else(|| {
        let pair = read().map(|text| intern(&text));
        LABELS.lock().known.insert(key, pair);
        pair
    })
}

/// Empties the cache when a library is closed, because the next library may get its addresses.
pub(crate) fn forget_addresses() {
    LABELS.lock().known.clear();
}

/// The list item as the program wrote it. That is empty without `-g`.
pub(super) fn variable(name: Name) -> Interned {
    cached(Key::Name(name), || [name.expression().unwrap_or_default().into(), String::new()])[0]
}

impl ConstructLabel {
    /// Labels a site by its source line, or without one by the address of its call. The program's
    /// call must therefore still be on this thread's stack.
    pub(super) fn of(site: &Site) -> Self {
        let kind = match site.activity {
            Activity::Target => "target",
            Activity::Enter => "enter data",
            Activity::Exit => "exit data",
            Activity::Update => "update",
            _ => "memcpy",
        };
        let source = site.source;
        let read = || match source.file().and(source.line()) {
            Some(_) => [source.to_string(), source.function().unwrap_or_default().into()],
            None => Default::default(),
        };
        let [location, function] = cached(Key::Source(source), read);
        if !location.is_empty() {
            return Self { location, function, kind, has_line: true };
        }
        // A return address may belong to the next line. The byte before it is in the call.
        let call = caller::return_address().saturating_sub(1);
        let [location, _] = cached(Key::Caller(call), || [describe_code(call), String::new()]);
        Self { location, function, kind, has_line: false }
    }

    /// Improves the label with the kernel's symbol. The symbol has the line even without `-g`, and
    /// it tells the instances of a template apart.
    pub(super) fn with_kernel(self, symbol: &str, parse: ParseKernel) -> Self {
        let [line, function] = cached(Key::Kernel(intern(symbol)), || match parse(symbol) {
            Some((function, line)) => [format!("line {line}"), demangled(function)],
            None => [String::new(), symbol.into()],
        });
        let location = if self.has_line || line.is_empty() { self.location } else { line };
        Self { location, function, ..self }
    }

    /// Whether building with `-g` would give a better label.
    pub(super) fn lacks_line(&self) -> bool {
        !self.has_line && self.kind != "memcpy"
    }
}

impl fmt::Display for ConstructLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.kind, self.location)?;
        if self.function.is_empty() { Ok(()) } else { write!(f, " in {}", self.function) }
    }
}

/// Demangles a C++ name, with the demangler in the program's own C++ library if it has one.
fn demangled(function: &str) -> String {
    type Demangle = unsafe extern "C" fn(*const c_char, usize, usize, *mut c_int) -> *mut c_char;
    // SAFETY: the C++ ABI gives the function this type. It returns null or a C string from
    // `malloc`.
    let demangle = |mangled: CString| unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, c"__cxa_demangle".as_ptr());
        let demangle = mem::transmute::<*mut c_void, Option<Demangle>>(address)?;
        let text = ptr::NonNull::new(demangle(mangled.as_ptr(), 0, 0, &mut 0))?.as_ptr();
        let copy = CStr::from_ptr(text).to_string_lossy().into_owned();
        libc::free(text.cast());
        Some(copy)
    };
    let mangled = CString::new(function).ok().filter(|_| function.starts_with("_Z"));
    mangled.and_then(demangle).unwrap_or_else(|| function.into())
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
