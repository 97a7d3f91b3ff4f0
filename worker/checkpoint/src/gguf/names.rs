//! Canonical tensor names to GGUF's.

use crate::GgufSchema;

/// The divisors of the rotary frequencies, in which GGUF stores the `llama3` scaling.
pub const ROPE_FREQS: &str = "rotary_divisors.weight";

/// The names that architectures share, as in [`GgufSchema::tensors`]. A draft head's lie under `nextn.` in its block.
const COMMON: &[(&str, &[&str])] = &[
    ("embed_tokens", &["token_embd"]),
    ("norm", &["output_norm"]),
    ("lm_head", &["output"]),
    ("rotary_divisors", &["rope_freqs"]),
    ("input_layernorm", &["attn_norm"]),
    ("post_attention_layernorm", &["ffn_norm", "post_attention_norm"]),
    ("self_attn.q_proj", &["attn_q"]),
    ("self_attn.k_proj", &["attn_k"]),
    ("self_attn.v_proj", &["attn_v"]),
    ("self_attn.o_proj", &["attn_output"]),
    ("self_attn.q_norm", &["attn_q_norm"]),
    ("self_attn.k_norm", &["attn_k_norm"]),
    ("linear_attn.in_proj_qkv", &["attn_qkv"]),
    ("linear_attn.in_proj_z", &["attn_gate"]),
    ("linear_attn.in_proj_a", &["ssm_alpha"]),
    ("linear_attn.in_proj_b", &["ssm_beta"]),
    ("linear_attn.conv1d", &["ssm_conv1d"]),
    ("linear_attn.norm", &["ssm_norm"]),
    ("linear_attn.out_proj", &["ssm_out"]),
    ("mixer.in_proj", &["ssm_in"]),
    ("mixer.conv1d", &["ssm_conv1d"]),
    ("mixer.norm", &["ssm_norm"]),
    ("mixer.out_proj", &["ssm_out"]),
    ("pre_feedforward_layernorm", &["ffn_norm"]),
    ("post_feedforward_layernorm", &["post_ffw_norm"]),
    ("mlp.gate_proj", &["ffn_gate"]),
    ("mlp.up_proj", &["ffn_up"]),
    ("mlp.down_proj", &["ffn_down"]),
    ("mlp.gate", &["ffn_gate_inp"]),
    ("mlp.shared_expert_gate", &["ffn_gate_inp_shexp"]),
    ("mlp.shared_expert.gate_proj", &["ffn_gate_shexp"]),
    ("mlp.shared_expert.up_proj", &["ffn_up_shexp"]),
    ("mlp.shared_expert.down_proj", &["ffn_down_shexp"]),
    ("mtp.fc", &["eh_proj"]),
    ("mtp.pre_fc_norm_embedding", &["enorm"]),
    ("mtp.pre_fc_norm_hidden", &["hnorm"]),
    ("mtp.norm", &["shared_head_norm"]),
    ("mtp.embed_tokens", &["embed_tokens"]),
    ("mtp.lm_head", &["shared_head_head"]),
];

/// Tensors of a layer that belong to no module.
const LOOSE: [(&str, &str); 10] = [
    ("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
    ("self_attn.sinks", "attn_sinks.weight"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("mixer.A_log", "ssm_a"),
    ("mixer.D", "ssm_d"),
    ("mixer.dt_bias", "ssm_dt.bias"),
    ("router.scale", "ffn_gate_inp.scale"),
    ("router.per_expert_scale", "ffn_down_exps.scale"),
    ("layer_scalar", "layer_output_scale.weight"),
];

/// A tensor's name in the file, in its parts: `blk.3.`, `attn_q` and `.bias`.
#[derive(Clone)]
pub struct Name {
    pub block: String,
    pub module: String,
    pub suffix: String,
}

impl GgufSchema {
    fn names_of(&self, module: &str) -> &'static [&'static str] {
        self.tensors.iter().chain(COMMON).find(|(known, _)| *known == module).map_or(&[], |(_, stored)| stored)
    }

    /// Of a module's names, it takes one that `is_stored`. A name that GGUF has no word for stays as it is.
    pub(super) fn find(&self, canonical: &str, is_stored: impl Fn(&str) -> bool) -> Name {
        let (block, leaf) = split_layer(canonical);
        let leaf = LOOSE.iter().find(|(known, _)| *known == leaf).map_or(leaf, |(_, stored)| stored);
        let (module, suffix) = leaf.split_at(leaf.rfind('.').unwrap_or(leaf.len()));
        let names = self.names_of(module);
        let found = names.iter().find(|module| is_stored(&format!("{block}{module}{suffix}"))).or(names.first());
        Name { module: (*found.unwrap_or(&module)).into(), suffix: suffix.into(), block }
    }

    /// A tensor of a draft head that lies outside its layer. If the head's `block` lacks it, a global one stands in.
    pub(super) fn find_in_head(&self, canonical: &str, block: usize, is_stored: impl Fn(&str) -> bool) -> Option<Name> {
        let (module, suffix) = canonical.split_at(canonical.rfind('.')?);
        let own = Some(self.names_of(&format!("mtp.{module}"))).filter(|names| !names.is_empty())?;
        let own = own.iter().map(|module| Name {
            block: format!("blk.{block}."),
            module: format!("nextn.{module}"),
            suffix: suffix.into(),
        });
        let names: Vec<Name> = own.chain([self.find(canonical, &is_stored)]).collect();
        names.iter().find(|name| is_stored(&name.to_string())).or(names.first()).cloned()
    }

    /// The name to write a tensor under. A draft head follows the trunk's `layers`, and experts share one tensor.
    pub fn tensor_name(&self, canonical: &str, layers: usize) -> String {
        let of_head = canonical.strip_prefix("mtp.");
        if let Some(name) = of_head.and_then(|name| self.find_in_head(name, layers, |_| false)) {
            return name.to_string();
        }
        let in_head = of_head.and_then(|name| name.strip_prefix("layers.0."));
        let canonical = in_head.map_or(canonical.into(), |leaf| format!("layers.{layers}.{leaf}"));
        let expert =
            canonical.split_once(".mlp.experts.").and_then(|(_, leaf)| leaf.split_once('.')?.1.split_once("_proj"));
        match expert {
            Some((projection, suffix)) => Name::of_experts(&canonical, projection, None, suffix).to_string(),
            None => self.find(&canonical, |_| false).to_string(),
        }
    }
}

impl Name {
    /// A projection of the routed experts of `layers.N.mlp.experts`: of all in one tensor, or of one alone.
    pub fn of_experts(module: &str, projection: &str, expert: Option<usize>, suffix: &str) -> Self {
        let stored = expert.map_or(format!("ffn_{projection}_exps"), |expert| format!("ffn_{projection}.{expert}"));
        Self { block: split_layer(module).0, module: stored, suffix: suffix.into() }
    }
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}{}", self.block, self.module, self.suffix)
    }
}

fn split_layer(canonical: &str) -> (String, &str) {
    match canonical.strip_prefix("layers.").and_then(|rest| rest.split_once('.')) {
        Some((layer, leaf)) => (format!("blk.{layer}."), leaf),
        None => (String::new(), canonical),
    }
}

/// The layer that a stored tensor belongs to.
pub fn layer(stored: &str) -> Option<usize> {
    stored.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
}
