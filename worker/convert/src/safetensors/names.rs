//! Canonical weights as the tensors that each architecture is published with.

use spillway_checkpoint::{ExpertStorage, LatentShape, Weight};
use spillway_ir::{FP8_BLOCK, Matrix};

use crate::canonical::{LM_HEAD, MTP_PREFIX, expert_parts};
use crate::{CanonicalModel, Result, views};

/// In a name, what each matrix's number replaces.
pub const EACH: &str = "*";
/// Leads the names of a language model that has a vision tower beside it.
pub const NESTED: &str = "model.language_model.";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Single,
    /// One projection of a layer's experts, in a tensor for each.
    Experts,
    /// A layer's experts in one tensor.
    Fused,
    /// The same, as [`ExpertStorage::Interleaved`].
    Interleaved,
    /// An n-gram table, in a tensor for each shard.
    Table,
}

impl Kind {
    pub fn is_experts(self) -> bool {
        matches!(self, Self::Experts | Self::Fused | Self::Interleaved)
    }
}

/// Matrices that share a type.
pub struct Tensor<'a> {
    pub name: String,
    pub kind: Kind,
    pub weights: Vec<&'a Weight>,
    pub matrices: Vec<Matrix>,
}

impl Tensor<'_> {
    /// The shape of one matrix, with the axes that a vector has.
    pub fn shape_of(&self, matrix: &Matrix) -> Vec<usize> {
        match self.weights[0] {
            Weight { is_vector: true, shape, .. } if shape.len() > 1 => shape.clone(),
            Weight { is_vector: true, .. } => vec![matrix.cols],
            _ => vec![matrix.rows, matrix.cols],
        }
    }

    pub fn planned_shape(&self) -> Vec<usize> {
        let count = (self.kind != Kind::Single).then_some(self.matrices.len());
        count.into_iter().chain(self.shape_of(&self.matrices[0])).collect()
    }

    /// Whether it is one of the matrices that quantized releases quantize.
    pub fn is_projection(&self) -> bool {
        let name = &self.weights[0].name;
        ["_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight"].iter().any(|end| name.ends_with(end))
            && ![".indexer.", ".ple."].iter().any(|module| name.contains(module))
    }

    /// Whether FP8's whole blocks would be followed by partial ones.
    pub fn has_partial_blocks(&self) -> bool {
        let Matrix { rows, cols, .. } = self.matrices[0];
        [rows, cols].iter().any(|&size| size > FP8_BLOCK && !size.is_multiple_of(FP8_BLOCK))
    }
}

/// `trunk` leads the names of the layers. With `fuses`, a layer's experts share their tensors.
pub fn tensors<'a>(source: &'a CanonicalModel, trunk: &str, fuses: bool) -> Result<Vec<Tensor<'a>>> {
    let (schema, mut tensors) = (source.schema(), Vec::new());
    let fusions = (schema.fusions)(&source.config)?;
    for mut weights in source.groups() {
        let first = weights[0];
        let (mut name, mut matrices) = (first.name.clone(), Vec::from_iter(weights.iter().map(|it| it.matrix.clone())));
        let mut kind = Kind::Single;
        let mut join = |from: &str, to: &str, alternate: bool| {
            let seconds = weights.iter().map(|weight| source.weight(&weight.name.replace(from, to)));
            let seconds = seconds.collect::<Result<Vec<_>>>()?;
            matrices = weights.iter().zip(&seconds).map(|(first, second)| joined(first, second, alternate)).collect();
            weights.extend(seconds);
            Result::Ok(())
        };
        match expert_parts(&first.name) {
            Some((layer, leaf)) if !fuses => {
                (name, kind) = (format!("{layer}.mlp.experts.{EACH}.{leaf}"), Kind::Experts)
            }
            Some((_, leaf)) if leaf.starts_with("up_proj") => continue,
            Some((layer, leaf)) => {
                kind = if schema.experts == ExpertStorage::Interleaved { Kind::Interleaved } else { Kind::Fused };
                if leaf.starts_with("gate_proj") {
                    join(".gate_proj.", ".up_proj.", kind == Kind::Interleaved)?;
                }
                let leaf = leaf.replace("gate_", "gate_up_").replace(".weight", "").replace('.', "_");
                name = format!("{layer}.mlp.experts.{leaf}");
            }
            None if let Some(fused) = source.fused(first, &fusions)? => {
                if fused.members[0].name != first.name {
                    continue;
                }
                (name, weights, matrices) = (fused.name, fused.members, vec![fused.matrix]);
            }
            None if name.contains(".indexer.k_proj.") || name.contains(".v_b_proj.") => continue,
            None if name.contains(".k_b_proj.") => {
                weights.push(source.weight(&name.replace(".k_b_proj.", ".v_b_proj."))?);
                let heads = source.config.size("num_attention_heads", None)?;
                matrices = vec![LatentShape::join(heads, &first.matrix, &weights[1].matrix)];
                name = name.replace(".k_b_proj.", ".kv_b_proj.");
            }
            None if name.contains(".indexer.q_proj.") => {
                join(".q_proj.", ".k_proj.", false)?;
                name = name.replace(".q_proj.", ".index_qk_proj.");
            }
            None if name.ends_with(".ngram_embedding.weight") => {
                (name, kind) = (name.replace(".weight", &format!(".shard_{EACH}.weight")), Kind::Table);
                matrices = shards(&first.matrix, source.config.size("split_ngram_parts", Some(128))?);
            }
            None => {}
        }
        let name = schema.published_name(&name, source.model.layers());
        let lead = if name.starts_with(MTP_PREFIX) || name == LM_HEAD { "" } else { trunk };
        tensors.push(Tensor { name: [lead, &name].concat(), kind, weights, matrices });
    }
    Ok(tensors)
}

/// The outputs of two weights, one's after the other's or in turn.
fn joined(first: &Weight, second: &Weight, alternate: bool) -> Matrix {
    let count = first.shape[0];
    let order = (0..2 * count).map(|index| index % 2 * count + index / 2);
    match (first.is_vector, alternate) {
        (false, false) => views::stacked(&[&first.matrix, &second.matrix]),
        (false, true) => views::rows(&views::stacked(&[&first.matrix, &second.matrix]), order),
        (true, false) => views::beside(&first.matrix, &second.matrix),
        (true, true) => views::columns(&views::beside(&first.matrix, &second.matrix), order),
    }
}

/// About `count` equal runs of a table's rows.
fn shards(table: &Matrix, count: usize) -> Vec<Matrix> {
    let height = table.rows.div_ceil(count);
    (0..table.rows).step_by(height).map(|first| views::span(table, first..table.rows.min(first + height))).collect()
}
