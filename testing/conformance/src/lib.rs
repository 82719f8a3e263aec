//! The suite that every offramp back end passes.
