//! Published tensor names to canonical ones.

use crate::skipped::{has_ignorable_suffix, is_skipped};

const WRAPPERS: [&str; 2] = ["model.", "language_model."];
/// The parts of the language model that a draft head cannot have its own of.
const TRUNK: [&str; 3] = ["layers.", "norm.", "hyper_connection_mixer."];
/// Granite's spellings, as published and as transformers holds them. The first that matches applies.
const RENAMES: [(&str, &str); 5] = [
    ("input_linear.weight", "experts.gate_up_proj"),
    ("output_linear.weight", "experts.down_proj"),
    ("router.layer.", "gate."),
    ("router.", "gate."),
    ("", ""),
];
const MIXTRAL: [(&str, &str); 3] = [(".w1.", ".gate_proj."), (".w3.", ".up_proj."), (".w2.", ".down_proj.")];

/// The canonical name of a tensor, or `None` for one that may be skipped. An unknown name stays as it is.
pub fn canonical(name: &str) -> Option<String> {
    let name = unwrapped(name);
    if is_skipped(name) {
        return None;
    }
    let Some((layer, leaf)) = name.split_once(".block_sparse_moe.") else {
        return Some(name.replace(".mlp.router.", ".mlp.gate."));
    };
    let leaf = MIXTRAL.iter().fold(leaf.to_owned(), |leaf, (from, to)| leaf.replace(from, to));
    RENAMES.iter().find_map(|(from, to)| leaf.strip_prefix(from).map(|rest| format!("{layer}.mlp.{to}{rest}")))
}

/// The name of a tensor within a draft head. One that is stored `separate` may bring its own embedding and output.
pub fn of_head(name: &str, separate: bool) -> Option<String> {
    let name = unwrapped(name);
    if let Some(leaf) = name.strip_prefix("mtp.") {
        return (!has_ignorable_suffix(leaf)).then(|| leaf.into());
    }
    if !separate || is_skipped(name) || TRUNK.iter().any(|part| name.starts_with(part)) {
        return None;
    }
    let is_own = ["embed_tokens.", "lm_head."].iter().any(|part| name.starts_with(part));
    // Anything else gets a name that no head asks for, and so is left over.
    Some(if is_own { name.into() } else { format!("unknown.{name}") })
}

/// The name that a tensor of the vision tower is published under.
pub fn of_vision(name: &str) -> Option<String> {
    unwrapped(name).strip_prefix("visual.").map(|leaf| format!("model.visual.{leaf}"))
}

fn unwrapped(mut name: &str) -> &str {
    while let Some(rest) = WRAPPERS.iter().find_map(|wrapper| name.strip_prefix(wrapper)) {
        name = rest;
    }
    name
}

/// Whether Qwen3.5 adds 1 to a tensor before it uses it. Some formats store the sum.
pub fn is_offset_norm(canonical: &str) -> bool {
    canonical.ends_with("norm.weight") && !canonical.ends_with("linear_attn.norm.weight")
}

/// The names that a matrix's scales go by.
pub fn scales(matrix: &str) -> impl Iterator<Item = String> {
    let short = matrix.strip_suffix("weight").into_iter().map(|module| format!("{module}scale"));
    ["scale_inv", "scale", "scales", "weight_scale"]
        .into_iter()
        .map(move |suffix| format!("{matrix}_{suffix}"))
        .chain(short)
}
