//! Copies of the program's names and lines, which would vanish with a library that is closed.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fmt, mem, ptr};

use offramp_omp::observe::{Activity, Site};
use offramp_omp::{Name, Source};

use crate::caller;

/// Text that is kept for good, once however often it is seen. Empty means unknown.
pub(super) type Interned = &'static str;

/// Reads the function and the line out of a kernel's symbol.
pub(super) type ParseKernel = fn(&str) -> Option<(&str, u32)>;

/// A program that keeps compiling new libraries has no end of texts.
const MOST_TEXT_BYTES: usize = 4 << 20;

/// A construct of the program's source.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct ConstructLabel {
    location: Interned,
    function: Interned,
    kind: Interned,
    has_line: bool,
}

/// What leads to a pair of labels.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Source(Source),
    Name(Name),
    Caller(usize),
    Kernel(Interned),
}

struct Labels {
    texts: BTreeSet<Interned>,
    text_bytes: usize,
    known: BTreeMap<Key, [Interned; 2]>,
}

fn labels() -> MutexGuard<'static, Labels> {
    static LABELS: Mutex<Labels> =
        Mutex::new(Labels { texts: BTreeSet::new(), text_bytes: 0, known: BTreeMap::new() });
    LABELS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn intern(text: &str) -> Interned {
    let mut labels = labels();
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

/// `read` runs with no lock held, since it may wait for the dynamic loader.
fn cached(key: Key, read: impl FnOnce() -> [String; 2]) -> [Interned; 2] {
    let known = labels().known.get(&key).copied();
    known.unwrap_or_else(|| {
        let pair = read().map(|text| intern(&text));
        labels().known.insert(key, pair);
        pair
    })
}

/// Another library may come to have the addresses of one that is closed.
pub(crate) fn forget_addresses() {
    labels().known.clear();
}

pub(super) fn variable(name: Name) -> Interned {
    cached(Key::Name(name), || [name.expression().unwrap_or_default().into(), String::new()])[0]
}

impl ConstructLabel {
    /// The site's line, or without one its call's address. The program has to be on the stack.
    pub(super) fn of(site: &Site) -> Self {
        let kind = match site.activity {
            Activity::Target => "target",
            Activity::Enter => "enter data",
            Activity::Exit => "exit data",
            Activity::Update => "update",
            _ => "memcpy",
        };
        let source = site.source;
        let [location, function] =
            cached(Key::Source(source), || match (source.file(), source.line()) {
                (Some(_), Some(_)) => {
                    [source.to_string(), source.function().unwrap_or_default().into()]
                }
                _ => Default::default(),
            });
        if !location.is_empty() {
            return Self { location, function, kind, has_line: true };
        }
        // The byte before a return address is in the call, and so on its line.
        let call = caller::return_address().saturating_sub(1);
        let [location, function] =
            cached(Key::Caller(call), || [describe_code(call), String::new()]);
        Self { location, function, kind, has_line: false }
    }

    /// A kernel's symbol has its line even without `-g`, and tells a template's instances apart.
    pub(super) fn with_kernel(self, symbol: &str, parse: ParseKernel) -> Self {
        let [line, function] = cached(Key::Kernel(intern(symbol)), || match parse(symbol) {
            Some((function, line)) => [format!("line {line}"), demangled(function)],
            None => [String::new(), symbol.into()],
        });
        let location = if self.has_line || line.is_empty() { self.location } else { line };
        Self { location, function, ..self }
    }

    /// Whether `-g` would have said more.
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

/// A C++ program has a demangler in its own standard library.
fn demangled(function: &str) -> String {
    type Demangle = unsafe extern "C" fn(*const c_char, usize, usize, *mut c_int) -> *mut c_char;
    // SAFETY: the C++ ABI's function, which returns null or a string from `malloc`.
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

/// `file+offset`, as `addr2line` takes them.
fn describe_code(address: usize) -> String {
    // SAFETY: on success the name is a C string and the base an ELF header, and both last while the
    // object's code is on this stack.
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
