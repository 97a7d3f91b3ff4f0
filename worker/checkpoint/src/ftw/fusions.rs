//! The modules whose rows FreeToken stacks in one tensor.

use spillway_ir::{Blob, FP8_BLOCK};

use crate::safetensors::tensor::Tensor;
use crate::{Checkpoint, Result};

/// The last part of each fused module's name, and those of its members in order.
pub const FUSIONS: [(&str, &[&str]); 6] = [
    ("qkv_proj", &["q_proj", "k_proj", "v_proj"]),
    ("gate_up_proj", &["gate_proj", "up_proj"]),
    ("in_proj", &["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"]),
    ("in_proj_qkvz", &["in_proj_qkv", "in_proj_z"]),
    ("in_proj_ba", &["in_proj_b", "in_proj_a"]),
    (PADDED.0, &["input_mix_weight_down", "block_inject_weight"]),
];
/// The fusion that has rows of zeros added, and what its rows are a multiple of.
pub const PADDED: (&str, usize) = ("input_mix_weight_down_block_inject", 16);

/// A member's rows, in proportion to those of the others.
fn share(checkpoint: &Checkpoint, member: &str) -> Result<usize> {
    let size = |key| checkpoint.config.size(key, None);
    let values = || Ok(size("linear_num_value_heads")? * size("linear_value_head_dim")?);
    match member {
        "q_proj" => Ok(size("num_attention_heads")? * if checkpoint.schema.gated_attention { 2 } else { 1 }),
        "k_proj" | "v_proj" => checkpoint.config.size("num_key_value_heads", Some(size("num_attention_heads")?)),
        "in_proj_qkv" => Ok(2 * size("linear_num_key_heads")? * size("linear_key_head_dim")? + values()?),
        "in_proj_z" => values(),
        "in_proj_b" | "in_proj_a" => size("linear_num_value_heads"),
        "input_mix_weight_down" => size("hc_lowrank"),
        "block_inject_weight" => size("hc_count"),
        _ => Ok(1),
    }
}

/// What a tensor holds, by the names and in the shapes of a safetensors checkpoint.
pub fn split(name: String, tensor: Tensor, checkpoint: &Checkpoint) -> Result<Vec<(String, Tensor)>> {
    let Some((module, role)) = name.rsplit_once('.') else { return Ok(vec![(name, tensor)]) };
    let fused = module.rsplit_once('.').and_then(|(parent, leaf)| {
        FUSIONS.iter().find(|(fused, _)| *fused == leaf).map(|&(_, members)| (parent, leaf, members))
    });
    let Some((parent, leaf, members)) = fused else {
        return Ok(vec![plain(module, role, tensor)?]);
    };
    let shares = members.iter().map(|member| share(checkpoint, member)).collect::<Result<Vec<_>>>()?;
    let all = shares.iter().sum::<usize>().next_multiple_of(if leaf == PADDED.0 { PADDED.1 } else { 1 });
    // A row of block scales stands for many.
    let (rows, each) =
        (tensor.shape.first().copied().unwrap_or(0), if role == "weight_scale_inv" { FP8_BLOCK } else { 1 });
    let (unit, mut first) = (rows.saturating_mul(each) / all, 0);
    if unit == 0 || unit * all != rows.saturating_mul(each) || shares.iter().any(|share| share * unit % each != 0) {
        let (shape, members) = (&tensor.shape, members.join(", "));
        return Err(
            tensor.refuse(format_args!("has shape {shape:?}, which config.json does not divide into {members}"))
        );
    }
    let part = |(member, share): (&&str, usize)| {
        let rows = first..first + share * unit / each;
        first = rows.end;
        plain(&format!("{parent}.{member}"), role, tensor.rows(rows)?)
    };
    members.iter().zip(shares).map(part).collect()
}

/// FreeToken repeats NVFP4's global scale for every row.
fn plain(module: &str, role: &str, tensor: Tensor) -> Result<(String, Tensor)> {
    if role != "weight_global" {
        return Ok((format!("{module}.{role}"), tensor));
    }
    let (size, repeated) = (tensor.dtype.bitsize() / 8, tensor.data.clone());
    if repeated.is_empty() {
        return Err(tensor.refuse("is empty"));
    }
    let data = Blob::derived(1, size, move |_, out| {
        let mut all = vec![0; repeated.len()];
        repeated.read_at(0, &mut all)?;
        spillway_ir::ensure!(all[size..] == all[..all.len() - size], "the rows of one matrix have different scales");
        out.iter_mut().zip(all).for_each(|(out, byte)| *out = byte);
        Ok(())
    });
    Ok((format!("{module}.weight_scale_2"), Tensor { shape: Vec::new(), data, ..tensor }))
}
