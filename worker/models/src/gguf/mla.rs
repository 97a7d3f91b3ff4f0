//! The keys of MLA, which GGUF describes as attention with one KV head as wide as a cache entry, and of its indexer.

use spillway_checkpoint::Result;

use super::rope::{MSCALE, ROTATED};
use super::{KV_HEADS, Mapping, Reader, WriteResult, Writer, inexpressible};
use crate::layers::mla::{MSCALE_ALL_DIM, MlaBlock, QUERY_RANK};

const GGUF_QUERY_RANK: &str = "attention.q_lora_rank";
const RANK: &str = "attention.kv_lora_rank";
/// Those of a cache entry and of a latent, and then those of a head's key and value.
const LENGTHS: [[&str; 2]; 2] =
    [["attention.key_length", "attention.value_length"], ["attention.key_length_mla", "attention.value_length_mla"]];

pub const MLA: Mapping = Mapping::Custom { read, write };

pub const MLA_TENSORS: &[(&str, &[&str])] = &[
    ("self_attn.q_a_proj", &["attn_q_a"]),
    ("self_attn.q_a_layernorm", &["attn_q_a_norm"]),
    ("self_attn.q_b_proj", &["attn_q_b"]),
    ("self_attn.kv_a_proj_with_mqa", &["attn_kv_a_mqa"]),
    ("self_attn.kv_a_layernorm", &["attn_kv_a_norm"]),
    ("self_attn.kv_b_proj", &["attn_kv_b"]),
    ("self_attn.k_b_proj", &["attn_k_b"]),
    ("self_attn.v_b_proj", &["attn_v_b"]),
    ("self_attn.indexer.wq_b", &["indexer.attn_q_b"]),
    ("self_attn.indexer.wk", &["indexer.attn_k"]),
    ("self_attn.indexer.k_norm", &["indexer.k_norm"]),
    ("self_attn.indexer.weights_proj", &["indexer.proj"]),
];

impl Reader<'_> {
    /// RoPE takes the rotary key for a head.
    pub(super) fn latent_heads(&mut self, heads: usize) -> Result<()> {
        let (rank, rotated) = (self.size(RANK, "kv_lora_rank", None)?, self.size(ROTATED, "qk_rope_head_dim", None)?);
        // The first files describe expanded heads.
        let is_absorbed = self.keys.get::<usize>(LENGTHS[1][0])?.is_some();
        let [key, value] = LENGTHS[usize::from(is_absorbed)];
        if is_absorbed {
            self.keys.expect_neutral(LENGTHS[0][0], (rank + rotated) as f64)?;
            self.keys.expect_neutral(LENGTHS[0][1], rank as f64)?;
        }
        self.keys.size(KV_HEADS, Some(1))?;
        let plain = self.keys.size(key, None)?.checked_sub(rotated).filter(|&plain| plain > 0);
        let too_narrow = || self.keys.refuse(key, format_args!("it must exceed the {rotated} rotated dimensions"));
        self.config["qk_nope_head_dim"] = plain.ok_or_else(too_narrow)?.into();
        self.size(value, "v_head_dim", None)?;
        (self.config["num_key_value_heads"], self.config["head_dim"]) = (heads.into(), rotated.into());
        self.storage.head_dim = rotated;
        Ok(())
    }
}

fn read(reader: &mut Reader<'_>) -> Result<()> {
    reader.config[QUERY_RANK] = reader.keys.get::<usize>(GGUF_QUERY_RANK)?.filter(|&rank| rank > 0).into();
    let rope = &mut reader.config["rope_parameters"];
    if let Some(tenth) = reader.keys.nonzero(MSCALE)?.filter(|_| rope["rope_type"] == "yarn") {
        let weight = (tenth * 1e7).round() / 1e6;
        (rope["mscale"], rope[MSCALE_ALL_DIM]) = (weight.into(), weight.into());
    }
    Ok(())
}

fn write(writer: &mut Writer<'_>) -> WriteResult {
    let block = MlaBlock::read(writer.config())?;
    if !block.interleaved {
        return inexpressible("MLA without rope_interleave");
    }
    if block.mscale_all_dim.is_some() && (block.rope.scale != 1.0 || !block.rope.is_yarn()) {
        return inexpressible("an mscale_all_dim that is not YaRN's mscale too");
    }
    let (shape, rotated, keys) = (block.shape, block.rotated(), &mut *writer.keys);
    keys.set("attention.head_count", shape.heads);
    keys.set(KV_HEADS, 1_u32);
    keys.set_any(GGUF_QUERY_RANK, block.query_rank);
    keys.set(RANK, shape.rank);
    let lengths = [shape.rank + rotated, shape.rank, shape.key_dim + rotated, shape.value_dim];
    LENGTHS.as_flattened().iter().zip(lengths).for_each(|(key, length)| keys.set(key, length));
    keys.set_any(MSCALE, block.mscale_all_dim.map(|weight| (0.1 * weight) as f32));
    Ok(())
}
