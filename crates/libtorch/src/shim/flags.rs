//! Reads the process-wide settings by which PyTorch chooses or forbids kernels, such as
//! deterministic mode. The getters of `at::Context` are called through their mangled C++ names.

use std::ffi::c_void;

use pyo3::prelude::*;

use super::symbols::{Getter, Libraries, Mangled, ask_python};
use super::torch;

/// The Boolean settings: a getter of `at::Context`, its counterpart in `torch._C`, and the name
/// that users know the setting by.
const SWITCHES: [(&str, &str, &str); 12] = [
    ("deterministicAlgorithms", "_get_deterministic_algorithms", "deterministic"),
    ("deterministicAlgorithmsWarnOnly", "_get_deterministic_algorithms_warn_only", "warn_only"),
    (
        "deterministicFillUninitializedMemory",
        "_get_deterministic_fill_uninitialized_memory",
        "fill_uninitialized_memory",
    ),
    ("userEnabledFlashSDP", "_get_flash_sdp_enabled", "flash_sdp"),
    ("userEnabledMathSDP", "_get_math_sdp_enabled", "math_sdp"),
    ("userEnabledMemEfficientSDP", "_get_mem_efficient_sdp_enabled", "mem_efficient_sdp"),
    ("userEnabledCuDNNSDP", "_get_cudnn_sdp_enabled", "cudnn_sdp"),
    (
        "allowFP16BF16ReductionMathSDP",
        "_get_math_sdp_allow_fp16_bf16_reduction",
        "fp16_bf16_reduction_math_sdp",
    ),
    (
        "allowFP16ReductionCPU",
        "_get_cpu_allow_fp16_reduced_precision_reduction",
        "fp16_reduction_cpu",
    ),
    ("userEnabledMkldnn", "_get_mkldnn_enabled", "mkldnn"),
    ("userEnabledNNPACK", "_get_nnpack_enabled", "nnpack"),
    ("userEnabledCuDNN", "_get_cudnn_enabled", "cudnn"),
];

/// The `float32` precision settings: an `at::Float32Backend`, an `at::Float32Op`, and a name. The
/// CPU's come first.
const PRECISIONS: [(i32, i32, &str); 6] = [
    (2, 3, "mkldnn.matmul"),
    (2, 1, "mkldnn.conv"),
    (2, 2, "mkldnn.rnn"),
    (1, 3, "cuda.matmul"),
    (1, 1, "cudnn.conv"),
    (1, 2, "cudnn.rnn"),
];
const CPU_PRECISIONS: usize = 3;
/// The names in Python of `at::Float32Backend` and `at::Float32Op`.
const BACKEND_NAMES: [&str; 3] = ["generic", "cuda", "mkldnn"];
const OPERATOR_NAMES: [&str; 4] = ["all", "conv", "rnn", "matmul"];
/// `at::Float32Precision`.
const PRECISION_NAMES: [&str; 4] = ["none", "ieee", "tf32", "bf16"];

type Switch = extern "C" fn(*const c_void) -> bool;
type Precision = extern "C" fn(*const c_void, i32, i32) -> i32;

const GLOBAL_CONTEXT: Mangled =
    Mangled { itanium: "_ZN2at13globalContextEv", msvc: "?globalContext@at@@YAAEAVContext@1@XZ" };
const PRECISION: Mangled = Mangled {
    itanium: "_ZNK2at7Context16float32PrecisionENS_14Float32BackendENS_9Float32OpE",
    msvc: "?float32Precision@Context@at@@QEBA?AW4Float32Precision@2@W4Float32Backend@2@W4Float32Op@2@@Z",
};

/// The getters that were found. An older release that lacks a getter also lacks its setting.
pub(super) struct Getters {
    context: usize,
    switches: [Option<Getter<Switch>>; SWITCHES.len()],
    precision: Option<Getter<Precision>>,
}

