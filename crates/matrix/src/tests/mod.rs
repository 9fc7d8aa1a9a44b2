//! Tests the product, convolution and attention routines against naive `f64` references, with
//! random sizes and layouts, on each instruction set that the processor supports.

mod division;
mod quantised;
mod tensor;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Mutex;

use firesteel_ir::machine::ScopedThreads;
use firesteel_ir::{
    Arg, DType, Float, PACKED_CONVOLUTION, PACKED_PRODUCT, STRIP, Shapes, Size, TensorMeta,
};

use crate::call::{Call, Processor};
use crate::{Epilogue, kernels};
use tensor::{Random, Sum, Tensor, indices};

struct Case {
    random: Random,
    processor: Processor,
}

impl Case {
    /// Runs a call, which a routine must claim, and returns a description for failure messages.
    /// Where an epilogue is possible, half of the runs check that it sees each final element once.
    fn run(&mut self, name: &str, args: &[Arg<&Tensor>], results: &[Option<&Tensor>]) -> String {
        let mut pointers = Vec::new();
        args.iter().for_each(|arg| arg.visit(&mut |tensor| pointers.push(tensor.first)));
        pointers.extend(results.iter().flatten().map(|tensor| tensor.first));
        let args: Vec<_> = args.iter().map(|arg| arg.map(&mut |tensor| tensor.meta())).collect();
        let results: Vec<_> = results.iter().map(|result| result.map(Tensor::meta)).collect();
        let threads = self.random.pick(&[1, 2, 3, 4, 16]);
        let case = format!(
            "{name} {args:?} -> {results:?}, {} lanes, {threads} threads",
            self.processor.kernels.lanes
        );
        let call = Call {
            args: &args,
            results: &results,
            shapes: &Shapes::default(),
            processor: self.processor,
        };
        let routine = crate::claim(name, &call).unwrap_or_else(|| panic!("{case}: not claimed"));
        let row_length =
            results[0].as_ref().and_then(|meta| crate::row_length(name, meta)?.as_const());
        let row_length = row_length.filter(|_| self.random.one_in(2)).map(|length| length as usize);
        let bytes = results[0].as_ref().map_or(0, |meta| meta.dtype.bytes());
        let result = pointers.last().map_or(0, |first| *first as usize);
        // SAFETY: only elements of a dense result are asked for, and no other thread writes them
        // any more.
        let element = |at: usize| unsafe {
            std::slice::from_raw_parts((result + at * bytes) as *const u8, bytes)
        };
        let handed = Mutex::new(Vec::new());
        let run = &|[rows, cols]: &[Range<i64>; 2]| {
            let width = row_length.unwrap();
            let places = rows
                .clone()
                .flat_map(|row| cols.clone().map(move |col| row as usize * width + col as usize));
            handed.lock().unwrap().extend(places.map(|at| (at, element(at).to_vec())));
        };
        let epilogue = row_length.map(|row_length| Epilogue {
            run,
            row_length,
            work: self.random.below(100),
            companions: [None; 2],
        });
        // SAFETY: the tensors have these layouts, and each has memory of its own.
        unsafe { routine.run(&pointers, &[], &ScopedThreads(threads), [epilogue, None]) };
        if let Some(meta) = results[0].as_ref().filter(|_| epilogue.is_some()) {
            let mut handed = handed.into_inner().unwrap();
            handed.sort_unstable();
            let all =
                (0..meta.numel().as_const().unwrap() as usize).map(|at| (at, element(at).to_vec()));
            assert!(
                handed.into_iter().eq(all),
                "{case}: the epilogue was not given each final element once"
            );
        }
        case
    }

    /// Now and then puts a NaN or an infinity in a tensor.
    fn add_non_finite(&mut self, tensor: &Tensor) {
        if self.random.one_in(6) && !tensor.sizes.contains(&0) {
            let index: Vec<_> = tensor.sizes.iter().map(|&size| self.random.below(size)).collect();
            tensor.set(&index, self.random.pick(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY]));
        }
    }
}

fn for_cases(count: u64, test: fn(&mut Case)) {
    for kernels in [Some(kernels::portable()), kernels::avx2(), kernels::avx512(), kernels::neon()]
        .into_iter()
        .flatten()
    {
        for seed in 1..=count {
            let random = Random {
                state: seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ kernels.lanes as u64,
                dtype: DType::F32,
            };
            test(&mut Case { random, processor: Processor::standalone(kernels) });
        }
    }
}

