//! Products of narrow weights.

use firesteel_ir::{Arg, DType, NARROW_PRODUCT};

use super::tensor::Sum;
use super::{for_cases, optional};

const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
const BYTES: [DType; 2] = [DType::I8, DType::U8];

#[test]
fn products() {
    for_cases(400, |case| {
        let random = &mut case.random;
        random.dtype = random.pick(&FLOATS);
        let [rows, cols] = [&[1, 4, 20][..], &[5, 70, 600]].map(|limits| random.size(limits));
        let (groups, group) = match random.below(3) {
            0 => (1, 1 + random.below(300)),
            _ => (1 + random.below(if cols < 10 { 50 } else { 5 }), random.pick(&[32, 96])),
        };
        let depth = groups * group;
        let [zeros, scales] = [&[&FLOATS[..], &BYTES].concat()[..], &FLOATS].map(|dtypes| {
            let (dtype, order) = (random.pick(dtypes), random.order(2));
            random.one_in(2).then(|| random.input_in(dtype, &[cols, groups], &order))
        });
        let (dtype, order) = match zeros.is_some() || scales.is_some() {
            true => (random.pick(&BYTES), vec![1, 0]),
            false => (random.pick(&[&FLOATS[1..], &BYTES].concat()), random.order(2)),
        };
        let weights = random.input_in(dtype, &[depth, cols], &order);
        let left = random.input(&[rows, depth]);
        let addend = random.one_in(2).then(|| random.input(&[cols]));
        let out = random.row_major_output(&[rows, cols]);
        let [addend_arg, zeros_arg, scales_arg] = [&addend, &zeros, &scales].map(optional);
        let args = [Arg::Tensor(&left), Arg::Tensor(&weights), addend_arg, zeros_arg, scales_arg];
        let case = case.run(NARROW_PRODUCT, &args, &[Some(&out)]);
        out.check(&case, |[row, col, ..]| {
            let term = |at: usize| {
                let zero = zeros.as_ref().map_or(0.0, |it| it.get(&[col, at / group]));
                let scale = scales.as_ref().map_or(1.0, |it| it.get(&[col, at / group]));
                left.get(&[row, at]) * (weights.get(&[at, col]) - zero) * scale
            };
            Sum::of((0..depth).map(term)).plus(addend.as_ref().map_or(0.0, |it| it.get(&[col])))
        });
    });
}

#[test]
fn products_of_integers() {
    for_cases(300, |case| {
        let random = &mut case.random;
        let [rows, cols] = [&[4, 20, 150][..], &[5, 70, 200]].map(|limits| random.size(limits));
        let depth = random.size(if rows * cols < 400 { &[9, 300, 6000] } else { &[9, 100] });
        let (dtype, orders) = (random.pick(&BYTES), [random.order(2), random.order(2)]);
        let left = random.input_in(dtype, &[rows, depth], &orders[0]);
        let right = random.input_in(DType::I8, &[depth, cols], &orders[1]);
        random.dtype = DType::I32;
        let out = random.row_major_output(&[rows, cols]);
        let case = case.run("_int_mm", &[Arg::Tensor(&left), Arg::Tensor(&right)], &[Some(&out)]);
        out.check(&case, |[row, col, ..]| {
            Sum::of((0..depth).map(|at| left.get(&[row, at]) * right.get(&[at, col])))
        });
    });
}
