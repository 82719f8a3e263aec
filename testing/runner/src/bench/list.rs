//! The commands that a user wants compared, and what their output must say.

use std::path::{self, Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use regex_lite::{Regex, RegexBuilder};
use serde::Deserialize;
use toml::Spanned;

/// The file that `--commands` names.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct List {
    program: Vec<Spanned<Entry>>,
}

/// One command.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Entry {
    pub(super) name: String,
    group: Option<String>,
    #[serde(default)]
    pub(super) folder: PathBuf,
    pub(super) command: Vec<String>,
    figure: Option<Pattern>,
    pub(super) higher_is_better: Option<bool>,
    expect: Option<Pattern>,
    reject: Option<Pattern>,
    /// Where the first word of the command was found.
    #[serde(skip)]
    pub(super) executable: PathBuf,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Pattern(Regex);

impl TryFrom<String> for Pattern {
    type Error = regex_lite::Error;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        RegexBuilder::new(&text).multi_line(true).crlf(true).build().map(Self)
    }
}

/// The entries of `file` whose name or group is in `wanted`, or all if that is empty.
pub(super) fn read(file: &Path, wanted: &[String]) -> Result<Vec<Entry>> {
    let text = fs::read_to_string(file).context("cannot read it as UTF-8 text")?;
    let list: List = toml::from_str(&text)?;
    let base = file.parent().unwrap_or(file);
    let mut names = Vec::new();
    let mut entries = Vec::new();
    for entry in list.program {
        let line = text[..entry.span().start].matches('\n').count() + 1;
        let mut entry = entry.into_inner();
        let place = format!("line {line}, `{}`", entry.name);
        ensure!(!entry.name.is_empty(), "line {line}: `name` is empty");
        ensure!(!names.contains(&entry.name), "{place}: an earlier program has the same `name`");
        names.push(entry.name.clone());
        if wanted.is_empty() || wanted.iter().any(|name| entry.is_called(name)) {
            entry.prepare(base).context(place)?;
            entries.push(entry);
        }
    }
    ensure!(!names.is_empty(), "it has no [[program]]");
    for name in wanted {
        let known = entries.iter().any(|entry| entry.is_called(name));
        ensure!(known, "no program or group is called `{name}`; it has {}", names.join(", "));
    }
    Ok(entries)
}

impl Entry {
    /// The entry for a command that was given after `--`.
    pub(super) fn of_command(command: &[String]) -> Result<Self> {
        let name = command[0].rsplit('/').next().unwrap_or_default().into();
        let mut entry = Self { name, command: command.into(), ..Self::default() };
        entry.prepare(Path::new(""))?;
        Ok(entry)
    }

    pub(super) fn group(&self) -> &str {
        self.group.as_deref().unwrap_or("ungrouped")
    }

    fn is_called(&self, name: &str) -> bool {
        self.name == name || self.group() == name
    }

    /// Checks the entry, and finds its folder, which is relative to `base`, and its executable.
    fn prepare(&mut self, base: &Path) -> Result<()> {
        match (&self.figure, self.higher_is_better) {
            (Some(_), None) => bail!("`figure` needs `higher_is_better = true` or `false`"),
            (None, Some(_)) => bail!("`higher_is_better` needs a `figure`"),
            (Some(Pattern(figure)), _) if figure.captures_len() != 2 => {
                bail!("`figure` needs one group `(...)`, around the number; write others `(?:...)`")
            }
            _ => {}
        }
        self.folder = path::absolute(Path::new(".").join(base).join(&self.folder))?;
        ensure!(self.folder.is_dir(), "the `folder` {} does not exist", self.folder.display());
        let program = self.command.first().context("`command` is empty")?;
        if program.contains('/') {
            self.executable = path::absolute(self.folder.join(program))?;
            ensure!(self.executable.is_file(), "there is no file {}", self.executable.display());
        } else {
            let search_path = env::var_os("PATH").unwrap_or_default();
            let found = env::split_paths(&search_path)
                .map(|folder| self.folder.join(folder).join(program))
                .find(|file| file.is_file());
            self.executable = found.with_context(|| {
                format!("`{program}` is not on PATH; for a file in the folder, write ./{program}")
            })?;
        }
        Ok(())
    }

