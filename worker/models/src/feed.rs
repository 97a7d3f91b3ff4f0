//! The feed-forward blocks: dense, and a mixture of experts.

use spillway_backend::{Feed, Moe, Op, SharedExpert};
use spillway_checkpoint::{Result, Settings};

use crate::Model;
use crate::builder::Layer;

const NORM: &str = "post_attention_layernorm.weight";

pub fn append_dense(layer: &mut Layer<'_>) -> Result<()> {
    let width = layer.checkpoint.config().size("intermediate_size", None)?;
    let input = layer.norm(&layer.name(NORM))?;
    let mlp = layer.checkpoint.mlp(&layer.name("mlp"), layer.hidden, width)?;
    layer.push(Op::Feed(Feed { input, mlp, scale: layer.style.residual_scale, out: Model::HIDDEN }));
    Ok(())
}

pub struct MoeBlock {
    pub experts: usize,
    pub top_k: usize,
    pub width: usize,
    pub normalize: bool,
    pub shared_width: Option<usize>,
}

impl MoeBlock {
    /// Normalized routing with no shared expert. `width_key` names the setting that holds an expert's width.
    pub fn read(config: &Settings, width_key: &str) -> Result<Self> {
        let local = config.get::<f64>("num_local_experts")?.is_some();
        let experts = config.size(if local { "num_local_experts" } else { "num_experts" }, None)?;
        let top_k = config.size("num_experts_per_tok", None)?;
        if top_k > experts {
            return Err(config.refuse("num_experts_per_tok", format_args!("there are only {experts} experts")));
        }
        Ok(Self { experts, top_k, width: config.size(width_key, None)?, normalize: true, shared_width: None })
    }

    pub fn append(&self, layer: &mut Layer<'_>) -> Result<()> {
        let input = layer.norm(&layer.name(NORM))?;
        let (checkpoint, hidden) = (layer.checkpoint, layer.hidden);
        let shared = self.shared_width.map(|width| {
            let mlp = checkpoint.mlp(&layer.name("mlp.shared_expert"), hidden, width)?;
            Ok(SharedExpert { mlp, gate: layer.matrix("mlp.shared_expert_gate", 1, hidden)? })
        });
        layer.push(Op::Moe(Moe {
            input,
            router: layer.matrix("mlp.gate", self.experts, hidden)?,
            router_bias: None,
            top_k: self.top_k,
            normalize: self.normalize,
            experts: checkpoint.experts(&layer.name("mlp.experts"), self.experts, hidden, self.width)?,
            shared: shared.transpose()?,
            scale: layer.style.residual_scale,
            out: Model::HIDDEN,
        }));
        Ok(())
    }
}
