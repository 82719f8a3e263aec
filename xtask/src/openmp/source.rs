//! A program's source file, and the directives in its leading comment.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use offramp_runner::Backend;

use crate::shell;
use crate::toolchain::{Clang, Flang};

const EXTENSIONS: [&str; 3] = ["c", "cpp", "f90"];
const BACKENDS: [Backend; 3] = [Backend::Host, Backend::Cuda, Backend::Amdgpu];

#[derive(Clone, Debug, Default)]
pub(crate) struct Source {
    pub(crate) name: String,
    pub(crate) path: PathBuf,
    /// The releases of clang that build it correctly. Empty means all.
    compilers: Vec<u32>,
    /// The release that builds this library, whichever builds the program that uses it.
    pub(crate) built_by: Option<u32>,
    /// The devices that it is for. Empty means all.
    devices: Vec<Backend>,
    pub(crate) flags: Vec<String>,
    pub(crate) env: BTreeMap<String, String>,
    /// The shared libraries and the child programs that it needs beside it.
    pub(crate) libraries: Vec<Source>,
    /// It is in another source's `libraries`, but is a program that this other one runs.
    pub(crate) is_child: bool,
    /// For NVIDIA, flang optimises its kernels together with the device runtime.
    pub(crate) device_lto: bool,
    pub(crate) needs_real_device: bool,
    pub(crate) needs_whole_device: bool,
    /// The folder, from the root, of a crate whose GPU image it embeds.
    pub(crate) rust_kernel: Option<PathBuf>,
}

impl Source {
    /// The programs directly in `folder`.
    pub(crate) fn all_in(folder: &Path) -> Result<Vec<Self>> {
        let is_source = |path: &&PathBuf| EXTENSIONS.iter().any(|it| has_extension(path, it));
        shell::entries(folder)?.iter().filter(is_source).map(|path| Self::read(path)).collect()
    }

    /// The program `name` in `folder`, in any language.
    pub(crate) fn named(folder: &Path, name: &str) -> Result<Self> {
        let paths = EXTENSIONS.map(|extension| folder.join(name).with_added_extension(extension));
        let found = paths.iter().find(|path| path.exists());
        Self::read(found.with_context(|| format!("{} has no program {name}", folder.display()))?)
    }

    fn read(path: &Path) -> Result<Self> {
        Self::parse(path, &shell::read_text(path)?).with_context(|| path.display().to_string())
    }

    fn parse(path: &Path, text: &str) -> Result<Self> {
        let name = shell::file_name(&path.with_extension(""));
        let mut source = Self { name, path: path.into(), ..Self::default() };
        let marker = if source.is_fortran() { "!" } else { "//" };
        let comment = text.lines().map_while(|line| line.strip_prefix(marker));
        for (key, words) in comment.filter_map(|line| line.strip_prefix(' ')?.split_once(':')) {
            words.split_whitespace().try_for_each(|word| source.apply(key, word))?;
        }
        Ok(source)
    }

    fn apply(&mut self, key: &str, word: &str) -> Result<()> {
        let release =
            |it: &str| it.parse::<u32>().with_context(|| format!("`{word}` is no release"));
        match key {
            "compilers" => match word.strip_suffix('+') {
                Some(first) => self.compilers.extend(release(first)?..=Clang::NEWEST),
                None => self.compilers.push(release(word)?),
            },
            "built-by" => self.built_by = Some(release(word)?),
            "devices" => match BACKENDS.into_iter().find(|backend| backend.name() == word) {
                Some(backend) => self.devices.push(backend),
                None => bail!("`{word}` is not host, cuda or amdgpu"),
            },
            "flags" => self.flags.push(word.into()),
            "env" => {
                let pair = word.split_once('=').with_context(|| format!("`{word}` has no `=`"))?;
                self.env.insert(pair.0.into(), pair.1.into());
            }
            "library" | "child" => {
                let source = Self::named(&self.path.with_file_name("libraries"), word)?;
                self.libraries.push(Self { is_child: key == "child", ..source });
            }
            "rust-kernel" => self.rust_kernel = Some(word.into()),
            "device-lto" => {
                ensure!(word == "yes", "`device-lto:` takes only `yes`, not `{word}`");
                self.device_lto = true;
            }
            "simulator" => {
                ensure!(word == "no", "`simulator:` takes only `no`, not `{word}`");
                self.needs_real_device = true;
            }
            "neighbours" => {
                ensure!(word == "no", "`neighbours:` takes only `no`, not `{word}`");
                self.needs_whole_device = true;
            }
            // Prose with a colon in it.
            _ => {}
        }
        Ok(())
    }

    pub(crate) fn is_cpp(&self) -> bool {
        has_extension(&self.path, "cpp")
    }

    pub(crate) fn is_fortran(&self) -> bool {
        has_extension(&self.path, "f90")
    }

    /// Whether it is meant for this release of clang or flang, and this kind of device.
    pub(crate) fn suits(&self, release: u32, backend: Backend) -> bool {
        // flang cannot link for the host device.
        (!self.is_fortran() || release >= Flang::MAIN && backend != Backend::Host)
            && (self.compilers.is_empty() || self.compilers.contains(&release))
            && (self.devices.is_empty() || self.devices.contains(&backend))
    }
}

pub(super) fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|it| it == extension)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Source> {
        Source::parse(Path::new("folder/name.cpp"), text)
    }

    #[test]
    fn directives_count_only_in_the_leading_comment() {
        let source = parse(
            "// Note: prose.\n// compilers: 19 21+\n// devices: cuda\n// env: A=1 B=x=y\n\
             // simulator: no\n// flags: -g\n#include <omp.h>\n// flags: -lm\n",
        )
        .unwrap();
        assert!(source.suits(22, Backend::Cuda) && source.needs_real_device && source.is_cpp());
        assert!(!source.suits(20, Backend::Cuda) && !source.suits(19, Backend::Host));
        assert_eq!((&*source.name, &*source.env["B"]), ("name", "x=y"));
        assert_eq!(source.flags, ["-g"]);
    }

    #[test]
    fn fortran_has_its_own_comments_and_needs_flang_and_a_gpu() {
        let source = Source::parse(Path::new("name.f90"), "! flags: -g\nend\n").unwrap();
        assert!(source.flags == ["-g"] && source.suits(22, Backend::Amdgpu));
        assert!(!source.suits(19, Backend::Cuda) && !source.suits(22, Backend::Host));
    }

    #[test]
    fn a_mistyped_value_is_an_error_and_not_a_silent_skip() {
        for line in ["compilers: l9", "devices: gpu", "env: A", "simulator: on", "library: none"] {
            assert!(parse(&format!("// {line}\n")).is_err(), "{line}");
        }
    }
}
