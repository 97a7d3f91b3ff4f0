//! Mamba2, a state space model, with Nemotron's settings.

use serde_json::Value;
use spillway_checkpoint::{Result, Settings};
use spillway_ir::{Mamba2, Op};

use crate::builder::{Layer, expect_multiple};

pub struct Mamba2Block {
    pub heads: usize,
    pub head_dim: usize,
    pub groups: usize,
    pub state_dim: usize,
    pub taps: usize,
}

impl Mamba2Block {
    pub fn read(config: &Settings) -> Result<Self> {
        // transformers prefers the older of two spellings.
        let key = |new, old| if config.value(old).is_some() { old } else { new };
        config.only("mamba_hidden_act", &["silu", "swish"])?;
        config.only("use_bias", &[false])?;
        config.only(key("use_conv_bias", "mamba_conv_bias"), &[true])?;
        expect_unlimited(config, key("time_step_limit", "mamba_dt_limit"))?;
        let (heads, groups_key) = (config.size("mamba_num_heads", None)?, key("n_groups", "mamba_n_groups"));
        let groups = config.size(groups_key, None)?;
        expect_multiple(config, ("mamba_num_heads", heads), (groups_key, groups))?;
        Ok(Self {
            heads,
            head_dim: config.size("mamba_head_dim", None)?,
            groups,
            state_dim: config.size("ssm_state_size", None)?,
            taps: config.size(key("conv_kernel", "mamba_d_conv"), None)?,
        })
    }

    pub fn append(&self, layer: &mut Layer<'_>) -> Result<()> {
        let Self { heads, head_dim, groups, state_dim, taps } = *self;
        let width = heads * head_dim;
        let channels = width + 2 * groups * state_dim;
        let input = layer.project_in(&[("mixer.in_proj", width + channels + heads)], false)?;
        let out = layer.bf16_buffer(width);
        layer.push(Op::Mamba2(Mamba2 {
            input,
            heads,
            head_dim,
            groups,
            state_dim,
            taps,
            conv: layer.vector("mixer.conv1d.weight", &[channels, 1, taps])?,
            conv_bias: layer.vector("mixer.conv1d.bias", &[channels])?,
            decay: layer.vector("mixer.A_log", &[heads])?.iter().map(|log| -log.exp()).collect(),
            dt_bias: layer.vector("mixer.dt_bias", &[heads])?,
            skip: layer.vector("mixer.D", &[heads])?,
            norm: layer.vector("mixer.norm.weight", &[width])?,
            eps: layer.eps,
            out,
        }));
        layer.project_out("mixer.out_proj", false, out)
    }
}

/// Refuses bounds on the time step that could bind.
fn expect_unlimited(config: &Settings, key: &str) -> Result<()> {
    let Some([low, high]) = config.get::<[Value; 2]>(key)? else { return Ok(()) };
    let is_infinite = high["__float__"] == "Infinity" || high.as_f64().is_some_and(|high| high >= f32::MAX.into());
    if low.as_f64().is_some_and(|low| low <= 0.0) && is_infinite {
        return Ok(());
    }
    Err(config.refuse(key, "only a time step from 0 to Infinity is supported"))
}