fn float<T>(value: f64) -> Arg<T> {
    Arg::Float(Float(value))
}

fn ints<T>(values: &[usize]) -> Arg<T> {
    Arg::List(values.iter().map(|&value| Arg::Int((value as i64).into())).collect())
}

fn optional(tensor: &Option<Tensor>) -> Arg<&Tensor> {
    tensor.as_ref().map_or(Arg::None, Arg::Tensor)
}

#[test]
fn products() {
    for_cases(600, |case| {
        let random = &mut case.random;
        random.dtype =
            random.pick(&[DType::F32, DType::F32, DType::F32, DType::F64, DType::F16, DType::BF16]);
        let [rows, depth, cols] = loop {
            let sizes = [&[1, 8, 40, 300][..], &[4, 40, 200, 1500], &[1, 5, 70, 400, 1200]]
                .map(|limits| random.size(limits));
            if sizes.iter().product::<usize>() < 2_000_000 {
                break sizes;
            }
        };
        let skip = usize::from(!random.one_in(3));
        let batch = if skip == 0 { random.size(&[3]) } else { 1 };
        let left = random.input(&[batch, rows, depth][skip..]);
        let right = random.input(&[batch, depth, cols][skip..]);
        let out = random.row_major_output(&[batch, rows, cols][skip..]);
        let addend_sizes = [batch, rows, cols].map(|size| random.pick(&[1, size]));
        let addend_skip = skip.max(random.below(4));
        let addend = random.input(&addend_sizes[addend_skip..]);
        let alpha = random.pick(&[1.0, 1.0, -0.5]);
        let beta = random.pick(&[1.0, 1.0, 0.0, 2.0]);
        let plain = alpha == 1.0 && beta == 0.0 && random.one_in(2);
        [&left, &right, &addend].into_iter().for_each(|tensor| case.add_non_finite(tensor));

        let args = [
            Arg::Tensor(&addend),
            Arg::Tensor(&left),
            Arg::Tensor(&right),
            float(beta),
            float(alpha),
        ];
        let may_pack = skip == 1 && case.random.dtype == DType::F32 && [alpha, beta] == [1.0; 2];
        let packed =
            (may_pack && depth * cols > 0 && case.random.one_in(2)).then(|| right.packed(&[1, 0]));
        let case = match plain {
            _ if packed.is_some() => case.run(
                PACKED_PRODUCT,
                &[Arg::Tensor(&left), optional(&packed), Arg::Tensor(&addend)],
                &[Some(&out)],
            ),
            true => case.run(["aten::bmm", "aten::mm"][skip], &args[1..3], &[Some(&out)]),
            false => case.run(["aten::baddbmm", "aten::addmm"][skip], &args, &[Some(&out)]),
        };
        out.check(&case, |index| {
            let [b, i, j] =
                if skip == 0 { [index[0], index[1], index[2]] } else { [0, index[0], index[1]] };
            let sum = Sum::of(
                (0..depth)
                    .map(|k| alpha * left.get(&[b, i, k][skip..]) * right.get(&[b, k, j][skip..])),
            );
            if beta == 0.0 { sum } else { sum.plus(beta * addend.get(&[b, i, j][addend_skip..])) }
        });
    });
}

struct Convolution {
    images: Tensor,
    filters: Tensor,
    /// One element for each window of the images, and each filter.
    windows: Tensor,
    stride: Vec<usize>,
    padding: Vec<usize>,
    dilation: Vec<usize>,
    groups: usize,
    /// Whether the call is a transposed convolution, which reads `windows` and writes `images`.
    transposed: bool,
}

