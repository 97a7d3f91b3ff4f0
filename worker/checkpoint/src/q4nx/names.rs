//! Q4NX's names for Qwen3.5's tensors.

/// How a name ends canonically and in the file, where they differ.
const ENDINGS: [(&str, &str); 9] = [
    ("linear_attn.in_proj_qkv.weight", "linear_attn.qkv_proj.weight"),
    ("linear_attn.in_proj_z.weight", "self_attn.gate_proj.weight"),
    ("linear_attn.in_proj_a.weight", "linear_attn.ssm_alpha_proj.weight"),
    ("linear_attn.in_proj_b.weight", "linear_attn.ssm_beta_proj.weight"),
    ("linear_attn.out_proj.weight", "linear_attn.ssm_out_proj.weight"),
    ("linear_attn.conv1d.weight", "linear_attn.ssm_conv1d.weight"),
    ("linear_attn.norm.weight", "linear_attn.ssm_norm.weight"),
    ("linear_attn.A_log", "linear_attn.ssm_a"),
    ("linear_attn.dt_bias", "linear_attn.ssm_dt.bias"),
];

fn swap(name: &str, from: &str, to: &str) -> Option<String> {
    name.strip_suffix(from).map(|start| format!("{start}{to}"))
}

pub fn stored_name(canonical: &str) -> String {
    let name = ENDINGS.iter().find_map(|(from, to)| swap(canonical, from, to)).unwrap_or(canonical.into());
    if name.starts_with("lm_head.") { name } else { format!("model.{name}") }
}

pub fn canonical(stored: &str) -> Option<String> {
    let name = crate::safetensors::names::canonical(stored)?;
    Some(ENDINGS.iter().find_map(|(to, from)| swap(&name, from, to)).unwrap_or(name))
}

/// The stored name of the BF16 copy, for the DeltaNet's two small projections, which have one beside their tiles.
pub fn bf16_copy_name(canonical: &str) -> Option<String> {
    let is_small = ["in_proj_a.weight", "in_proj_b.weight"].iter().any(|end| canonical.ends_with(end));
    swap(&stored_name(canonical), "weight", "bf16.weight").filter(|_| is_small)
}
