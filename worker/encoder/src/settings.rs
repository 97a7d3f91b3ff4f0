//! What a folder's config.json and sentence-transformers' files say of the model.

use std::{fs, path::Path};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use spillway_proto::Task;

const FAMILY: [&str; 3] = ["bert", "roberta", "xlm-roberta"];

#[derive(Clone, Copy, PartialEq)]
pub enum Output {
    /// The mean of the tokens' states, or else the first token's.
    Embedding {
        mean: bool,
        normalize: bool,
    },
    Score {
        sigmoid: bool,
    },
}

pub struct Settings {
    pub architecture: String,
    /// The most tokens in an input.
    pub max_tokens: usize,
    pub(crate) layers: usize,
    pub(crate) width: usize,
    pub(crate) heads: usize,
    pub(crate) eps: f32,
    /// RoBERTa counts positions from after this id, and gives the id itself no position.
    pub(crate) padding_id: Option<u32>,
    pub(crate) lowercase: bool,
    pub(crate) output: Output,
}

/// Null if there is no such file.
fn read_json(folder: &Path, name: &str) -> Result<Value> {
    let path = folder.join(name);
    if path.symlink_metadata().is_err() {
        return Ok(Value::Null);
    }
    let text = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).with_context(|| format!("{} is not JSON", path.display()))
}

/// `Generate` for any model that is not of this family.
pub fn task_of(folder: &Path) -> Task {
    let config = read_json(folder, "config.json").unwrap_or_default();
    match config["architectures"][0].as_str() {
        _ if !FAMILY.iter().any(|name| config["model_type"] == *name) => Task::Generate,
        Some(class) if class.ends_with("ForSequenceClassification") => Task::Rerank,
        _ => Task::Embed,
    }
}

/// Whether it was made to embed or to rerank, unlike the many other models of this family.
pub fn is_trained_for_it(folder: &Path) -> bool {
    let task = task_of(folder);
    (task == Task::Rerank || task == Task::Embed && folder.join("modules.json").is_file())
        && Settings::read(folder).is_ok()
}

impl Settings {
    pub fn read(folder: &Path) -> Result<Self> {
        Self::parse(folder).with_context(|| folder.display().to_string())
    }

    fn parse(folder: &Path) -> Result<Self> {
        let config = read_json(folder, "config.json")?;
        let count = |name: &str| {
            let count = config[name].as_u64().filter(|count| (1..=1 << 20).contains(count));
            count.map(|count| count as usize).with_context(|| format!("config.json gives no usable {name}"))
        };
        for (name, only) in [
            ("hidden_act", "gelu".into()),
            ("position_embedding_type", "absolute".into()),
            ("is_decoder", Value::from(false)),
        ] {
            ensure!(
                config[name].is_null() || config[name] == only,
                "{name} is {}, and only {only} is supported",
                config[name]
            );
        }
        let (width, heads) = (count("hidden_size")?, count("num_attention_heads")?);
        ensure!(width.is_multiple_of(heads), "a hidden_size of {width} cannot be divided among {heads} heads");
        let architecture = config["model_type"].as_str().unwrap_or_default().to_owned();
        let padding_id = (architecture != "bert").then(|| config["pad_token_id"].as_u64().unwrap_or(1) as u32);
        let positions = count("max_position_embeddings")?.saturating_sub(padding_id.map_or(0, |id| id as usize + 1));

        let (own, shared) =
            (read_json(folder, "sentence_bert_config.json")?, read_json(folder, "config_sentence_transformers.json")?);
        ensure!(shared["default_prompt_name"].is_null(), "a default_prompt_name is not supported");
        let stated =
            own["max_seq_length"].as_u64().or(read_json(folder, "tokenizer_config.json")?["model_max_length"].as_u64());
        let output = match task_of(folder) {
            Task::Rerank => score(&config, &shared)?,
            _ => embedding(folder)?,
        };
        Ok(Self {
            architecture,
            max_tokens: stated.map_or(positions, |stated| positions.min(stated as usize)),
            layers: count("num_hidden_layers")?,
            width,
            heads,
            eps: config["layer_norm_eps"].as_f64().unwrap_or(1e-12) as f32,
            padding_id,
            lowercase: own["do_lower_case"] == true,
            output,
        })
    }
}

fn score(config: &Value, shared: &Value) -> Result<Output> {
    let labels = config["id2label"].as_object().map(|labels| labels.len() as u64).or(config["num_labels"].as_u64());
    ensure!(labels == Some(1), "it is a classifier of {} labels, and a reranker has one", labels.unwrap_or(2));
    let places = [
        &shared["activation_fn"],
        &config["sentence_transformers"]["activation_fn"],
        &config["sbert_ce_default_activation_function"],
    ];
    match places.into_iter().find_map(Value::as_str).and_then(|class| class.rsplit('.').next()) {
        None | Some("Sigmoid") => Ok(Output::Score { sigmoid: true }),
        Some("Identity") => Ok(Output::Score { sigmoid: false }),
        Some(other) => bail!("its scores pass through {other}, and only Sigmoid and Identity are supported"),
    }
}

fn embedding(folder: &Path) -> Result<Output> {
    let (mut mean, mut normalize) = (true, false);
    for module in read_json(folder, "modules.json")?.as_array().into_iter().flatten() {
        match module["type"].as_str().and_then(|class| class.rsplit('.').next()).unwrap_or_default() {
            "Transformer" => {}
            "Normalize" => normalize = true,
            "Pooling" => {
                let pooling = read_json(folder, "1_Pooling/config.json")?;
                let modes = pooling.as_object().context("it lacks 1_Pooling/config.json")?.iter();
                let modes =
                    modes.filter(|(_, on)| **on == true).filter_map(|(name, _)| name.strip_prefix("pooling_mode_"));
                mean = match Vec::from_iter(modes.chain(pooling["pooling_mode"].as_str()))[..] {
                    ["mean_tokens" | "mean"] => true,
                    ["cls_token" | "cls"] => false,
                    ref other => bail!("it pools by {other:?}, and only the mean or the first token is supported"),
                };
            }
            other => bail!("modules.json has a {other} module, which is not supported"),
        }
    }
    Ok(Output::Embedding { mean, normalize })
}
