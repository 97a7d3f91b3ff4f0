//! Reads model.safetensors into memory of its own, so that a later change of the file changes no reply.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, bail, ensure};
use memmap2::MmapMut;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use spillway_cpu::{Affine, EncoderLayer, EncoderWeights, LayerNorm};
use spillway_ir::{Blob, Format, Matrix};

use crate::settings::{Output, Settings};

/// The starts of the names of tensors that no output here depends on: heads for pretraining, and constant buffers.
const SKIPPED: [&str; 5] = ["cls.", "lm_head.", "pooler.", "embeddings.position_ids", "embeddings.token_type_ids"];

pub struct Weights {
    pub words: Matrix,
    pub positions: Matrix,
    pub segments: Matrix,
    pub encoder: EncoderWeights,
    /// A reranker's two layers, with tanh between them.
    pub classifier: Option<[Affine; 2]>,
}

impl Weights {
    pub fn read(folder: &Path, settings: &Settings) -> Result<Self> {
        let path = folder.join("model.safetensors");
        let read = || {
            let bytes = std::fs::read(&path)?;
            let stored = SafeTensors::deserialize(&bytes)?.tensors().into_iter();
            let mut reader = Reader { unused: stored.map(|(name, it)| (canonical(&name), it)).collect(), settings };
            let weights = reader.weights()?;
            match reader.unused.keys().find(|name| !SKIPPED.iter().any(|start| name.starts_with(start))) {
                Some(name) => bail!("it has {name}, for which the model has no place"),
                None => Ok(weights),
            }
        };
        read().with_context(|| path.display().to_string())
    }
}

fn canonical(name: &str) -> String {
    let name = name.trim_start_matches("bert.").trim_start_matches("roberta.");
    name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
}

struct Reader<'a> {
    unused: BTreeMap<String, TensorView<'a>>,
    settings: &'a Settings,
}

impl Reader<'_> {
    fn weights(&mut self) -> Result<Weights> {
        let Settings { width, heads, layers, padding_id, output, max_tokens, .. } = *self.settings;
        let head = if padding_id.is_some() {
            ["classifier.dense", "classifier.out_proj"]
        } else {
            ["pooler.dense", "classifier"]
        };
        let classifier = match output {
            Output::Score { .. } => {
                Some([self.affine(&[head[0]], Some(width), width)?, self.affine(&[head[1]], Some(1), width)?])
            }
            Output::Embedding { .. } => None,
        };
        let layers = (0..layers).map(|index| self.layer(index)).collect::<Result<_>>()?;
        let encoder = EncoderWeights { heads, embedding_norm: self.norm("embeddings.LayerNorm")?, layers };
        let mut table = |kind: &str| self.matrix(&[format!("embeddings.{kind}_embeddings.weight")], None, width);
        let (words, positions, segments) = (table("word")?, table("position")?, table("token_type")?);
        let needed = max_tokens + padding_id.map_or(0, |id| id as usize + 1);
        ensure!(positions.rows >= needed, "it has {} positions, and config.json needs {needed}", positions.rows);
        Ok(Weights { words, positions, segments, encoder, classifier })
    }

    fn layer(&mut self, index: usize) -> Result<EncoderLayer> {
        let (name, width) = (|part: &str| format!("encoder.layer.{index}.{part}"), self.settings.width);
        let [query, key, value] = ["query", "key", "value"].map(|part| name(&format!("attention.self.{part}")));
        let up = self.affine(&[&name("intermediate.dense")], None, width)?;
        Ok(EncoderLayer {
            qkv: self.affine(&[&query, &key, &value], Some(width), width)?,
            attention_out: self.affine(&[&name("attention.output.dense")], Some(width), width)?,
            attention_norm: self.norm(&name("attention.output.LayerNorm"))?,
            down: self.affine(&[&name("output.dense")], Some(width), up.weight.rows)?,
            ffn_norm: self.norm(&name("output.LayerNorm"))?,
            up,
        })
    }

    /// These modules, one below another.
    fn affine(&mut self, modules: &[&str], rows_each: Option<usize>, cols: usize) -> Result<Affine> {
        let names = |part: &str| Vec::from_iter(modules.iter().map(|module| format!("{module}.{part}")));
        let weight = self.matrix(&names("weight"), rows_each, cols)?;
        let biases = names("bias").into_iter().map(|name| self.vector(name, weight.rows / modules.len()));
        Ok(Affine { bias: biases.collect::<Result<Vec<_>>>()?.concat(), weight })
    }

    fn norm(&mut self, module: &str) -> Result<LayerNorm> {
        let Settings { width, eps, .. } = *self.settings;
        let (weight, bias) =
            (self.vector(format!("{module}.weight"), width)?, self.vector(format!("{module}.bias"), width)?);
        Ok(LayerNorm { weight, bias, eps })
    }

    fn vector(&mut self, name: String, length: usize) -> Result<Vec<f32>> {
        let row = self.matrix(&[name], Some(1), length)?;
        let mut values = vec![0.0; length];
        row.view().decode_row(0, &mut values);
        Ok(values)
    }

    /// These tensors, one below another. A vector is one row.
    fn matrix(&mut self, names: &[String], rows_each: Option<usize>, cols: usize) -> Result<Matrix> {
        let mut parts: Vec<TensorView<'_>> = Vec::new();
        for name in names {
            let tensor = self.unused.remove(name).with_context(|| format!("it lacks {name}"))?;
            let shape = if let [length] = *tensor.shape() { vec![1, length] } else { tensor.shape().to_vec() };
            let fits = matches!(shape[..], [rows, own] if own == cols && rows_each.is_none_or(|wanted| rows == wanted));
            ensure!(fits, "{name} has the shape {:?}, which does not suit config.json", tensor.shape());
            ensure!(
                parts.iter().all(|part| part.dtype() == tensor.dtype()),
                "{name} differs in type from {}",
                names[0]
            );
            parts.push(tensor);
        }
        let format = match parts[0].dtype() {
            Dtype::F32 => Format::F32,
            Dtype::F16 => Format::F16,
            Dtype::BF16 => Format::Bf16,
            other => bail!("{} is {other:?}, and only floats are supported", names[0]),
        };
        let bytes = Vec::from_iter(parts.iter().map(TensorView::data)).concat();
        // A mapping starts on a cache line, which the matmul is faster for.
        let mut aligned = MmapMut::map_anon(bytes.len())?;
        aligned.copy_from_slice(&bytes);
        Ok(Matrix::new(format, bytes.len() / format.row_bytes(cols), cols, Blob::shared(aligned), Default::default())?)
    }
}
