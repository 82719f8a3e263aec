//! Settings under random text.

use offramp_core::{ErrorKind, Settings};
use offramp_testing_support::fuzz::fuzz;

#[rustfmt::skip]
const FRAGMENTS: &[&str] = &[
    "", " ", "\t", "\0", "0", "1", "-", "+", "-1", "0x", "ff", "64", "4294967295", "4294967296",
    "18446744073709551615", "18446744073709551616", "k", "MiB", "G", "t", "b", ".", "e9", "on", "Off",
    "TRUE", "no", "cuda", "Host", "amdgpu", ",", "é", "İ", "１", "\u{3000}", "unset", "all", "none",
];

/// Any text either sets a value that reads back as shown, or changes nothing and names the variable.
#[test]
fn fuzz_settings() {
    let variables = Settings::default().describe();
    fuzz(10_000, |random| {
        let index = random.below(variables.len());
        let variable = variables[index].variable;
        let text: String = (0..=random.below(4)).map(|_| *random.pick(FRAGMENTS)).collect();
        let mut settings = Settings::default();
        let mut again = Settings::default();
        match settings.set(variable, &text) {
            Ok(known) => {
                let shown = &settings.describe()[index].value;
                assert!(known && (settings == again || again.set(variable, shown).unwrap()));
            }
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::InvalidSetting);
                assert!(error.to_string().contains(variable), "{error}");
            }
        }
        assert_eq!(settings, again, "{variable}={text:?}");
    });
}

#[test]
fn every_setting_is_documented() {
    let page = include_str!("../../../docs/settings.md");
    for setting in Settings::default().describe() {
        assert!(page.contains(&format!("| `{}` |", setting.variable)), "{}", setting.variable);
    }
}
