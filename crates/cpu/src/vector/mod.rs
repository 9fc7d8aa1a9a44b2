//! The vector IR: a list of instructions on virtual registers, with structured control flow.
//!
//! One instruction is about one machine instruction on any target. [`Builder`] places instructions
//! in blocks, and [`Value`] spreads an operation over as many registers as its lanes need.

pub mod allocate;
mod builder;
mod print;
mod simplify;
mod value;

pub use builder::Builder;
use cranelift_entity::{PrimaryMap, entity_impl};
use firesteel_ir::Binary;
use smallvec::SmallVec;
pub use value::{MAX_GROUPS, Value};

/// A virtual register.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Default)]
pub struct Reg(u32);
entity_impl!(Reg, "r");

/// The contents of a constant register. A true lane of a mask has all its bits set.
pub type Words = [u32; 16];

/// The element type of a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lane {
    /// One 64-bit integer, for addresses and counters.
    Scalar,
    I32,
    I64,
    F32,
    F64,
    /// A mask, with a truth value for each 32-bit lane.
    M32,
    M64,
}

impl Lane {
    pub const fn is_wide(self) -> bool {
        matches!(self, Self::I64 | Self::F64 | Self::M64)
    }

    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64)
    }

    pub const fn is_mask(self) -> bool {
        matches!(self, Self::M32 | Self::M64)
    }

    pub const fn mask(self) -> Self {
        if self.is_wide() { Self::M64 } else { Self::M32 }
    }

    pub const fn integer(self) -> Self {
        if self.is_wide() { Self::I64 } else { Self::I32 }
    }

    pub const fn bytes(self) -> usize {
        if self.is_wide() { 8 } else { 4 }
    }
}

/// The address `base + index * scale + offset`. With no base, it is in the function's stack frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Memory {
    pub base: Option<Reg>,
    /// The scale is 1, 2, 4 or 8.
    pub index: Option<(Reg, u8)>,
    pub offset: i32,
}

impl Memory {
    pub fn at(base: Reg) -> Self {
        Self { base: Some(base), index: None, offset: 0 }
    }

    pub fn plus(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes as i32, ..self }
    }

    pub fn indexed(self, index: Reg, scale: usize) -> Self {
        Self { index: Some((index, scale as u8)), ..self }
    }
}

/// A rounding mode. The discriminants are x86's encodings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rounding {
    Nearest = 0,
    Down = 1,
    Up = 2,
    TowardZero = 3,
}

/// The argument of a routine that [`Op::Call`] runs.
#[repr(C, align(64))]
pub struct Operands {
    /// The first operand of each lane, to be replaced by its result.
    pub first: [u64; 16 * MAX_GROUPS],
    pub second: [u64; 16 * MAX_GROUPS],
    pub count: usize,
}

/// A Rust function that generated code calls for rare slow cases, such as `sin` of a huge angle.
pub type Routine = kernel_abi!(type (&mut Operands));

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// The function's only argument. This must be the first instruction.
    Entry,
    /// A scalar constant.
    Integer(i64),
    /// An entry of [`Function::constants`].
    Constant(u32),
    /// A copy. Apart from a loop counter's `Add`, only this operation may redefine a register.
    Move,

    /// Loads consecutive elements of `bytes` each, and extends them to the lane's width. If a mask
    /// is passed, the lanes outside it become zero and their memory is not touched.
    Load {
        bytes: u8,
        signed: bool,
    },
    /// Stores the first argument, with each lane truncated to `bytes`. An optional second argument
    /// is a mask.
    Store {
        bytes: u8,
    },
    /// A non-temporal store of a whole register to an aligned address. Other threads see the data
    /// once the function has returned.
    Stream,
    /// Prefetches a cache line into L2. The address need not be valid.
    Prefetch,
    /// One element from memory, in every lane.
    Broadcast,
    /// Loads from a vector of indices of the given lane type, under a mask of the same width. With
    /// `I64` indices, 32-bit results fill only the low half of the register.
    Gather(Lane),
    /// A scalar in every lane.
    Splat,
    /// The low 64 bits, as a scalar.
    FirstLane,
    /// Picks 32-bit words from the first two arguments, joined end to end. The third argument is a
    /// constant table of word indices.
    Shuffle,

    Add,
    Sub,
    Mul,
    /// The unsigned 64-bit product of the low 32 bits of each lane.
    MulHalves,
    Div,
    /// `a * b + c`, rounded once.
    MulAdd,
    /// `if a < b { a } else { b }`
    Min,
    /// `if a > b { a } else { b }`
    Max,
    Sqrt,
    Round(Rounding),
    /// `a * 2^b`, where `b` is a float with an integer value.
    Scale,
    And,
    Or,
    Xor,
    /// In all shifts, counts are unsigned, and large ones shift every bit out.
    Shl,
    ShrUnsigned,
    ShrSigned,
    /// Gives a mask.
    Compare(Binary),
    /// `if mask { a } else { b }`
    Select,

    /// Converts from the given lane type to another of the same width. A float truncates to an
    /// integer, and one that is out of range gives what [`crate::element::Element::cast`] says.
    Convert(Lane),
    /// Converts the low or the high half of the lanes to 64 bits.
    Widen {
        from: Lane,
        high: bool,
    },
    /// Converts the lanes of two registers to 32 bits.
    Narrow(Lane),
    /// Converts the bits of an `f16`, held in an `I32` lane, to an `f32`.
    FromHalf,
    ToHalf,

    /// Calls the [`Routine`] at this address on the [`Operands`] in the instruction's memory. All
    /// registers are preserved.
    Call(usize),
    /// Opens a block, closed by `End`, that runs if the first scalar is less than the second.
    IfLess,
    /// Opens a block, closed by `End`, that runs if any lane of the mask is true.
    IfAny,
    End,
    Loop,
    /// Jumps back to the matching `Loop` if the first scalar is less than the second.
    RepeatIfLess,
    Return,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Instruction {
    pub op: Op,
    /// The lane type of the result, or of the operands for comparisons, stores and branches.
    pub lane: Lane,
    pub result: Option<Reg>,
    pub args: SmallVec<[Reg; 3]>,
    pub memory: Option<Memory>,
}

impl Instruction {
    pub fn new(op: Op, lane: Lane, args: &[Reg]) -> Self {
        Self { op, lane, result: None, args: args.into(), memory: None }
    }

    pub fn on(self, memory: Memory) -> Self {
        Self { memory: Some(memory), ..self }
    }

    pub fn reads(&self) -> impl Iterator<Item = Reg> {
        let address = self
            .memory
            .map_or([None; 2], |memory| [memory.base, memory.index.map(|index| index.0)]);
        self.args.iter().copied().chain(address.into_iter().flatten())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct RegInfo {
    pub lane: Lane,
    /// The operation that first sets the register.
    pub op: Op,
    /// Whether the register may be assigned again.
    pub is_variable: bool,
}

#[derive(Debug, Default)]
pub struct Function {
    pub instructions: Vec<Instruction>,
    pub regs: PrimaryMap<Reg, RegInfo>,
    pub constants: Vec<Words>,
    /// The part of the stack frame that instructions address. The frame is aligned to 64 bytes.
    pub frame_bytes: usize,
}
