//! A function's body: scopes, labels, and the operands of its statements.

use std::collections::HashMap;

use super::parser::Parser;
use super::tokens::Number;
use super::variable::{Declaration, Symbol};
use super::{
    Control, FIRST_FUNCTION, Function, Instruction, Op, Register, Slot, Space, Special, Value,
    WARP_SIZE,
};
use crate::settings::{MAX_STACK, THREADS_PER_MULTIPROCESSOR, multiprocessors};
use crate::status::Result;

/// Takes the results that nobody wants.
pub(super) const SINK: Register = 0;
/// The flag of `add.cc` and its kin.
pub(super) const CARRY: Register = 1;
const MAX_REGISTERS: usize = 1 << 20;

pub(super) enum Operand<'a> {
    Register(Register),
    /// `!p`
    Negated(Register),
    /// `d|p`
    Pair(Register, Register),
    Number(Number),
    Variable(Space, Slot),
    Special(Special),
    /// `[base+offset]`
    Memory(Box<Self>, u64),
    /// `{a, b}` or `(a, b)`
    List(Vec<Self>),
    /// A label, a prototype or something unknown.
    Name(&'a str),
}

#[derive(Default)]
struct Scope<'a> {
    symbols: HashMap<&'a str, Symbol>,
    labels: HashMap<&'a str, usize>,
    /// Branches, by index, whose label is still to be found.
    branches: Vec<(usize, &'a str)>,
    /// The frame bytes in use when the scope opened.
    frame_used: usize,
}

pub(super) struct Body<'p, 'a> {
    parser: &'p mut Parser<'a>,
    function: Function,
    scope: Scope<'a>,
    outer_scopes: Vec<Scope<'a>>,
    constants: HashMap<u64, usize>,
    /// The labels in each `.branchtargets` list.
    pub(super) branch_tables: HashMap<&'a str, Vec<&'a str>>,
    frame_used: usize,
    /// What the next instruction gets.
    pub(super) guard: Option<(Register, bool)>,
    is_labelled: bool,
    pub(super) is_kernel: bool,
}

