//! A checkpoint's vision tower: whether it is served, and how it is given up.

use std::collections::HashSet;

use serde::Deserialize;
use spillway_checkpoint::Checkpoint;
use spillway_ir::{Error, Op, Program, Result};
use spillway_models::{Model, Vision};

use crate::Config;

#[derive(Default, Deserialize)]
struct Tokenizer {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
}

#[derive(Deserialize)]
struct AddedToken {
    content: String,
}

/// The tower that the flags name, or else the checkpoint's own. If that one cannot be used, text is still served, and
/// the warning says why.
pub fn open(
    checkpoint: &Checkpoint,
    model: &Model,
    tokenizer: &[u8],
    config: &Config,
) -> Result<(Option<Vision>, Option<String>)> {
    if config.text_only {
        return Ok((None, None));
    }
    let added = std::cell::LazyCell::new(|| {
        let tokenizer: Tokenizer = serde_json::from_slice(tokenizer).unwrap_or_default();
        HashSet::<_>::from_iter(tokenizer.added_tokens.into_iter().map(|token| token.content))
    });
    match Vision::open(checkpoint, model, config.mmproj.as_deref(), |token| added.contains(token)) {
        Ok(vision) => Ok((vision, None)),
        Err(why) if config.mmproj.is_some() => Err(Error::unavailable(
            format!("the vision tower cannot be used: {why}"),
            "point --mmproj at this model's projector, or leave the flag out",
        )),
        Err(why) => Ok((None, Some(format!("images are refused, since the vision tower cannot be used: {why}")))),
    }
}

pub fn without_tower(program: &Program) -> Program {
    let mut program = program.clone();
    while let Some(index) = program.ops.iter().position(|op| matches!(op, Op::ImageEmbed(_))) {
        program.ops.remove(index);
        if program.has_draft_head() {
            program.roles.remove(index);
        }
    }
    program
}
