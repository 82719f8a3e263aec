//! `offramp inspect`: the offload code in a program and its libraries, and which of this machine's
//! devices can run it.

use std::io::{self, Write};
use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use offramp_core::Settings;
use offramp_core::hal::{Backend, check};
use offramp_core::image::{Image, SymbolKind, Target};
use offramp_omp::demangle;
use offramp_omp_abi::KernelSymbol;
use serde::Serialize;

use crate::report::{Report, size};
use crate::{gcc, program, sonames};

#[derive(Serialize)]
pub(crate) struct Inspection {
    runtimes: Vec<Runtime>,
    /// Those of the program and its libraries that hold offload code.
    files: Vec<File>,
}

/// A libomptarget that the program needs. Its SONAME tells which release of LLVM the program was
/// linked with.
#[derive(Serialize)]
struct Runtime {
    soname: String,
    provided: bool,
}

#[derive(Serialize)]
struct File {
    path: String,
    compiler: Option<String>,
    images: Vec<DeviceImage>,
}

#[derive(Default, Serialize)]
struct DeviceImage {
    arch: Option<String>,
    bytes: Option<usize>,
    kernels: Vec<Kernel>,
    /// The devices that run it, each as a back end and an index within it.
    runs_on: Vec<String>,
    /// Why no device runs it, if none does.
    problem: Option<String>,
}

#[derive(Serialize)]
struct Kernel {
    symbol: String,
    /// The function that holds the region, as the linker names it.
    function: String,
    /// That function as the source names it, with no parameters.
    name: String,
    line: u32,
}

impl Inspection {
    pub(crate) fn collect(name: &Path) -> Result<Self> {
        let path = if name.exists() { name.into() } else { program::find(name)? };
        let settings = Settings::from_env()?;
        let devices = LocalDevices { backends: offramp_omp_abi::backends(&settings), settings };
        let mut files = Vec::from_iter(File::read(&path, &devices)?);

        let library_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let linkage = program::linkage(&path, &library_path, "".as_ref());
        let (runtimes, libraries): (Vec<_>, Vec<_>) = linkage
            .into_iter()
            .flat_map(|it| it.dependencies)
            .partition(program::Dependency::is_libomptarget);
        let paths = libraries.iter().filter_map(|it| it.path.as_deref());
        files.extend(paths.filter_map(|it| File::read(it, &devices).ok().flatten()));
        if files.is_empty() {
            let none = "has no offload code; build it with clang -fopenmp --offload-arch=ARCH";
            bail!("{} {}", name.display(), gcc::diagnosis(&path, &libraries).unwrap_or(none));
        }
        let runtime = |soname: String| Runtime { provided: sonames::is_served(&soname), soname };
        Ok(Self { runtimes: runtimes.into_iter().map(|it| runtime(it.soname)).collect(), files })
    }
}

impl File {
    /// Reads an executable or a library. Returns `None` if it has no offload code.
    fn read(path: &Path, devices: &LocalDevices) -> Result<Option<Self>> {
        let name = path.display();
        ensure!(path.is_file(), "{name} is not a file");
        let bytes = fs::read(path).with_context(|| format!("cannot read {name}"))?;
        ensure!(bytes.starts_with(b"\x7fELF"), "{name} is not an ELF executable or library");
        let elf = Image::parse(&bytes).with_context(|| format!("cannot read {name}"))?;
        let Some(section) = elf.section(".llvm.offloading") else { return Ok(None) };

        let comments = String::from_utf8_lossy(elf.section(".comment").unwrap_or_default());
        let compiler = comments.split('\0').find(|it| it.contains("lang version")).map(Into::into);
        let describe = |image: offramp_core::Result<Image<'_>>| {
            image.and_then(|image| DeviceImage::new(&image, devices)).unwrap_or_else(|error| {
                DeviceImage { problem: Some(error.to_string()), ..DeviceImage::default() }
            })
        };
        let images = Image::parse_section(section).into_iter().map(describe).collect();
        Ok(Some(Self { path: name.to_string(), compiler, images }))
    }
}

impl DeviceImage {
    fn new(image: &Image<'_>, devices: &LocalDevices) -> offramp_core::Result<Self> {
        let symbols = image.symbols()?;
        let functions = symbols.iter().filter(|symbol| symbol.kind == SymbolKind::Function);
        let mut kernels: Vec<_> = functions.filter_map(|it| Kernel::from_symbol(it.name)).collect();
        kernels.sort_by(|a, b| (a.line, &a.name).cmp(&(b.line, &b.name)));

        let runs_on = devices.that_run(image.target());
        Ok(Self {
            arch: Some(image.target().to_string()),
            bytes: Some(image.bytes().len()),
            kernels,
            problem: runs_on.is_empty().then(|| devices.why_none_runs(image.target())),
            runs_on,
        })
    }
}

/// The devices of the machine that the command runs on.
struct LocalDevices {
    settings: Settings,
    backends: Vec<(&'static str, offramp_core::Result<Box<dyn Backend>>)>,
}

impl LocalDevices {
    /// The names of the devices that can run `code`.
    fn that_run(&self, code: &Target) -> Vec<String> {
        let mut names = Vec::new();
        for (name, backend) in &self.backends {
            let devices = backend.iter().flat_map(|backend| backend.devices()).enumerate();
            let fitting = devices.filter(|(_, device)| device.target.runs(code));
            names.extend(fitting.map(|(index, _)| format!("{name} {index}")));
        }
        names
    }

    fn why_none_runs(&self, code: &Target) -> String {
        let backend = offramp_omp_abi::discover(code.machine, &self.settings);
        match backend.as_ref().map(|backend| backend.devices().first()) {
            Ok(Some(device)) => check::no_image_fits(device, [code]).to_string(),
            Ok(None) => "there is no such device".into(),
            Err(error) => error.to_string(),
        }
    }
}

impl Kernel {
    fn from_symbol(symbol: &str) -> Option<Self> {
        let KernelSymbol { function, line, .. } = KernelSymbol::parse(symbol)?;
        let name = demangle::short_name(function);
        Some(Self { symbol: symbol.into(), function: function.into(), name, line })
    }
}

impl Report for Inspection {
    fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        for Runtime { soname, provided } in &self.runtimes {
            let verdict = if *provided { "provides" } else { "does not provide" };
            writeln!(out, "Needs {soname}, which offramp {verdict}.\n")?;
        }
        for File { path, compiler, images } in &self.files {
            writeln!(
                out,
                "{path}, built by {}",
                compiler.as_deref().unwrap_or("an unnamed compiler")
            )?;
            for image in images {
                match (&image.arch, image.bytes) {
                    (Some(arch), Some(bytes)) => write!(out, "  {arch}, {}", size(bytes as u64))?,
                    _ => write!(out, "  an image")?,
                }
                match &image.problem {
                    Some(problem) => writeln!(out, ": cannot run here: {problem}")?,
                    None => writeln!(out, ": runs on {}", image.runs_on.join(", "))?,
                }
                // Overloads, and instances of a template, may have the same short name.
                for alike in image.kernels.chunk_by(|a, b| (a.line, &a.name) == (b.line, &b.name)) {
                    let Kernel { name, line, .. } = &alike[0];
                    match alike.len() {
                        1 => writeln!(out, "    kernel in {name}, line {line}")?,
                        count => writeln!(out, "    {count} kernels in {name}, line {line}")?,
                    }
                }
            }
        }
        Ok(())
    }
}
