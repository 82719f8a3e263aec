//! From opcodes to mnemonics.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use crate::config::CONFIG;

static TABLE: LazyLock<BTreeMap<(&str, u32), &str>> = LazyLock::new(|| {
    include_str!("mnemonics.txt").lines().filter_map(parse_line).flatten().collect()
});

fn parse_line(line: &str) -> Option<impl Iterator<Item = ((&str, u32), &str)>> {
    let mut words = line.split(' ');
    let encoding = match words.next()? {
        word if word.contains(':') => {
            word.strip_suffix(CONFIG.processor.name())?.strip_suffix(':')?
        }
        word => word,
    };
    let first: u32 = words.next()?.parse().ok()?;
    Some((first..).map(move |opcode| (encoding, opcode)).zip(words))
}

/// The mnemonic, or else a description of an opcode that has none.
pub(super) fn find(encoding: &'static str, opcode: u32) -> Result<&'static str, String> {
    TABLE.get(&(encoding, opcode)).copied().ok_or_else(|| format!("{encoding} opcode {opcode}"))
}