    /// Checks what a run printed, and returns the program's own figure if the entry asks for one.
    pub(super) fn judge(&self, output: &str) -> Result<Option<f64>> {
        if let Some(Pattern(expect)) = &self.expect {
            ensure!(expect.is_match(output), "its output does not match `expect`, '{expect}'");
        }
        if let Some(Pattern(reject)) = &self.reject {
            ensure!(!reject.is_match(output), "its output matches `reject`, '{reject}'");
        }
        let Some(Pattern(figure)) = &self.figure else { return Ok(None) };
        let found = figure.captures(output).and_then(|groups| groups.get(1));
        let text = found.with_context(|| format!("its output has no `figure`, '{figure}'"))?;
        let text = text.as_str().trim();
        let value = positive_number(text).with_context(|| {
            format!("its figure `{text}` is not a positive number such as 1,234.5 or 1.2e-3")
        })?;
        Ok(Some(value))
    }
}

/// Commas may only separate thousands. Dropping a decimal comma would give a wrong value.
fn positive_number(text: &str) -> Option<f64> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let in_thousands = whole.split(',').skip(1).all(|digits| digits.len() == 3);
    if !in_thousands || whole.starts_with("0,") || fraction.contains(',') {
        return None;
    }
    text.replace(',', "").parse().ok().filter(|value: &f64| value.is_finite() && *value > 0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENTRY: &str = "[[program]]\nname = 'a'\ncommand = ['sh', '007', '1 1']\n";

    fn read_text(text: &str, wanted: &[String]) -> Result<Vec<Entry>> {
        let file = tempfile::NamedTempFile::new()?;
        fs::write(&file, text)?;
        read(file.path(), wanted)
    }

    #[test]
    fn a_list_saved_on_windows_reads_the_same() {
        let entries = read_text(&format!("\u{feff}{}", ENTRY.replace('\n', " \r\n")), &[]).unwrap();
        assert_eq!(entries[0].command, ["sh", "007", "1 1"]);
    }

    #[test]
    fn a_mistake_in_a_list_names_its_line_and_its_cause() {
        for (addition, line, cause) in [
            ("figur = 'x'", 4, "unknown field `figur`"),
            ("expect = '('", 4, "group"),
            ("figure = '(x)'", 1, "needs `higher_is_better"),
            ("figure = 'x'\nhigher_is_better = true", 1, "needs one group"),
            ("folder = 'absent'", 1, "absent does not exist"),
            (ENTRY, 4, "the same `name`"),
            ("[[program]]\nname = 'b'", 4, "missing field `command`"),
            ("[[program]]\nname = 'b'\ncommand = []", 4, "`command` is empty"),
            ("[[program]]\nname = 'b'\ncommand = ['sh', 1.10]", 6, "expected a string"),
            ("[[program]]\nname = 'b'\ncommand = ['a.out']", 4, "write ./a.out"),
        ] {
            let error = read_text(&format!("{ENTRY}{addition}"), &[]).err().unwrap();
            let error = format!("{error:#}");
            assert!(error.contains(&format!("line {line},")) && error.contains(cause), "{error}");
        }
        assert!(read_text(ENTRY, &["b".into()]).is_err());
    }

    #[test]
    fn commas_separate_only_thousands() {
        assert_eq!(positive_number("41,234,567.5"), Some(41_234_567.5));
        assert_eq!(positive_number("1.5e-03"), Some(0.0015));
        for text in ["1,5", "0,125", "1.234,5", "0.000", "-1", "nan", "inf", ""] {
            assert_eq!(positive_number(text), None, "{text}");
        }
    }
}
