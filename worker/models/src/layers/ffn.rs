//! FFN blocks: a dense MLP, and a mixture of experts (MoE).

use spillway_checkpoint::{Result, Settings};
use spillway_ir::{Activation, Buf, ExpertGroups, Ffn, Mlp, Moe, Op, Router, Scoring, SharedExpert};

use crate::builder::Layer;

fn begin_block(layer: &mut Layer<'_>) -> Result<Buf> {
    layer.begin_block("post_attention_layernorm.weight", "mlp_hyper_connection")
}

pub fn append_dense(layer: &mut Layer<'_>) -> Result<()> {
    let input = begin_block(layer)?;
    let op = dense(layer, input)?;
    layer.end_block(Op::Ffn(op));
    Ok(())
}

/// The layer's `mlp`, for a block that has been opened.
pub fn dense(layer: &Layer<'_>, input: Buf) -> Result<Ffn> {
    dense_of(layer, input, layer.checkpoint.config().size("intermediate_size", None)?)
}

/// [`append_dense`], for a model whose dense layers have settings of their own.
pub fn append_dense_with(layer: &mut Layer<'_>, width: usize, activation: Activation) -> Result<()> {
    let input = begin_block(layer)?;
    let op = dense_of(layer, input, width)?;
    layer.end_block(Op::Ffn(Ffn { mlp: Mlp { activation, ..op.mlp }, ..op }));
    Ok(())
}

fn dense_of(layer: &Layer<'_>, input: Buf, width: usize) -> Result<Ffn> {
    let (checkpoint, module) = (layer.checkpoint, layer.name("mlp"));
    let biases = layer.style.mlp_bias.then(|| checkpoint.mlp_biases(&module, layer.hidden, width)).transpose()?;
    let mlp = Mlp { biases, ..checkpoint.mlp(&module, layer.hidden, width)? };
    Ok(Ffn { input, mlp, scale: layer.style.residual_scale, out: layer.result() })
}

pub struct MoeBlock {
    pub experts: usize,
    pub top_k: usize,
    pub width: usize,
    pub scoring: Scoring,
    /// Whether the router has an `e_score_correction_bias`.
    pub selection_bias: bool,
    pub groups: Option<ExpertGroups>,
    pub normalize: bool,
    pub routed_scale: f32,
    pub shared_width: Option<usize>,
    /// Whether the shared expert has a sigmoid gate.
    pub shared_gate: bool,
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
        Ok(Self { normalize, ..Self::sizes(config, width_key)? })
    }

    /// DeepSeek's routing: [`Self::sigmoid`] with a selection bias and a `routed_scaling_factor`.
    pub fn selection_biased(config: &Settings, width_key: &str) -> Result<Self> {
        let routed_scale = config.positive("routed_scaling_factor", Some(1.0))? as f32;
        Ok(Self { selection_bias: true, routed_scale, ..Self::sigmoid(config, width_key)? })
    }

    /// [`Self::selection_biased`], within the best `topk_group` of `n_group` groups of experts.
    pub fn group_limited(config: &Settings, width_key: &str) -> Result<Self> {
        let block = Self::selection_biased(&config.clone().with("n_group", 1), width_key)?;
        let count = config.size("n_group", Some(1))?;
        let groups = ExpertGroups { count, kept: config.size("topk_group", Some(count))? };
        if groups.kept != count && !groups.suit(block.experts, block.top_k) {
            let why = format!(
                "the {} experts must form up to {} equal groups of two or more, and topk_group of those hold a token's {}",
                block.experts,
                ExpertGroups::MAX_COUNT,
                block.top_k
            );
            return Err(config.refuse("n_group", why));
        }
        Ok(Self { groups: (groups.kept < count).then_some(groups), ..block })
    }

    /// Sigmoid routing, and no gate on any shared expert.
    pub fn sigmoid(config: &Settings, width_key: &str) -> Result<Self> {
        ["scoring_func", "router_score_function"].into_iter().try_for_each(|key| config.only(key, &["sigmoid"]))?;
        config.expect_neutral(&[("n_group", &[1.0])])?;
        let (scoring, normalize) = (Scoring::Sigmoid, config.flag("norm_topk_prob")?);
        Ok(Self { scoring, normalize, shared_gate: false, ..Self::sizes(config, width_key)? })
    }

    fn sizes(config: &Settings, width_key: &str) -> Result<Self> {
        let given = ["num_local_experts", "n_routed_experts"]
            .into_iter()
            .find(|key| config.value(key).is_some_and(|it| !it.is_null()));
        let experts = config.size(given.unwrap_or("num_experts"), None)?;
        let top_k = config.size("num_experts_per_tok", None)?;
        if top_k > experts {
            return Err(config.refuse("num_experts_per_tok", format_args!("there are only {experts} experts")));
        }
        Ok(Self {
            experts,
            top_k,
            width: config.size(width_key, None)?,
            scoring: Scoring::Softmax,
            selection_bias: false,
            groups: None,
            normalize: true,
            routed_scale: 1.0,
            shared_width: None,
            shared_gate: true,
            biased: false,
            activation: Activation::Silu,
        })
    }

    pub fn append(&self, layer: &mut Layer<'_>) -> Result<()> {
        let input = begin_block(layer)?;
        let op = self.op(layer, input)?;
        layer.end_block(Op::Moe(op));
        Ok(())
    }

    /// For a block that has been opened. The routed experts are as wide as `input`.
    pub fn op(&self, layer: &Layer<'_>, input: Buf) -> Result<Moe> {
        let (checkpoint, hidden) = (layer.checkpoint, layer.hidden);
        let shared = self.shared_width.map(|width| {
            let mlp = checkpoint.mlp(&layer.name("mlp.shared_expert"), hidden, width)?;
            let gate = self.shared_gate.then(|| layer.matrix("mlp.shared_expert_gate", 1, hidden));
            Ok(SharedExpert { mlp: Mlp { activation: self.activation, ..mlp }, gate: gate.transpose()? })
        });
        let selection_bias =
            self.selection_bias.then(|| layer.vector("mlp.gate.e_score_correction_bias", &[self.experts]));
        Ok(Moe {
            input,
            router_input: None,
            router: Router {
                weights: layer.matrix("mlp.gate", self.experts, hidden)?,
                bias: self.biased.then(|| layer.vector("mlp.gate.bias", &[self.experts])).transpose()?,
                scoring: self.scoring,
                selection_bias: selection_bias.transpose()?,
                groups: self.groups,
                top_k: self.top_k,
                normalize: self.normalize,
                scale: self.routed_scale,
                expert_scales: None,
            },
            experts: self.routed(layer, layer.program.buffers[input.0].width)?,
            shared: shared.transpose()?,
            scale: layer.style.residual_scale,
            out: layer.result(),
        })
    }

    fn routed(&self, layer: &Layer<'_>, cols: usize) -> Result<Vec<Mlp>> {
        let (checkpoint, module) = (layer.checkpoint, layer.name("mlp.experts"));
        let experts = checkpoint.experts(&module, self.experts, cols, self.width)?;
        let biases = self.biased.then(|| checkpoint.expert_biases(&module, self.experts, cols, self.width));
        let mut biases = biases.transpose()?.into_iter().flatten();
        Ok(experts.into_iter().map(|mlp| Mlp { biases: biases.next(), activation: self.activation, ..mlp }).collect())
    }
}
