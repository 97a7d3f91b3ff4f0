//! The op by which images enter a language model.

use std::sync::Arc;

use crate::operator::operands;
use crate::{Buf, Format, Noise, Operator, Result, Tower};

/// Gives the rows of `out` that lie in images one part of the step's [image rows](crate::Batch::image_rows). Part 0
/// replaces the placeholders' embeddings, and DeepStack's later ones are added. `out` is f32.
#[derive(Debug, Clone)]
pub struct ImageEmbed {
    pub part: usize,
    pub width: usize,
    /// What makes all parts. It is with part 0, and so is loaded by the stage that has the embedding.
    pub tower: Option<Arc<Tower>>,
    pub out: Buf,
}

impl Operator for ImageEmbed {
    fn name(&self) -> &'static str {
        "image-embed"
    }

    fn check(&self) -> Result<()> {
        self.tower.iter().try_for_each(|tower| tower.check())
    }

    operands! { |op|
        out: Accumulate, F32, op.width;
    }

    fn specialization(&self) -> Vec<usize> {
        vec![self.part.min(1)]
    }

    fn tolerance(&self) -> f64 {
        1e-6
    }

    fn shrink(&mut self, _: usize) -> Result<()> {
        self.tower = None;
        Ok(())
    }

    fn examples(_: &mut Noise, _: Format) -> Vec<(&'static str, Self)> {
        let example = |part| Self { part, width: 300, tower: None, out: Buf::UNSET };
        vec![("odd", example(0)), ("odd-deepstack", example(2))]
    }
}