impl Getters {
    pub fn find(libraries: &Libraries, core: &Bound<'_, PyAny>) -> Self {
        // SAFETY: the signatures are those of `ATen/Context.h`.
        unsafe {
            let context = libraries.cpp_function::<extern "C" fn() -> usize>(GLOBAL_CONTEXT);
            // A method is of no use without the object.
            let methods = if context.is_some() { libraries } else { &Libraries::default() };
            let switch = |(name, attribute, _): (&str, &str, &str)| {
                let itanium = &format!("_ZNK2at7Context{}{name}Ev", name.len());
                let msvc = &format!("?{name}@Context@at@@QEBA_NXZ");
                Getter::find(methods, Mangled { itanium, msvc }, core, attribute).ok()
            };
            Getters {
                context: context.map_or(0, |get| get()),
                switches: SWITCHES.map(switch),
                precision: Getter::find(methods, PRECISION, core, "_get_fp32_precision_getter")
                    .ok(),
            }
        }
    }

    #[inline]
    fn switch(&self, position: usize) -> bool {
        match &self.switches[position] {
            Some(Getter::Native(get)) => get(self.context as *const c_void),
            Some(Getter::Python(get)) => ask_python(|py| get.bind(py).call0()?.is_truthy()),
            None => false,
        }
    }

    #[inline]
    fn precision(&self, backend: i32, operator: i32) -> u8 {
        match &self.precision {
            Some(Getter::Native(get)) => {
                get(self.context as *const c_void, backend, operator) as u8
            }
            Some(Getter::Python(get)) => ask_python(|py| {
                let names = (BACKEND_NAMES[backend as usize], OPERATOR_NAMES[operator as usize]);
                let name: String = get.bind(py).call1(names)?.extract()?;
                Ok(PRECISION_NAMES.iter().take_while(|known| **known != name).count() as u8)
            }),
            None => 0,
        }
    }
}

/// The getters that this PyTorch lacks, in C++ and in Python. Their settings read as off.
pub(crate) fn missing() -> Vec<String> {
    let getters = &torch().flags;
    let switches = SWITCHES.iter().zip(&getters.switches).filter(|(_, getter)| getter.is_none());
    let precision = getters.precision.is_none().then_some("float32Precision");
    let names = switches.map(|((name, ..), _)| *name).chain(precision);
    names.map(|name| format!("at::Context::{name}")).collect()
}

/// A snapshot of the settings.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Flags {
    switches: [bool; SWITCHES.len()],
    precisions: [u8; PRECISIONS.len()],
}

impl Flags {
    pub fn now() -> Self {
        let getters = &torch().flags;
        let count =
            if crate::device::has_accelerators() { PRECISIONS.len() } else { CPU_PRECISIONS };
        let mut precisions = [0; PRECISIONS.len()];
        for (found, &(backend, operator, _)) in precisions.iter_mut().zip(&PRECISIONS[..count]) {
            *found = getters.precision(backend, operator);
        }
        Flags { switches: std::array::from_fn(|position| getters.switch(position)), precisions }
    }

    /// Whether `torch.empty` fills its result with NaN or the largest integer, as it does in
    /// deterministic mode.
    pub fn fills_new_memory(&self) -> bool {
        self.is_on("deterministic") && self.is_on("fill_uninitialized_memory")
    }

    /// Whether products and convolutions of `float32` on the CPU may round their operands to fewer
    /// bits.
    pub fn reduces_cpu_precision(&self) -> bool {
        self.precisions[..CPU_PRECISIONS].iter().any(|precision| *precision > 1)
    }

    /// Whether flash, math, memory-efficient and cuDNN attention are enabled, in that order.
    pub fn attention_backends(&self) -> [bool; 4] {
        ["flash_sdp", "math_sdp", "mem_efficient_sdp", "cudnn_sdp"].map(|name| self.is_on(name))
    }

    fn is_on(&self, name: &str) -> bool {
        SWITCHES.iter().zip(self.switches).any(|(switch, is_on)| is_on && switch.2 == name)
    }
}

impl std::fmt::Display for Flags {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let switches = SWITCHES.iter().zip(self.switches).filter(|(_, is_on)| *is_on);
        let mut parts: Vec<_> = switches.map(|((.., name), _)| name.to_string()).collect();
        for ((.., name), precision) in
            PRECISIONS.iter().zip(self.precisions).filter(|(_, precision)| *precision > 0)
        {
            parts.push(format!(
                "{name}={}",
                PRECISION_NAMES.get(usize::from(precision)).unwrap_or(&"default")
            ));
        }
        f.write_str(&parts.join(" "))
    }
}
