//! Turns a function's symbol into a name that a report can show.
//!
//! C++ names are read by the demangler in the system's C++ library, which every machine that runs
//! C++ programs has. Without one, or without `std`, a symbol is shown as it is.

use alloc::string::{String, ToString};

use crate::FortranName;

/// A short name loses its innermost template arguments until it has at most this many bytes.
const SHORT_NAME_BYTES: usize = 60;
/// A short name never keeps template arguments that are nested more deeply than this.
const DEEPEST_ARGUMENTS: usize = 3;

/// The function's whole name, with its parameters. A symbol that is not mangled is its own name.
///
/// This may wait for the dynamic loader, so the caller should hold no lock.
pub fn full_name(symbol: &str) -> String {
    let fortran = FortranName::parse(symbol).map(|name| name.to_string());
    fortran.or_else(|| cxx_name(symbol)).unwrap_or_else(|| symbol.into())
}

/// The function's name with no result type and no parameters, and with long template arguments cut
/// to `<...>`. Two functions may therefore have the same short name.
///
/// This may wait for the dynamic loader, so the caller should hold no lock.
pub fn short_name(symbol: &str) -> String {
    // Clang's source locations have names that are demangled already.
    let name = cxx_name(symbol).or_else(|| symbol.contains('<').then(|| symbol.into()));
    name.map_or_else(|| full_name(symbol), |name| shortened(&name))
}

#[cfg(feature = "std")]
fn cxx_name(symbol: &str) -> Option<String> {
    use alloc::ffi::CString;
    use core::ffi::{CStr, c_char, c_int, c_void};
    use core::{mem, ptr};

    use offramp_core::platform;

    type Demangle = unsafe extern "C" fn(*const c_char, usize, usize, *mut c_int) -> *mut c_char;
    unsafe extern "C" {
        fn free(memory: *mut c_void);
    }

    let symbol = CString::new(symbol).ok().filter(|_| symbol.starts_with("_Z"))?;
    let platform = platform::current();
    let loaded = ["libstdc++.", "libc++abi."].map(|name| platform.loaded_library(name));
    // SAFETY: the system's C++ library may be loaded into any process.
    let open = || unsafe { platform.open_library(c"libstdc++.so.6") }.ok();
    let address = loaded.into_iter().flatten().next().or_else(open)?.symbol(c"__cxa_demangle")?;
    // SAFETY: the C++ ABI gives the function this type. It returns null or a C string from `malloc`.
    unsafe {
        let demangle = mem::transmute::<*mut c_void, Demangle>(address.as_ptr());
        let text = ptr::NonNull::new(demangle(symbol.as_ptr(), 0, 0, &mut 0))?.as_ptr();
        let name = CStr::from_ptr(text).to_string_lossy().into_owned();
        free(text.cast());
        Some(name)
    }
}

#[cfg(not(feature = "std"))]
fn cxx_name(_symbol: &str) -> Option<String> {
    None
}

/// Shortens a demangled C++ name.
fn shortened(full: &str) -> String {
    let name = full.replace("(anonymous namespace)::", "").replace("[abi:cxx11]", "");
    let fits = |short: &String| short.len() <= SHORT_NAME_BYTES;
    let mut tries = (1..=DEEPEST_ARGUMENTS).rev().map(|depth| qualified_name(&name, depth));
    let short = tries.find(fits).unwrap_or_else(|| qualified_name(&name, 0));
    // A function that returns a pointer to a function has its name inside the result type.
    if short.is_empty() { name } else { short }
}

