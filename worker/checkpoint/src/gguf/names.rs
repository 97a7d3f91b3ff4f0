//! Canonical tensor names to GGUF's.

/// The divisors of the rotary frequencies, in which GGUF stores Llama 3's scaling.
pub const ROPE_FREQS: &str = "rotary_divisors.weight";

const GLOBAL: [(&str, &str); 7] = [
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    ("rotary_divisors", "rope_freqs"),
    ("hyper_connection_mixer.hc_norm", "output_hc_norm"),
    ("hyper_connection_mixer.input_mix_weight_down", "output_hc_down"),
    ("hyper_connection_mixer.input_mix_weight_up", "output_hc_up"),
];

/// A draft head's modules outside its layer, by their names under `nextn.` in its block, the preferred one first.
const NEXTN: [(&str, &[&str]); 11] = [
    ("fc", &["eh_proj"]),
    ("fc_embedding", &["fc_embd"]),
    ("fc_hidden", &["fc_hidden"]),
    ("pre_fc_norm_embedding", &["enorm"]),
    ("pre_fc_norm_hidden", &["hnorm"]),
    ("norm", &["shared_head_norm"]),
    ("embed_tokens", &["embed_tokens"]),
    ("lm_head", &["shared_head_head"]),
    ("hyper_connection_mixer.hc_norm", &["hc_head_norm", "hc_norm"]),
    ("hyper_connection_mixer.input_mix_weight_down", &["hc_head_down", "hc_down"]),
    ("hyper_connection_mixer.input_mix_weight_up", &["hc_head_up", "hc_up"]),
];

/// Modules of a layer. Those with a second name go by it in some architectures.
const MODULES: [(&str, &[&str]); 41] = [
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
    ("mlp.gate_proj", &["ffn_gate"]),
    ("mlp.up_proj", &["ffn_up"]),
    ("mlp.down_proj", &["ffn_down"]),
    ("mlp.gate", &["ffn_gate_inp"]),
    ("mlp.shared_expert_gate", &["ffn_gate_inp_shexp"]),
    ("mlp.shared_expert.gate_proj", &["ffn_gate_shexp"]),
    ("mlp.shared_expert.up_proj", &["ffn_up_shexp"]),
    ("mlp.shared_expert.down_proj", &["ffn_down_shexp"]),
    ("attn_hyper_connection.hc_norm", &["hc_attn_norm"]),
    ("attn_hyper_connection.input_mix_weight_down", &["hc_attn_down"]),
    ("attn_hyper_connection.input_mix_weight_up", &["hc_attn_up"]),
    ("attn_hyper_connection.block_inject_weight", &["hc_attn_inject"]),
    ("mlp_hyper_connection.hc_norm", &["hc_ffn_norm"]),
    ("mlp_hyper_connection.input_mix_weight_down", &["hc_ffn_down"]),
    ("mlp_hyper_connection.input_mix_weight_up", &["hc_ffn_up"]),
    ("mlp_hyper_connection.block_inject_weight", &["hc_ffn_inject"]),
    ("self_attn.indexer.q_proj", &["indexer.q_proj"]),
    ("self_attn.indexer.k_proj", &["indexer.k_proj"]),
    ("self_attn.indexer.q_layernorm", &["indexer.q_norm"]),
    ("self_attn.indexer.k_layernorm", &["indexer.k_norm"]),
    ("ple.key_proj", &["ple_key"]),
    ("ple.value_proj", &["ple_value"]),
    ("ple.norm_key", &["ple_norm_key"]),
    ("ple.norm_query", &["ple_norm_query"]),
    ("ple.norm_conv", &["ple_norm_conv"]),
    ("ple.conv1d", &["ple_conv1d"]),
];

/// Tensors of a layer that belong to no module.
const LOOSE: [(&str, &str); 3] =
    [("self_attn.sinks", "attn_sinks.weight"), ("linear_attn.A_log", "ssm_a"), ("linear_attn.dt_bias", "ssm_dt.bias")];

/// A tensor's name in the file, in its parts: `blk.3.`, `attn_q` and `.bias`.
#[derive(Clone)]
pub struct Name {
    pub block: String,
    pub module: String,
    pub suffix: String,
}

impl Name {
    /// Of a module's names, it takes one that `is_stored`. A name that GGUF has no word for stays as it is.
    pub fn of(canonical: &str, is_stored: impl Fn(&str) -> bool) -> Self {
        let (block, leaf) = split_layer(canonical);
        let leaf = LOOSE.iter().find(|(known, _)| *known == leaf).map_or(leaf, |(_, stored)| stored);
        let (module, suffix) = leaf.split_at(leaf.rfind('.').unwrap_or(leaf.len()));
        let global = GLOBAL.iter().find(|(known, _)| *known == module).map_or(module, |(_, stored)| stored);
        let modules = MODULES.iter().find(|(known, _)| *known == module).map_or(&[][..], |(_, stored)| stored);
        let module = modules.iter().find(|module| is_stored(&format!("{block}{module}{suffix}"))).or(modules.first());
        Self { module: (*module.unwrap_or(&global)).into(), suffix: suffix.into(), block }
    }

    /// A tensor of a draft head that lies outside its layer. If the head's `block` lacks it, a global one stands in.
    pub fn of_head(canonical: &str, block: usize, is_stored: impl Fn(&str) -> bool) -> Option<Self> {
        let (module, suffix) = canonical.split_at(canonical.rfind('.')?);
        let own = NEXTN.iter().find(|(known, _)| *known == module)?.1.iter();
        let own = own.map(|module| Self {
            block: format!("blk.{block}."),
            module: format!("nextn.{module}"),
            suffix: suffix.into(),
        });
        let names: Vec<Self> = own.chain([Self::of(canonical, &is_stored)]).collect();
        names.iter().find(|name| is_stored(&name.to_string())).or(names.first()).cloned()
    }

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

/// The name to write a tensor under. A draft head follows the trunk's `layers`, and experts share one tensor.
pub fn gguf_name(canonical: &str, architecture: &str, layers: usize) -> String {
    let of_head = canonical.strip_prefix("mtp.");
    if let Some(name) = of_head.and_then(|name| Name::of_head(name, layers, |_| false)) {
        return name.to_string();
    }
    let in_head = of_head.and_then(|name| name.strip_prefix("layers.0."));
    let canonical = in_head.map_or(canonical.into(), |leaf| format!("layers.{layers}.{leaf}"));
    let expert =
        canonical.split_once(".mlp.experts.").and_then(|(_, leaf)| leaf.split_once('.')?.1.split_once("_proj"));
    let renames = matches!(architecture, "qwen35" | "qwen35moe" | "gpt-oss");
    match expert {
        Some((projection, suffix)) => Name::of_experts(&canonical, projection, None, suffix),
        None => Name::of(&canonical, |name| renames && name.contains("post_attention_norm")),
    }
    .to_string()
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
