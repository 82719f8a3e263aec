//! Reading the subscripts of an array section from its text, as clang prints it. The text has the
//! steps, which clang leaves out of its calls.

use alloc::vec::Vec;

/// The `[first:count:step]` in one pair of brackets. A number is `None` if the text does not give
/// it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Subscript {
    pub(crate) first: Option<usize>,
    pub(crate) count: Option<usize>,
    pub(crate) step: Option<usize>,
}

/// The subscripts at the end of `text`, outermost first.
pub(crate) fn parse_subscripts(mut text: &str) -> Vec<Subscript> {
    let mut subscripts = Vec::new();
    while let Some(rest) = text.trim_end().strip_suffix(']') {
        let mut depth = 0;
        let opens = |character: char| {
            depth += i32::from(character == ']') - i32::from(character == '[');
            depth < 0
        };
        let Some((before, inside)) = rest.rsplit_once(opens) else { break };
        let parts = split_at_colons(inside);
        let part = |index: usize, default| match parts.get(index).map(|it| it.trim()) {
            None | Some("") => default,
            Some(part) => evaluate(part),
        };
        let first = part(0, Some(0));
        let count = part(1, (parts.len() == 1).then_some(1));
        subscripts.insert(0, Subscript { first, count, step: part(2, Some(1)) });
        text = before;
    }
    subscripts
}

/// Splits at the colons of a section, and not at those of `?:`, `A::b` or an inner subscript.
fn split_at_colons(text: &str) -> Vec<&str> {
    let mut parts = Vec::new();
    let mut start = 0;
    let mut depth = 0;
    let mut conditions = 0;
    let bytes = text.as_bytes();
    let is_scope = |at: usize| {
        let name = text[..at].trim_end_matches(|it: char| it.is_alphanumeric() || it == '_');
        let follows_name = text[name.len()..at].starts_with(|it: char| !it.is_ascii_digit());
        text[at..].strip_prefix("::").is_some_and(|rest| {
            rest.starts_with(|it: char| it.is_alphabetic() || it == '_')
                && (follows_name || name.ends_with('>'))
        })
    };
    for (at, &byte) in bytes.iter().enumerate() {
        match byte {
            b'[' | b'(' => depth += 1,
            b']' | b')' => depth -= 1,
            b'?' if depth == 0 => conditions += 1,
            b':' if depth > 0
                || is_scope(at)
                || at > 0 && bytes[at - 1] == b':' && is_scope(at - 1) => {}
            b':' if conditions > 0 => conditions -= 1,
            b':' => {
                parts.push(&text[start..at]);
                start = at + 1;
            }
            _ => {}
        }
    }
    parts.push(&text[start..]);
    parts
}

/// Evaluates arithmetic on whole numbers. Clang prints a bound such as `N / 2` with its macros
/// expanded.
fn evaluate(text: &str) -> Option<usize> {
    let text = text.trim();
    for operators in [['+', '-'], ['*', '/']] {
        let mut depth = 0;
        let is_outer = |&(_, character): &(usize, char)| {
            depth += i32::from(character == ')') - i32::from(character == '(');
            depth == 0 && operators.contains(&character)
        };
        if let Some((at, operator)) = text.char_indices().rev().find(is_outer) {
            let left = evaluate(&text[..at])?;
            let right = evaluate(&text[at + 1..])?;
            return match operator {
                '+' => left.checked_add(right),
                '-' => left.checked_sub(right),
                '*' => left.checked_mul(right),
                _ => left.checked_div(right),
            };
        }
    }
    match text.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')) {
        Some(inside) => evaluate(inside),
        None => text.trim_end_matches(['U', 'L']).parse().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Vec<[Option<usize>; 3]> {
        parse_subscripts(text).iter().map(|it| [it.first, it.count, it.step]).collect()
    }

    #[test]
    fn numbers_are_read_and_names_are_not() {
        assert_eq!(read("a[1:3:4][:]"), [[Some(1), Some(3), Some(4)], [Some(0), None, Some(1)]]);
        assert_eq!(read("s[i].a[k[0:1]:(100 - 2) / 2:2UL]"), [[None, Some(49), Some(2)]]);
        assert_eq!(read("a[7][0::s]"), [[Some(7), Some(1), Some(1)], [Some(0), None, None]]);
        assert!(read("s.a").is_empty());
    }

    #[test]
    fn other_colons_make_no_step() {
        for text in ["a[c ? 1 : 2:n]", "a[0:Grid::size]", "a[0:Grid<3>::size]", "a[0:(c ? 1 : 2)]"]
        {
            assert_eq!(read(text)[0][2], Some(1), "{text}");
        }
    }
}
