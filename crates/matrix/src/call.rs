//! An ATen call as the routines see it. [`Call`] has the arguments with their symbolic sizes, at
//! compile time. [`Tensors`] has views of the real memory, at run time.

use std::sync::OnceLock;

use firesteel_ir::machine::Threads;
use firesteel_ir::{Arg, DType, Shapes, Size, TensorMeta};
use smallvec::SmallVec;

use crate::Routine;
use crate::elements::Elements;
use crate::epilogue::{BoundEpilogue, Epilogue, Epilogues};
use crate::kernels::{self, Kernels};
use crate::view::{Strided, View, ViewMut, Write};

/// The microkernels for this processor, and what is known of ATen's speed on it.
#[derive(Clone, Copy)]
pub struct Processor {
    pub kernels: &'static Kernels,
    /// Whether this is an Intel processor. ATen's BLAS is MKL, which comes near peak speed on large
    /// products only on those.
    pub favours_mkl: bool,
    /// Whether the processor has `bfloat16` instructions, which ATen uses without widening.
    pub has_bf16: bool,
    /// Whether ATen is there to run the calls that no routine claims.
    pub has_aten: bool,
}

impl Processor {
    /// For a host without ATen. The routines then claim every call that they can run.
    pub fn standalone(kernels: &'static Kernels) -> Processor {
        Processor { kernels, favours_mkl: false, has_bf16: false, has_aten: false }
    }

    /// The fastest kernels that the processor runs and `FIRESTEEL_ISA` allows, unless those are the
    /// portable ones.
    pub fn vector_kernels() -> Option<&'static Kernels> {
        static KERNELS: OnceLock<Option<&Kernels>> = OnceLock::new();
        *KERNELS.get_or_init(|| {
            match std::env::var("FIRESTEEL_ISA").map(|name| name.to_lowercase()).as_deref() {
                Ok("portable") => None,
                Ok("avx2") => kernels::avx2(),
                _ => kernels::avx512().or_else(kernels::avx2).or_else(kernels::neon),
            }
        })
    }

    /// `None` if ATen should run everything: the processor has only the portable kernels, or is an
    /// Arm, on which ours have not been timed against ATen's.
    pub fn detect() -> Option<Processor> {
        static DETECTED: OnceLock<Option<Processor>> = OnceLock::new();
        *DETECTED.get_or_init(|| {
            Some(Processor {
                kernels: Self::vector_kernels().filter(|_| cfg!(target_arch = "x86_64"))?,
                favours_mkl: kernels::is_intel(),
                has_bf16: kernels::has_bf16(),
                has_aten: true,
            })
        })
    }
}

pub struct Call<'a> {
    pub args: &'a [Arg<TensorMeta>],
    pub results: &'a [Option<TensorMeta>],
    pub shapes: &'a Shapes,
    pub processor: Processor,
}

/// A tensor argument, as an index into the call's tensors.
#[derive(Clone, Copy)]
pub struct TensorArgument(usize);

/// A result, as an index into the call's tensors. Results follow the arguments.
#[derive(Clone, Copy)]
pub struct Output(usize);

