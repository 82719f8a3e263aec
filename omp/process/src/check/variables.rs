//! Gives the `declare target` variables shadows, as their libraries are loaded and unloaded.

use std::mem;

use offramp_core::Result;
use offramp_core::sync::Mutex;
use offramp_omp::Device;
use offramp_omp::check::Use;
use offramp_omp::demangle::short_name;

use super::copies;
use super::finding::{Origin, Place, Variable};
use super::probe::Probe;
use super::shadow::{Shadow, Shadows};
use crate::names;

/// The program's variables on one device.
pub(super) struct Variables {
    /// It rises whenever a library is loaded or unloaded.
    version: u64,
    /// The host address and the name of each.
    list: Vec<(usize, Variable)>,
}

impl Variables {
    /// Demangling may wait for the dynamic loader, so the caller must not hold `shadows`.
    pub(super) fn if_changed(device: &Device, shadows: &Mutex<Shadows>) -> Option<Self> {
        let mut version = shadows.lock().variables_version;
        let mut all = device.variables_since(&mut version)?;
        // The compiler and the libraries have some of their own, such as the pointer for a `link`.
        all.retain(|(_, symbol)| {
            !symbol.starts_with("__") && !symbol.contains("_decl_tgt_ref_ptr")
        });
        let name = |symbol: &str| Variable::Named(names::intern(&short_name(symbol)));
        Some(Self {
            version,
            list: all.iter().map(|(range, symbol)| (range.host, name(symbol))).collect(),
        })
    }
}

pub(super) fn start(
    probe: &mut Probe<'_>,
    shadows: &mut Shadows,
    variables: &Variables,
) -> Result<()> {
    let device = probe.device;
    if variables.version <= shadows.variables_version {
        return Ok(());
    }
    shadows.variables_version = variables.version;
    let old = mem::take(&mut shadows.variables);
    for &(host, variable) in &variables.list {
        let Some(mapped) = device.mapping_of(host) else { continue };
        if shadows.get(&mapped).is_none() {
            let origin = Origin { variable, at: Place::DECLARE_TARGET, size: mapped.range.size };
            let mut shadow = Shadow::new(&mapped, origin);
            copies::start_variable(probe, &mut shadow)?;
            shadows.insert(shadow, device.number());
        }
        shadows.variables.insert(host);
    }
    for host in old {
        if !shadows.variables.contains(&host)
            && shadows.by_host.get(&host).is_some_and(Shadow::is_variable)
        {
            shadows.remove(host, device.number());
        }
    }
    Ok(())
}

/// Nothing in an image says that a Fortran variable is a descriptor. The first item for it does.
pub(super) fn note_descriptor(shadows: &mut Shadows, item: &Use) {
    let shadow =
        item.mapping.filter(|_| item.item.name.is_descriptor()).and_then(|it| shadows.get(&it));
    if let Some(shadow) = shadow.filter(|it| it.is_variable() && it.size() == item.item.size) {
        shadow.is_descriptor = true;
    }
}