impl Convolution {
    /// A group that is not depthwise has at least `fewest` inputs and outputs.
    fn new(random: &mut Random, depthwise: bool, fewest: usize) -> Self {
        let winograd = !depthwise && random.one_in(8);
        let transposed = !depthwise && random.one_in(3);
        loop {
            let (groups, inputs, outputs) = match random.below(5) {
                _ if depthwise => (8 + random.below(70), 1, 1),
                _ if winograd => (1, random.pick(&[32, 35, 70]), random.pick(&[32, 37, 90])),
                1 if !transposed => (
                    2 + random.below(6),
                    fewest + random.below(9),
                    random.pick(&[fewest, 8, 16, 64]),
                ),
                0 => (2, 8 + random.below(12), if transposed { 32 } else { 8 } + random.below(12)),
                _ => (1, random.size(&[3, 40, 150]).max(1), random.size(&[20, 100]).max(1)),
            };
            let batch = random.size(&[1, 4]);
            let mut images = vec![batch, groups * inputs];
            let mut filters = vec![groups * outputs, inputs];
            let mut out_sizes = vec![batch, groups * outputs];
            let mut stride = vec![];
            let mut padding = vec![];
            let mut dilation = vec![];
            let usual = if winograd {
                Some([3, 1, random.below(4), 1])
            } else {
                random.one_in(5).then_some([1, 1, 0, 1])
            };
            for _ in 0..random.pick(&[1, 2, 2, 2]) {
                let choices = [&[1, 2, 3, 3, 5, 7][..], &[1, 1, 2, 3], &[0, 1, 3], &[1, 1, 2]];
                let [taps, step, margin, spacing] =
                    usual.unwrap_or(choices.map(|choices| random.pick(choices)));
                let reach: usize = spacing * (taps - 1) + 1;
                let size = reach.saturating_sub(2 * margin).max(1) + random.below(14);
                images.push(size);
                filters.push(taps);
                out_sizes.push((size + 2 * margin - reach) / step + 1);
                stride.push(step);
                padding.push(margin);
                dilation.push(spacing);
            }
            let work: usize = out_sizes.iter().chain(&filters[1..]).product();
            let wanted = if winograd { 2_000_000..8_000_000 } else { 0..1_000_000 };
            if wanted.contains(&work) {
                let images = random.input(&images);
                let filters = random.input(&filters);
                let windows = random.input(&out_sizes);
                return Convolution {
                    images,
                    filters,
                    windows,
                    stride,
                    padding,
                    dilation,
                    groups,
                    transposed,
                };
            }
        }
    }

    fn options<T>(&self) -> [Arg<T>; 6] {
        let groups = Arg::Int((self.groups as i64).into());
        let unread = |dim: usize| {
            let reach = self.dilation[dim] * (self.filters.sizes[2 + dim] - 1) + 1;
            (self.images.sizes[2 + dim] + 2 * self.padding[dim] - reach) % self.stride[dim]
        };
        let extra: Vec<_> =
            (0..self.stride.len()).map(|dim| unread(dim) * usize::from(self.transposed)).collect();
        [
            ints(&self.stride),
            ints(&self.padding),
            ints(&self.dilation),
            Arg::Bool(self.transposed),
            ints(&extra),
            groups,
        ]
    }

    /// The call's input, and a tensor with the sizes of its result.
    fn sides(&self) -> [&Tensor; 2] {
        if self.transposed { [&self.windows, &self.images] } else { [&self.images, &self.windows] }
    }

    /// For every term of the convolution, its indices into the two [`Self::sides`] and the filters.
    fn all_terms(&self) -> impl Iterator<Item = [[usize; 4]; 3]> {
        indices(&self.windows.sizes).flat_map(move |window| {
            self.terms(window).map(move |(pixel, tap)| {
                if self.transposed { [window, pixel, tap] } else { [pixel, window, tap] }
            })
        })
    }

    /// The indices into the images and the filters of each term of a window.
    fn terms(&self, out: [usize; 4]) -> impl Iterator<Item = ([usize; 4], [usize; 4])> {
        let first_channel = out[1] / (self.filters.sizes[0] / self.groups) * self.filters.sizes[1];
        indices(&self.filters.sizes[1..]).filter_map(move |tap| {
            let mut pixel = [out[0], first_channel + tap[0], 0, 0];
            for dim in 0..self.stride.len() {
                let padded = out[2 + dim] * self.stride[dim] + tap[1 + dim] * self.dilation[dim];
                pixel[2 + dim] = padded
                    .checked_sub(self.padding[dim])
                    .filter(|&at| at < self.images.sizes[2 + dim])?;
            }
            Some((pixel, [out[1], tap[0], tap[1], tap[2]]))
        })
    }
}

