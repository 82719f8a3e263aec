//! The top level of a module: its header, variables and functions.

use std::collections::HashMap;
use std::sync::Arc;

use super::body::Body;
use super::tokens::Tokens;
use super::variable::{Declaration, Symbol};
use super::{Callee, DYNAMIC_SHARED, FIRST_FUNCTION, Program, Slot, Space};
use crate::context::Context;
use crate::memory::{Kind, Region};
use crate::settings::{SETTINGS, parse_arch};
use crate::status::{Result, Status};

impl Program {
    /// Decodes `text` and gives its variables memory in `context`.
    pub(crate) fn load(text: &str, context: Arc<Context>) -> Result<Self> {
        let (callees, kernels, globals) = Default::default();
        let program = Self { context, callees, kernels, globals, shared_size: 0 };
        let mut parser = Parser { tokens: Tokens::new(text), symbols: HashMap::new(), program };
        parser.module().inspect_err(|_| parser.program.unload())?;
        Ok(parser.program)
    }
}

pub(super) struct Parser<'a> {
    pub(super) tokens: Tokens<'a>,
    pub(super) symbols: HashMap<&'a str, Symbol>,
    program: Program,
}

impl<'a> Parser<'a> {
    fn module(&mut self) -> Result {
        loop {
            match self.tokens.take() {
                "" => return Ok(()),
                ".version" | ".address_size" => _ = self.tokens.number()?,
                ".target" => self.target()?,
                ".visible" | ".weak" | ".extern" | ".common" => {}
                ".global" | ".const" => self.global()?,
                ".shared" => {
                    let (name, symbol) = self.shared()?;
                    self.symbols.insert(name, symbol);
                }
                ".entry" => self.function(true)?,
                ".func" => self.function(false)?,
                ".alias" => self.alias()?,
                ".section" => self.tokens.skip_past("}")?,
                ".pragma" => self.tokens.skip_past(";")?,
                other => {
                    return Err(self.tokens.error(format_args!("unknown directive `{other}`")));
                }
            }
        }
    }

    fn target(&mut self) -> Result {
        let arch = parse_arch(self.tokens.peek()).ok_or_else(|| self.tokens.unexpected("sm_NN"))?;
        if arch > SETTINGS.arch {
            return Err(self.tokens.error(format_args!("sm_{arch} is newer than the device")));
        }
        self.tokens.take();
        while self.tokens.eat(",") {
            self.tokens.take();
        }
        Ok(())
    }

    /// Parses what follows `.shared`, here or inside a function.
    pub(super) fn shared(&mut self) -> Result<(&'a str, Symbol)> {
        let declaration = Declaration::parse(&mut self.tokens)?;
        self.tokens.expect(";")?;
        let slot = match declaration.size {
            0 => Slot { offset: DYNAMIC_SHARED as usize, size: 0 },
            _ => declaration.place(&mut self.program.shared_size),
        };
        if self.program.shared_size as u64 > DYNAMIC_SHARED {
            return Err(self.tokens.error("too much shared memory"));
        }
        Ok((declaration.name, Symbol::Variable(Space::Shared, slot)))
    }

    fn global(&mut self) -> Result {
        let Declaration { name, ty, size, .. } = Declaration::parse(&mut self.tokens)?;
        let region = Region::allocate(&self.program.context, Kind::Global, size.max(1) as u64)?;
        self.symbols.insert(name, Symbol::Global(region.address));
        if let Some(declared) = self.program.globals.insert(name.into(), region.clone()) {
            declared.free();
        }
        let mut bytes = Vec::new();
        if self.tokens.eat("=") {
            while self.tokens.peek() != ";" {
                if !["{", "}", ","].iter().any(|mark| self.tokens.eat(mark)) {
                    bytes.extend(&self.initial_value(ty.bits)?.to_le_bytes()[..ty.size()]);
                }
            }
        }
        if bytes.len() > size {
            return Err(self.tokens.error(format_args!("too many values for `{name}`")));
        }
        bytes.resize(size, 0);
        let start = region.locate(region.address, size as u64).ok_or(Status::UNKNOWN)?;
        // SAFETY: the region holds `size` bytes, and nothing else knows of it yet.
        unsafe { start.copy_from(bytes.as_ptr(), size) };
        self.tokens.expect(";")
    }

    /// A number, an address, or one byte of an address as in `0xFF00(generic(name)+2)`.
    fn initial_value(&mut self, width: u32) -> Result<u64> {
        if !self.tokens.at_number() {
            return self.initial_address();
        }
        let number = self.tokens.number()?.bits(width);
        if !self.tokens.eat("(") {
            return Ok(number);
        }
        let address = self.initial_address()?;
        self.tokens.expect(")")?;
        Ok((address & number).unbounded_shr(number.trailing_zeros()))
    }

    fn initial_address(&mut self) -> Result<u64> {
        let is_generic = self.tokens.eat("generic") && self.tokens.eat("(");
        let name = self.tokens.name()?;
        let address = match self.symbols.get(name) {
            Some(&Symbol::Global(address)) => address,
            Some(&Symbol::Function(index)) => FIRST_FUNCTION + index as u64,
            Some(&Symbol::Variable(space, slot)) => {
                slot.offset as u64 + if is_generic { space.window() } else { 0 }
            }
            _ => return Err(self.tokens.error(format_args!("`{name}` is not declared"))),
        };
        if is_generic {
            self.tokens.expect(")")?;
        }
        Ok(address.wrapping_add(self.tokens.offset()?))
    }

    fn function(&mut self, is_kernel: bool) -> Result {
        let result = self.parameter_list()?;
        let name = self.tokens.name()?;
        let index = self.function_index(name);
        let parameters = self.parameter_list()?;
        if let Some(function) = Body::parse(self, name, is_kernel, result.first(), &parameters)? {
            let function = Arc::new(function);
            if is_kernel {
                self.program.kernels.insert(name.into(), function);
            } else {
                self.program.callees[index] = Callee::Defined(function);
            }
        }
        Ok(())
    }

    fn parameter_list(&mut self) -> Result<Vec<Declaration<'a>>> {
        let mut list = Vec::new();
        if self.tokens.eat("(") {
            while !self.tokens.eat(")") {
                self.tokens.expect(".param")?;
                list.push(Declaration::parse(&mut self.tokens)?);
                self.tokens.eat(",");
            }
        }
        Ok(list)
    }

    fn function_index(&mut self, name: &'a str) -> usize {
        if let Some(&Symbol::Function(index)) = self.symbols.get(name) {
            return index;
        }
        let index = self.program.callees.len();
        self.program.callees.push(Callee::External(name.into()));
        self.symbols.insert(name, Symbol::Function(index));
        index
    }

    fn alias(&mut self) -> Result {
        let alias = self.tokens.name()?;
        self.tokens.expect(",")?;
        let original = self.tokens.name()?;
        let [alias, original] = [alias, original].map(|name| self.function_index(name));
        self.program.callees[alias] = self.program.callees[original].clone();
        self.tokens.expect(";")
    }
}
