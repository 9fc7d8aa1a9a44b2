use firesteel_cpu::{Target, compile};
use firesteel_ir::kernel::{Address, Affine, Array, ArrayInfo, Axis, Kernel};
use firesteel_ir::machine::ScopedThreads;
use firesteel_ir::{DType, Size};
use memmap2::MmapMut;
use region::Protection;

pub fn targets() -> impl Iterator<Item = Target> {
    Target::ALL.into_iter().filter(|target| target.is_supported())
}

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.bits() % limit as u64) as usize
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * (self.bits() as f64 / u64::MAX as f64)
    }
}

/// Bytes between two pages that cannot be touched, right up against one of them.
pub struct Guarded {
    pages: MmapMut,
    range: std::ops::Range<usize>,
}

impl Guarded {
    pub fn new(contents: &[u8], at_end: bool) -> Self {
        const PAGE: usize = 1 << 16;
        let end = PAGE + contents.len().next_multiple_of(PAGE);
        let mut pages = MmapMut::map_anon(end + PAGE).unwrap();
        for guard in [0, end] {
            // SAFETY: the page is part of our own mapping, and nothing refers to it.
            unsafe { region::protect(pages.as_mut_ptr().add(guard), PAGE, Protection::NONE) }
                .unwrap();
        }
        let range = if at_end { end - contents.len()..end } else { PAGE..PAGE + contents.len() };
        pages[range.clone()].copy_from_slice(contents);
        Self { pages, range }
    }
}

/// Runs a kernel on copies of `arrays`. Gives what they hold afterwards, and whether its checks
/// passed.
pub fn run(
    kernel: &Kernel,
    arrays: &[Vec<u8>],
    symbols: &[i64],
    target: Target,
    threads: usize,
) -> (Vec<Vec<u8>>, bool) {
    // Misleading hints must not change results. They bring in wrong guesses, and code that is meant
    // for large arrays.
    let misleading = |position: usize| if position % 4 == 3 { 3 } else { 1 << 20 };
    let hints: Vec<_> =
        if threads == 3 { (0..symbols.len()).map(misleading).collect() } else { symbols.into() };
    let code = compile(kernel, &hints, target).unwrap();
    let mut arrays: Vec<_> =
        arrays.iter().map(|contents| Guarded::new(contents, threads != 2)).collect();
    let pointers: Vec<_> =
        arrays.iter_mut().map(|array| array.pages[array.range.clone()].as_mut_ptr()).collect();
    // SAFETY: the tests' kernels stay within their arrays.
    let passed = unsafe { code.run(&pointers, symbols, &ScopedThreads(threads)) };
    (arrays.iter().map(|array| array.pages[array.range.clone()].to_vec()).collect(), passed)
}

pub fn argument(kernel: &mut Kernel, dtype: DType) -> Array {
    kernel.arrays.push(ArrayInfo { dtype, scratch: None })
}

pub fn address(array: Array, steps: &[(Axis, i64)]) -> Address {
    let steps = steps.iter().map(|&(axis, step)| (axis, step.into())).collect();
    Address { array, index: Affine { base: Size::ZERO, steps }, indirect: None }
}

pub fn float_bytes(value: f64, dtype: DType) -> Vec<u8> {
    match dtype {
        DType::F16 => half::f16::from_f64(value).to_le_bytes().into(),
        DType::BF16 => half::bf16::from_f64(value).to_le_bytes().into(),
        DType::F32 => (value as f32).to_le_bytes().into(),
        _ => value.to_le_bytes().into(),
    }
}

pub fn floats(bytes: &[u8], dtype: DType) -> impl Iterator<Item = f64> {
    bytes.chunks(dtype.bytes()).map(move |bytes| match dtype {
        DType::F16 => half::f16::from_le_bytes(bytes.try_into().unwrap()).into(),
        DType::BF16 => half::bf16::from_le_bytes(bytes.try_into().unwrap()).into(),
        DType::F32 => f32::from_le_bytes(bytes.try_into().unwrap()).into(),
        _ => f64::from_le_bytes(bytes.try_into().unwrap()),
    })
}

/// How many cases a test takes, which `FIRESTEEL_TEST_SCALE` multiplies.
pub fn cases(usual: usize) -> usize {
    (usual as f64
        * std::env::var("FIRESTEEL_TEST_SCALE").map_or(1.0, |scale| scale.parse().unwrap()))
        as usize
}
