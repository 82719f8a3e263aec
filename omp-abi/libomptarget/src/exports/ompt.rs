//! The call by which LLVM's plugins connect to an OMPT tool.

use crate::ompt::{Client, connect_plugin};

export! {
    fn ompt_libomptarget_connect(plugin: *mut Client) {
        // SAFETY: a plugin passes null or its own description, as it would to libomp.
        unsafe { connect_plugin(plugin) }
    }
}
