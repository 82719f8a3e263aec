//! Turns PTX text into a [`Program`] that is quick to interpret.

mod body;
mod decode;
mod float;
mod integer;
mod mnemonic;
mod parser;
mod program;
mod tokens;
mod variable;

pub(crate) use mnemonic::Type;
pub(crate) use program::*;
