//! The MessagePack note that describes a code object's kernels.

use std::collections::BTreeMap;

use rmpv::Value;

#[derive(Clone)]
pub(crate) struct HiddenArgument {
    /// Such as `block_count_x`.
    pub(crate) kind: String,
    pub(crate) offset: usize,
    pub(crate) size: usize,
}

#[derive(Clone)]
pub(crate) struct Metadata {
    pub(crate) kernarg_bytes: u32,
    pub(crate) max_group_size: u32,
    pub(crate) hidden: Vec<HiddenArgument>,
}

/// Each kernel's metadata, by the symbol of its descriptor.
pub(super) fn parse(mut note: &[u8]) -> Option<BTreeMap<String, Metadata>> {
    let root = rmpv::decode::read_value(&mut note).ok()?;
    root["amdhsa.kernels"].as_array()?.iter().map(kernel).collect()
}

fn kernel(kernel: &Value) -> Option<(String, Metadata)> {
    let arguments = kernel[".args"].as_array().into_iter().flatten();
    let metadata = Metadata {
        kernarg_bytes: kernel[".kernarg_segment_size"].as_u64()? as u32,
        max_group_size: kernel[".max_flat_workgroup_size"].as_u64()? as u32,
        hidden: arguments.filter_map(hidden_argument).collect(),
    };
    Some((kernel[".symbol"].as_str()?.into(), metadata))
}

fn hidden_argument(argument: &Value) -> Option<HiddenArgument> {
    Some(HiddenArgument {
        kind: argument[".value_kind"].as_str()?.strip_prefix("hidden_")?.into(),
        offset: argument[".offset"].as_u64()? as usize,
        size: argument[".size"].as_u64()? as usize,
    })
}
