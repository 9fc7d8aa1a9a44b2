//! The scalar semantics of every operation. Machine code is tested against these definitions.
//!
//! Integers and `Bool` are held as `i64`, and floats as `f64`. Each result is wrapped or rounded to
//! a value that its own dtype can represent.

use firesteel_ir::{Binary, DType, Literal, Reduce, Unary};
use half::{bf16, f16};

/// An `i64`, or the bits of an `f64`. The dtype, which is passed separately, says which.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Element(pub i64);

unsafe extern "C" {
    safe fn erf(x: f64) -> f64;
}

// MinGW's own versions are wrong for huge angles, and inexact for large powers. Declared here, these take their place in the link.
#[cfg(all(windows, target_env = "gnu"))]
#[link(name = "ucrtbase", kind = "raw-dylib")]
#[expect(dead_code, reason = "the standard library calls them")]
unsafe extern "C" {
    fn sin(x: f64) -> f64;
    fn cos(x: f64) -> f64;
    fn tan(x: f64) -> f64;
    fn pow(x: f64, y: f64) -> f64;
    fn sinf(x: f32) -> f32;
    fn cosf(x: f32) -> f32;
    fn tanf(x: f32) -> f32;
}

impl Element {
    #[inline(always)]
    pub fn float(self) -> f64 {
        f64::from_bits(self.0 as u64)
    }

    /// Rounds to `dtype`. Half types are rounded to `f32` first, as in eager.
    #[inline(always)]
    pub fn rounded(value: f64, dtype: DType) -> Self {
        let value = match dtype {
            DType::F16 => f16::from_f32(value as f32).to_f64(),
            DType::BF16 => bf16::from_f32(value as f32).to_f64(),
            DType::F32 => f64::from(value as f32),
            _ => value,
        };
        Self(value.to_bits() as i64)
    }

    #[inline(always)]
    pub fn wrapped(value: i64, dtype: DType) -> Self {
        Self(match dtype {
            DType::Bool => value & 1,
            DType::U8 => (value as u8).into(),
            DType::I8 => (value as i8).into(),
            DType::I16 => (value as i16).into(),
            DType::I32 => (value as i32).into(),
            _ => value,
        })
    }

    pub fn literal(literal: &Literal, dtype: DType, symbols: &[i64]) -> Self {
        match literal {
            Literal::Int(size) => Self(size.eval(symbols)).cast(DType::I64, dtype),
            Literal::Float(value) => Self::rounded(value.0, DType::F64).cast(DType::F64, dtype),
        }
    }

    /// The result of reducing no elements.
    pub fn identity(op: Reduce, dtype: DType) -> Self {
        let infinities = [f64::NEG_INFINITY, f64::INFINITY].map(|limit| limit.to_bits() as i64);
        let [least, greatest] = dtype.limits().unwrap_or(infinities);
        match op {
            Reduce::Sum => Self(0),
            Reduce::Prod => Self(1).cast(DType::I64, dtype),
            Reduce::Max | Reduce::ArgMax => Self(least),
            Reduce::Min | Reduce::ArgMin => Self(greatest),
        }
    }

    /// Converts between dtypes. A float that is out of range for an integer converts as the
    /// processor does it, and so as in eager: to an `i32` or `i64` that is then wrapped to the target
    /// dtype. That is the nearest one on Arm, and the least one on x86.
    #[inline(always)]
    pub fn cast(self, from: DType, to: DType) -> Self {
        match (from.is_float(), to) {
            (true, DType::Bool) => Self((self.float() != 0.0).into()),
            (false, DType::Bool) => Self((self.0 != 0).into()),
            (true, _) if to.is_float() => Self::rounded(self.float(), to),
            (false, DType::F64) => Self::rounded(self.0 as f64, to),
            (false, _) if to.is_float() => Self::rounded((self.0 as f32).into(), to),
            (true, _) => {
                let (nearest, least) = match to {
                    DType::I64 | DType::U8 => (self.float() as i64, i64::MIN),
                    _ => ((self.float() as i32).into(), i32::MIN.into()),
                };
                let fits = self.float().abs() < -(least as f64);
                let saturates = cfg!(target_arch = "aarch64");
                Self::wrapped(if fits || saturates { nearest } else { least }, to)
            }
            (false, _) => Self::wrapped(self.0, to),
        }
    }

    #[inline(always)]
    pub fn unary(self, op: Unary, dtype: DType) -> Self {
        if !dtype.is_float() {
            let value = match op {
                Unary::Neg => self.0.wrapping_neg(),
                Unary::Abs => self.0.wrapping_abs(),
                Unary::Not => !self.0,
                _ => self.0,
            };
            return Self::wrapped(value, dtype);
        }
        let x = self.float();
        let value = match op {
            Unary::Neg => -x,
            Unary::Abs => x.abs(),
            Unary::Not => x,
            Unary::Floor => x.floor(),
            Unary::Ceil => x.ceil(),
            Unary::Trunc => x.trunc(),
            Unary::Round => x.round_ties_even(),
            Unary::Sqrt => x.sqrt(),
            Unary::Exp => x.exp(),
            Unary::Expm1 => x.exp_m1(),
            Unary::Log => x.ln(),
            Unary::Log1p => x.ln_1p(),
            Unary::Sin => x.sin(),
            Unary::Cos => x.cos(),
            Unary::Tanh => x.tanh(),
            Unary::Erf => erf(x),
        };
        Self::rounded(value, dtype)
    }

