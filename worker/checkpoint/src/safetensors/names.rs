//! Published tensor names to and from canonical ones.

use crate::Schema;
use crate::skipped::{has_ignorable_suffix, is_in_tower, is_skipped};

const WRAPPERS: [&str; 4] = ["model.", "language_model.", "text_model.", "backbone."];
/// The parts of the language model that a draft head cannot have its own of.
const TRUNK: [&str; 3] = ["layers.", "norm.", "hyper_connection_mixer."];

/// The parts of an MTP head beside its layer: canonically, and where the head is stored as one more layer.
const MTP_PARTS: [(&str, &str); 6] = [
    ("fc.", "eh_proj."),
    ("pre_fc_norm_embedding.", "enorm."),
    ("pre_fc_norm_hidden.", "hnorm."),
    ("norm.", "shared_head.norm."),
    ("embed_tokens.", "embed_tokens."),
    ("lm_head.", "shared_head.head."),
];

impl Schema {
    /// The name under `mtp.` of a tensor of the layer that follows the model's `layers`, if that is its MTP head.
    pub(crate) fn in_mtp_layer(&self, name: &str, layers: usize) -> Option<String> {
        let leaf = unwrapped(name).strip_prefix(&format!("layers.{layers}.")).filter(|_| self.mtp_as_layer)?;
        let part =
            MTP_PARTS.iter().find_map(|(own, published)| Some(format!("{own}{}", leaf.strip_prefix(published)?)));
        Some(format!("mtp.{}", self.renamed(&part.unwrap_or_else(|| format!("layers.0.{leaf}")))))
    }

    /// A published name with its parts as they are canonically, and without any `model.`.
    pub(crate) fn renamed(&self, name: &str) -> String {
        let name = with_module(unwrapped(name), self.modules.iter().map(|&(own, published)| (published, own)));
        self.renames.iter().fold(name, |name, (own, published)| replaced(name, published, own))
    }

    /// The canonical name of a tensor, or `None` for one that may be skipped. An unknown name stays as it is.
    pub(crate) fn canonical_name(&self, name: &str) -> Option<String> {
        let name = Some(unwrapped(name)).filter(|name| !is_skipped(name))?;
        // transformers has called the router by both names.
        Some(self.renamed(name).replace(".mlp.router.", ".mlp.gate."))
    }

    /// The name to write a tensor under, but for its `model.`, in a model of this many `layers`.
    pub fn published_name(&self, canonical: &str, layers: usize) -> String {
        let name = match canonical.strip_prefix("mtp.").filter(|_| self.mtp_as_layer) {
            Some(leaf) => {
                let part = MTP_PARTS
                    .iter()
                    .find_map(|(own, published)| Some(format!("{published}{}", leaf.strip_prefix(own)?)));
                format!("layers.{layers}.{}", part.as_deref().unwrap_or(leaf.trim_start_matches("layers.0.")))
            }
            None => with_module(canonical, self.modules.iter().copied()),
        };
        self.renames.iter().fold(name, |name, (own, published)| replaced(name, own, published))
    }
}

/// Applies one of [`Schema::renames`].
fn replaced(name: String, from: &str, to: &str) -> String {
    if from.starts_with('*') && !name.contains(".experts.") {
        return name;
    }
    name.replace(from.trim_start_matches('*'), to.trim_start_matches('*'))
}

/// A name with the first of [`Schema::modules`] replaced that it has. Each pair is what to find, and what to put.
fn with_module<'a>(name: &str, mut modules: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let in_layer = name.split_once("layers.").and_then(|(_, rest)| Some(name.len() - rest.len() + rest.find('.')?));
    let replaced = modules.find_map(|(from, to)| {
        let (lead, rest) = name.split_at(if from.starts_with('.') { in_layer? } else { 0 });
        Some([lead, to, rest.strip_prefix(from)?].concat())
    });
    replaced.unwrap_or_else(|| name.into())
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
    Some(unwrapped(name)).filter(|name| is_in_tower(name)).map(|name| format!("model.{name}"))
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
