//! Vision towers, one family a file, and what a language model needs to take their rows.

mod builder;
mod gemma4;
mod idefics3;
mod padding;
mod qwen3;

use std::sync::Arc;

use spillway_checkpoint::{Checkpoint, Result, Settings, TowerFiles};
use spillway_image::Preprocessor;
use spillway_ir::{ImageAttention, ImageEmbed, Op, Role, Tower};

use self::builder::TowerBuilder;
use crate::Model;

/// One kind of tower.
struct Family {
    /// The checkpoints that have it, and its name in an `mmproj`.
    model_types: &'static [&'static str],
    projector_type: &'static str,
    /// The token that its images are made of.
    placeholder: &'static str,
    /// The parts of its tensors' names as they are published, and in an `mmproj`. Each applies in turn.
    mmproj_names: &'static [(&'static str, &'static str)],
    build: fn(TowerBuilder<'_>) -> Result<Vision>,
}

const FAMILIES: [Family; 3] = [qwen3::FAMILY, gemma4::FAMILY, idefics3::FAMILY];

/// A tower whose settings are all supported and whose tensors all have the right shapes.
#[derive(Debug, Clone)]
pub struct Vision {
    pub tower: Arc<Tower>,
    pub preprocessor: Preprocessor,
    /// Whether images have positions of their own in the language model.
    pub mrope: bool,
    /// Whether an image's tokens see each other both ways in the language model's sliding layers.
    pub bidirectional: bool,
}

impl Vision {
    /// `None` for a model that has no tower of these families, or no token for its rows. `has_token` tells of added ones.
    pub fn open(
        checkpoint: &Checkpoint,
        model: &Model,
        mmproj: Option<&std::path::Path>,
        has_token: impl Fn(&str) -> bool,
    ) -> Result<Option<Self>> {
        if mmproj.is_none() && !FAMILIES.iter().any(|family| has_token(family.placeholder)) {
            return Ok(None);
        }
        let Some(files) = checkpoint.open_tower(mmproj)? else { return Ok(None) };
        let family = family(&files)?;
        if !has_token(family.placeholder) {
            return Err(
                files.refuse(format_args!("its rows need the token {}, which the model lacks", family.placeholder))
            );
        }
        let mut vision =
            (family.build)(TowerBuilder::new(&files, family, checkpoint.config().size("hidden_size", None)?)?)?;
        files.expect_all_used()?;
        if vision.mrope != model.architecture.mrope || vision.tower.parts() > model.layers() {
            return Err(files.refuse(format_args!("this tower is not for a {} model", model.architecture())));
        }
        // A GGUF does not say, and all that are published with a tower which is supported are.
        vision.bidirectional &=
            checkpoint.gguf_metadata().is_some() || checkpoint.config().value("use_bidirectional_attention").is_some();
        Ok(Some(vision))
    }

    /// Has a model take the tower's rows: after its embedding, and DeepStack's after each of its first layers. Any draft
    /// head must have been added.
    pub fn attach(&self, model: &mut Model) {
        let Some(Op::Embed(embed)) = model.whole.ops.first() else { return };
        let (width, embedded) = (embed.table.cols, embed.out);
        for part in (0..self.tower.parts()).rev() {
            let (at, out) = if part == 0 { (1, embedded) } else { (model.bounds[part], Model::HIDDEN) };
            let tower = (part == 0).then(|| self.tower.clone());
            model.whole.ops.insert(at, Op::ImageEmbed(ImageEmbed { part, width, tower, out }));
            if model.whole.has_draft_head() {
                model.whole.roles.insert(at, Role::Target);
            }
            model.bounds[part..].iter_mut().for_each(|bound| *bound += 1);
        }
        for op in &mut model.whole.ops {
            let Op::Attention(op) = op else { continue };
            let pairs = if self.mrope { op.rope.frequencies.len() } else { 0 };
            let axes = (0..pairs).map(|pair| axis(pair, pairs, model.rope.mrope_section.as_deref())).collect();
            op.images = ImageAttention { axes, bidirectional: self.bidirectional && op.window.is_some() };
        }
    }
}

/// Interleaved M-RoPE: the axes take turns, and time has the frequencies that row and column have no more use for.
fn axis(pair: usize, pairs: usize, section: Option<&[usize]>) -> u8 {
    // These are transformers' defaults, for Qwen3-VL and for the others.
    let section = section.unwrap_or(if pairs == 64 { &[24, 20, 20] } else { &[11, 11, 10] });
    if section.get(pair % 3).is_some_and(|&count| pair / 3 < count) { (pair % 3) as u8 } else { 0 }
}

fn family(files: &TowerFiles) -> Result<&'static Family> {
    let config: &Settings = &files.config;
    let keys = ["clip.vision.projector_type", "clip.projector_type"];
    let key = if files.is_mmproj { keys[usize::from(config.value(keys[0]).is_none())] } else { "model_type" };
    let names = |family: &'static Family| match files.is_mmproj {
        true => std::slice::from_ref(&family.projector_type),
        false => family.model_types,
    };
    let name: String = config.get(key)?.unwrap_or_default();
    let families: &'static [Family] = &FAMILIES;
    families.iter().find(|&family| names(family).contains(&name.as_str())).ok_or_else(|| {
        let known = Vec::from_iter(families.iter().flat_map(names).copied()).join(", ");
        config.refuse(key, format_args!("the supported vision towers are those of {known}"))
    })
}
