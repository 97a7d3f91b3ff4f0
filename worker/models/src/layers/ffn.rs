//! FFN blocks: a dense MLP, and a mixture of experts (MoE).

use spillway_checkpoint::{Result, Settings};
use spillway_ir::{Activation, Buf, Ffn, Mlp, Moe, Op, Router, Scoring, SharedExpert};

use crate::builder::Layer;

fn begin_block(layer: &mut Layer<'_>) -> Result<Buf> {
    layer.begin_block("post_attention_layernorm.weight", "mlp_hyper_connection")
}

pub fn append_dense(layer: &mut Layer<'_>) -> Result<()> {
    let width = layer.checkpoint.config().size("intermediate_size", None)?;
    let input = begin_block(layer)?;
    let (checkpoint, module) = (layer.checkpoint, layer.name("mlp"));
    let biases = layer.style.mlp_bias.then(|| checkpoint.mlp_biases(&module, layer.hidden, width)).transpose()?;
    let mlp = Mlp { biases, ..checkpoint.mlp(&module, layer.hidden, width)? };
    layer.end_block(Op::Ffn(Ffn { input, mlp, scale: layer.style.residual_scale, out: layer.result() }));
    Ok(())
}

pub struct MoeBlock {
    pub experts: usize,
    pub top_k: usize,
    pub width: usize,
    pub normalize: bool,
    pub shared_width: Option<usize>,
    /// Whether the router and the routed experts have biases.
    pub biased: bool,
    pub activation: Activation,
}

impl MoeBlock {
    /// Normalized routing with no shared expert. `width_key` names the setting that holds an expert's width.
    pub fn read(config: &Settings, width_key: &str) -> Result<Self> {
        config.only("norm_topk_prob", &[true])?;
        Self::with_routing(config, width_key, true)
    }

    /// The same, for an architecture that need not `normalize`.
    pub fn with_routing(config: &Settings, width_key: &str, normalize: bool) -> Result<Self> {
        config.only("scoring_func", &["softmax"])?;
        config.expect_neutral(&[("routed_scaling_factor", &[1.0]), ("n_group", &[1.0])])?;
        let local = config.get::<f64>("num_local_experts")?.is_some();
        let experts = config.size(if local { "num_local_experts" } else { "num_experts" }, None)?;
        let top_k = config.size("num_experts_per_tok", None)?;
        if top_k > experts {
            return Err(config.refuse("num_experts_per_tok", format_args!("there are only {experts} experts")));
        }
        let (width, activation) = (config.size(width_key, None)?, Activation::Silu);
        Ok(Self { experts, top_k, width, normalize, shared_width: None, biased: false, activation })
    }

    pub fn append(&self, layer: &mut Layer<'_>) -> Result<()> {
        let input = begin_block(layer)?;
        let (checkpoint, hidden) = (layer.checkpoint, layer.hidden);
        let shared = self.shared_width.map(|width| {
            let mlp = checkpoint.mlp(&layer.name("mlp.shared_expert"), hidden, width)?;
            Ok(SharedExpert { mlp, gate: Some(layer.matrix("mlp.shared_expert_gate", 1, hidden)?) })
        });
        layer.end_block(Op::Moe(Moe {
            input,
            router: Router {
                weights: layer.matrix("mlp.gate", self.experts, hidden)?,
                bias: self.biased.then(|| layer.vector("mlp.gate.bias", &[self.experts])).transpose()?,
                scoring: Scoring::Softmax,
                top_k: self.top_k,
                normalize: self.normalize,
            },
            experts: self.routed(layer)?,
            shared: shared.transpose()?,
            scale: layer.style.residual_scale,
            out: layer.result(),
        }));
        Ok(())
    }

    fn routed(&self, layer: &Layer<'_>) -> Result<Vec<Mlp>> {
        let (checkpoint, module) = (layer.checkpoint, layer.name("mlp.experts"));
        let experts = checkpoint.experts(&module, self.experts, layer.hidden, self.width)?;
        let biases = self.biased.then(|| checkpoint.expert_biases(&module, self.experts, layer.hidden, self.width));
        let mut biases = biases.transpose()?.into_iter().flatten();
        Ok(experts.into_iter().map(|mlp| Mlp { biases: biases.next(), activation: self.activation, ..mlp }).collect())
    }
}
