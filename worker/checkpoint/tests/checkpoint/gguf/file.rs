//! Writes GGUF files, sound or not.

use std::path::PathBuf;

use serde_json::{Value, json};
use spillway_checkpoint::{Checkpoint, Result};

use crate::folder::{Folder, counting};

#[derive(Clone)]
pub struct Tensor {
    pub name: String,
    pub type_id: u32,
    pub shape: Vec<u64>,
    pub data: Vec<u8>,
    /// In place of the true one.
    pub offset: Option<u64>,
}

#[derive(Clone)]
pub struct File {
    pub metadata: Value,
    pub tensors: Vec<Tensor>,
}

impl File {
    /// One layer with two heads of 4 over a hidden size of 2, of which only an embedding and a norm are stored.
    pub fn new(architecture: &str) -> Self {
        let metadata = json!({
            "general.architecture": architecture,
            "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.merges": ["a b"],
            "tokenizer.ggml.tokens": ["a", "b", "ab"], "tokenizer.ggml.token_type": [1, 1, 1],
        });
        let settings = json!({
            "block_count": 1, "context_length": 64, "embedding_length": 2, "feed_forward_length": 2,
            "attention.head_count": 2, "attention.head_count_kv": 1, "attention.key_length": 4,
            "attention.layer_norm_rms_epsilon": 0.5,
        });
        let file = Self { metadata, tensors: Vec::new() }.settings(settings);
        file.counting("token_embd.weight", &[3, 2]).counting("blk.0.attn_norm.weight", &[2])
    }

    /// Adds keys. A null removes one.
    pub fn with(mut self, keys: Value) -> Self {
        keys.as_object().unwrap().iter().for_each(|(key, value)| self.metadata[key] = value.clone());
        self
    }

    /// Adds keys under the architecture's name.
    pub fn settings(self, keys: Value) -> Self {
        let prefix = self.metadata["general.architecture"].as_str().unwrap();
        let keys = keys.as_object().unwrap().iter().map(|(key, value)| (format!("{prefix}.{key}"), value.clone()));
        let keys = keys.collect();
        self.with(keys)
    }

    pub fn tensor(mut self, name: &str, type_id: u32, shape: &[u64], data: Vec<u8>) -> Self {
        self.tensors.push(Tensor { name: name.into(), type_id, shape: shape.into(), data, offset: None });
        self
    }

    pub fn floats(self, name: &str, values: &[f32]) -> Self {
        self.tensor(name, 0, &[values.len() as u64], values.iter().flat_map(|value| value.to_le_bytes()).collect())
    }

    /// Adds an F32 tensor that holds 0, 1, 2 and so on.
    pub fn counting(self, name: &str, shape: &[u64]) -> Self {
        let (.., data) = counting(name, &[shape.iter().product::<u64>() as usize]);
        self.tensor(name, 0, shape, data)
    }

    pub fn bytes(&self) -> Vec<u8> {
        let keys = self.metadata.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        let mut out = b"GGUF\x03\0\0\0".to_vec();
        out.extend([self.tensors.len(), keys.clone().count()].iter().flat_map(|&count| (count as u64).to_le_bytes()));
        for (key, value) in keys {
            out.extend([encode(&key.as_str().into()), kind(value).to_le_bytes().into(), encode(value)].concat());
        }
        let mut data = Vec::new();
        for tensor in &self.tensors {
            data.resize(data.len().next_multiple_of(32), 0);
            out.extend(encode(&tensor.name.as_str().into()));
            out.extend((tensor.shape.len() as u32).to_le_bytes());
            out.extend(tensor.shape.iter().rev().flat_map(|size| size.to_le_bytes()));
            out.extend(tensor.type_id.to_le_bytes());
            out.extend(tensor.offset.unwrap_or(data.len() as u64).to_le_bytes());
            data.extend(&tensor.data);
        }
        out.resize(out.len().next_multiple_of(32), 0);
        [out, data].concat()
    }

    pub fn open(&self) -> Result<Checkpoint> {
        open(&self.bytes())
    }

    /// One shard for each tensor, after a first one that has only the metadata.
    pub fn shards(&self) -> Vec<Self> {
        let first = Self { metadata: self.metadata.clone(), tensors: Vec::new() };
        let rest = self.tensors.iter().map(|tensor| Self { metadata: json!({}), tensors: vec![tensor.clone()] });
        let count = self.tensors.len();
        let keys = |number| json!({"split.no": number, "split.count": count + 1, "split.tensors.count": count});
        [first].into_iter().chain(rest).enumerate().map(|(number, shard)| shard.with(keys(number))).collect()
    }
}

pub fn open(bytes: &[u8]) -> Result<Checkpoint> {
    spillway_models::open(&Folder::new(&[]).write("模型 1.gguf", bytes))
}

pub fn write_shards(folder: &Folder, shards: &[File]) -> Vec<PathBuf> {
    let name = |index: usize| format!("模型 1-{:05}-of-{:05}.gguf", index + 1, shards.len());
    shards.iter().enumerate().map(|(index, shard)| folder.write(&name(index), shard.bytes())).collect()
}

fn kind(value: &Value) -> u32 {
    match value {
        Value::Bool(_) | Value::Null | Value::Object(_) => 7,
        Value::String(_) => 8,
        Value::Array(_) => 9,
        _ if value.is_i64() => 11,
        _ if value.is_u64() => 10,
        _ => 12,
    }
}

fn encode(value: &Value) -> Vec<u8> {
    let length = |length: usize| (length as u64).to_le_bytes().to_vec();
    match value {
        Value::String(text) => [length(text.len()), text.as_bytes().into()].concat(),
        Value::Array(items) => {
            let start = [items.first().map_or(0, kind).to_le_bytes().into(), length(items.len())];
            start.into_iter().chain(items.iter().map(encode)).flatten().collect()
        }
        Value::Number(number) => {
            let whole = number.as_i128().map(|whole| whole as u64);
            whole.unwrap_or(number.as_f64().unwrap().to_bits()).to_le_bytes().into()
        }
        _ => vec![u8::from(value == true)],
    }
}
