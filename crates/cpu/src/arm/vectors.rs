//! Emits NEON instructions. Masks are ordinary vectors, and there are no masked loads or stores.
//!
//! Registers 0, 1 and 2 receive spilled or constant operands, and 3 holds intermediate values. A
//! result may share a register with an operand, so a sequence of several instructions writes only
//! to these temporaries until its last instruction.

use firesteel_ir::Binary;

use super::{Emitter, FIRST, SP, Transfer};
use crate::vector::Lane::{self, F32, F64, I32, I64, M32, M64};
use crate::vector::allocate::Home;
use crate::vector::{Instruction, Op, Reg, Rounding};

const WORK: u8 = 3;
/// Chooses the upper half of a register for an instruction that widens or narrows.
const UPPER: u32 = 1 << 30;

const AND: u32 = 0x4E20_1C00;
const ORR: u32 = 0x4EA0_1C00;
const NOT: u32 = 0x6E20_5800;
/// `d = if d { n } else { m }`, bit by bit.
const BSL: u32 = 0x6E60_1C00;
const SQXTN_TO_WORDS: u32 = 0x0EA1_4800;
const XTN_TO_HALVES: u32 = 0x0E61_2800;
const UXTL_FROM_HALVES: u32 = 0x2F10_A400;

// The opcodes below are ORed with `size(lane)`.
const FCMGT: u32 = 0x6EA0_E400;
const FCVTZS: u32 = 0x4EA1_B800;
const CMHI: u32 = 0x6EA0_3400;

/// The bit that switches an instruction from four 32-bit lanes to two 64-bit lanes.
fn size(lane: Lane) -> u32 {
    u32::from(lane.is_wide()) << 22
}

/// The opcode of `op`, if it is a single instruction.
fn simple(op: Op, lane: Lane) -> Option<u32> {
    let bits = match (op, lane) {
        (Op::And, _) => return Some(AND),
        (Op::Or, _) => return Some(ORR),
        (Op::Xor, _) => return Some(0x6E20_1C00),
        (Op::Add, F32 | F64) => 0x4E20_D400,
        (Op::Sub, F32 | F64) => 0x4EA0_D400,
        (Op::Mul, F32 | F64) => 0x6E20_DC00,
        (Op::Div, F32 | F64) => 0x6E20_FC00,
        (Op::Sqrt, F32 | F64) => 0x6EA1_F800,
        (Op::Round(Rounding::Nearest), _) => 0x4E21_8800,
        (Op::Round(Rounding::Down), _) => 0x4E21_9800,
        (Op::Round(Rounding::Up), _) => 0x4EA1_8800,
        (Op::Round(Rounding::TowardZero), _) => 0x4EA1_9800,
        (Op::Compare(Binary::Eq), F32 | F64) => 0x4E20_E400,
        (Op::Convert(I32), F32) => 0x4E21_D800,
        (Op::Add, I32 | I64) => 0x4EA0_8400,
        (Op::Sub, I32 | I64) => 0x6EA0_8400,
        (Op::Mul, I32) => 0x4EA0_9C00,
        (Op::Min, I32) => 0x4EA0_6C00,
        (Op::Max, I32) => 0x4EA0_6400,
        (Op::Compare(Binary::Eq), I32 | I64) => 0x6EA0_8C00,
        _ => return None,
    };
    Some(bits | size(lane))
}