impl<'p, 'a> Body<'p, 'a> {
    /// Parses all that follows the parameters. A mere declaration gives `None`.
    pub(super) fn parse(
        parser: &'p mut Parser<'a>,
        name: &str,
        is_kernel: bool,
        result: Option<&Declaration<'a>>,
        parameters: &[Declaration<'a>],
    ) -> Result<Option<Function>> {
        let mut body = Self {
            parser,
            function: Function { name: name.into(), registers: CARRY + 1, ..Function::default() },
            scope: Scope::default(),
            outer_scopes: Vec::new(),
            constants: HashMap::new(),
            branch_tables: HashMap::new(),
            frame_used: 0,
            guard: None,
            is_labelled: false,
            is_kernel,
        };
        body.tuning_directives()?;
        if body.parser.tokens.eat(";") {
            return Ok(None);
        }
        body.function.result = result.map(|result| body.declare_in_frame(result));
        let mut parameter_bytes = 0;
        for parameter in parameters {
            let slot = if is_kernel {
                let slot = parameter.place(&mut parameter_bytes);
                body.scope.symbols.insert(parameter.name, Symbol::Variable(Space::Parameter, slot));
                slot
            } else {
                body.declare_in_frame(parameter)
            };
            body.function.parameters.push(slot);
        }
        body.statements()?;
        Ok(Some(body.function))
    }

    fn tuning_directives(&mut self) -> Result {
        let tokens = &mut self.parser.tokens;
        while tokens.peek().starts_with('.') {
            let directive = tokens.take();
            let mut sizes = [1u32; 3];
            for size in &mut sizes {
                if tokens.at_number() {
                    *size = tokens.count()? as u32;
                    tokens.eat(",");
                }
            }
            match directive {
                ".maxntid" => {
                    self.function.max_threads = sizes.into_iter().reduce(u32::saturating_mul)
                }
                ".reqntid" => self.function.required_block = Some(sizes),
                ".pragma" => tokens.skip_past(";")?,
                _ => {}
            }
        }
        Ok(())
    }

    fn statements(&mut self) -> Result {
        self.parser.tokens.expect("{")?;
        self.open_scope();
        while !self.outer_scopes.is_empty() {
            self.statement()?;
        }
        self.guard = None;
        self.emit(Op::Control(Control::Return));
        self.function.frame_size = self.function.frame_size.next_multiple_of(16);
        let tokens = &self.parser.tokens;
        if self.function.registers > MAX_REGISTERS || self.function.frame_size > MAX_STACK {
            return Err(tokens.error("the function needs too many registers or too much stack"));
        }
        match self.scope.branches.first() {
            Some((_, label)) => Err(tokens.error(format_args!("there is no label `{label}`"))),
            None => Ok(()),
        }
    }

    fn statement(&mut self) -> Result {
        let tokens = &mut self.parser.tokens;
        match tokens.take() {
            "" => return Err(tokens.unexpected("`}`")),
            "{" => self.open_scope(),
            "}" => self.close_scope(),
            ".reg" => self.declare_registers()?,
            ".local" | ".param" => {
                let declaration = Declaration::parse(tokens)?;
                tokens.expect(";")?;
                self.declare_in_frame(&declaration);
            }
            ".shared" => {
                let (name, symbol) = self.parser.shared()?;
                self.scope.symbols.insert(name, symbol);
            }
            ".pragma" | ".callprototype" | ".calltargets" => tokens.skip_past(";")?,
            "@" => {
                let wanted = !tokens.eat("!");
                self.guard = Some((self.register()?, wanted));
                let mnemonic = self.parser.tokens.name()?;
                self.instruction(mnemonic)?;
            }
            label if tokens.eat(":") => {
                if tokens.eat(".branchtargets") {
                    return self.declare_branch_table(label);
                }
                self.scope.labels.insert(label, self.function.code.len());
                self.is_labelled = true;
            }
            mnemonic => {
                self.guard = None;
                self.instruction(mnemonic)?;
            }
        }
        Ok(())
    }

    fn open_scope(&mut self) {
        let inner = Scope { frame_used: self.frame_used, ..Scope::default() };
        self.outer_scopes.push(std::mem::replace(&mut self.scope, inner));
    }

    fn close_scope(&mut self) {
        let outer = self.outer_scopes.pop().unwrap_or_default();
        let closed = std::mem::replace(&mut self.scope, outer);
        self.frame_used = closed.frame_used;
        for (index, label) in closed.branches {
            match closed.labels.get(label) {
                Some(&target) => {
                    self.function.code[index].op = Op::Control(Control::Branch(target))
                }
                None => self.scope.branches.push((index, label)),
            }
        }
    }

    fn declare_in_frame(&mut self, declaration: &Declaration<'a>) -> Slot {
        let slot = declaration.place(&mut self.frame_used);
        self.function.frame_size = self.function.frame_size.max(self.frame_used);
        self.scope.symbols.insert(declaration.name, Symbol::Variable(Space::Frame, slot));
        slot
    }

    fn declare_branch_table(&mut self, name: &'a str) -> Result {
        let tokens = &mut self.parser.tokens;
        let mut labels = vec![tokens.name()?];
        while tokens.eat(",") {
            labels.push(tokens.name()?);
        }
        self.branch_tables.insert(name, labels);
        tokens.expect(";")
    }

    fn declare_registers(&mut self) -> Result {
        let tokens = &mut self.parser.tokens;
        while tokens.peek().starts_with('.') {
            tokens.take();
        }
        loop {
            let (name, first) = (tokens.name()?, self.function.registers);
            let (symbol, count) = if tokens.eat("<") {
                let count = tokens.count()?;
                tokens.expect(">")?;
                (Symbol::Registers(first, count), count)
            } else {
                (Symbol::Register(first), 1)
            };
            self.function.registers += count;
            self.scope.symbols.insert(name, symbol);
            if !tokens.eat(",") {
                return tokens.expect(";");
            }
        }
    }

    fn instruction(&mut self, mnemonic: &'a str) -> Result {
        let operands = self.operands_until(";", Self::operand)?;
        let start = self.function.code.len();
        if self.decode(mnemonic, &operands).is_none() {
            self.is_labelled |=
                self.function.code.drain(start..).any(|dropped| dropped.is_labelled);
            self.scope.branches.retain(|&(index, _)| index < start);
            let mut text = mnemonic.to_owned();
            for operand in &operands {
                if let Operand::Name(unknown) = operand {
                    text = format!("{text} {unknown}");
                }
            }
            self.emit(Op::Control(Control::Unsupported(text)));
        }
        Ok(())
    }

    fn operands_until(
        &mut self,
        end: &str,
        parse: fn(&mut Self) -> Result<Operand<'a>>,
    ) -> Result<Vec<Operand<'a>>> {
        let mut operands = Vec::new();
        while !self.parser.tokens.eat(end) {
            if !operands.is_empty() {
                self.parser.tokens.expect(",")?;
            }
            operands.push(parse(self)?);
        }
        Ok(operands)
    }

