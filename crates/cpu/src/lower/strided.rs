//! Elements that lie a few apart are moved as whole rows and shuffled, which is several times quicker than lane by lane.

use firesteel_ir::DType;

use super::memory::{Access, load_row, raw_lane, store_row};
use super::{Lowering, Step};
use crate::plan::NEAR_STRIDE;
use crate::vector::{Memory, Value};

/// An access whose stride and number of lanes are known.
pub(super) struct Strided {
    first: Memory,
    dtype: DType,
    stride: i64,
    count: i64,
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
        let (target, lane) = (self.builder.target, raw_lane(access.dtype));
        let stride = access.stride.as_const().filter(|stride| (1..=NEAR_STRIDE).contains(&stride.unsigned_abs()))?;
        let (count, lanes) = (self.builder.as_integer(step.count)?, (target.register_bytes() / lane.bytes()) as i64);
        let needs_masks = is_store || count % lanes != 0;
        (access.offsets.is_none() && (!needs_masks || target.can_mask(access.dtype.bytes()))).then_some(Strided {
            first: access.first,
            dtype: access.dtype,
            stride,
            count,
            lanes,
            words: lane.bytes() / 4,
        })
    }

    /// A mask for one register of `dtype`.
    fn lane_mask(&self, dtype: DType, holds: impl Fn(i64) -> bool) -> Value<'b> {
        let (builder, lane) = (self.builder, raw_lane(dtype).mask());
        Value::new(builder, lane, 1, |register| {
            builder.constant(lane, |at| -i64::from(register == 0 && holds(at as i64)))
        })
    }

    pub(super) fn load_strided(&self, strided: &Strided, groups: usize, is_read_only: bool) -> Value<'b> {
        let (builder, lanes) = (self.builder, strided.lanes);
        Value::new(builder, raw_lane(strided.dtype), groups, |register| {
            let (elements, lowest) = strided.elements(register);
            let span = Strided::span(&elements);
            let mask = self.lane_mask(strided.dtype, |lane| lane < span);
            let row = |start| load_row(strided.after(lowest, start), strided.dtype, mask, is_read_only).reg(0);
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
                let row = self.builder.shuffle(reg, reg, strided.table(|lane| source(lane as i64).unwrap_or(0) as i64));
                let mask = self.lane_mask(strided.dtype, |lane| source(lane).is_some());
                store_row(
                    strided.after(lowest, start),
                    strided.dtype,
                    mask,
                    Value::uniform(self.builder, bits.lane, row),
                );
            }
        }
    }
}
