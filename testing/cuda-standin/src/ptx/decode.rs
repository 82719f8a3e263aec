//! Turns one instruction into operations. `None` always means that it is not supported.

use super::body::{Body, CARRY, Operand, SINK};
use super::mnemonic::{Class, Mnemonic};
use super::{
    Address, Alu, Collective, Control, Op, Register, Shuffle, Slot, Space, Special, Tally, Type,
    Value,
};
use super::{float, integer, lanewise};

/// Every access here is at least as strong as these ask, and nothing is cached.
const ORDERING_AND_CACHING: &[&str] = &[
    "weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc", "mmio", "cta", "cluster",
    "gpu", "gl", "sys", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt",
];

impl Operand<'_> {
    fn register(&self) -> Option<Register> {
        if let Self::Register(register) = *self { Some(register) } else { None }
    }

    /// A result and the optional predicate after it.
    fn register_pair(&self) -> Option<(Register, Option<Register>)> {
        match *self {
            Self::Pair(first, second) => Some((first, Some(second))),
            _ => Some((self.register()?, None)),
        }
    }

    fn elements(&self) -> &[Self] {
        if let Self::List(elements) = self { elements } else { std::slice::from_ref(self) }
    }

    fn frame_slots(&self) -> Option<Vec<Slot>> {
        let slot = |element: &Self| match *element {
            Self::Variable(Space::Frame, slot) => Some(slot),
            _ => None,
        };
        self.elements().iter().map(slot).collect()
    }
}

