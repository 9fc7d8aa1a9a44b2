//! Emits x86-64 code for the System V calling convention, on every system. Control flow and scalar
//! instructions are here, and vector instructions are in [`vectors`].
//!
//! `RAX` and `R11` are never allocated. Spilled scalars and constants pass through them.

mod encode;
mod vectors;

use encode::{Assembler, Condition, Place, R11, RAX, RDI, RSP, opcode};
use firesteel_ir::Fault;

use crate::Target;
use crate::vector::allocate::{Allocation, Home, allocate};
use crate::vector::{Function, Instruction, Lane, Memory, Op, Reg};

const SCALARS: [u8; 13] = [1, 2, 6, 7, 8, 9, 10, 3, 5, 12, 13, 14, 15];
const CALLER_SAVED: &[u8] = SCALARS.split_at(7).0;
const CALLEE_SAVED: &[u8] = SCALARS.split_at(7).1;
const VECTORS: [u8; 29] = [
    3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27,
    28, 29, 30, 31,
];
const MASKS: [u8; 6] = [1, 2, 3, 4, 5, 6];
const PAGE: usize = 4096;

const LOAD: &[u8] = &[0x8B];
const STORE: &[u8] = &[0x89];
const LEA: &[u8] = &[0x8D];
const VZEROUPPER: &[u8] = &[0xC5, 0xF8, 0x77];
const SFENCE: &[u8] = &[0x0F, 0xAE, 0xF8];
const RET: &[u8] = &[0xC3];

pub fn emit(function: &Function, target: Target) -> Result<Vec<u8>, Fault> {
    let is_evex = target == Target::Avx512;
    let vectors = if is_evex { &VECTORS[..] } else { &VECTORS[..13] };
    let allocation = allocate(function, target, [&SCALARS, vectors, &MASKS]);
    let mut emitter = Emitter {
        code: Assembler::default(),
        function,
        allocation,
        is_evex,
        open: Vec::new(),
        calls: Vec::new(),
    };
    emitter.prologue();
    for instruction in &function.instructions {
        let done = if instruction.lane == Lane::Scalar {
            emitter.scalar(instruction)
        } else {
            emitter.vector(instruction)
        };
        done.ok_or_else(|| {
            Fault(format!(
                "{} has no {:?} on {:?}",
                target.name(),
                instruction.op,
                instruction.lane
            ))
        })?;
    }
    emitter.call_thunk(vectors);
    let length = emitter.code.position();
    let bytes = emitter.code.finish();
    target.log_code(&bytes[..length]);
    Ok(bytes)
}

struct Emitter<'a> {
    code: Assembler,
    function: &'a Function,
    allocation: Allocation,
    is_evex: bool,
    /// The start of each open loop, and the jump over each open conditional.
    open: Vec<usize>,
    calls: Vec<usize>,
}

