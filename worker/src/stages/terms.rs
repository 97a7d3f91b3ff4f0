//! What the stages of a group must agree on. Any two would otherwise compute together, and answer nonsense.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};
use spillway_backend::{Matrix, Mix, Norm, Op, Program, Result};
use spillway_proto::{Discord, ModelCard, Offer};

use crate::{Config, Source, StageConfig};

/// How many bytes are read from the middle of a matrix.
const SAMPLE: usize = 256;
/// The most matrices of experts that are sampled: of those that lie in a file as they are, and of those that do not,
/// where one sample can take thousands of reads.
const EXPERT_SAMPLES: [usize; 2] = [8192, 512];

pub fn terms(
    config: &Config,
    stage: &StageConfig,
    source: &Source,
    card: &ModelCard,
) -> Result<BTreeMap<String, String>> {
    let switch = |on| if on { "on" } else { "off" }.to_owned();
    let or_auto = |text: String| if text.is_empty() { "auto".into() } else { text };
    let list = |counts: &[usize]| or_auto(Vec::from_iter(counts.iter().map(usize::to_string)).join(","));
    let speculation = match (config.speculation.lookup, config.speculation.head) {
        (Some(false), Some(false)) => "off",
        (Some(false), _) => "head",
        (_, Some(false)) => "lookup",
        _ => "auto",
    };
    let terms = [
        ("the version of Spillway", env!("CARGO_PKG_VERSION").into()),
        ("--served-model-name", card.name.clone()),
        ("the architecture", format!("{} of {} layers", source.architecture(), source.model.layers())),
        ("the model's settings", short(Sha256::new_with_prefix(&source.settings))),
        ("the weights", weights(&source.bare.program(0..source.bare.layers(), source.drawable)?)?),
        ("the tokenizer", short(Sha256::new_with_prefix(&card.tokenizer_json))),
        ("--layer-split", list(&stage.layer_split)),
        ("--deterministic", switch(config.memory.deterministic)),
        ("--no-prefix-cache", switch(config.memory.no_prefix_cache)),
        ("--speculation", speculation.into()),
        ("--draft-tokens", list(config.speculation.draft_tokens.as_slice())),
    ];
    Ok(terms.into_iter().map(|(name, value)| (name.into(), value)).collect())
}

fn short(digest: Sha256) -> String {
    format!("{:.12x}", digest.finalize())
}

/// A digest of every norm, and of the shape, format and a sample of each dense matrix and of the experts' matrices, or
/// of evenly spaced ones if they are many. That tells quantizations and fine-tunes apart without reading the model.
fn weights(program: &Program) -> Result<String> {
    let mut digest = Sha256::new();
    for op in &program.ops {
        if let Op::Norm(Norm { weight, .. }) | Op::Mix(Mix { norm: weight, .. }) = op {
            digest.update(bytemuck::cast_slice(weight));
        }
    }
    let routed = Vec::from_iter(program.moes().flat_map(|moe| &moe.experts).flat_map(|mlp| mlp.matrices()));
    let step = routed.len().div_ceil(EXPERT_SAMPLES[usize::from(routed.iter().any(|it| it.data.is_derived()))]);
    // A multiple of 3 would meet only one of an expert's three matrices.
    let routed = routed.into_iter().step_by(step + usize::from(step.is_multiple_of(3)));
    for Matrix { format, rows, cols, data, .. } in program.ops.iter().flat_map(Op::own_matrices).chain(routed) {
        let mut sample = vec![0; SAMPLE.min(data.len())];
        data.read_at((data.len() - sample.len()) / 2, &mut sample)?;
        digest.update(format!("{} {rows} {cols}", format.name()));
        digest.update(sample);
    }
    Ok(short(digest))
}

/// Names the first stage that differs from the first of all, and how.
pub fn discord(offers: &[Offer]) -> Option<Discord> {
    let first = offers.first()?;
    let (index, other) = offers.iter().enumerate().find(|(_, offer)| offer.terms != first.terms)?;
    let names = first.terms.keys().chain(other.terms.keys().filter(|name| !first.terms.contains_key(*name)));
    let differences = names.filter_map(|name| {
        let [ours, theirs] = [first, other].map(|offer| offer.terms.get(name).map_or("unknown", String::as_str));
        (ours != theirs).then(|| format!("{name} ({ours} and {theirs})"))
    });
    Some(Discord {
        reason: format!(
            "stage 1 ({}) and stage {} ({}) differ in {}",
            first.worker,
            index + 1,
            other.worker,
            Vec::from_iter(differences).join(", ")
        ),
        remedy: "start every stage of a group with the same version, checkpoint and flags".into(),
    })
}
