//! The supported instruction sets, and the features that planning and lowering may query.

use std::sync::LazyLock;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// No machine code. Kernels are interpreted, which works on any processor.
    Portable,
    Avx2,
    Avx512,
    Neon,
}

impl Target {
    /// Ordered so that the last target that a processor supports is its fastest.
    pub const ALL: [Target; 4] = [Self::Portable, Self::Avx2, Self::Avx512, Self::Neon];

    /// The target that `FIRESTEEL_ISA` names, or else the fastest that this processor supports.
    pub fn detect() -> Self {
        static CHOICE: LazyLock<Target> = LazyLock::new(|| {
            let supported = || Target::ALL.into_iter().filter(|target| target.is_supported());
            let best = supported().next_back().unwrap_or(Target::Portable);
            let Ok(name) = std::env::var("FIRESTEEL_ISA") else { return best };
            supported().find(|target| target.name().eq_ignore_ascii_case(&name)).unwrap_or_else(
                || {
                    tracing::warn!(
                        "FIRESTEEL_ISA={name} is not one that this processor runs, so {} is used",
                        best.name()
                    );
                    best
                },
            )
        });
        *CHOICE
    }

    pub const fn name(self) -> &'static str {
        ["portable", "avx2", "avx512", "neon"][self as usize]
    }

    /// Whether this processor can run code for the target.
    pub fn is_supported(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            match self {
                Self::Avx2 => return has!("avx2") && has!("fma") && has!("f16c"),
                Self::Avx512 => {
                    return has!("avx512f")
                        && has!("avx512dq")
                        && has!("avx512bw")
                        && has!("avx512vl");
                }
                _ => {}
            }
        }
        // Only on these systems is the instruction cache flushed.
        let runs_neon =
            cfg!(all(target_arch = "aarch64", any(target_os = "linux", target_os = "macos")));
        self == Self::Portable || (self == Self::Neon && runs_neon)
    }

    /// Logs machine code in hexadecimal. Disassembly is left to whatever displays the log.
    pub(crate) fn log_code(self, instructions: &[u8]) {
        let digits = || instructions.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
        tracing::debug!(target: "kernel_code", "{} machine code {}", self.name(), digits());
    }

    /// How many 32-bit lanes a register holds.
    pub(crate) const fn lanes(self) -> usize {
        match self {
            Self::Avx512 => 16,
            Self::Neon => 4,
            _ => 8,
        }
    }

    pub(crate) const fn register_bytes(self) -> usize {
        4 * self.lanes()
    }

    /// Whether 64-bit integer lanes have `Mul`, `Min`, `Max`, `ShrSigned` and conversions to and
    /// from floats.
    pub(crate) const fn has_wide_integers(self) -> bool {
        matches!(self, Self::Avx512)
    }

    /// Whether the target has streaming (non-temporal) stores and prefetches.
    pub(crate) const fn has_cache_control(self) -> bool {
        matches!(self, Self::Avx2 | Self::Avx512)
    }

    /// Whether one instruction computes `a * 2^b`, as `Op::Scale` requires.
    pub(crate) const fn has_scale(self) -> bool {
        matches!(self, Self::Avx512)
    }

    pub(crate) const fn has_mask_registers(self) -> bool {
        matches!(self, Self::Avx512)
    }

    /// Whether loads and stores of elements of this size take a mask.
    pub(crate) const fn can_mask(self, bytes: usize) -> bool {
        matches!((self, bytes), (Self::Avx512, _) | (Self::Avx2, 4..))
    }

    pub(crate) const fn can_gather(self, bytes: usize) -> bool {
        matches!((self, bytes), (Self::Avx2 | Self::Avx512, 4..))
    }
}