impl<'a> Body<'_, 'a> {
    pub(super) fn decode(&mut self, text: &'a str, operands: &[Operand<'a>]) -> Option<()> {
        let mnemonic = &mut Mnemonic::new(text);
        match (mnemonic.name, operands) {
            ("bra", [Operand::Name(label)]) => {
                mnemonic.take("uni");
                self.emit_branch(label);
            }
            ("brx", [index, Operand::Name(table)]) => {
                mnemonic.ignore(&["idx", "uni"]);
                self.indexed_branch(index, table)?;
            }
            ("ld" | "ldu" | "st" | "atom" | "red" | "membar" | "fence", _) => {
                mnemonic.ignore(ORDERING_AND_CACHING);
                let op = self.access(mnemonic, operands)?;
                self.emit(op);
            }
            (
                "call" | "ret" | "exit" | "trap" | "nanosleep" | "bar" | "barrier" | "shfl"
                | "vote",
                _,
            ) => {
                let control = self.control(mnemonic, operands)?;
                self.emit(Op::Control(control));
            }
            ("activemask", [to]) => {
                mnemonic.take_type()?;
                self.emit(Op::Read { to: to.register()?, special: Special::ActiveLanes });
            }
            ("mov", [Operand::List(parts), whole]) => {
                self.unpack(mnemonic.take_type()?, parts, whole)?
            }
            ("mov", [whole, Operand::List(parts)]) => {
                self.pack(mnemonic.take_type()?, whole, parts)?
            }
            ("setp", [to, sources @ ..]) => self.set_predicate(mnemonic, to, sources)?,
            (_, [to, sources @ ..]) => self.arithmetic(mnemonic, to.register()?, sources)?,
            _ => return None,
        }
        mnemonic.is_understood().then_some(())
    }

    /// Turns `brx.idx` into a branch for each label, and a trap for an index beyond them.
    fn indexed_branch(&mut self, index: &Operand, table: &str) -> Option<()> {
        let labels = self.branch_tables.get(table)?.clone();
        let guard = self.guard.take();
        let index = self.value(index, Type::U32)?;
        let (predicate, wanted) = match guard {
            Some((register, wanted)) => (Value::Register(register), wanted),
            None => (self.constant(1), true),
        };
        let is_taken = self.temporary();
        for (position, label) in (0..).zip(labels) {
            let matches = move |[index, predicate, ..]: [u64; 4]| {
                u64::from(index as u32 == position && (predicate & 1 != 0) == wanted)
            };
            self.guard = None;
            self.compute(is_taken, &[index, predicate], lanewise(matches));
            self.guard = Some((is_taken, true));
            self.emit_branch(label);
        }
        self.guard = guard;
        self.emit(Op::Control(Control::Trap));
        Some(())
    }

    fn value(&mut self, operand: &Operand, ty: Type) -> Option<Value> {
        Some(match *operand {
            Operand::Register(register) => Value::Register(register),
            Operand::Number(number) => self.constant(number.bits(ty.bits)),
            Operand::Negated(register) => {
                self.derive(&[Value::Register(register)], lanewise(|[a, ..]| !a))
            }
            Operand::Special(special) => self.read(special),
            Operand::Variable(Space::Frame, slot) => {
                let frame = self.read(Special::Frame);
                self.derive(
                    &[frame],
                    lanewise(move |[frame, ..]| frame.wrapping_add(slot.offset as u64)),
                )
            }
            Operand::Variable(_, slot) => self.constant(slot.offset as u64),
            _ => return None,
        })
    }

    fn values(&mut self, operands: &[Operand], ty: Type) -> Option<Vec<Value>> {
        let fits = (1..=4).contains(&operands.len());
        fits.then(|| operands.iter().map(|operand| self.value(operand, ty)).collect())?
    }

    fn read(&mut self, special: Special) -> Value {
        let to = self.temporary();
        self.emit(Op::Read { to, special });
        Value::Register(to)
    }

    fn compute(&mut self, to: Register, values: &[Value], alu: Alu) {
        let operands = std::array::from_fn(|index| {
            values.get(index).copied().unwrap_or(Value::Register(SINK))
        });
        self.emit(Op::Compute { to, operands, alu });
    }

    /// Computes into a new register.
    fn derive(&mut self, values: &[Value], alu: Alu) -> Value {
        let to = self.temporary();
        self.compute(to, values, alu);
        Value::Register(to)
    }

    fn arithmetic(
        &mut self,
        mnemonic: &mut Mnemonic,
        to: Register,
        sources: &[Operand],
    ) -> Option<()> {
        if mnemonic.name == "isspacep" {
            let space = self.space(mnemonic);
            let values = self.values(sources, Type::U64)?;
            self.compute(to, &values, lanewise(move |[a, ..]| (Space::of(a) == space).into()));
            return Some(());
        }
        let ty = mnemonic.take_type()?;
        let source_ty = if mnemonic.name == "cvt" { mnemonic.take_type()? } else { ty };
        let mut values = self.values(sources, source_ty)?;
        let alu = match mnemonic.name {
            "mov" => lanewise(|[a, ..]| a),
            "selp" => lanewise(|[a, b, which, _]| if which & 1 != 0 { a } else { b }),
            "cvt" => float::convert(mnemonic, ty, source_ty)?,
            "cvta" => {
                let space = self.space(mnemonic);
                let window = space.window();
                let is_to = mnemonic.take("to");
                let shift = if is_to { window.wrapping_neg() } else { window };
                // A GPU's shared addresses have 32 bits, so a null pointer does not come back null.
                let kept = if is_to && space == Space::Shared { u32::MAX.into() } else { u64::MAX };
                lanewise(move |[a, ..]| ty.truncate(a).wrapping_add(shift) & kept)
            }
            _ if ty.class == Class::Float => float::arithmetic(mnemonic, ty)?,
            name => {
                let (sets_carry, takes_carry) =
                    (mnemonic.take("cc"), matches!(name, "addc" | "subc" | "madc"));
                if !sets_carry && !takes_carry {
                    integer::arithmetic(mnemonic, ty)?
                } else {
                    if matches!(name, "mad" | "madc") {
                        let product = self.derive(&values, integer::multiply(mnemonic, ty, false)?);
                        values = vec![product, *values.get(2)?];
                    }
                    values.push(if takes_carry {
                        Value::Register(CARRY)
                    } else {
                        self.constant(0)
                    });
                    let (sum, carry) = integer::with_carry(name, ty)?;
                    let sum = self.derive(&values, sum);
                    self.compute(if sets_carry { CARRY } else { SINK }, &values, carry);
                    values = vec![sum];
                    lanewise(|[sum, ..]| sum)
                }
            }
        };
        self.compute(to, &values, alu);
        Some(())
    }

    fn set_predicate(
        &mut self,
        mnemonic: &mut Mnemonic,
        to: &Operand,
        sources: &[Operand],
    ) -> Option<()> {
        let ty = mnemonic.take_type()?;
        let values = self.values(sources, ty)?;
        let compare = match ty.class {
            Class::Float => float::compare(mnemonic, ty)?,
            _ => integer::compare(mnemonic, ty)?,
        };
        let combine: fn(u64, u64) -> u64 = match (mnemonic.take_any(&["and", "or", "xor"]), to) {
            (None, Operand::Register(to)) => {
                self.compute(*to, &values, compare);
                return Some(());
            }
            (None, _) => |a, _| a,
            (Some("and"), _) => |a, b| a & b,
            (Some("or"), _) => |a, b| a | b,
            (Some(_), _) => |a, b| a ^ b,
        };
        let (holds, fails) = to.register_pair()?;
        let other = self.derive(&values, lanewise(|[_, _, other, _]| other));
        let inputs = [self.derive(&values, compare), other];
        self.compute(fails.unwrap_or(SINK), &inputs, lanewise(move |[a, b, ..]| combine(!a, b)));
        self.compute(holds, &inputs, lanewise(move |[a, b, ..]| combine(a, b)));
        Some(())
    }

    fn unpack(&mut self, ty: Type, parts: &[Operand], whole: &Operand) -> Option<()> {
        let width = ty.bits.checked_div(parts.len() as u32)?;
        let whole = self.value(whole, ty)?;
        for (index, part) in (0..).zip(parts) {
            self.compute(part.register()?, &[whole], lanewise(move |[a, ..]| a >> (index * width)));
        }
        Some(())
    }

    fn pack(&mut self, ty: Type, whole: &Operand, parts: &[Operand]) -> Option<()> {
        let count = parts.len();
        let part = Type { class: Class::Unsigned, bits: ty.bits.checked_div(count as u32)? };
        let values = self.values(parts, part)?;
        let join = move |parts: [u64; 4]| {
            parts[..count]
                .iter()
                .rfold(0u64, |high, &low| high.unbounded_shl(part.bits) | part.truncate(low))
        };
        self.compute(whole.register()?, &values, lanewise(join));
        Some(())
    }

    fn space(&self, mnemonic: &mut Mnemonic) -> Space {
        let space = mnemonic.take_with(|text| match text {
            "global" | "const" => Some(Space::Global),
            "shared" | "shared::cta" => Some(Space::Shared),
            "param" if self.is_kernel => Some(Space::Parameter),
            "local" | "param" => Some(Space::Local),
            _ => None,
        });
        space.unwrap_or(Space::Generic)
    }

    fn address(&mut self, mnemonic: &mut Mnemonic, operand: &Operand) -> Option<Address> {
        let Operand::Memory(ref base, offset) = *operand else { return None };
        let stated = self.space(mnemonic);
        let (space, base) = match **base {
            Operand::Variable(space, slot) => (space, self.constant(slot.offset as u64)),
            _ => (stated, self.value(base, Type::U64)?),
        };
        Some(Address { space, base, offset })
    }

    fn access(&mut self, mnemonic: &mut Mnemonic, operands: &[Operand]) -> Option<Op> {
        if operands.is_empty() {
            return matches!(mnemonic.name, "membar" | "fence").then_some(Op::Fence);
        }
        let ty = mnemonic.take_type()?;
        let (to, address, sources) = match (mnemonic.name, operands) {
            ("ld" | "ldu", [to, address]) => {
                mnemonic.take_any(&["v2", "v4"]);
                let to = to.elements().iter().map(Operand::register).collect::<Option<Vec<_>>>()?;
                let address = self.address(mnemonic, address)?;
                return to.len().is_power_of_two().then_some(Op::Load { to, address, ty });
            }
            ("st", [address, from]) => {
                mnemonic.take_any(&["v2", "v4"]);
                let values = self.values(from.elements(), ty)?;
                let address = self.address(mnemonic, address)?;
                return values.len().is_power_of_two().then_some(Op::Store { values, address, ty });
            }
            ("atom", [to, address, sources @ ..]) => (to.register()?, address, sources),
            ("red", [address, sources @ ..]) => (SINK, address, sources),
            _ => return None,
        };
        let values = self.values(sources, ty)?;
        let update = match ty.class {
            Class::Float => mnemonic.take("add").then(|| float::atomic_add(ty))?,
            _ => integer::atomic(mnemonic, ty)?,
        };
        let (address, operands) = (self.address(mnemonic, address)?, [values[0], *values.last()?]);
        Some(Op::Atomic { to, address, ty, operands, update })
    }

    fn control(&mut self, mnemonic: &mut Mnemonic, operands: &[Operand]) -> Option<Control> {
        mnemonic.ignore(&["uni", "sync", "aligned", "cta", "b32", "u32", "pred"]);
        let is_for_warp = mnemonic.take("warp");
        match mnemonic.name {
            "ret" => Some(Control::Return),
            "exit" => Some(Control::Exit),
            "trap" => Some(Control::Trap),
            "nanosleep" => Some(Control::Sleep),
            "call" => self.call(operands),
            "bar" | "barrier" if !is_for_warp => self.barrier(mnemonic, operands),
            _ => self.collective(mnemonic, operands),
        }
    }

    fn call(&mut self, operands: &[Operand]) -> Option<Control> {
        let (result, rest) = match operands {
            [results @ Operand::List(_), rest @ ..] => (results.frame_slots()?.pop(), rest),
            _ => (None, operands),
        };
        let arguments = match rest.get(1) {
            Some(arguments @ Operand::List(_)) => arguments.frame_slots()?,
            _ => Vec::new(),
        };
        Some(Control::Call { target: self.value(rest.first()?, Type::U64)?, arguments, result })
    }

    fn barrier(&mut self, mnemonic: &mut Mnemonic, mut operands: &[Operand]) -> Option<Control> {
        let mut tally = None;
        if mnemonic.take("red") {
            let [to, middle @ .., predicate] = operands else { return None };
            let result: fn(u32, u32) -> u32 = match mnemonic.take_any(&["popc", "and", "or"])? {
                "popc" => |count, _| count,
                "and" => |count, threads| (count == threads).into(),
                _ => |count, _| (count != 0).into(),
            };
            tally = Some(Tally {
                to: to.register()?,
                predicate: self.value(predicate, Type::U32)?,
                result,
            });
            operands = middle;
        }
        let values = self.values(operands, Type::U32)?;
        Some(Control::Barrier { id: values[0], threads: values.get(1).copied(), tally })
    }

    fn collective(&mut self, mnemonic: &mut Mnemonic, operands: &[Operand]) -> Option<Control> {
        let (members, operands) = operands.split_last()?;
        let members = self.value(members, Type::U32)?;
        let Some((to, sources)) = operands.split_first() else {
            // `bar.warp.sync` is a vote whose outcome nobody reads.
            let kind = Collective::Vote(|_, _| 0);
            return Some(Control::Collective { members, value: members, to: SINK, kind });
        };
        let (to, in_range) = to.register_pair()?;
        let values = self.values(sources, Type::U32)?;
        let kind = match values[..] {
            [_, lane, bounds] => {
                let mode = mnemonic.take_with(|text| match text {
                    "up" => Some(Shuffle::Up),
                    "down" => Some(Shuffle::Down),
                    "bfly" => Some(Shuffle::Butterfly),
                    "idx" => Some(Shuffle::Index),
                    _ => None,
                })?;
                Collective::Shuffle { mode, lane, bounds, in_range: in_range.unwrap_or(SINK) }
            }
            _ => Collective::Vote(match mnemonic.take_any(&["ballot", "all", "any"])? {
                "ballot" => |ayes, _| ayes,
                "all" => |ayes, voters| (ayes == voters).into(),
                _ => |ayes, _| (ayes != 0).into(),
            }),
        };
        Some(Control::Collective { members, value: values[0], to, kind })
    }
}
