//! Published tensor names to and from canonical ones.

use crate::Schema;
use crate::skipped::{has_ignorable_suffix, is_skipped};

const WRAPPERS: [&str; 2] = ["model.", "language_model."];
/// The parts of the language model that a draft head cannot have its own of.
const TRUNK: [&str; 3] = ["layers.", "norm.", "hyper_connection_mixer."];

impl Schema {
    /// The canonical name of a tensor, or `None` for one that may be skipped. An unknown name stays as it is.
    pub(crate) fn canonical_name(&self, name: &str) -> Option<String> {
        let name = Some(unwrapped(name)).filter(|name| !is_skipped(name))?;
        let name = self.renames.iter().fold(name.to_owned(), |name, (own, published)| name.replace(published, own));
        // transformers has called the router by both names.
        Some(name.replace(".mlp.router.", ".mlp.gate."))
    }

    /// The name to write a tensor under, but for its `model.`.
    pub fn published_name(&self, canonical: &str) -> String {
        self.renames.iter().fold(canonical.to_owned(), |name, (own, published)| name.replace(own, published))
    }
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

/// The names that a matrix's scales go by.
pub fn scales(matrix: &str) -> impl Iterator<Item = String> {
    let short = matrix.strip_suffix("weight").into_iter().map(|module| format!("{module}scale"));
    ["scale_inv", "scale", "scales", "weight_scale"]
        .into_iter()
        .map(move |suffix| format!("{matrix}_{suffix}"))
        .chain(short)
}
