//! Reads the symbols that flang gives to procedures and variables.

use core::fmt;

/// A symbol of flang's, such as `_QMgridPsmooth`. It displays as `grid::smooth`.
///
/// After `_Q`, each scope from the outermost is a capital letter for its kind, and then its name in
/// lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FortranName<'a>(&'a str);

/// flang's symbol for the main program, whatever the program is called.
const MAIN_PROGRAM: &str = "Qmain";

impl<'a> FortranName<'a> {
    /// Returns `None` unless `symbol` names a Fortran procedure, variable or main program.
    pub fn parse(symbol: &'a str) -> Option<Self> {
        let name = Self(symbol.strip_prefix("_Q")?);
        let is_plain = name.0.bytes().all(|it| it.is_ascii_alphanumeric() || b"_$".contains(&it));
        let is_known = |(kind, _): (u8, &str)| b"MSFBPEC".contains(&kind);
        let ends_well = |(kind, name): (u8, &str)| b"PEC".contains(&kind) && !name.is_empty();
        let is_valid =
            is_plain && name.scopes().all(is_known) && name.scopes().last().is_some_and(ends_well);
        (is_valid || name.0 == MAIN_PROGRAM).then_some(name)
    }

    /// The kind and the name of each scope. The text must be ASCII.
    fn scopes(&self) -> impl Iterator<Item = (u8, &'a str)> {
        let mut rest = self.0;
        core::iter::from_fn(move || {
            let (kind, tail) = rest.split_at_checked(1)?;
            let end = tail.find(|it: char| it.is_ascii_uppercase()).unwrap_or(tail.len());
            rest = &tail[end..];
            Some((kind.as_bytes()[0], &tail[..end]))
        })
    }
}

impl fmt::Display for FortranName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == MAIN_PROGRAM {
            return f.write_str("the main program");
        }
        // A block has only a number, and the main program has no name as a scope.
        let named = self.scopes().filter(|&(kind, name)| kind != b'B' && !name.is_empty());
        for (index, (_, name)) in named.enumerate() {
            write!(f, "{}{name}", if index > 0 { "::" } else { "" })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use alloc::string::ToString;

    use super::*;

    #[test]
    fn each_kind_of_scope_is_read() {
        for (symbol, text) in [
            ("_QMgridPsmooth_2d", "grid::smooth_2d"),
            ("_QMgridSpartFouterPinner", "grid::part::outer::inner"),
            ("_QPsolve", "solve"),
            ("_QFPinner", "inner"),
            ("_QFsolveB2Ex", "solve::x"),
            ("_QMgridECpi", "grid::pi"),
            ("_QQmain", "the main program"),
        ] {
            assert_eq!(FortranName::parse(symbol).unwrap().to_string(), text);
        }
    }

    #[test]
    fn other_symbols_are_left_alone() {
        for symbol in ["main", "_Z3fooi", "_Q", "_Queue", "_QMgrid", "_QP", "_QQclX9a", "_QPé"] {
            assert_eq!(FortranName::parse(symbol), None, "{symbol}");
        }
    }
}