#[test]
fn convolutions() {
    for_cases(150, |case| {
        let depthwise = case.random.one_in(5);
        let convolution = Convolution::new(&mut case.random, depthwise, 2);
        let [input, Tensor { sizes, .. }] = convolution.sides();
        let filters = &convolution.filters;
        let bias = case.random.one_in(2).then(|| case.random.input(&sizes[1..2]));
        let out = case.random.output(sizes);
        case.add_non_finite(input);
        let may_pack = filters.sizes.len() == 4
            && !convolution.transposed
            && (depthwise
                || convolution.groups == 1
                || (sizes[1] / convolution.groups).is_multiple_of(STRIP));
        let packed = (may_pack && case.random.one_in(2)).then(|| filters.packed(&[0, 2, 3, 1]));
        let name = if packed.is_some() { PACKED_CONVOLUTION } else { "aten::convolution" };
        let args = [
            &[Arg::Tensor(input), Arg::Tensor(packed.as_ref().unwrap_or(filters)), optional(&bias)]
                [..],
            &convolution.options(),
        ]
        .concat();
        let case = case.run(name, &args, &[Some(&out)]);

        let mut sums = Sums::new(sizes);
        convolution
            .all_terms()
            .for_each(|[from, to, tap]| sums.add(to, input.get(&from) * filters.get(&tap)));
        out.check(&case, |index| {
            sums.at(index).plus(bias.as_ref().map_or(0.0, |bias| bias.get(&index[1..])))
        });
    });
}

#[test]
fn gradients_of_convolutions() {
    for_cases(150, |case| {
        let depthwise = case.random.one_in(4);
        let convolution = Convolution::new(&mut case.random, depthwise, 8);
        let [input, gradient] = convolution.sides();
        let filters = &convolution.filters;
        let sizes = [&input.sizes, &filters.sizes, &gradient.sizes[1..2]];
        let results =
            sizes.map(|sizes| (!case.random.one_in(4)).then(|| case.random.output(sizes)));
        let mask = Arg::List(results.iter().map(|result| Arg::Bool(result.is_some())).collect());
        let tensors = [Arg::Tensor(gradient), Arg::Tensor(input), Arg::Tensor(filters), Arg::None];
        let args = [&tensors[..], &convolution.options(), &[mask]].concat();
        let case =
            case.run("aten::convolution_backward", &args, &results.each_ref().map(Option::as_ref));

        let mut sums = sizes.map(Sums::new);
        for [from, to, tap] in convolution.all_terms() {
            sums[0].add(from, gradient.get(&to) * filters.get(&tap));
            sums[1].add(tap, gradient.get(&to) * input.get(&from));
        }
        indices(&gradient.sizes)
            .for_each(|index| sums[2].add([index[1], 0, 0, 0], gradient.get(&index)));
        for (result, sums) in results.iter().zip(&mut sums) {
            result.iter().for_each(|result| result.check(&case, |index| *sums.at(index)));
        }
    });
}

/// A row-major tensor of sums.
struct Sums(Vec<usize>, Vec<Sum>);

impl Sums {
    fn new(sizes: &[usize]) -> Self {
        Sums(sizes.into(), vec![Sum::default(); sizes.iter().product()])
    }

    fn at(&mut self, index: [usize; 4]) -> &mut Sum {
        &mut self.1[self.0.iter().zip(index).fold(0, |position, (size, at)| position * size + at)]
    }

    fn add(&mut self, index: [usize; 4], term: f64) {
        let sum = self.at(index);
        *sum = sum.plus(term);
    }
}

