//! Gemma 4's tower: its own sandwich-norm blocks with axial RoPE, and average pooling.

use spillway_checkpoint::Result;
use spillway_image::Resizing;
use spillway_ir::Precision::{Bf16, F32};
use spillway_ir::{
    Activation, Buf, Ffn, Linear, Mlp, Norm, Op, PassKind, PatchPool, PositionTable, PostNorm, QkNorm, Tower, Vector,
};

use super::builder::TowerBuilder;
use super::{Family, Vision, padding};

pub const FAMILY: Family = Family {
    model_types: &["gemma4"],
    projector_type: "gemma4v",
    placeholder: Resizing::Gemma { max_tokens: 0 }.placeholder(),
    mmproj_names: &[
        ("vision_tower.patch_embedder.input_proj", "v.patch_embd"),
        ("vision_tower.patch_embedder.position_embedding_table", "v.position_embd.weight"),
        ("embed_vision.embedding_projection", "mm.input_projection"),
        ("vision_tower.encoder.layers", "v.blk"),
        ("vision_tower.", "v."),
        ("input_layernorm", "ln1"),
        ("post_attention_layernorm", "attn_post_norm"),
        ("pre_feedforward_layernorm", "ln2"),
        ("post_feedforward_layernorm", "ffn_post_norm"),
        ("self_attn.o_", "attn_out_"),
        ("self_attn.", "attn_"),
        ("mlp.", "ffn_"),
        ("_proj.linear", ""),
    ],
    build,
};

const KERNEL: &str = "vision_tower.patch_embedder.input_proj.weight";
const POSITIONS: &str = "vision_tower.patch_embedder.position_embedding_table";

fn build(mut tower: TowerBuilder<'_>) -> Result<Vision> {
    let (sizes, files, width) = (tower.sizes, tower.files, tower.sizes.width);
    tower.settings.only("use_clipped_linears", &[false])?;
    tower.set_merge(tower.size(("projector.scale_factor", &["pooling_kernel_size"]), Some(3))?)?;
    let kernel =
        if files.is_mmproj { tower.kernel(KERNEL, 1)? } else { tower.values(KERNEL, width, sizes.pixels())? };
    tower.embed_patches(&kernel, None)?;
    for layer in 0..sizes.layers {
        block(&mut tower, &format!("vision_tower.encoder.layers.{layer}"))?;
    }
    project(&mut tower)?;

    let max_tokens = files.processor.size("max_soft_tokens", Some(280))?;
    let (name, longest) = (tower.name(POSITIONS), max_tokens * tower.merge);
    let each = files.len(&name).unwrap_or(0) / width / 2;
    if each < longest {
        return Err(files.refuse(format_args!("tensor {name} must have {longest} positions on each axis")));
    }
    let [across, down] = [0, each].map(|first| files.rows(&name, [2 * each, width], first..first + longest));
    // The processor leaves it to the tower to map pixels to [-1, 1].
    files.processor.only("do_normalize", &[false])?;
    let positions = PositionTable::Axes([down?.into(), across?.into()]);
    Ok(Vision { bidirectional: true, ..tower.finish(positions, Resizing::Gemma { max_tokens }, [[0.5; 3]; 2])? })
}