impl Emitter<'_> {
    fn load_words(&mut self, to: u8, words: [u32; 4]) -> u8 {
        match self.pool.iter_mut().find(|entry| entry.0 == words) {
            Some(entry) => entry.1.push(self.code.len()),
            None => self.pool.push((words, vec![self.code.len()])),
        }
        self.put(0x9C00_0000, to, 0, 0);
        to
    }

    fn load_splat(&mut self, to: u8, lane: Lane, bits: u64) -> u8 {
        let high = if lane.is_wide() { bits >> 32 } else { bits };
        self.load_words(to, [bits, high, bits, high].map(|word| word as u32))
    }

    fn words(&self, reg: Reg) -> Option<[u32; 4]> {
        let Op::Constant(index) = self.function.regs[reg].op else { return None };
        self.function.constants[index as usize].first_chunk().copied()
    }

    fn register(&mut self, reg: Reg, spare: u8) -> u8 {
        match self.allocation.homes[reg] {
            Home::Register(register) => register,
            Home::Nowhere => self.load_words(spare, self.words(reg).unwrap_or_default()),
            Home::Frame(offset) => {
                self.transfer(Transfer::vector(16, true), spare, SP, offset);
                spare
            }
        }
    }

    fn copy(&mut self, to: u8, from: u8) {
        if to != from {
            self.put(ORR, to, from, from);
        }
    }

    fn fetch(&mut self, to: u8, reg: Reg) {
        let from = self.register(reg, to);
        self.copy(to, from);
    }

    pub(super) fn first_lane(&mut self, to: u8, a: Reg) {
        let a = self.register(a, 0);
        self.put(0x9E66_0000, to, a, 0);
    }

    pub(super) fn vector(&mut self, instruction: &Instruction) -> Option<()> {
        let lane = instruction.lane;
        let home = instruction.result.map(|reg| self.allocation.homes[reg]);
        let to = match home {
            Some(Home::Nowhere) => return Some(()),
            Some(Home::Register(register)) => register,
            _ => 0,
        };
        let memory = instruction.memory.map(|memory| self.address(memory));
        let duplicate = 0x4E00_0400 | (lane.bytes() as u32) << 16;
        match (instruction.op, &instruction.args[..]) {
            (Op::Constant(_), _) => _ = self.load_words(to, self.words(instruction.result?)?),
            (Op::Move, &[a]) => self.fetch(to, a),
            (Op::Load { bytes, signed }, []) => {
                self.transfer(Transfer::vector(4 * bytes.min(4), true), to, memory?.0, memory?.1);
                for from in [1, 2].into_iter().filter(|&from| from >= bytes) {
                    self.put(
                        0x0F00_A400 | u32::from(!signed) << 29 | u32::from(from) << 19,
                        to,
                        to,
                        0,
                    );
                }
            }
            (Op::Store { bytes }, &[a]) => {
                let mut a = self.register(a, 0);
                for half in [2, 1].into_iter().filter(|&half| half >= bytes) {
                    self.put(0x0E21_2800 | u32::from(half - 1) << 22, 0, a, 0);
                    a = 0;
                }
                self.transfer(Transfer::vector(4 * bytes.min(4), false), a, memory?.0, memory?.1);
            }
            (Op::Broadcast, _) => {
                self.transfer(Transfer::vector(lane.bytes() as u8, true), to, memory?.0, memory?.1);
                self.put(duplicate, to, to, 0);
            }
            (Op::Splat, &[a]) => {
                let a = self.scalar_register(a, FIRST);
                self.put(duplicate | 0x800, to, a, 0);
            }
            (Op::Shuffle, &[a, b, table]) => {
                self.fetch(0, a);
                self.fetch(1, b);
                self.load_words(2, self.words(table)?.map(|word| word * 0x0404_0404 + 0x0302_0100));
                // tbl, from two registers
                self.put(0x4E00_2000, to, 0, 2);
            }
            (op, &[a, b, c]) => {
                let (bits, start, a, b) = match op {
                    Op::MulAdd => (0x4E20_CC00 | size(lane), c, a, b),
                    Op::Select => (BSL, a, b, c),
                    _ => return None,
                };
                let a = self.register(a, 1);
                let b = self.register(b, 2);
                let sum = if to == a || to == b { WORK } else { to };
                self.fetch(sum, start);
                self.put(bits, sum, a, b);
                self.copy(to, sum);
            }
            (op, &[a]) => {
                let a = self.register(a, 0);
                self.unary(op, lane, to, a)?;
            }
            (op @ (Op::Shl | Op::ShrUnsigned | Op::ShrSigned), &[a, count]) => {
                self.shift(op, lane, to, a, count)
            }
            (op, &[a, b]) => {
                let a = self.register(a, 0);
                let b = self.register(b, 1);
                self.binary(op, lane, to, a, b)?;
            }
            _ => return None,
        }
        if let Some(Home::Frame(offset)) = home {
            self.transfer(Transfer::vector(16, false), to, SP, offset);
        }
        Some(())
    }

    fn unary(&mut self, op: Op, lane: Lane, to: u8, a: u8) -> Option<()> {
        match (op, lane) {
            (Op::IfAny, _) => {
                self.put(XTN_TO_HALVES, 0, a, 0);
                self.put(0x9E66_0000, FIRST, 0, 0);
                // cbz
                self.open_branch(0xB400_0000 | u32::from(FIRST));
            }
            (Op::Convert(F32), I32) => self.put(FCVTZS, to, a, 0),
            (Op::Widen { from, high }, _) => {
                let bits = if from == F32 { 0x0E61_7800 } else { 0x0F20_A400 };
                self.put(bits | if high { UPPER } else { 0 }, to, a, 0);
                if (from, lane) == (I32, F64) {
                    self.put(simple(Op::Convert(I32), F32)? | size(F64), to, to, 0);
                }
            }
            (Op::FromHalf, _) => {
                self.put(XTN_TO_HALVES, to, a, 0);
                self.put(0x0E21_7800, to, to, 0);
            }
            (Op::ToHalf, _) => {
                self.put(0x0E21_6800, to, a, 0);
                self.put(UXTL_FROM_HALVES, to, to, 0);
            }
            _ => self.put(simple(op, lane)?, to, a, 0),
        }
        Some(())
    }

    fn binary(&mut self, op: Op, lane: Lane, to: u8, a: u8, b: u8) -> Option<()> {
        // uzp1
        let low_words = 0x4E80_1800;
        match (op, lane) {
            (Op::Min | Op::Max, F32 | F64) => {
                let (greater, lesser) = if op == Op::Max { (a, b) } else { (b, a) };
                self.put(FCMGT | size(lane), WORK, greater, lesser);
                self.put(BSL, WORK, a, b);
                self.copy(to, WORK);
            }
            (Op::Compare(Binary::Ne), _) => {
                self.put(simple(Op::Compare(Binary::Eq), lane)?, to, a, b);
                self.put(NOT, to, to, 0);
            }
            (Op::Compare(Binary::Lt), _) => {
                self.put(if lane.is_float() { FCMGT } else { 0x4EA0_3400 } | size(lane), to, b, a)
            }
            (Op::Compare(Binary::Le), _) => {
                self.put(
                    if lane.is_float() { 0x6E20_E400 } else { 0x4EA0_3C00 } | size(lane),
                    to,
                    b,
                    a,
                );
            }
            (Op::MulHalves, _) => {
                self.put(low_words, 2, a, a);
                self.put(low_words, WORK, b, b);
                // umull
                self.put(0x2EA0_C000, to, 2, WORK);
            }
            (Op::Narrow(I64 | M64), I32 | M32) => self.put(low_words, to, a, b),
            (Op::Narrow(F64), F32) => {
                self.put(0x0E61_6800, WORK, a, 0);
                self.put(0x0E61_6800 | UPPER, WORK, b, 0);
                self.copy(to, WORK);
            }
            (Op::Narrow(F64), I32) => {
                self.put(FCVTZS | size(F64), WORK, a, 0);
                self.put(FCVTZS | size(F64), 2, b, 0);
                self.put(SQXTN_TO_WORDS, WORK, WORK, 0);
                self.put(SQXTN_TO_WORDS | UPPER, WORK, 2, 0);
                self.copy(to, WORK);
            }
            _ => self.put(simple(op, lane)?, to, a, b),
        }
        Some(())
    }

    /// NEON reads only the low byte of a shift count, and shifts right if it is negative. So counts
    /// are clamped to 64, and negated for right shifts.
    fn shift(&mut self, op: Op, lane: Lane, to: u8, a: Reg, count: Reg) {
        let direction = if op == Op::Shl { 1 } else { -1 };
        if let Some(words) = self.words(count) {
            let is_large =
                |word: usize| words[word] > 64 || (lane.is_wide() && words[word | 1] != 0);
            self.load_words(
                WORK,
                std::array::from_fn(|word| {
                    (direction * if is_large(word) { 64 } else { words[word] as i32 }) as u32
                }),
            );
        } else {
            let count = self.register(count, 1);
            let most = self.load_splat(2, lane, 64);
            self.put(CMHI | size(lane), WORK, count, most);
            self.put(BSL, WORK, most, count);
            if direction < 0 {
                // neg
                self.put(0x6EA0_B800 | size(lane), WORK, WORK, 0);
            }
        }
        let a = self.register(a, 0);
        self.put(0x4EA0_4400 | u32::from(op != Op::ShrSigned) << 29 | size(lane), to, a, WORK);
    }
}
