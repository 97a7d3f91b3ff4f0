//! The generation settings in a file's metadata. Each becomes a sampling default, or is refused.

use crate::generation::{self, SUPPRESSED, repetition_penalty, temperature, token_ids, top_k, top_p};
use crate::{ModelMetadata, Result, Settings};

/// The text of a `generation_config.json` with the settings that GGUF has no key for. `convert` writes it.
pub const EXTRA_GENERATION_CONFIG: &str = "spillway.generation_config";
const PREFIX: &str = "general.sampling.";

/// The keys that are read, and those that only tune a sampler that must be off.
const KNOWN: [&str; 10] = [
    "temp",
    "top_k",
    "top_p",
    "min_p",
    "penalty_repeat",
    "penalty_last_n",
    "sequence",
    "xtc_threshold",
    "mirostat_tau",
    "mirostat_eta",
];
/// The samplers in the order of transformers, which is Spillway's, and in llama.cpp's default order.
const ORDERS: [[&str; 5]; 2] =
    [["penalties", "temperature", "top_k", "top_p", "min_p"], ["penalties", "top_k", "top_p", "min_p", "temperature"]];

/// Metadata with only the generation settings. Ids above `largest` are never generated, and are left out.
pub fn read(metadata: &Settings, largest: u32) -> Result<ModelMetadata> {
    let others = metadata.entries().filter(|(key, _)| key.strip_prefix(PREFIX).is_some_and(|it| !KNOWN.contains(&it)));
    for (key, _) in others {
        metadata.expect_neutral(&[(key, &[0.0])])?;
    }
    let mut model = ModelMetadata {
        temperature: temperature(metadata, "general.sampling.temp")?,
        top_k: top_k(metadata, "general.sampling.top_k")?,
        top_p: top_p(metadata, "general.sampling.top_p")?,
        min_p: top_p(metadata, "general.sampling.min_p")?,
        repetition_penalty: penalty(metadata)?,
        ..generation::read(&metadata.embedded(EXTRA_GENERATION_CONFIG)?, largest)?
    };
    let suppressed = token_ids(metadata, "tokenizer.ggml.suppress_tokens", largest)?;
    model.logit_bias.extend(suppressed.into_iter().map(|id| (id, SUPPRESSED)));
    check_sequence(metadata, &model)?;
    Ok(model)
}

/// Spillway's covers the whole context.
fn penalty(metadata: &Settings) -> Result<Option<f32>> {
    const WINDOW: &str = "general.sampling.penalty_last_n";
    let penalty = repetition_penalty(metadata, "general.sampling.penalty_repeat")?;
    match metadata.get::<i64>(WINDOW)? {
        Some(0) => Ok(None),
        Some(1..) if penalty.is_some_and(|penalty| penalty != 1.0) => {
            Err(metadata.refuse(WINDOW, "penalty_repeat can only cover the whole context; set this to -1"))
        }
        _ => Ok(penalty),
    }
}

/// The samplers that do anything must all be listed, in a usual order.
fn check_sequence(metadata: &Settings, model: &ModelMetadata) -> Result<()> {
    const KEY: &str = "general.sampling.sequence";
    let Some(sequence) = metadata.get::<String>(KEY)?.filter(|sequence| !sequence.is_empty()) else { return Ok(()) };
    let is_active = |sampler: &&str| match *sampler {
        "penalties" => model.repetition_penalty.is_some_and(|penalty| penalty != 1.0),
        "temperature" => model.temperature.is_some_and(|temperature| temperature != 1.0),
        "top_k" => model.top_k.is_some_and(|count| count > 0),
        "top_p" => model.top_p.is_some_and(|share| share < 1.0),
        "min_p" => model.min_p.is_some_and(|share| share > 0.0),
        _ => false,
    };
    let sequence = sequence.replace('-', "_");
    let listed = sequence.split([';', ',']).map(|name| match name.trim() {
        "temp" => "temperature",
        "nucleus" => "top_p",
        name => name,
    });
    if ORDERS.into_iter().any(|order| order.into_iter().filter(is_active).eq(listed.clone().filter(is_active))) {
        return Ok(());
    }
    Err(metadata.refuse(KEY, format_args!("samplers run in the order {}; remove the key", ORDERS[0].join(", "))))
}