impl<'a> Call<'a> {
    pub fn meta(&self, position: usize) -> Option<&'a TensorMeta> {
        if let Arg::Tensor(meta) = self.args.get(position)? { Some(meta) } else { None }
    }

    /// The argument at `position`, if it is a tensor.
    pub fn input(&self, position: usize) -> Option<TensorArgument> {
        self.meta(position).map(|_| TensorArgument(tensors(&self.args[..position]).len()))
    }

    pub fn output(&self, position: usize) -> Option<Output> {
        self.results.get(position)?.as_ref()?;
        Some(Output(tensors(self.args).len() + self.results[..position].iter().flatten().count()))
    }

    /// A result whose last dimension is contiguous.
    pub fn row_major_output(&self, position: usize) -> Option<Output> {
        let meta = self.results.get(position)?.as_ref()?;
        self.output(position).filter(|_| {
            meta.strides.last().is_some_and(|stride| stride.is(1))
                || meta.sizes.last().is_some_and(|size| size.is(1))
        })
    }

    pub fn number(&self, position: usize) -> Option<f64> {
        match self.args.get(position)? {
            Arg::Int(value) => Some(value.as_const()? as f64),
            Arg::Float(value) => Some(value.0),
            _ => None,
        }
    }

    /// The argument at `position`, as one non-negative constant for each of three dimensions.
    pub fn triple(&self, position: usize) -> Option<[usize; 3]> {
        match self.counts(position)?[..] {
            [all] => Some([all; 3]),
            ref each => each.try_into().ok(),
        }
    }

    pub fn flag(&self, position: usize) -> Option<bool> {
        if let Arg::Bool(value) = self.args.get(position)? { Some(*value) } else { None }
    }

    /// The argument at `position`, if it is a non-negative constant integer or a list of them.
    pub fn counts(&self, position: usize) -> Option<Vec<usize>> {
        let count = |arg: &Arg<TensorMeta>| {
            if let Arg::Int(value) = arg { value.as_const()?.try_into().ok() } else { None }
        };
        match self.args.get(position)? {
            Arg::List(items) => items.iter().map(count).collect(),
            single => Some(vec![count(single)?]),
        }
    }

    /// The sizes of a tensor argument at the example values, padded to rank `N` with leading ones.
    pub fn hints<const N: usize>(&self, position: usize) -> Option<[usize; N]> {
        let meta = self.meta(position).filter(|meta| meta.rank() <= N)?;
        Some(evaluate(&meta.sizes, self.shapes.hints(), 1))
    }

    /// Makes a routine that runs `body`, if all of the call's tensors have `dtype` and at most
    /// `rank` dimensions.
    pub fn routine(
        &self,
        dtype: DType,
        rank: usize,
        body: impl Fn(&Tensors, &Kernels, &dyn Threads) + Send + Sync + 'static,
    ) -> Option<Box<dyn Routine>> {
        let mut metas = tensors(self.args).into_iter().chain(self.results.iter().flatten());
        metas.all(|meta| meta.dtype == dtype).then(|| self.mixed_routine(rank, body))?
    }

    /// Like [`Self::routine`], for a caller that has checked the dtypes.
    pub fn mixed_routine(
        &self,
        rank: usize,
        body: impl Fn(&Tensors, &Kernels, &dyn Threads) + Send + Sync + 'static,
    ) -> Option<Box<dyn Routine>> {
        let metas = tensors(self.args).into_iter().chain(self.results.iter().flatten());
        let layouts = metas.map(|meta| (meta.rank() <= rank).then(|| Layout::of(meta)));
        Some(Box::new(Claimed {
            layouts: layouts.collect::<Option<_>>()?,
            kernels: self.processor.kernels,
            body,
        }))
    }
}

fn tensors(args: &[Arg<TensorMeta>]) -> Vec<&TensorMeta> {
    let mut tensors = Vec::new();
    args.iter().for_each(|arg| arg.visit(&mut |meta| tensors.push(meta)));
    tensors
}

fn evaluate<const N: usize>(sizes: &[Size], symbols: &[i64], filler: usize) -> [usize; N] {
    let mut values = [filler; N];
    for (value, size) in values[N - sizes.len()..].iter_mut().zip(sizes) {
        *value = size.eval(symbols) as usize;
    }
    values
}

const MAX_RANK: usize = 5;

struct Layout {
    dtype: DType,
    extents: Extents,
}

/// A tensor's sizes and strides.
enum Extents {
    /// Evaluating these on every run would take a fifth of a tiny product's time.
    Constant([[usize; MAX_RANK]; 2]),
    Symbolic(Box<TensorMeta>),
}

impl Layout {
    fn of(meta: &TensorMeta) -> Layout {
        let is_constant =
            meta.sizes.iter().chain(&meta.strides).all(|size| size.as_const().is_some());
        let extents = match is_constant {
            true => Extents::Constant(Self::evaluate(meta, &[])),
            false => Extents::Symbolic(Box::new(meta.clone())),
        };
        Layout { dtype: meta.dtype, extents }
    }

