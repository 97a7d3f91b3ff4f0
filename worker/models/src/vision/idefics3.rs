//! SmolVLM's tower (Idefics3): SigLIP on square tiles, with a pixel shuffle and one matrix after it.

use spillway_checkpoint::Result;
use spillway_image::Resizing;
use spillway_ir::{Linear, Op, PassKind, PositionTable, Tower};

use super::builder::{BlockModules, TowerBuilder};
use super::{Family, Vision};

pub const FAMILY: Family = Family {
    model_types: &["idefics3", "smolvlm"],
    projector_type: "idefics3",
    placeholder: Resizing::Idefics { longest: None, tile: 0 }.placeholder(),
    mmproj_names: &[
        ("vision_model.embeddings.patch_embedding", "v.patch_embd"),
        ("vision_model.embeddings.position_embedding", "v.position_embd"),
        ("vision_model.post_layernorm", "v.post_ln"),
        ("connector.modality_projection.proj", "mm.model.fc"),
        ("vision_model.encoder.layers", "v.blk"),
        ("layer_norm", "ln"),
        ("self_attn.", "attn_"),
        ("_proj", ""),
        ("mlp.fc1", "ffn_up"),
        ("mlp.fc2", "ffn_down"),
    ],
    build,
};

/// The tokenizer has a tag for each of 6 × 6 tiles.
const MAX_TILES_ACROSS: usize = 6;

fn build(mut tower: TowerBuilder<'_>) -> Result<Vision> {
    let (sizes, files) = (tower.sizes, tower.files);
    let merge = if files.is_mmproj { "clip.vision.projector.scale_factor" } else { "scale_factor" };
    tower.set_merge(files.config.size(merge, Some(2))?)?;
    let kernel = tower.kernel("vision_model.embeddings.patch_embedding.weight", 1)?;
    tower.embed_patches(&kernel, Some(tower.vector("vision_model.embeddings.patch_embedding.bias", sizes.width)?))?;
    for layer in 0..sizes.layers {
        let name = |leaf: &str| format!("vision_model.encoder.layers.{layer}.{leaf}");
        let [query, key, value, out] = ["q", "k", "v", "out"].map(|part| name(&format!("self_attn.{part}_proj")));
        let [norm1, norm2, mut up, mut down] = ["layer_norm1", "layer_norm2", "mlp.fc1", "mlp.fc2"].map(name);
        // An older `mmproj` has these two the other way round.
        if files.is_mmproj && files.len(&tower.name(&format!("{up}.bias"))) != Some(sizes.mlp) {
            std::mem::swap(&mut up, &mut down);
        }
        let qkv: &[&str] = &[&query, &key, &value];
        tower.block(BlockModules { norms: [&norm1, &norm2], qkv, attention_out: &out, mlp: [&up, &down] }, None)?;
    }
    let patches = tower.merge.pow(2);
    tower.begin(PassKind::Projector(0));
    let input = tower.layer_norm("vision_model.post_layernorm", patches)?;
    let weights = vec![tower.matrix("connector.modality_projection.proj", tower.text_width, patches * sizes.width)?];
    tower.push(Op::Linear(Linear { input, weights, bias: None, out: Tower::PORT, add: None }));

    let tile = tower.size(("image_size", &["image_size"]), None)?;
    let longest = match files.processor.section("size")? {
        Some(size) => size.size("longest_edge", None)?,
        None => files.config.size("clip.vision.preproc_image_size", Some(4 * tile))?,
    };
    if !tile.is_multiple_of(sizes.patch * tower.merge) || longest > MAX_TILES_ACROSS * tile {
        return Err(files.refuse(format_args!("tiles must be whole tokens, and at most {MAX_TILES_ACROSS} across")));
    }
    files.processor.section("max_image_size")?.iter().try_for_each(|size| size.only("longest_edge", &[tile]))?;
    let longest = files.processor.get("do_image_splitting")?.unwrap_or(true).then_some(longest);
    let side = tile / sizes.patch;
    let rows = tower.values("vision_model.embeddings.position_embedding.weight", side * side, sizes.width)?.into();
    let normalization = tower.normalization()?;
    tower.finish(PositionTable::Grid { side, rows }, Resizing::Idefics { longest, tile }, normalization)
}
