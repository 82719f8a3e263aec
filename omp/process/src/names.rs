//! The program's names for its variables and its code, for the profile and the checker.
//!
//! The program's own strings vanish when their library is closed, so these are copies.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::fmt::Display;
use std::mem;

use offramp_core::sync::Mutex;
use offramp_omp::Name;
use rustc_hash::{FxBuildHasher, FxHashMap};

/// Text that is stored once and never freed. The empty text means "unknown".
pub(crate) type Interned = &'static str;

/// Reads the function and the line out of a kernel's symbol.
pub(crate) type ParseKernel = fn(&str) -> Option<(&str, u32)>;

/// The limit on stored text. A program that keeps compiling new libraries has no end of names.
const MOST_TEXT_BYTES: usize = 4 << 20;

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

pub(crate) fn intern(text: &str) -> Interned {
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
pub(crate) fn forget_addresses() {
    LABELS.lock().variables.clear();
}

/// The list item as the program wrote it. That is empty without `-g`.
pub(crate) fn variable(name: Name) -> Interned {
    let known = LABELS.lock().variables.get(&name).copied();
    known.unwrap_or_else(|| {
        let text = intern(name.expression().unwrap_or_default());
        LABELS.lock().variables.insert(name, text);
        text
    })
}

/// Describes a code address as `file+offset`, in the form that `addr2line` takes.
pub(crate) fn describe_code(address: usize) -> String {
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

/// Text from the program with its control characters escaped, so that a terminal does not act on
/// them.
pub(crate) fn printable(text: &dyn Display) -> String {
    let escape = |letter: char| match letter.is_control() {
        true => letter.escape_default().collect(),
        false => String::from(letter),
    };
    text.to_string().chars().map(escape).collect()
}
