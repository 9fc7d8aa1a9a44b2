//! `sort` and `topk` along contiguous rows. Equal elements get the same
//! order as in eager.

use firesteel_ir::{Arg, DType, Size, TensorMeta};

use crate::Routine;
use crate::call::Call;
use crate::parallel::for_each;
use crate::scratch::table;

/// What an element costs each operator, in multiply-adds of a product.
const SORT_WORK: usize = 400;
const SELECT_WORK: usize = 32;

/// Eager selects with a heap from rows that are at least this many times longer than the result.
const HEAP_RATIO: usize = 64;

/// An element's sort key, and its position in its row.
type Entry = (u32, u32);

/// A number that orders elements as eager does: NaN is greatest, and the zeros are equal.
#[inline]
fn sort_key(value: f32, is_descending: bool) -> u32 {
    let bits = (value + 0.0).to_bits();
    let ordered = bits ^ ((bits as i32 >> 31) as u32 | 1 << 31);
    (if value.is_nan() { u32::MAX } else { ordered }) ^ u32::from(is_descending).wrapping_neg()
}

fn entries(row: &[f32], is_descending: bool) -> impl Iterator<Item = Entry> {
    row.iter().map(move |&value| sort_key(value, is_descending)).zip(0..)
}

/// Like [`sort_key`], for an `f64`.
fn wide_sort_key(value: f64) -> u64 {
    let bits = (value + 0.0).to_bits();
    if value.is_nan() { u64::MAX } else { bits ^ ((bits as i64 >> 63) as u64 | 1 << 63) }
}

/// Only a stable sort. Otherwise eager's order of ties comes from a vectorised quicksort.
pub fn sort(call: &Call) -> Option<Box<dyn Routine>> {
    let is_descending = call.flag(3).filter(|_| call.flag(1) == Some(true))?;
    let flip = u64::from(is_descending).wrapping_neg();
    match call.meta(0)?.dtype {
        DType::F32 => sort_by(call, move |value| sort_key(value, is_descending)),
        _ if call.processor.has_aten => None,
        DType::F64 => sort_by(call, move |value| wide_sort_key(value) ^ flip),
        DType::I64 => sort_by(call, move |value: i64| value ^ flip as i64),
        _ => None,
    }
}

fn sort_by<T: Copy, Key: Copy + Ord>(
    call: &Call,
    key: impl Fn(T) -> Key + Send + Sync + 'static,
) -> Option<Box<dyn Routine>> {
    claim(call, SORT_WORK, move |row: &[T], _| {
        let mut order = table(row.len());
        order.extend(row.iter().map(|&value| key(value)).zip(0..));
        // The positions break ties, so this is stable too, and needs no further memory.
        order.sort_unstable();
        order
    })
}

pub fn top(call: &Call) -> Option<Box<dyn Routine>> {
    let (count, is_descending) = (*call.counts(1)?.first()?, call.flag(3)?);
    let is_long = call.meta(0)?.sizes.last()?.surely_ge(&((count * HEAP_RATIO) as i64).into());
    // Eager's order of ties is that of its C++ library, and only Linux's has been compared.
    let knows_ties = cfg!(target_os = "linux") || !call.processor.has_aten;
    if count == 0 || !is_long || !knows_ties || call.meta(0)?.dtype != DType::F32 {
        return None;
    }
    claim(call, SELECT_WORK, move |row, count| select(row, count, is_descending))
}

/// The first `count` entries in order. The last of those found so far is the root of a heap.
fn select(row: &[f32], count: usize, is_descending: bool) -> Vec<Entry> {
    const STRETCH: usize = 32;
    let mut heap: Vec<_> = entries(&row[..count], is_descending).collect();
    for parent in (0..count / 2).rev() {
        let entry = heap[parent];
        sift(&mut heap, parent, entry);
    }
    for (stretch, start) in row[count..].chunks(STRETCH).zip((count..).step_by(STRETCH)) {
        let limit = heap[0].0;
        let passes = |(bit, &value)| u32::from(sort_key(value, is_descending) < limit) << bit;
        let mut candidates: u32 = stretch.iter().enumerate().map(passes).sum();
        while candidates != 0 {
            let at = start + candidates.trailing_zeros() as usize;
            candidates &= candidates - 1;
            let entry = (sort_key(row[at], is_descending), at as u32);
            if entry.0 < heap[0].0 {
                sift(&mut heap, 0, entry);
            }
        }
    }
    for end in (1..count).rev() {
        let root = heap[0];
        let entry = std::mem::replace(&mut heap[end], root);
        sift(&mut heap[..end], 0, entry);
    }
    heap
}

/// Puts `entry` in the place of `heap[top]`, by Floyd's method: the gap sinks to a leaf, and the
/// entry rises from there.
#[inline]
fn sift(heap: &mut [Entry], top: usize, entry: Entry) {
    let mut gap = top;
    while 2 * gap + 1 < heap.len() {
        let right = (2 * gap + 2).min(heap.len() - 1);
        let child = right - usize::from(heap[right].0 < heap[2 * gap + 1].0);
        heap[gap] = heap[child];
        gap = child;
    }
    while gap > top && heap[(gap - 1) / 2].0 < entry.0 {
        heap[gap] = heap[(gap - 1) / 2];
        gap = (gap - 1) / 2;
    }
    heap[gap] = entry;
}

/// `order` gives the entries of one row of the results, from a row of the input and their number.
fn claim<T: Copy, Key>(
    call: &Call,
    work: usize,
    order: impl Fn(&[T], usize) -> Vec<(Key, u32)> + Send + Sync + 'static,
) -> Option<Box<dyn Routine>> {
    let meta = call.meta(0)?;
    let last = meta.rank().checked_sub(1)?;
    let as_rows = |meta: &TensorMeta| {
        let sizes = [Size::product(&meta.sizes[..last]), meta.sizes[last].clone()];
        meta.has_strides_of(&TensorMeta::contiguous(meta.dtype, &meta.sizes))
            .then(|| TensorMeta::contiguous(meta.dtype, &sizes))
    };
    let fits = call.shapes.hint(&meta.sizes[last]) < 1 << 24 || !call.processor.has_aten;
    if ![-1.0, last as f64].contains(&call.number(2)?) || !fits {
        return None;
    }
    let [Some(values), Some(positions)] = call.results else { return None };
    let results = &[Some(as_rows(values)?), Some(as_rows(positions)?)];
    let call = Call { args: &[Arg::Tensor(as_rows(meta)?)], results, ..*call };
    let (input, values, positions) = (call.input(0)?, call.output(0)?, call.output(1)?);
    call.mixed_routine(2, move |tensors, _, threads| {
        let input = tensors.read::<2, T>(input);
        let values = tensors.write::<2, T>(values);
        let positions = tensors.write::<2, i64>(positions);
        let ([rows, length], count) = (input.sizes(), values.sizes()[1]);
        assert!(u32::try_from(length).is_ok());
        let task = |row: usize| {
            // SAFETY: the row is contiguous, and not empty.
            let elements = unsafe { std::slice::from_raw_parts(input.address(row, 0), length) };
            let (values, positions) = (values.at([row]), positions.at([row]));
            for (place, (_, position)) in order(elements, count).into_iter().enumerate() {
                values.set(place, elements[position as usize]);
                positions.set(place, position.into());
            }
        };
        // SAFETY: each item writes its own rows.
        unsafe { for_each(threads, if length == 0 { 0 } else { rows }, length * work, &task) }
    })
}
