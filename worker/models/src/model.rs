//! A whole forward pass, and the part of it that a range of layers needs.

use std::ops::Range;
use std::sync::Arc;

use spillway_checkpoint::{Checkpoint, ROPE_FREQS};
use spillway_ir::{Attention, Buf, Op, Program};

use crate::Architecture;
use crate::layers::rope::{Rope, STILL};

/// A checkpoint whose settings are all supported and whose tensors all have the right shapes.
#[derive(Clone)]
pub struct Model {
    pub architecture: &'static Architecture,
    pub(crate) model_type: String,
    /// That of the full-attention layers, where others have another.
    pub(crate) rope: Rope,
    pub(crate) vocabulary: usize,
    pub(crate) whole: Program,
    /// Where each layer's ops start, and where the last one's end.
    pub(crate) bounds: Vec<usize>,
}

impl Model {
    /// The F32 buffer that holds the hidden states in every program. The caller fills it for a range that lacks the
    /// first layer, and reads it after one that lacks the last.
    pub const HIDDEN: Buf = Buf(0);

    pub fn from_checkpoint(checkpoint: &Checkpoint) -> spillway_checkpoint::Result<Self> {
        let architecture = Architecture::of(checkpoint.config())?;
        architecture.refuse_foreign_settings(checkpoint.config())?;
        let mut model = (architecture.build)(checkpoint)?;
        if checkpoint.contains(ROPE_FREQS) {
            model.divide_frequencies(checkpoint)?;
        }
        checkpoint.expect_all_used()?;
        Ok(model)
    }

    /// Whether checkpoints of this architecture may come with a draft head.
    pub fn takes_draft_head(&self) -> bool {
        self.architecture.add_mtp.is_some()
    }

    /// Adds a head from [`Checkpoint::open_draft_head`] to the programs that include the last layer. If it does not fit,
    /// nothing changes.
    pub fn add_draft_head(&mut self, head: &Checkpoint) -> spillway_checkpoint::Result<()> {
        match self.architecture.add_mtp.filter(|_| !self.whole.has_draft_head()) {
            Some(add_mtp) => add_mtp(self, head),
            None => Err(head.config().refuse("model_type", "it takes no draft head, or has one already")),
        }
    }

    /// Applies rotary scaling that is stored as a tensor rather than as settings.
    fn divide_frequencies(&mut self, checkpoint: &Checkpoint) -> spillway_checkpoint::Result<()> {
        for op in &mut self.whole.ops {
            let Op::Attention(Attention { rope: spillway_ir::Rope { frequencies, .. }, .. }) = op else { continue };
            // Layers with a RoPE of their own keep it.
            if Arc::ptr_eq(frequencies, &self.rope.frequencies) {
                let divisors = checkpoint.vector(ROPE_FREQS, &[frequencies.len()])?;
                let divide =
                    |(frequency, &divisor): (&f32, &f32)| if divisor >= STILL { 0.0 } else { frequency / divisor };
                *frequencies = frequencies.iter().zip(&*divisors).map(divide).collect();
            }
        }
        Ok(())
    }

    /// The config's `model_type`.
    pub fn architecture(&self) -> &str {
        &self.model_type
    }

    pub fn layers(&self) -> usize {
        self.bounds.len() - 1
    }

    /// Whether a layer needs more of earlier ones than their hidden states, so that no range of layers may start there.
    pub fn shares_selection(&self, layer: usize) -> bool {
        let ops = &self.whole.ops[self.bounds[layer]..self.bounds[layer + 1]];
        ops.iter().any(|op| matches!(op, Op::LatentAttention(op) if op.selection.is_some()))
            && !ops.iter().any(|op| matches!(op, Op::TokenIndexer(_)))
    }

    /// The longest sequence that the model was made for, in tokens.
    pub fn max_context(&self) -> usize {
        self.rope.max_context
    }

    /// Rows of the embedding. The tokenizer may have fewer tokens or, rarely, a few more.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The ops of some layers: with the embedding if they include the first, and with the final norm and sampling if
    /// they include the last. Ids from `vocabulary`, the tokenizer's size, up are never sampled.
    pub fn program(&self, layers: Range<usize>, vocabulary: usize) -> spillway_ir::Result<Program> {
        let count = self.layers();
        spillway_ir::ensure!(!layers.is_empty() && layers.end <= count, "no layers {layers:?} among {count}");
        let start = if layers.start == 0 { 0 } else { self.bounds[layers.start] };
        let end = if layers.end == count { self.whole.ops.len() } else { self.bounds[layers.end] };
        let (buffers, ops) = (self.whole.buffers.clone(), self.whole.ops[start..end].to_vec());
        let mut program = Program { buffers, ops, roles: Vec::new() };
        if layers.end == count && self.whole.has_draft_head() {
            program.roles = self.whole.roles[start..].to_vec();
        }
        for op in &mut program.ops {
            if let Op::Sample(sample) = op {
                sample.vocabulary = vocabulary.min(self.vocabulary);
            }
        }
        program.assign_buffers(&[Self::HIDDEN]);
        program.check()?;
        Ok(program)
    }
}