/// It is one pass, since the MLP adds to the zeros that the norm of the attention's result leaves.
fn block(tower: &mut TowerBuilder<'_>, layer: &str) -> Result<()> {
    let (sizes, width, eps) = (tower.sizes, tower.sizes.width, tower.eps);
    let (dim, padded) = (sizes.head_dim(), sizes.padded_head_dim());
    let matrix = |tower: &TowerBuilder<'_>, module, rows, cols| {
        tower.matrix(&format!("{layer}.{module}_proj.linear"), rows, cols)
    };
    let norm = |tower: &mut TowerBuilder<'_>, module: &str| -> Result<Buf> {
        let (weight, out) =
            (tower.vector(&format!("{layer}.{module}_layernorm.weight"), width)?, tower.buffer(width, Bf16));
        tower.push(Op::Norm(Norm { input: Tower::HIDDEN, weight, eps, out }));
        Ok(out)
    };
    let post_norm = |tower: &mut TowerBuilder<'_>, module: &str, input, eps| -> Result<()> {
        let weight = tower.vector(&format!("{layer}.post_{module}_layernorm.weight"), width)?;
        tower.push(Op::PostNorm(PostNorm { input, weight, eps, out: Tower::HIDDEN, add: Some(1.0) }));
        Ok(())
    };
    tower.begin(PassKind::Block);

    // Each half of a head turns on its own. With the middle quarters swapped, that is the NeoX layout.
    let turned =
        Vec::from_iter([0, 2, 1, 3].into_iter().flat_map(|quarter| quarter * dim / 4..(quarter + 1) * dim / 4));
    let mut weights = Vec::new();
    for (module, order) in
        [("self_attn.q", &turned), ("self_attn.k", &turned), ("self_attn.v", &padding::in_order(dim))]
    {
        weights.push(padding::rows(&matrix(tower, module, width, width)?, &padding::runs(sizes.heads, order, padded)));
    }
    let (input, projected) = (norm(tower, "input")?, tower.buffer(3 * sizes.heads * padded, F32));
    tower.push(Op::Linear(Linear { input, weights, bias: None, out: projected, add: None }));

    // Padding lowers a head's mean square by this share, so normalized heads come out larger by its root. The scale of
    // the scores undoes that for queries and keys, and the next norm for values.
    let share = dim as f32 / padded as f32;
    let [query, key] = ["q", "k"].map(|part| -> Result<Vector> {
        let weight = tower.vector(&format!("{layer}.self_attn.{part}_norm.weight"), dim)?;
        Ok(padding::values(&weight, &padding::runs(1, &turned, padded)).into())
    });
    let qk_norm = QkNorm { values: true, ..QkNorm::per_head(query?, key?, eps * share) };
    let input = tower.attend(projected, Some((tower.rope_base(100.0)?, [2, 1])), Some(qk_norm), share);
    let weights = vec![padding::columns(&matrix(tower, "self_attn.o", width, width)?, dim, padded)];
    let result = tower.buffer(width, F32);
    tower.push(Op::Linear(Linear { input, weights, bias: None, out: result, add: None }));
    post_norm(tower, "attention", result, eps / share)?;

    let places = padding::runs(1, &padding::in_order(sizes.mlp), sizes.padded_mlp());
    let [gate, up] = ["mlp.gate", "mlp.up"].map(|module| matrix(tower, module, sizes.mlp, width));
    let down = padding::columns(&matrix(tower, "mlp.down", width, sizes.mlp)?, sizes.mlp, sizes.padded_mlp());
    let mlp = Mlp::new(padding::rows(&gate?, &places), padding::rows(&up?, &places), down);
    let input = norm(tower, "pre_feedforward")?;
    tower.push(Op::Ffn(Ffn { input, mlp: Mlp { activation: Activation::GeluTanh, ..mlp }, scale: 1.0, out: result }));
    post_norm(tower, "feedforward", result, eps)
}

fn project(tower: &mut TowerBuilder<'_>) -> Result<()> {
    let (width, ones) = (tower.sizes.width, Vector::from(vec![1.0; tower.sizes.width]));
    let [mean, scale] = match tower.files.len(&tower.name("vision_tower.std_bias")) {
        Some(_) => [tower.vector("vision_tower.std_bias", width)?, tower.vector("vision_tower.std_scale", width)?],
        None => [vec![0.0; width].into(), ones.clone()],
    };
    let weight = scale.iter().map(|scale| scale * (width as f32).sqrt()).collect();
    let bias = mean.iter().zip(&*scale).map(|(mean, scale)| -mean * scale).collect();
    tower.begin(PassKind::Projector(0));
    let (pooled, input) = (tower.buffer(width, F32), tower.buffer(width, Bf16));
    tower.push(Op::PatchPool(PatchPool {
        input: Tower::HIDDEN,
        patches: tower.merge.pow(2),
        weight,
        bias,
        out: pooled,
    }));
    tower.push(Op::Norm(Norm { input: pooled, weight: ones, eps: tower.eps, out: input }));
    let weights = vec![tower.matrix("embed_vision.embedding_projection", tower.text_width, width)?];
    tower.push(Op::Linear(Linear { input, weights, bias: None, out: Tower::PORT, add: None }));
    Ok(())
}
