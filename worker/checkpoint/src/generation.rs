//! transformers' `GenerationConfig`. Each key that changes the output becomes a sampling default, or is refused.
//!
//! The keys that cannot matter are ignored: those of beam search's scoring, caches, compilation and assisted decoding,
//! and `max_length`. That one counts the prompt too, and published files hold transformers' former default of 20 or the
//! length that the model was trained at, so it would cut ordinary replies short. vLLM too takes only `max_new_tokens`.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::Path;

use serde_json::{Map, Value, json};

use crate::settings::one_or_many;
use crate::{ModelMetadata, Result, Settings, files};

pub const FILE: &str = "generation_config.json";
/// The bias of a token that is never generated. It is finite, and leaves room within the sampler's ±1e6.
pub const SUPPRESSED: f32 = -5e5;
/// As for a request.
const MAX_STOP_STRINGS: usize = 32;
const MAX_STOP_BYTES: usize = 256;

/// Logits processors, stopping criteria and searches that are not implemented, with the values that turn them off.
const UNSUPPORTED: [(&str, &[f64]); 20] = [
    ("begin_suppress_tokens", &[]),
    ("constraints", &[]),
    ("dola_layers", &[]),
    ("encoder_no_repeat_ngram_size", &[0.0]),
    ("encoder_repetition_penalty", &[1.0]),
    ("exponential_decay_length_penalty", &[]),
    ("force_words_ids", &[]),
    ("forced_bos_token_id", &[]),
    ("forced_eos_token_id", &[]),
    ("guidance_scale", &[1.0]),
    ("max_time", &[]),
    // It counts the prompt, which has at least one token.
    ("min_length", &[0.0, 1.0]),
    ("min_new_tokens", &[0.0]),
    ("no_repeat_ngram_size", &[0.0]),
    ("num_beams", &[1.0]),
    ("num_return_sequences", &[1.0]),
    ("token_healing", &[0.0]),
    ("watermarking_config", &[]),
    // llama.cpp's converter takes these from the same file.
    ("mirostat", &[0.0]),
    ("xtc_probability", &[0.0]),
];
/// The same for filters, which greedy decoding leaves out.
const UNSUPPORTED_FILTERS: [(&str, &[f64]); 4] =
    [("epsilon_cutoff", &[0.0]), ("eta_cutoff", &[0.0]), ("top_h", &[]), ("typical_p", &[1.0])];

/// As in transformers, `config.json` counts only where there is no file of their own.
pub fn settings(folder: &Path) -> Result<Settings> {
    let path = folder.join(FILE);
    if files::is_listed(&path) {
        return Settings::read(&path);
    }
    Settings::read(&folder.join("config.json"))?.with_section("text_config")
}

/// Metadata with only the generation settings. Ids above `largest` are never generated, and are left out.
pub fn read(settings: &Settings, largest: u32) -> Result<ModelMetadata> {
    let samples = settings.get::<bool>("do_sample")?;
    settings.expect_neutral(&UNSUPPORTED)?;
    if samples != Some(false) {
        settings.expect_neutral(&UNSUPPORTED_FILTERS)?;
    }
    if samples != Some(true) {
        settings.expect_neutral(&[("penalty_alpha", &[0.0])])?;
    }
    let temperature = temperature(settings, "temperature")?;
    let mut model = ModelMetadata {
        stop_ids: token_ids(settings, "eos_token_id", largest)?,
        stop_strings: stop_strings(settings)?,
        max_new_tokens: settings.get::<u32>("max_new_tokens")?.filter(|&count| count > 0),
        temperature: if samples == Some(false) { Some(0.0) } else { temperature },
        top_k: top_k(settings, "top_k")?,
        top_p: top_p(settings, "top_p")?,
        min_p: top_p(settings, "min_p")?,
        repetition_penalty: repetition_penalty(settings, "repetition_penalty")?,
        presence_penalty: penalty(settings, "presence_penalty")?,
        frequency_penalty: penalty(settings, "frequency_penalty")?,
        ..ModelMetadata::default()
    };
    model.logit_bias = logit_bias(settings, &model, largest)?;
    Ok(model)
}

impl ModelMetadata {
    /// The generation settings as `generation_config.json` spells them, but for the stop tokens.
    pub fn generation_config(&self) -> Map<String, Value> {
        let has_filter = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        let biases = self.logit_bias.iter().filter(|(_, bias)| **bias != SUPPRESSED);
        let entries = [
            ("do_sample", json!(self.temperature.map(|it| it > 0.0).or(has_filter.then_some(true)))),
            ("temperature", json!(self.temperature.filter(|&it| it > 0.0))),
            ("top_k", json!(self.top_k)),
            ("top_p", json!(self.top_p)),
            ("min_p", json!(self.min_p)),
            ("repetition_penalty", json!(self.repetition_penalty)),
            ("presence_penalty", json!(self.presence_penalty)),
            ("frequency_penalty", json!(self.frequency_penalty)),
            ("suppress_tokens", self.suppressed_ids().collect()),
            ("sequence_bias", biases.map(|(id, bias)| json!([[id], bias])).collect()),
            ("stop_strings", json!(self.stop_strings)),
            ("max_new_tokens", json!(self.max_new_tokens)),
        ];
        let set = entries.into_iter().filter(|(_, value)| !value.is_null() && *value != json!([]));
        set.map(|(key, value)| (key.into(), value)).collect()
    }