/// The name alone, with template arguments down to the depth `kept`.
fn qualified_name(full: &str, kept: usize) -> String {
    let mut name = String::new();
    let mut depth = 0;
    let mut rest = full;
    while let Some(first) = rest.chars().next() {
        let starts_word = name.is_empty() || name.ends_with("::");
        let length = match first {
            '(' => group_length(rest),
            'o' if starts_word => operator_length(rest).unwrap_or(1),
            _ => first.len_utf8(),
        };
        let token;
        (token, rest) = rest.split_at(length);
        match first {
            '(' if depth == 0 => {
                for qualifier in [" const", " volatile", " &&", " &"] {
                    rest = rest.strip_prefix(qualifier).unwrap_or(rest);
                }
            }
            // What came before was the result type.
            ' ' if depth == 0 && !rest.starts_with("type#") => name.clear(),
            '<' => {
                depth += 1;
                if depth <= kept + 1 {
                    name.push_str(if depth <= kept { "<" } else { "<..." });
                }
            }
            '>' if depth > 0 => {
                if depth <= kept + 1 {
                    name.truncate(name.trim_end().len());
                    name.push('>');
                }
                depth -= 1;
            }
            _ if depth <= kept => name.push_str(token),
            _ => {}
        }
    }
    name
}

/// The length of the text in parentheses with which `text` begins.
fn group_length(text: &str) -> usize {
    let mut depth = 0;
    let is_last = |byte: u8| {
        depth += i32::from(byte == b'(') - i32::from(byte == b')');
        depth == 0
    };
    text.bytes().position(is_last).map_or(text.len(), |last| last + 1)
}

/// The length of the operator's name with which `text` begins, if it does.
fn operator_length(text: &str) -> Option<usize> {
    let sign = text.strip_prefix("operator")?;
    let after = match sign.strip_prefix("()") {
        Some(after) => after,
        // A conversion, `new` or `delete`.
        None if sign.starts_with(' ') => sign.trim_start_matches(|it| it != '('),
        None => {
            let signs = ["<=>", "<<=", "<<", "<=", "<"].iter();
            let less = signs.filter_map(|less| sign.strip_prefix(less)).next();
            less.unwrap_or_else(|| sign.trim_start_matches(|it| "+-*/%^&|~!=>[],".contains(it)))
        }
    };
    // A space keeps `operator<` apart from its template arguments.
    Some(text.len() - after.strip_prefix(' ').unwrap_or(after).len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_name_has_no_result_or_parameters() {
        for (full, short) in [
            ("solve(int, double*)", "solve"),
            ("std::pair<int, int> ns::dot<float>(float const*)", "ns::dot<float>"),
            ("(anonymous namespace)::Grid::step[abi:cxx11]() const &", "Grid::step"),
            ("main::{lambda(int)#1}::operator()(int) const", "main::{lambda#1}::operator()"),
            ("run(int)::$_0::operator()() const", "run::$_0::operator()"),
            ("bool operator< <int>(A<int>, A<int>)", "operator< <int>"),
            ("A<int>::operator->() const", "A<int>::operator->"),
            ("A::operator unsigned int() const", "A::operator unsigned int"),
            ("decltype ({parm#1}>(0)) f<((1)>(2))>(int)", "f<((1)>(2))>"),
            ("void (*pick<int>(int))(int)", "void (*pick<int>(int))(int)"),
        ] {
            assert_eq!(shortened(full), short);
        }
    }

    #[test]
    fn a_long_name_loses_its_innermost_template_arguments() {
        let list = "std::vector<std::complex<double>, std::allocator<std::complex<double> > >";
        let full = alloc::format!("void Solver<{list} >::apply<3>({list}&)");
        assert_eq!(shortened(&full), "Solver<std::vector<...>>::apply<3>");
        let wide = "void apply<first_long_policy, second_long_policy, third_long_policy_name>()";
        assert_eq!(shortened(wide), "apply<...>");
        assert_eq!(
            short_name(&alloc::format!("Pool<{list}>::take")),
            "Pool<std::vector<...>>::take"
        );
    }

    #[cfg(feature = "std")]
    #[test]
    fn only_a_mangled_symbol_changes() {
        let names = |symbol| [full_name(symbol), short_name(symbol)];
        assert_eq!(
            names("_ZN2ns3dotIfEEvPKT_"),
            ["void ns::dot<float>(float const*)", "ns::dot<float>"]
        );
        assert_eq!(names("_QMgridPstep"), ["grid::step"; 2]);
        for symbol in ["main", "i", "_Z9short", "_Z\0", ""] {
            assert_eq!(names(symbol), [symbol; 2]);
        }
    }
}