    fn evaluate(meta: &TensorMeta, symbols: &[i64]) -> [[usize; MAX_RANK]; 2] {
        [evaluate(&meta.sizes, symbols, 1), evaluate(&meta.strides, symbols, 0)]
    }
}

struct Claimed<Body> {
    /// Usually inline, so that they are prefetched with the routine.
    layouts: SmallVec<[Layout; 5]>,
    kernels: &'static Kernels,
    body: Body,
}

impl<Body: Fn(&Tensors, &Kernels, &dyn Threads) + Send + Sync> Routine for Claimed<Body> {
    unsafe fn run(
        &self,
        tensors: &[*mut u8],
        symbols: &[i64],
        threads: &dyn Threads,
        [epilogue, intermediate_epilogue]: Epilogues,
    ) {
        let epilogue = epilogue.map(|epilogue| BoundEpilogue {
            epilogue,
            result: tensors[tensors.len() - 1] as usize,
        });
        (self.body)(
            &Tensors {
                layouts: &self.layouts,
                pointers: tensors,
                symbols,
                epilogue,
                intermediate_epilogue,
            },
            self.kernels,
            threads,
        );
    }
}

/// The tensors of one run. Their views are padded with leading dimensions of size 1.
pub struct Tensors<'a> {
    layouts: &'a [Layout],
    pointers: &'a [*mut u8],
    symbols: &'a [i64],
    pub epilogue: Option<BoundEpilogue<'a>>,
    intermediate_epilogue: Option<Epilogue<'a>>,
}

impl Tensors<'_> {
    #[inline(always)]
    pub fn read<const N: usize, T: Copy>(&self, input: TensorArgument) -> View<'_, N, T> {
        self.view(input.0)
    }

    #[inline(always)]
    pub fn write<const N: usize, T: Copy>(&self, output: Output) -> ViewMut<'_, N, T> {
        self.view(output.0)
    }

    /// The memory of a pair's intermediate, and its epilogue.
    pub fn intermediate(&self, at: TensorArgument) -> (ViewMut<'_, 4>, Option<BoundEpilogue<'_>>) {
        let result = self.pointers[at.0] as usize;
        (
            self.view(at.0),
            self.intermediate_epilogue.map(|epilogue| BoundEpilogue { epilogue, result }),
        )
    }

    pub fn read_elements(&self, input: TensorArgument) -> Elements<'_> {
        self.elements(input.0)
    }

    pub fn write_elements(&self, output: Output) -> Elements<'_, Write> {
        self.elements(output.0)
    }

    fn elements<Access: Copy>(&self, index: usize) -> Elements<'_, Access> {
        let dtype = self.layouts[index].dtype;
        match dtype.bytes() {
            1 => Elements::new::<u8>(dtype, self.view(index)),
            2 => Elements::new::<u16>(dtype, self.view(index)),
            _ => Elements::new::<u32>(dtype, self.view(index)),
        }
    }

    #[inline(always)]
    fn view<const N: usize, Access: Copy, T: Copy>(
        &self,
        index: usize,
    ) -> Strided<'_, N, Access, T> {
        let Layout { dtype, extents } = &self.layouts[index];
        assert!(dtype.bytes() == size_of::<T>());
        let [sizes, strides] = match extents {
            Extents::Constant(constant) => *constant,
            Extents::Symbolic(meta) => Layout::evaluate(meta, self.symbols),
        };
        let last = |all: [usize; MAX_RANK]| std::array::from_fn(|dim| all[MAX_RANK - N + dim]);
        let sizes = last(sizes);
        let strides = last(strides);
        // SAFETY: the caller of `Routine::run` vouches for this layout, and only results and
        // intermediates are written.
        unsafe { Strided::from_raw(self.pointers[index].cast(), sizes, strides) }
    }
}