    /// `dtype` is the dtype of the operands. A comparison gives a `Bool`.
    #[inline(always)]
    pub fn binary(self, op: Binary, other: Self, dtype: DType) -> Self {
        if op.is_comparison() {
            let holds = if dtype.is_float() {
                compare(op, self.float(), other.float())
            } else {
                compare(op, self.0, other.0)
            };
            Self(holds.into())
        } else if dtype.is_float() {
            Self::rounded(float_binary(op, self.float(), other.float()), dtype)
        } else {
            Self::wrapped(integer_binary(op, self.0, other.0), dtype)
        }
    }

    /// # Safety
    /// `pointer` is valid for reading one `dtype`.
    #[inline(always)]
    pub unsafe fn read(pointer: *const u8, dtype: DType) -> Self {
        let float = |value| Self::rounded(value, DType::F64);
        // SAFETY: the caller's promise.
        unsafe {
            match dtype {
                DType::Bool => Self((pointer.read() != 0).into()),
                DType::U8 => Self(pointer.read().into()),
                DType::I8 => Self(pointer.cast::<i8>().read().into()),
                DType::I16 => Self(pointer.cast::<i16>().read_unaligned().into()),
                DType::I32 => Self(pointer.cast::<i32>().read_unaligned().into()),
                DType::I64 | DType::F64 => Self(pointer.cast::<i64>().read_unaligned()),
                DType::F16 => float(pointer.cast::<f16>().read_unaligned().to_f64()),
                DType::BF16 => float(pointer.cast::<bf16>().read_unaligned().to_f64()),
                DType::F32 => float(pointer.cast::<f32>().read_unaligned().into()),
                DType::C64 | DType::C128 => unreachable!("no kernel sees complex numbers"),
            }
        }
    }

    /// # Safety
    /// `pointer` is valid for writing one `dtype`.
    #[inline(always)]
    pub unsafe fn write(self, pointer: *mut u8, dtype: DType) {
        // SAFETY: the caller's promise.
        unsafe {
            match dtype {
                DType::Bool | DType::U8 | DType::I8 => pointer.write(self.0 as u8),
                DType::I16 => pointer.cast::<i16>().write_unaligned(self.0 as i16),
                DType::I32 => pointer.cast::<i32>().write_unaligned(self.0 as i32),
                DType::I64 | DType::F64 => pointer.cast::<i64>().write_unaligned(self.0),
                DType::F16 => {
                    pointer.cast::<f16>().write_unaligned(f16::from_f32(self.float() as f32))
                }
                DType::BF16 => {
                    pointer.cast::<bf16>().write_unaligned(bf16::from_f32(self.float() as f32))
                }
                DType::F32 => pointer.cast::<f32>().write_unaligned(self.float() as f32),
                DType::C64 | DType::C128 => unreachable!("no kernel sees complex numbers"),
            }
        }
    }
}

/// The operation that combines two partial results of a reduction.
pub fn combining_op(op: Reduce, dtype: DType) -> Binary {
    match (op, dtype) {
        (Reduce::Sum | Reduce::Max | Reduce::ArgMax, DType::Bool) => Binary::Or,
        (_, DType::Bool) => Binary::And,
        (Reduce::Sum, _) => Binary::Add,
        (Reduce::Prod, _) => Binary::Mul,
        (Reduce::Max | Reduce::ArgMax, _) => Binary::Max,
        (Reduce::Min | Reduce::ArgMin, _) => Binary::Min,
    }
}

#[inline(always)]
fn compare<T: PartialOrd>(op: Binary, a: T, b: T) -> bool {
    match op {
        Binary::Eq => a == b,
        Binary::Ne => a != b,
        Binary::Lt => a < b,
        _ => a <= b,
    }
}

#[inline(always)]
fn float_binary(op: Binary, a: f64, b: f64) -> f64 {
    match op {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Rem => a % b,
        Binary::Max if a >= b || a.is_nan() => a,
        Binary::Min if a <= b || a.is_nan() => a,
        Binary::Pow => a.powf(b),
        Binary::CopySign => a.copysign(b),
        _ => b,
    }
}

#[inline(always)]
fn integer_binary(op: Binary, a: i64, b: i64) -> i64 {
    match op {
        Binary::Add => a.wrapping_add(b),
        Binary::Sub => a.wrapping_sub(b),
        Binary::Mul => a.wrapping_mul(b),
        Binary::Div if b != 0 => a.wrapping_div(b),
        Binary::Rem if b != 0 => a.wrapping_rem(b),
        Binary::Max => a.max(b),
        Binary::Min => a.min(b),
        Binary::And => a & b,
        Binary::Or => a | b,
        Binary::Xor => a ^ b,
        Binary::Shl if (0..64).contains(&b) => a << b,
        Binary::Shr => a >> (b as u64).min(63),
        _ => 0,
    }
}