impl Emitter<'_> {
    fn saved_registers(&self) -> impl DoubleEndedIterator<Item = u8> + use<> {
        let scalars = self.function.regs.iter().filter(|(_, info)| info.lane == Lane::Scalar);
        let used = scalars.fold(0u16, |used, (reg, _)| match self.allocation.homes[reg] {
            Home::Register(register) => used | 1 << register,
            _ => used,
        });
        CALLEE_SAVED.iter().copied().filter(move |register| used >> register & 1 == 1)
    }

    /// Saves registers and sets up an aligned frame. The stack pointer from before the alignment is
    /// stored just above the frame.
    fn prologue(&mut self) {
        self.saved_registers().for_each(|register| self.code.push(register));
        let bytes = self.allocation.frame_bytes;
        self.code.general(LOAD, RAX, Place::Register(RSP));
        self.code.with_number(0x81, 4, Place::Register(RSP), -64);
        // Probe each page in turn, so that a large frame cannot skip the stack's guard page.
        for page in 1..=(bytes + 64) / PAGE {
            self.code.general(STORE, RAX, Place::stack(-((page * PAGE) as i32)));
        }
        self.code.with_number(0x81, 5, Place::Register(RSP), bytes as i32 + 64);
        self.code.general(STORE, RAX, Place::stack(bytes as i32));
    }

    fn epilogue(&mut self) {
        if self.function.instructions.iter().any(|instruction| instruction.op == Op::Stream) {
            self.code.raw(SFENCE);
        }
        self.code.general(LOAD, RSP, Place::stack(self.allocation.frame_bytes as i32));
        self.saved_registers().rev().for_each(|register| self.code.pop(register));
        self.code.raw(VZEROUPPER);
        self.code.raw(RET);
    }

    /// Emits the thunk that every `Op::Call` goes through. It calls the routine in `RAX` on the
    /// memory at `R11`, and preserves every allocated register.
    fn call_thunk(&mut self, vectors: &[u8]) {
        if self.calls.is_empty() {
            return;
        }
        let start = self.code.position();
        self.calls.iter().for_each(|&call| self.code.link(call, start));
        let masks = if self.is_evex { &MASKS[..] } else { &[] };
        // With the return address these pushes take 64 bytes, so the stack stays aligned.
        CALLER_SAVED.iter().for_each(|&register| self.code.push(register));
        self.code.with_number(0x81, 5, Place::Register(RSP), 32 * 64);
        let transfer = |this: &mut Self, is_store: bool| {
            for &register in vectors {
                this.op(
                    opcode(0, 0x0F, 0x10 | u8::from(is_store)),
                    register,
                    0,
                    Place::stack(64 * i32::from(register)),
                );
            }
            for &mask in masks {
                this.code.vex(
                    opcode(0, 0x0F, 0x90 | u8::from(is_store)),
                    false,
                    mask,
                    0,
                    Place::stack(8 * i32::from(mask)),
                );
            }
        };
        transfer(self, true);
        self.code.general(LOAD, RDI, Place::Register(R11));
        self.code.raw(VZEROUPPER);
        self.code.sized(4, &[0xFF], 2, Place::Register(RAX), &[]);
        transfer(self, false);
        self.code.with_number(0x81, 0, Place::Register(RSP), 32 * 64);
        CALLER_SAVED.iter().rev().for_each(|&register| self.code.pop(register));
        self.code.raw(RET);
    }

    fn small_integer(&self, reg: Reg) -> Option<i32> {
        if let Op::Integer(value) = self.function.regs[reg].op {
            value.try_into().ok()
        } else {
            None
        }
    }

    /// The location of a scalar. A constant is first loaded into `spare`.
    fn scalar_place(&mut self, reg: Reg, spare: u8) -> Place {
        if let Op::Integer(value) = self.function.regs[reg].op {
            self.code.set(spare, value);
            return Place::Register(spare);
        }
        self.place(reg)
    }

    fn scalar_register(&mut self, reg: Reg, spare: u8) -> u8 {
        match self.scalar_place(reg, spare) {
            Place::Register(register) => register,
            place => {
                self.code.general(LOAD, spare, place);
                spare
            }
        }
    }

    fn move_scalar(&mut self, to: u8, reg: Reg) {
        let place = self.scalar_place(reg, to);
        if place != Place::Register(to) {
            self.code.general(LOAD, to, place);
        }
    }

    /// The operand for `memory`. Forming it may overwrite `R11` and `RAX`, but the operand never
    /// refers to `RAX`, which stays free for the caller.
    fn address(&mut self, memory: Memory) -> Place {
        let base = memory.base.map_or(RSP, |base| self.scalar_register(base, R11));
        let index = memory.index.map(|(index, scale)| (self.scalar_register(index, RAX), scale));
        let place = Place::Memory { base, index, offset: memory.offset };
        if index.is_none_or(|index| index.0 != RAX) {
            return place;
        }
        self.code.general(LEA, R11, place);
        Place::Memory { base: R11, index: None, offset: 0 }
    }

    fn compare_scalars(&mut self, a: Reg, b: Reg) {
        let a = self.scalar_register(a, RAX);
        if let Some(number) = self.small_integer(b) {
            return self.code.with_number(0x81, 7, Place::Register(a), number);
        }
        let b = self.scalar_place(b, R11);
        self.code.general(&[0x3B], a, b);
    }

    /// Emits a scalar or control flow instruction. `None` if the target has no encoding for it.
    fn scalar(&mut self, instruction: &Instruction) -> Option<()> {
        let home = instruction.result.map(|reg| self.allocation.homes[reg]);
        let mut to = if let Some(Home::Register(register)) = home { register } else { RAX };
        let memory = instruction.memory.map(|memory| self.address(memory));
        match (instruction.op, &instruction.args[..]) {
            (Op::Integer(_), _) => return Some(()),
            (Op::Entry, _) => self.code.general(LOAD, to, Place::Register(RDI)),
            (Op::Move, &[a]) => self.move_scalar(to, a),
            (Op::Load { bytes: 1, .. }, _) => self.code.general(&[0x0F, 0xB6], to, memory?),
            (Op::Load { bytes: 2, .. }, _) => self.code.general(&[0x0F, 0xB7], to, memory?),
            (Op::Load { bytes, .. }, _) => self.code.sized(bytes, LOAD, to, memory?, &[]),
            (Op::Store { bytes }, &[a]) => {
                let a = self.scalar_register(a, RAX);
                self.code.sized(bytes, if bytes == 1 { &[0x88] } else { STORE }, a, memory?, &[]);
            }
            (Op::Prefetch, _) => self.code.sized(4, &[0x0F, 0x18], 2, memory?, &[]),
            (Op::ShrUnsigned, &[a, count]) => {
                let count = self.small_integer(count)? as u8;
                self.move_scalar(to, a);
                self.code.sized(8, &[0xC1], 5, Place::Register(to), &[count]);
            }
            (Op::FirstLane, &[a]) => self.first_lane(to, a),
            (Op::Add | Op::Sub | Op::Mul | Op::And | Op::Min, &[a, b]) => {
                to = self.arithmetic(instruction.op, to, a, b)
            }
            (Op::Call(routine), _) => {
                self.code.general(LEA, R11, memory?);
                self.code.set(RAX, routine as i64);
                self.calls.push(self.code.call());
            }
            (Op::IfLess, &[a, b]) => {
                self.compare_scalars(a, b);
                self.open.push(self.code.jump(Condition::NotLess));
            }
            (Op::End, _) => self.code.link(self.open.pop()?, self.code.position()),
            (Op::Loop, _) => self.open.push(self.code.position()),
            (Op::RepeatIfLess, &[a, b]) => {
                self.compare_scalars(a, b);
                let jump = self.code.jump(Condition::Less);
                self.code.link(jump, self.open.pop()?);
            }
            (Op::Return, &[a]) => {
                self.move_scalar(RAX, a);
                self.epilogue();
            }
            _ => return None,
        }
        match home {
            Some(Home::Frame(offset)) => self.code.general(STORE, to, Place::stack(offset)),
            Some(Home::Register(register)) if register != to => {
                self.code.general(LOAD, register, Place::Register(to))
            }
            _ => {}
        }
        Some(())
    }

    /// Emits a two-operand scalar operation. Returns the register that holds the result, which is
    /// `to` unless that would overwrite an operand too early.
    fn arithmetic(&mut self, op: Op, to: u8, a: Reg, b: Reg) -> u8 {
        let is_in_the_way = |reg| self.allocation.homes[reg] == Home::Register(to);
        let swap = op != Op::Sub && (is_in_the_way(b) || self.small_integer(a).is_some());
        let (a, b) = if swap { (b, a) } else { (a, b) };
        let to = if is_in_the_way(b) { RAX } else { to };
        match (op, self.small_integer(b)) {
            (Op::Add, Some(offset)) => {
                let base = self.scalar_register(a, RAX);
                self.code.general(LEA, to, Place::Memory { base, index: None, offset });
            }
            (Op::Mul, Some(factor)) => {
                let a = self.scalar_place(a, RAX);
                self.code.with_number(0x69, to, a, factor);
            }
            _ => {
                self.move_scalar(to, a);
                let b = self.scalar_place(b, R11);
                match op {
                    Op::Add => self.code.general(&[0x03], to, b),
                    Op::Sub => self.code.general(&[0x2B], to, b),
                    Op::And => self.code.general(&[0x23], to, b),
                    Op::Mul => self.code.general(&[0x0F, 0xAF], to, b),
                    _ => {
                        self.code.general(&[0x3B], to, b);
                        self.code.general(&[0x0F, 0x40 | Condition::Greater as u8], to, b);
                    }
                }
            }
        }
        to
    }
}
