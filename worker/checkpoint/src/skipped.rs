//! The stored tensors that may go unread, because they cannot change the output. Any other must be used.

/// How the names of vision and audio towers and their projectors start, after any `model.`. No text reaches them.
const TOWERS: [&str; 14] = [
    "visual.",
    "vision_tower.",
    "vision_model.",
    "vision_adapter.",
    "vision_projection.",
    "vision_embedder.",
    "audio_tower.",
    "audio_model.",
    "multi_modal_projector.",
    "mm_projector.",
    "connector.",
    "patch_merge_mlp.",
    "embed_vision.",
    "embed_audio.",
];

/// The same for other modules beside the language model.
const MODULES: [&str; 2] = [
    // An MTP head, which is opened apart if it is used.
    "mtp.",
    // The value head that TRL saves after reinforcement learning.
    "v_head.summary.",
];

/// The last words of other names.
const ENDINGS: [&str; 27] = [
    // Rotary buffers, which transformers too computes from the settings.
    "rotary_emb.inv_freq",
    "rotary_emb.original_inv_freq",
    "rotary_emb.cos_cached",
    "rotary_emb.sin_cached",
    "position_ids",
    // Calibration for engines that round activations to 8 or 4 bits.
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "activation_scale",
    "proj.output_scale",
    "proj.output_zero_point",
    "input_quantizer._amax",
    "gate_up_alpha",
    "down_alpha",
    // The same for attention and the KV cache.
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "prob_scale",
    "q_zero_point",
    "k_zero_point",
    "v_zero_point",
    "k_proj.k_bias",
    "v_proj.v_bias",
    "bmm_quantizer._amax",
    // compressed-tensors' note of a packed matrix's shape.
    "weight_shape",
    // Older attention modules stored the constant that they masked with.
    "attn.masked_bias",
];

/// `name` is without any `model.`.
pub fn is_skipped(name: &str) -> bool {
    is_in_tower(name) || MODULES.iter().any(|start| name.starts_with(start)) || has_ignorable_suffix(name)
}

pub fn is_in_tower(name: &str) -> bool {
    TOWERS.iter().any(|start| name.starts_with(start))
}

/// Scales of fused experts are joined to their tensor's name by `_`, and others by a dot.
pub fn has_ignorable_suffix(name: &str) -> bool {
    let mut before = ENDINGS.iter().filter_map(|ending| name.strip_suffix(ending));
    before.any(|before| before.is_empty() || before.ends_with(['.', '_']))
}

/// Spillway's draft heads attend densely. `name` is that of a head's tensor.
pub fn is_indexer(name: &str) -> bool {
    let modules = ["index_qk_proj", "q_proj", "k_proj", "q_layernorm", "k_layernorm", "q_norm", "k_norm"];
    let leaf = name.split_once(".indexer.").and_then(|(_, leaf)| leaf.split_once('.'));
    leaf.is_some_and(|(module, role)| modules.contains(&module) && (role.starts_with("weight") || role == "scale"))
}

/// What to say after the name of the first of `count` tensors that nothing has asked for.
pub fn left_over(count: usize) -> String {
    let more = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
    format!("has no place in the model that the settings describe; ignoring it{more} could change the results")
}
