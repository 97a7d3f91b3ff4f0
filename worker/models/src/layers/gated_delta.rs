//! Gated DeltaNet, a linear attention.

use spillway_checkpoint::{Result, Settings};
use spillway_ir::{GatedDelta, Op};

use crate::builder::{Layer, expect_multiple};

/// The setting that says that the value heads take the key heads in turn. Only a GGUF file has it.
pub const INTERLEAVED_HEADS: &str = "linear_interleaved_value_heads";

pub struct GatedDeltaBlock {
    key_heads: usize,
    value_heads: usize,
    key_dim: usize,
    value_dim: usize,
    interleaved: bool,
    sigmoid_gate: bool,
    taps: usize,
}

impl GatedDeltaBlock {
    /// `gates` are the values of `output_gate_type` that the architecture has.
    pub fn read(config: &Settings, gates: &[&str]) -> Result<Self> {
        config.only("output_gate_type", gates)?;
        let key_heads = config.size("linear_num_key_heads", None)?;
        let value_heads = config.size("linear_num_value_heads", None)?;
        expect_multiple(config, ("linear_num_value_heads", value_heads), ("linear_num_key_heads", key_heads))?;
        Ok(Self {
            key_heads,
            value_heads,
            key_dim: config.size("linear_key_head_dim", None)?,
            value_dim: config.size("linear_value_head_dim", None)?,
            interleaved: config.flag(INTERLEAVED_HEADS)?,
            sigmoid_gate: config.get::<String>("output_gate_type")?.is_some_and(|gate| gate == "sigmoid"),
            taps: config.size("linear_conv_kernel_dim", None)?,
        })
    }

    pub fn append(&self, layer: &mut Layer<'_>) -> Result<()> {
        let Self { key_heads, value_heads, key_dim, value_dim, interleaved, sigmoid_gate, taps } = *self;
        let values = value_heads * value_dim;
        let channels = 2 * key_heads * key_dim + values;
        let parts = [
            ("linear_attn.in_proj_qkv", channels),
            ("linear_attn.in_proj_z", values),
            ("linear_attn.in_proj_b", value_heads),
            ("linear_attn.in_proj_a", value_heads),
        ];
        let (input, out) = (layer.project_in(&parts, false)?, layer.bf16_buffer(values));
        layer.push(Op::GatedDelta(GatedDelta {
            input,
            key_heads,
            value_heads,
            key_dim,
            value_dim,
            interleaved,
            sigmoid_gate,
            taps,
            conv: layer.vector("linear_attn.conv1d.weight", &[channels, 1, taps])?,
            decay: layer.vector("linear_attn.A_log", &[value_heads])?.iter().map(|log| -log.exp()).collect(),
            dt_bias: layer.vector("linear_attn.dt_bias", &[value_heads])?,
            // Unlike the family's other norms, this one is stored without an offset.
            norm: layer.vector("linear_attn.norm.weight", &[value_dim])?,
            eps: layer.eps,
            out,
        }));
        layer.project_out("linear_attn.out_proj", false, out)
    }
}
