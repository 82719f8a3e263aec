//! Finds the machine's GPUs without the help of the code under test.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::{env, fs, mem};

use crate::{Backend, Launch};

/// A GPU that this process may use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// Its vendor's back end.
    pub backend: Backend,
    /// What clang calls it in `--offload-arch`.
    pub arch: String,
    /// What the vendor's visible-devices variable calls it.
    id: String,
}

impl Gpu {
    /// Makes this GPU device 0 for `launch`, followed by those of `all` that run the same code.
    pub(crate) fn put_first(&self, all: &[Gpu], launch: &mut Launch) {
        if all.len() > 1 {
            let peers = all.iter().filter(|other| other.arch == self.arch && *other != self);
            let ids: Vec<_> = [self].into_iter().chain(peers).map(|gpu| gpu.id.as_str()).collect();
            launch.set(visibility_variable(self.backend), ids.join(","));
        }
    }
}

/// NVIDIA's GPUs and then AMD's.
pub fn present() -> Vec<Gpu> {
    let mut gpus = Vec::new();
    // CUDA's driver has already applied the variable, so its device n is the variable's nth entry.
    let visible = visible_ids(Backend::Cuda);
    for (index, arch) in nvidia_archs().unwrap_or_default().into_iter().enumerate() {
        let listed = visible.as_ref().and_then(|ids| ids.get(index).cloned());
        gpus.push(Gpu { backend: Backend::Cuda, arch, id: listed.unwrap_or(index.to_string()) });
    }
    let visible = visible_ids(Backend::Amdgpu);
    for (index, arch) in amd_archs().into_iter().enumerate() {
        let id = index.to_string();
        if visible.as_ref().is_none_or(|ids| ids.contains(&id)) {
            gpus.push(Gpu { backend: Backend::Amdgpu, arch, id });
        }
    }
    gpus
}

fn visibility_variable(backend: Backend) -> &'static str {
    if backend == Backend::Cuda { "CUDA_VISIBLE_DEVICES" } else { "ROCR_VISIBLE_DEVICES" }
}

fn visible_ids(backend: Backend) -> Option<Vec<String>> {
    let list = env::var(visibility_variable(backend)).ok()?;
    Some(list.split(',').map(|id| id.trim().to_owned()).collect())
}

fn nvidia_archs() -> Option<Vec<String>> {
    type Init = unsafe extern "C" fn(c_uint) -> c_int;
    type Count = unsafe extern "C" fn(&mut c_int) -> c_int;
    type Attribute = unsafe extern "C" fn(&mut c_int, c_int, c_int) -> c_int;
    const CAPABILITY_MAJOR: c_int = 75;
    const CAPABILITY_MINOR: c_int = 76;

    // SAFETY: the name is a C string, and the library is never closed.
    let driver = unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW) };
    if driver.is_null() {
        return None;
    }
    let symbol = |name: &CStr| {
        // SAFETY: the handle is open and the name is a C string.
        Some(unsafe { libc::dlsym(driver, name.as_ptr()) }).filter(|address| !address.is_null())
    };
    // SAFETY: these are the prototypes in cuda.h, where a device handle is its ordinal.
    unsafe {
        let init = mem::transmute::<*mut c_void, Init>(symbol(c"cuInit")?);
        let count = mem::transmute::<*mut c_void, Count>(symbol(c"cuDeviceGetCount")?);
        let attribute = mem::transmute::<*mut c_void, Attribute>(symbol(c"cuDeviceGetAttribute")?);
        let mut devices = 0;
        if init(0) != 0 || count(&mut devices) != 0 {
            return None;
        }
        let arch = |device| {
            let mut major = 0;
            let mut minor = 0;
            let known = attribute(&mut major, CAPABILITY_MAJOR, device) == 0
                && attribute(&mut minor, CAPABILITY_MINOR, device) == 0;
            known.then(|| format!("sm_{major}{minor}"))
        };
        (0..devices).map(arch).collect()
    }
}

fn amd_archs() -> Vec<String> {
    // A node that belongs to another container exists but cannot be read.
    (0..)
        .map(|node| format!("/sys/class/kfd/kfd/topology/nodes/{node}"))
        .take_while(|node| fs::exists(node).unwrap_or(false))
        .filter_map(|node| amd_arch(&fs::read_to_string(node + "/properties").ok()?))
        .collect()
}

/// Reads the architecture from a node's properties. Linux writes gfx90a as 90010, with two decimal
/// digits for each of the last two parts, and a CPU as 0.
fn amd_arch(properties: &str) -> Option<String> {
    let version = properties.lines().find_map(|line| line.strip_prefix("gfx_target_version "))?;
    let version: u32 = version.trim().parse().ok().filter(|&version| version != 0)?;
    Some(format!("gfx{}{:x}{:x}", version / 10000, version / 100 % 100, version % 100))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amd_versions_become_arch_names() {
        let arch = |version| amd_arch(&format!("simd_count 4\ngfx_target_version {version}\n"));
        assert_eq!(arch(90010).as_deref(), Some("gfx90a"));
        assert_eq!(arch(90402).as_deref(), Some("gfx942"));
        assert_eq!(arch(110000).as_deref(), Some("gfx1100"));
        assert_eq!(arch(0), None);
    }

    #[test]
    fn each_gpu_takes_a_turn_as_device_zero_among_its_like() {
        let gpu =
            |arch: &str, id: &str| Gpu { backend: Backend::Cuda, arch: arch.into(), id: id.into() };
        let all = [gpu("sm_90", "0"), gpu("sm_80", "1"), gpu("sm_90", "2")];
        let mut launch = Launch::new("program", Backend::Cuda, None);
        all[2].put_first(&all, &mut launch);
        assert_eq!(launch.env["CUDA_VISIBLE_DEVICES"], "2,0");
    }
}