    fn operand(&mut self) -> Result<Operand<'a>> {
        let tokens = &mut self.parser.tokens;
        if tokens.eat("{") {
            return self.operands_until("}", Self::simple_operand).map(Operand::List);
        } else if tokens.eat("(") {
            return self.operands_until(")", Self::simple_operand).map(Operand::List);
        } else if tokens.eat("!") {
            return self.register().map(Operand::Negated);
        } else if tokens.eat("[") {
            let base = Box::new(self.simple_operand()?);
            let offset = self.parser.tokens.offset()?;
            return self.parser.tokens.expect("]").map(|()| Operand::Memory(base, offset));
        }
        match self.simple_operand()? {
            Operand::Register(first) if self.parser.tokens.eat("|") => {
                Ok(Operand::Pair(first, self.register()?))
            }
            operand => Ok(operand),
        }
    }

    fn simple_operand(&mut self) -> Result<Operand<'a>> {
        if self.parser.tokens.at_number() {
            return self.parser.tokens.number().map(Operand::Number);
        }
        let name = self.parser.tokens.name()?;
        let number = |bits| Operand::Number(Number::Bits(bits));
        Ok(match self.look_up(name) {
            Some(Symbol::Register(register)) => Operand::Register(register),
            Some(Symbol::Global(address)) => {
                number(address.wrapping_add(self.parser.tokens.offset()?))
            }
            Some(Symbol::Function(index)) => {
                self.function.mentions.push(index);
                number(FIRST_FUNCTION + index as u64)
            }
            Some(Symbol::Variable(space, slot)) => {
                if space == Space::Shared {
                    self.function.shared.push(slot);
                }
                let offset = slot.offset.wrapping_add(self.parser.tokens.offset()? as usize);
                Operand::Variable(space, Slot { offset, ..slot })
            }
            _ if name == "_" => Operand::Register(SINK),
            _ if name == "WARP_SZ" => number(WARP_SIZE as u64),
            _ => special(name).map_or(Operand::Name(name), Operand::Special),
        })
    }

    fn register(&mut self) -> Result<Register> {
        match self.simple_operand()? {
            Operand::Register(register) => Ok(register),
            _ => Err(self.parser.tokens.error("expected a register")),
        }
    }

    fn look_up(&self, name: &str) -> Option<Symbol> {
        let (family, number) =
            name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        let in_scope = |scope: &Scope| match (scope.symbols.get(family), number.parse::<usize>()) {
            (Some(&Symbol::Registers(first, count)), Ok(number)) if number < count => {
                Some(Symbol::Register(first + number))
            }
            _ => scope.symbols.get(name).copied(),
        };
        let mut scopes = std::iter::once(&self.scope).chain(self.outer_scopes.iter().rev());
        scopes.find_map(in_scope).or_else(|| self.parser.symbols.get(name).copied())
    }

    /// Adds an operation under the present instruction's guard.
    pub(super) fn emit(&mut self, op: Op) {
        let is_labelled = std::mem::take(&mut self.is_labelled);
        self.function.code.push(Instruction { op, guard: self.guard, is_labelled });
    }

    pub(super) fn emit_branch(&mut self, label: &'a str) {
        self.scope.branches.push((self.function.code.len(), label));
        self.emit(Op::Control(Control::Branch(0)));
    }

    pub(super) fn temporary(&mut self) -> Register {
        self.function.registers += 1;
        self.function.registers - 1
    }

    pub(super) fn constant(&mut self, bits: u64) -> Value {
        let rows = &mut self.function.constants;
        Value::Constant(*self.constants.entry(bits).or_insert_with(|| {
            rows.push([bits; WARP_SIZE]);
            rows.len() - 1
        }))
    }
}

fn special(name: &str) -> Option<Special> {
    if let Some((vector, axis)) = name.split_once('.') {
        let axis = ["x", "y", "z"].iter().position(|&known| known == axis)?;
        return match vector {
            "%tid" => Some(Special::Thread(axis)),
            "%ntid" => Some(Special::BlockSize(axis)),
            "%ctaid" => Some(Special::Block(axis)),
            "%nctaid" => Some(Special::GridSize(axis)),
            _ => None,
        };
    }
    Some(match name {
        "%laneid" => Special::OfLane(|lane| lane),
        "%lanemask_eq" => Special::OfLane(|lane| 1 << lane),
        "%lanemask_lt" => Special::OfLane(|lane| (1 << lane) - 1),
        "%lanemask_le" => Special::OfLane(|lane| (2 << lane) - 1),
        "%lanemask_ge" => Special::OfLane(|lane| u64::MAX << lane),
        "%lanemask_gt" => Special::OfLane(|lane| u64::MAX << (lane + 1)),
        "%nsmid" => Special::OfLane(|_| multiprocessors().into()),
        "%nwarpid" => Special::OfLane(|_| u64::from(THREADS_PER_MULTIPROCESSOR) / WARP_SIZE as u64),
        "%warpid" => Special::Warp,
        "%smid" => Special::Multiprocessor,
        "%clock" | "%clock64" | "%globaltimer" => Special::Clock,
        "%dynamic_smem_size" => Special::DynamicSharedSize,
        _ => return None,
    })
}