    /// The tokens that are never generated.
    pub fn suppressed_ids(&self) -> impl Iterator<Item = u32> {
        self.logit_bias.iter().filter(|(_, bias)| **bias == SUPPRESSED).map(|(&id, _)| id)
    }
}

/// `sequence_bias`, `bad_words_ids` and `suppress_tokens` as one bias for each token. `model` has the other settings.
fn logit_bias(settings: &Settings, model: &ModelMetadata, largest: u32) -> Result<BTreeMap<u32, f32>> {
    const BIASES: &str = "sequence_bias";
    const BAD_WORDS: &str = "bad_words_ids";
    let only_token = |key, sequence: &[u32]| match *sequence {
        [id] => Ok(id),
        _ => Err(settings.refuse(key, format_args!("only single tokens are supported; remove {sequence:?} from it"))),
    };
    let mut biases = BTreeMap::new();
    for (sequence, bias) in settings.get::<Vec<(Vec<u32>, f32)>>(BIASES)?.unwrap_or_default() {
        if bias > -SUPPRESSED {
            return Err(settings.refuse(BIASES, format_args!("a bias must be at most {}", -SUPPRESSED)));
        }
        if bias != 0.0 {
            biases.insert(only_token(BIASES, &sequence)?, bias.max(SUPPRESSED));
        }
    }
    if model.repetition_penalty.is_some_and(|it| it != 1.0) && biases.values().any(|&bias| bias != SUPPRESSED) {
        let why = "transformers adds it before repetition_penalty, and Spillway would after; remove one of the two";
        return Err(settings.refuse(BIASES, why));
    }
    for sequence in settings.get::<Vec<Vec<u32>>>(BAD_WORDS)?.unwrap_or_default() {
        let id = only_token(BAD_WORDS, &sequence)?;
        // transformers never takes an end token for a bad word.
        if !model.stop_ids.contains(&id) {
            biases.insert(id, SUPPRESSED);
        }
    }
    biases.extend(token_ids(settings, "suppress_tokens", largest)?.into_iter().map(|id| (id, SUPPRESSED)));
    biases.retain(|&id, _| id <= largest);
    Ok(biases)
}

fn stop_strings(settings: &Settings) -> Result<Vec<String>> {
    const KEY: &str = "stop_strings";
    let listed = settings.value(KEY).map_or(&[][..], one_or_many);
    let one = |stop: &Value| stop.as_str().filter(|it| (1..=MAX_STOP_BYTES).contains(&it.len())).map(String::from);
    let stops: Option<Vec<String>> = listed.iter().map(one).collect();
    stops.filter(|stops| stops.len() <= MAX_STOP_STRINGS).ok_or_else(|| {
        let rule = format!("it must be a string of 1 to {MAX_STOP_BYTES} bytes, or up to {MAX_STOP_STRINGS} of them");
        settings.refuse(KEY, rule)
    })
}

/// Leaves out ids that can never be generated, such as the -1 that stands for none.
pub fn token_ids(settings: &Settings, key: &str, largest: u32) -> Result<Vec<u32>> {
    let listed = settings.value(key).map_or(&[][..], one_or_many);
    let ids: Option<Vec<i64>> = listed.iter().map(Value::as_i64).collect();
    let ids = ids.ok_or_else(|| settings.refuse(key, "it must be a token id or a list of them"))?;
    Ok(ids.into_iter().filter_map(|id| u32::try_from(id).ok()).filter(|&id| id <= largest).collect())
}

pub fn temperature(settings: &Settings, key: &str) -> Result<Option<f32>> {
    bounded(settings, key, 0.0..=f32::MAX, "it must be 0 or more")
}

pub fn top_k(settings: &Settings, key: &str) -> Result<Option<u32>> {
    Ok(settings.get::<i64>(key)?.map(|k| u32::try_from(k).unwrap_or(0)))
}

pub fn top_p(settings: &Settings, key: &str) -> Result<Option<f32>> {
    bounded(settings, key, 0.0..=1.0, "it must be from 0 to 1")
}

pub fn repetition_penalty(settings: &Settings, key: &str) -> Result<Option<f32>> {
    bounded(settings, key, 0.0..=10.0, "it must be from 0 to 10")
}

fn penalty(settings: &Settings, key: &str) -> Result<Option<f32>> {
    bounded(settings, key, -2.0..=2.0, "it must be from -2 to 2")
}

fn bounded(settings: &Settings, key: &str, range: RangeInclusive<f32>, rule: &str) -> Result<Option<f32>> {
    match settings.get::<f32>(key)? {
        Some(value) if !range.contains(&value) => Err(settings.refuse(key, rule)),
        value => Ok(value),
    }
}
