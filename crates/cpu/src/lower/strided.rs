//! Elements that lie a few apart are moved as whole rows and shuffled, which is much quicker than lane by lane.

use firesteel_ir::{Binary, DType};

use super::memory::{Access, load_row, raw_lane, store_row};
use super::{Lowering, Step};
use crate::plan::NEAR_STRIDE;
use crate::vector::{Memory, Op, Reg, Value};

/// An access whose stride is known.
pub(super) struct Strided {
    first: Memory,
    dtype: DType,
    stride: i64,
    count: i64,
    /// How far the last active element is from the first, if some of the `count` lanes may be inactive.
    reach: Option<Reg>,
    /// The lanes of one register, and the 32-bit words of one lane.
    lanes: i64,
    words: usize,
}

impl Strided {
    /// The elements that a register's lanes address, counted from the lowest of them, and where that lies.
    fn elements(&self, register: usize) -> (Vec<i64>, Memory) {
        let first = register as i64 * self.lanes;
        let elements = (first..self.count.min(first + self.lanes)).map(|lane| lane * self.stride);
        let lowest = elements.clone().min().unwrap_or(0);
        (elements.map(|element| element - lowest).collect(), self.after(self.first, lowest))
    }

    fn after(&self, memory: Memory, elements: i64) -> Memory {
        Memory { offset: memory.offset + (elements * self.dtype.bytes() as i64) as i32, ..memory }
    }

    fn span(elements: &[i64]) -> i64 {
        elements.iter().max().map_or(0, |last| last + 1)
    }

    /// A table for a shuffle, from the lane that each lane takes.
    fn table(&self, source: impl Fn(usize) -> i64) -> impl Fn(usize) -> usize {
        let words = self.words;
        move |word| source(word / words) as usize * words + word % words
    }
}

impl<'b> Lowering<'b> {
    pub(super) fn strided(&self, access: &Access, step: Step, is_store: bool) -> Option<Strided> {
        let (builder, target, lane) = (self.builder, self.builder.target, raw_lane(access.dtype));
        let stride = access.stride.as_const().filter(|stride| (1..=NEAR_STRIDE).contains(&stride.unsigned_abs()))?;
        let (known, lanes) = (builder.as_integer(step.count), (target.register_bytes() / lane.bytes()) as i64);
        let needs_masks = is_store || known.is_none_or(|count| count % lanes != 0);
        if access.offsets.is_some() || (needs_masks && !target.can_mask(access.dtype.bytes())) {
            return None;
        }
        let last = builder.scalar(Op::Sub, step.count, builder.integer(1));
        Some(Strided {
            first: access.first,
            dtype: access.dtype,
            stride,
            count: known.unwrap_or((step.groups * target.lanes()) as i64),
            reach: known.is_none().then(|| builder.scalar(Op::Mul, last, builder.integer(stride.abs()))),
            lanes,
            words: lane.bytes() / 4,
        })
    }

    /// A mask for the one register at `row`, of the lanes that are `wanted` and within reach.
    fn row_mask(&self, strided: &Strided, row: Memory, wanted: impl Fn(i64) -> bool) -> Value<'b> {
        let (builder, lane) = (self.builder, raw_lane(strided.dtype));
        let mask = Value::new(builder, lane.mask(), 1, |register| {
            builder.constant(lane.mask(), |at| -i64::from(register == 0 && wanted(at as i64)))
        });
        let Some(reach) = strided.reach else { return mask };
        let start = i64::from(row.offset - strided.first.offset) / strided.dtype.bytes() as i64;
        let distances = Value::new(builder, lane, 1, |_| builder.constant(lane, |at| (start + at as i64).abs()));
        mask & distances.compare(Binary::Le, Value::splat(builder, lane, reach))
    }

    pub(super) fn load_strided(&self, strided: &Strided, groups: usize, is_read_only: bool) -> Value<'b> {
        let (builder, lanes) = (self.builder, strided.lanes);
        Value::new(builder, raw_lane(strided.dtype), groups, |register| {
            let (elements, lowest) = strided.elements(register);
            let span = Strided::span(&elements);
            let row = |start| {
                let row = strided.after(lowest, start);
                load_row(row, strided.dtype, self.row_mask(strided, row, |lane| lane < span), is_read_only).reg(0)
            };
            let element = |lane: usize| elements.get(lane).copied().unwrap_or(0);
            let mut result = row(0);
            if span <= lanes {
                return builder.shuffle(result, result, strided.table(element));
            }
            for piece in 1..(span + lanes - 1) / lanes {
                // The last row ends with the last element, after which the array may end too.
                let start = (piece * lanes).min(span - lanes);
                let source = |lane: usize| match element(lane) {
                    element if element / lanes == piece => lanes + element - start,
                    element if piece == 1 => element % lanes,
                    _ => lane as i64,
                };
                result = builder.shuffle(result, row(start), strided.table(source));
            }
            result
        })
    }

    pub(super) fn store_strided(&self, strided: &Strided, groups: usize, bits: Value<'b>) {
        for (register, &reg) in bits.spread(groups).regs().iter().enumerate() {
            let (elements, lowest) = strided.elements(register);
            for start in (0..Strided::span(&elements)).step_by(strided.lanes as usize) {
                let source = |lane: i64| elements.iter().position(|&element| element == start + lane);
                let moved =
                    self.builder.shuffle(reg, reg, strided.table(|lane| source(lane as i64).unwrap_or(0) as i64));
                let row = strided.after(lowest, start);
                let mask = self.row_mask(strided, row, |lane| source(lane).is_some());
                store_row(row, strided.dtype, mask, Value::uniform(self.builder, bits.lane, moved));
            }
        }
    }
}
