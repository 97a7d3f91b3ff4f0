//! The keys of dense FFNs and of experts.

use std::collections::BTreeSet;

use spillway_checkpoint::{Fusion, Result};
use spillway_ir::Op;

use super::{Mapping, Reader, WriteResult, Writer, inexpressible};

pub const DENSE_WIDTH: &str = "feed_forward_length";
const NORMALIZE: &str = "expert_weights_norm";
const SCORING: &str = "expert_gating_func";
const SIGMOID: u32 = 2;
pub const EXPERT_WIDTH: &str = "expert_feed_forward_length";

pub const DENSE_FFN: Mapping = Mapping::Custom {
    read: |reader| {
        reader.config["mlp_bias"] = reader.any_layer_has("ffn_up.bias").into();
        reader.size(DENSE_WIDTH, "intermediate_size", None).map(drop)
    },
    write: |writer| writer.size(DENSE_WIDTH, "intermediate_size"),
};

/// Experts whose width has a key and a setting of its own.
pub const MOE: Mapping = Mapping::Custom {
    read: |reader| reader.moe(EXPERT_WIDTH, "moe_intermediate_size"),
    write: |writer| writer.moe(EXPERT_WIDTH),
};

pub const MOE_WITH_DENSE_WIDTH: Mapping = Mapping::Custom {
    read: |reader| reader.moe(DENSE_WIDTH, "intermediate_size"),
    write: |writer| writer.moe(DENSE_WIDTH),
};

/// [`MOE`] with sigmoid routing, which need not be normalized.
pub const SIGMOID_MOE: Mapping = Mapping::Custom {
    read: |reader| {
        reader.moe(EXPERT_WIDTH, "moe_intermediate_size")?;
        reader.config["norm_topk_prob"] = reader.keys.get(NORMALIZE)?.unwrap_or(false).into();
        reader.keys.expect_neutral(SCORING, SIGMOID.into())
    },
    write: |writer| {
        writer.keys.set(SCORING, SIGMOID);
        writer.keys.set(NORMALIZE, writer.config().flag("norm_topk_prob")?);
        writer.moe(EXPERT_WIDTH)
    },
};

/// Sigmoid routing that is always normalized, of experts whose width is `intermediate_size`.
pub const NORMALIZED_SIGMOID_MOE: Mapping = Mapping::Custom {
    read: |reader| {
        reader.moe(EXPERT_WIDTH, "intermediate_size")?;
        reader.keys.expect_neutral(SCORING, SIGMOID.into())
    },
    write: |writer| {
        writer.keys.set(SCORING, SIGMOID);
        writer.moe(EXPERT_WIDTH)
    },
};

pub const SHARED_EXPERT: Mapping =
    Mapping::Size("expert_shared_feed_forward_length", "shared_expert_intermediate_size");

/// `mlp_only_layers`, which only the tensors show.
pub const DENSE_LAYERS: Mapping = Mapping::Custom {
    read: |reader| {
        let dense = BTreeSet::from_iter(reader.layers_with("ffn_down.weight"));
        if !dense.is_empty() {
            reader.config["mlp_only_layers"] = dense.into_iter().collect();
            reader.size(DENSE_WIDTH, "intermediate_size", None)?;
        }
        Ok(())
    },
    write: |writer| {
        if writer.blocks_with("mlp.down_proj.weight").contains(&true) {
            let title = writer.model.architecture.schema.title;
            writer.notes.push(format!("llama.cpp does not load a {title} that has dense layers"));
        }
        Ok(())
    },
};

impl Reader<'_> {
    /// `key` and `setting` hold an expert's width.
    pub fn moe(&mut self, key: &str, setting: &str) -> Result<()> {
        let width = self.size(key, setting, None)?;
        self.size("expert_count", "num_local_experts", None)?;
        self.size("expert_used_count", "num_experts_per_tok", None)?;
        self.config["norm_topk_prob"] = true.into();
        let parts = [("ffn_gate_exps", width), ("ffn_up_exps", width)];
        self.storage.fusions.push(Fusion::stacked("ffn_gate_up_exps", &parts));
        Ok(())
    }
}

impl Writer<'_> {
    pub(crate) fn moe(&mut self, key: &str) -> WriteResult {
        let Some(moe) = self.ops().find_map(|op| if let Op::Moe(moe) = op { Some(moe) } else { None }) else {
            return inexpressible(format_args!("a {} without experts", self.model.architecture.schema.title));
        };
        if !moe.router.normalize && !self.keys.contains(NORMALIZE) {
            return inexpressible("routing without norm_topk_prob");
        }
        let width = moe.experts[0].down.cols;
        if !self.keys.contains(DENSE_WIDTH) {
            self.keys.set(DENSE_WIDTH, self.config().size("intermediate_size", Some(width))?);
        }
        self.keys.set("expert_count", moe.experts.len());
        self.size("expert_used_count", "num_experts_per_tok")?;
        self.keys.set_any(key, (key != DENSE_WIDTH).then_some(width));
        Ok(())
    }
}
