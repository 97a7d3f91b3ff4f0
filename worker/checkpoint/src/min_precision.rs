//! The tensors that are too small to be worth quantizing, and that ruin a model if they are.
//!
//! They are gates, routers and norms, so a model with quantized ones still loads and runs at full speed.

use std::collections::BTreeMap;
use std::fmt;

use spillway_ir::Format;

use crate::Checkpoint;

/// The least precision that a tensor may have. Messages call it the precision floor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum MinPrecision {
    EightBits,
    Unquantized,
}

/// By the end of the module's canonical name.
const MODULES: [(&str, MinPrecision); 8] = [
    (".block_inject_weight", MinPrecision::EightBits),
    (".ple.conv1d", MinPrecision::Unquantized),
    (".linear_attn.conv1d", MinPrecision::Unquantized),
    (".linear_attn.in_proj_a", MinPrecision::Unquantized),
    (".linear_attn.in_proj_b", MinPrecision::Unquantized),
    (".mixer.conv1d", MinPrecision::Unquantized),
    (".mlp.gate", MinPrecision::Unquantized),
    (".mlp.shared_expert_gate", MinPrecision::Unquantized),
];

impl MinPrecision {
    /// The minimum precision of a tensor, by its canonical name.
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
impl fmt::Display for MinPrecision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::EightBits => "at 8 bits or more",
            Self::Unquantized => "unquantized",
        })
    }
}
/// Kinds of tensor that are named.
const MAX_NAMED: usize = 6;

impl Checkpoint {
    /// Names the weights that are below their minimum precision, if any of those that have been asked for are.
    pub fn precision_warning(&self, draft_head: Option<&Self>) -> Option<String> {
        let mut kinds: BTreeMap<_, (String, usize)> = BTreeMap::new();
        let parts = [self].into_iter().chain(draft_head);
        for (part, weight) in parts.flat_map(|part| part.weights().into_iter().map(move |weight| (part, weight))) {
            let Some(floor) = MinPrecision::of(&weight.name).filter(|floor| !floor.allows(weight.stored)) else {
                continue;
            };
            let kind = (floor, weight.name.replace(|c: char| c.is_ascii_digit(), ""), weight.stored);
            let own_name = weight.name.strip_prefix(part.prefix).unwrap_or(&weight.name);
            let stored = part.gguf.as_ref().map(|gguf| gguf.stored_name(own_name, &weight.matrix));
            kinds.entry(kind).or_insert((stored.unwrap_or(weight.name), 0)).1 += 1;
        }
        let all: usize = kinds.values().map(|(_, count)| count).sum();
        let listed = kinds.iter().take(MAX_NAMED).map(|((floor, _, format), (name, count))| {
            let others = if *count > 1 { format!(" and {} like it are", count - 1) } else { " is".into() };
            format!("{name}{others} {}, but should stay {floor}", format.name())
        });
        let listed = listed.collect::<Vec<_>>().join("; ");
        (all > 0).then(|| {
            format!(
                "the checkpoint breaks a precision floor in {all} of its tensors, which can make a model ignore its \
                 prompt: {listed}. Choose another quantization, or make one from the original with `spillway convert`"
            )
        })
    }
}
