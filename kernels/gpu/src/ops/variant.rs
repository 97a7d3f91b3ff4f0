//! The variants of a GPU's kernels, and the hardware that each needs.

use spillway_ir::{Choices, Op, PORTABLE};

use super::gemm::Engine;
use crate::driver::amd::Architecture;
use crate::driver::{Target, TensorCores};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Variant {
    Portable,
    /// Vector loads and stores.
    Vector,
    Tensor,
    /// Tensor cores, with the CUDA stream instead of a kernel waiting for the CPU's experts.
    TensorStreamWait,
    /// Tensor cores, and WGMMA for many tokens.
    Warpgroup,
    /// The ordinary arithmetic of an NVIDIA card before Ampere.
    Simt,
    /// The same, with f16 tensor cores for many tokens.
    TensorF16,
    /// An AMD card's ordinary arithmetic.
    Wave,
    /// The same, with the matrix cores of RDNA or of CDNA for many tokens.
    Wmma,
    Mfma,
}

use Variant::*;

/// The last part of a kernel's name.
const NAMES: [(Variant, &str); 10] = [
    (Portable, PORTABLE),
    (Vector, "vector"),
    (Tensor, "tensor"),
    (TensorStreamWait, "tensor-stream-wait"),
    (Warpgroup, "warpgroup"),
    (Simt, "simt"),
    (TensorF16, "tensor-f16"),
    (Wave, "wave"),
    (Wmma, "wmma"),
    (Mfma, "mfma"),
];

impl Variant {
    pub fn name(self) -> &'static str {
        NAMES.iter().find(|(variant, _)| *variant == self).expect("every variant has a name").1
    }

    /// The choices must be among the op's candidates.
    pub fn chosen(choices: &Choices, op: &Op) -> Self {
        let chosen = choices.variant(op);
        NAMES.iter().find(|(_, name)| *name == chosen).expect("only candidates are chosen").0
    }

    pub fn is_fast(self) -> bool {
        self != Portable
    }

    pub fn engine(self) -> Engine {
        match self {
            Portable | Vector => Engine::Portable,
            Tensor | TensorStreamWait => Engine::Tensor,
            Warpgroup => Engine::Warpgroup,
            Simt | Wave => Engine::Simt,
            TensorF16 | Wmma | Mfma => Engine::Cores,
        }
    }

    /// What the card lacks for it.
    pub fn unsuited(self, target: &Target) -> Option<&'static str> {
        let matrix_cores = target.amd.as_ref().and_then(Architecture::cores).is_some();
        match self {
            Portable | Vector | Simt | Wave => None,
            TensorF16 => target.tensor_cores.is_none().then_some("needs tensor cores"),
            Tensor | TensorStreamWait => (!has_bf16(target)).then_some("needs bf16 tensor cores"),
            Warpgroup => (!target.warpgroups).then_some("needs Hopper's warpgroup instructions"),
            Wmma => (!matrix_cores).then_some("needs the matrix cores of RDNA 3 or 4"),
            Mfma => (!matrix_cores).then_some("needs the matrix cores of CDNA 2 or later"),
        }
    }

    /// Those of an op made of matmuls, which on an NVIDIA card from Ampere on are the given ones.
    pub fn for_matmuls(target: &Target, nvidia: &'static [Self]) -> &'static [Self] {
        match &target.amd {
            None if has_bf16(target) => nvidia,
            None => &[TensorF16, Simt],
            Some(amd) if amd.wave == 64 => &[Mfma, Wave],
            Some(_) => &[Wmma, Wave],
        }
    }

    /// Those of an op made of dense GEMMs.
    pub fn for_gemms(target: &Target) -> &'static [Self] {
        Self::for_matmuls(target, &[Warpgroup, Tensor])
    }

    /// Those of attention or of linear attention, which on an NVIDIA card from Ampere on are the given ones.
    pub fn for_attention(target: &Target, nvidia: &'static [Self]) -> &'static [Self] {
        if target.amd.is_some() { &[Wave] } else { Self::for_matmuls(target, nvidia) }
    }
}

fn has_bf16(target: &Target) -> bool {
    target.tensor_cores == Some(TensorCores::Ampere)
}
