//! The tower of Qwen3-VL, Qwen3.5, Qwen3.6 and Flash-Next: any size, axial RoPE, and in Qwen3-VL also DeepStack.

use spillway_checkpoint::Result;
use spillway_image::Resizing;
use spillway_ir::{PassKind, PositionTable, Tower};

use super::builder::{BlockModules, MAX_PATCHES, TowerBuilder};
use super::{Family, Vision};

pub const FAMILY: Family = Family {
    model_types: &["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4_exp", "qwen4_moe"],
    projector_type: "qwen3vl_merger",
    placeholder: Resizing::Qwen { min_pixels: 0, max_pixels: 0 }.placeholder(),
    mmproj_names: &[
        ("visual.patch_embed.proj", "v.patch_embd"),
        ("visual.pos_embed", "v.position_embd"),
        ("visual.merger.norm", "v.post_ln"),
        ("visual.merger.linear_fc1", "mm.0"),
        ("visual.merger.linear_fc2", "mm.2"),
        ("visual.deepstack_merger_list", "v.deepstack"),
        ("visual.blocks", "v.blk"),
        ("norm1", "ln1"),
        ("norm2", "ln2"),
        ("attn.qkv", "attn_qkv"),
        ("attn.proj", "attn_out"),
        ("mlp.linear_fc1", "ffn_up"),
        ("mlp.linear_fc2", "ffn_down"),
        ("linear_fc", "fc"),
    ],
    build,
};

const KERNEL: &str = "visual.patch_embed.proj.weight";
const POSITIONS: &str = "visual.pos_embed.weight";

fn build(mut tower: TowerBuilder<'_>) -> Result<Vision> {
    let (sizes, is_mmproj) = (tower.sizes, tower.files.is_mmproj);
    tower.set_merge(tower.size(("spatial_merge_size", &["spatial_merge_size"]), Some(2))?)?;
    let kernel = if is_mmproj {
        let [first, second] = [tower.kernel(KERNEL, 1)?, tower.kernel(&format!("{KERNEL}.1"), 1)?];
        first.into_iter().zip(second).map(|(first, second)| first + second).collect()
    } else {
        tower.kernel(KERNEL, tower.settings.size("temporal_patch_size", Some(2))?)?
    };
    tower.embed_patches(&kernel, Some(tower.vector("visual.patch_embed.proj.bias", sizes.width)?))?;

    let deepstack: Vec<usize> = match tower.settings.get::<Vec<bool>>("clip.vision.is_deepstack_layers")? {
        Some(switches) => (0..switches.len()).filter(|&layer| switches[layer]).collect(),
        None => tower.settings.get("deepstack_visual_indexes")?.unwrap_or_default(),
    };
    let (axial, mut parts) = ((tower.rope_base(10_000.0)?, [1, 2]), 0);
    for layer in 0..sizes.layers {
        let [norm1, norm2, qkv, out, up, down] =
            ["norm1", "norm2", "attn.qkv", "attn.proj", "mlp.linear_fc1", "mlp.linear_fc2"]
                .map(|leaf| format!("visual.blocks.{layer}.{leaf}"));
        let modules = BlockModules { norms: [&norm1, &norm2], qkv: &[&qkv], attention_out: &out, mlp: [&up, &down] };
        tower.block(modules, Some(axial))?;
        if let Some(index) = deepstack.iter().position(|&listed| listed == layer) {
            parts += 1;
            merge(
                &mut tower,
                parts,
                &format!("visual.deepstack_merger_list.{}", if is_mmproj { layer } else { index }),
            )?;
        }
    }
    merge(&mut tower, 0, "visual.merger")?;

    let side = (tower.files.len(&tower.name(POSITIONS)).unwrap_or(0) / sizes.width).isqrt().max(1);
    let positions = PositionTable::Grid { side, rows: tower.values(POSITIONS, side * side, sizes.width)?.into() };
    let (resizing, normalization) = (resizing(&tower)?, tower.normalization()?);
    Ok(Vision { mrope: true, ..tower.finish(positions, resizing, normalization)? })
}

/// DeepStack's mergers normalize a token's patches together, and the last one each on its own.
fn merge(tower: &mut TowerBuilder<'_>, part: usize, module: &str) -> Result<()> {
    let patches = tower.merge.pow(2);
    tower.begin(PassKind::Projector(part));
    let normed = tower.layer_norm(&format!("{module}.norm"), if part == 0 { patches } else { 1 })?;
    let [up, down] = [1, 2].map(|number| format!("{module}.linear_fc{number}"));
    tower.mlp(normed, [&up, &down], patches * tower.sizes.width, true, Tower::PORT)
}

/// The processor calls its two areas edges.
fn resizing(tower: &TowerBuilder<'_>) -> Result<Resizing> {
    let (processor, size) = (&tower.files.processor, tower.files.processor.section("size")?);
    let area = |older: &str, edge: &str| -> Result<Option<usize>> {
        Ok(processor.get(older)?.or(size.as_ref().map(|size| size.get(edge)).transpose()?.flatten()))
    };
    let max_pixels =
        area("max_pixels", "longest_edge")?.unwrap_or(usize::MAX).min(MAX_PATCHES * tower.sizes.patch.pow(2));
    Ok(Resizing::Qwen { min_pixels: area("min_pixels", "shortest_edge")?.unwrap_or(1 << 16), max_pixels })
}