#[test]
fn attention_and_its_gradients() {
    for_cases(80, |case| {
        let random = &mut case.random;
        let batch = random.size(&[2]);
        let shared_heads = 1 + random.below(2);
        let group = 1 + random.below(2);
        let queries = random.size(&[1, 20, 130]);
        let keys = random.size(&[20, 150]).max(1);
        let features = random.pick(&[3, 16, 40, 70]);
        let sizes = [batch, shared_heads * group, queries, features];
        let shared_sizes = [batch, shared_heads, keys, features];
        let [query, gradient, key, value] =
            [sizes, sizes, shared_sizes, shared_sizes].map(|sizes| random.input(&sizes));
        let mask_skip = random.pick(&[0, 2]);
        let mask_sizes = [batch, sizes[1], queries, keys].map(|size| random.pick(&[1, size, size]));
        let mask = random.one_in(2).then(|| random.input(&mask_sizes[mask_skip..]));
        if let Some(mask) = &mask {
            // The second query is masked from every key.
            let hidden =
                indices(&mask.sizes).filter(|index| index[2 - mask_skip] == 1 || random.one_in(4));
            hidden.for_each(|index| mask.set(&index, f64::NEG_INFINITY));
        }
        let causal = random.one_in(2);
        let scale = random.pick(&[None, Some(0.75)]);
        let options =
            [float(0.0), Arg::Bool(causal), optional(&mask), scale.map_or(Arg::None, float)];
        let scale = scale.unwrap_or(1.0 / (features as f64).sqrt());
        let [out, query_gradient, key_gradient, value_gradient] =
            [sizes, sizes, shared_sizes, shared_sizes].map(|sizes| random.row_major_output(&sizes));
        let logsumexp = random.output(&sizes[..3]);

        let name = "aten::_scaled_dot_product_flash_attention_for_cpu";
        let tensors = [&gradient, &query, &key, &value, &out, &logsumexp].map(Arg::Tensor);
        case.run(name, &[&tensors[1..4], &options].concat(), &[Some(&out), Some(&logsumexp)]);
        let gradients = [&query_gradient, &key_gradient, &value_gradient];
        let case = case.run(
            &format!("{name}_backward"),
            &[&tensors[..], &options].concat(),
            &gradients.map(Some),
        );

        let mut sums = [sizes, sizes, shared_sizes, shared_sizes].map(|sizes| Sums::new(&sizes));
        let mut logs = HashMap::new();
        for index @ [b, h, i, _] in indices(&sizes[..3]) {
            let dot = |own: &Tensor, shared: &Tensor, j: usize| -> f64 {
                (0..features)
                    .map(|d| own.get(&[b, h, i, d]) * shared.get(&[b, h / group, j, d]))
                    .sum()
            };
            let bias =
                |j: usize| mask.as_ref().map_or(0.0, |mask| mask.get(&[b, h, i, j][mask_skip..]));
            let seen = 0..if causal { keys.min(i + 1) } else { keys };
            let powers: Vec<_> =
                seen.clone().map(|j| (scale * dot(&query, &key, j) + bias(j)).exp()).collect();
            let total =
                Some(powers.iter().sum::<f64>()).filter(|&total| total > 0.0).unwrap_or(1.0);
            logs.insert(index, total.ln());
            let mean: f64 =
                seen.clone().map(|j| powers[j] / total * dot(&gradient, &value, j)).sum();
            for j in seen {
                let weight = powers[j] / total;
                let slope = scale * weight * (dot(&gradient, &value, j) - mean);
                for (own, shared) in (0..features).map(|d| ([b, h, i, d], [b, h / group, j, d])) {
                    sums[0].add(own, weight * value.get(&shared));
                    sums[1].add(own, slope * key.get(&shared));
                    sums[2].add(shared, slope * query.get(&own));
                    sums[3].add(shared, weight * gradient.get(&own));
                }
            }
        }
        logsumexp.check(&case, |index| Sum::of([logs[&index]]).loosened(2.0));
        for (result, sums) in [&out].into_iter().chain(gradients).zip(&mut sums) {
            result.check(&case, |index| sums.at(index).loosened(5.0));
        }
    });
}

#[test]
fn one_routine_serves_every_value_of_a_symbol() {
    let mut shapes = Shapes::default();
    let rows = Size::from(shapes.symbol(200, false));
    let meta = |sizes: [Size; 2]| TensorMeta::contiguous(DType::F32, &sizes);
    let args = [meta([rows.clone(), 2.into()]), meta([2.into(), 1.into()])].map(Arg::Tensor);
    let Some(routine) = crate::find("aten::mm", &args, &[Some(meta([rows, 1.into()]))], &shapes)
    else {
        return;
    };
    assert!(shapes.conditions().is_empty());
    for (rows, expected) in [(0, [0.0, 0.0]), (1, [21.0, 0.0]), (2, [21.0, 43.0])] {
        let mut left = [1f32, 2.0, 3.0, 4.0];
        let mut right = [1f32, 10.0];
        let mut out = [0f32; 2];
        let pointers =
            [left.as_mut_ptr().cast(), right.as_mut_ptr().cast(), out.as_mut_ptr().cast()];
        // SAFETY: the arrays are large enough for two rows.
        unsafe { routine.run(&pointers, &[rows], &ScopedThreads(1), [None; 2]) };
        assert_eq!(out, expected);
    }
}

#[test]
fn integers_are_left_to_aten() {
    let meta = TensorMeta::contiguous(DType::I64, &[4.into(), 4.into()]);
    let args = [Arg::Tensor(meta.clone()), Arg::Tensor(meta.clone())];
    assert!(crate::find("aten::mm", &args, &[Some(meta)], &Shapes::default()).is_none());
}
