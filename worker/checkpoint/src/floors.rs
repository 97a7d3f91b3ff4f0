//! The tensors that are too small to be worth quantizing, and that ruin a model if they are.
//!
//! They steer the computation instead of carrying it, so a model with coarse ones still loads and runs at full speed.

use std::fmt;

use spillway_ir::Format;

/// The least precision that a tensor may have.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Floor {
    EightBits,
    Unquantized,
}

/// By the end of the module's canonical name.
const MODULES: [(&str, Floor); 7] = [
    (".block_inject_weight", Floor::EightBits),
    (".ple.conv1d", Floor::Unquantized),
    (".linear_attn.conv1d", Floor::Unquantized),
    (".linear_attn.in_proj_a", Floor::Unquantized),
    (".linear_attn.in_proj_b", Floor::Unquantized),
    (".mlp.gate", Floor::Unquantized),
    (".mlp.shared_expert_gate", Floor::Unquantized),
];

impl Floor {
    /// The floor of a tensor, by its canonical name.
    pub fn of(name: &str) -> Option<Self> {
        let module = name.strip_suffix(".weight")?;
        let is_norm = module.rsplit('.').next().is_some_and(|leaf| leaf.contains("norm"));
        let listed = MODULES.iter().find(|(end, _)| module.ends_with(end)).map(|&(_, floor)| floor);
        listed.or(is_norm.then_some(Self::Unquantized))
    }

    pub fn allows(self, format: Format) -> bool {
        match self {
            Self::EightBits => format.block_bytes() >= format.block_cols(),
            Self::Unquantized => format.is_float(),
        }
    }
}

/// Reads after "must be" or "stays".
impl fmt::Display for Floor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::EightBits => "at 8 bits or more",
            Self::Unquantized => "unquantized",
        })
    }
}
