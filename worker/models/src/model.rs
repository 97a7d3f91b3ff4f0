//! A whole forward pass, and the part of it that a range of layers needs.

use std::ops::Range;

use spillway_checkpoint::{Checkpoint, ROPE_FREQS};
use spillway_ir::{Attention, Buf, Buffer, Op, Program};

use crate::arch::{gpt_oss, granite_moe, llama, mistral, mixtral, qwen2, qwen3, qwen3_5, qwen3_moe, qwen4_exp};

type Build = fn(&Checkpoint) -> spillway_checkpoint::Result<Model>;

/// By `model_type`. Text-only saves of the multimodal models add `_text` to it.
const ARCHITECTURES: [(&str, Build); 12] = [
    ("llama", llama::build),
    ("granitemoe", granite_moe::build),
    ("gpt_oss", gpt_oss::build),
    ("mistral", mistral::build),
    ("ministral", mistral::build),
    ("mixtral", mixtral::build),
    ("qwen2", qwen2::build),
    ("qwen3", qwen3::build),
    ("qwen3_moe", qwen3_moe::build),
    ("qwen3_5", qwen3_5::build_dense),
    ("qwen3_5_moe", qwen3_5::build_moe),
    ("qwen4_exp", qwen4_exp::build),
];

/// A checkpoint whose settings are all supported and whose tensors all have the right shapes.
#[derive(Clone)]
pub struct Model {
    pub(crate) architecture: String,
    pub(crate) max_context: usize,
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
        let config = checkpoint.config();
        let name: String = config.get("model_type")?.unwrap_or_default();
        let name = name.strip_suffix("_text").unwrap_or(&name);
        let Some((_, build)) = ARCHITECTURES.iter().find(|(known, _)| *known == name) else {
            let known = ARCHITECTURES.map(|(known, _)| known).join(", ");
            return Err(config.refuse("model_type", format_args!("the supported architectures are {known}")));
        };
        let mut model = build(checkpoint)?;
        if checkpoint.contains(ROPE_FREQS) {
            model.divide_frequencies(checkpoint)?;
        }
        checkpoint.expect_all_used()?;
        Ok(model)
    }

    /// Whether checkpoints of this architecture may come with a draft head.
    pub fn takes_draft_head(&self) -> bool {
        ["qwen3_5", "qwen4_exp"].iter().any(|family| self.architecture.starts_with(family))
    }

    /// Adds a head from [`Checkpoint::open_draft_head`] to the programs that include the last layer. If it does not fit,
    /// nothing changes.
    pub fn add_draft_head(&mut self, head: &Checkpoint) -> spillway_checkpoint::Result<()> {
        if !self.takes_draft_head() || self.whole.has_draft_head() {
            return Err(head.config().refuse("model_type", "it takes no draft head, or has one already"));
        }
        if self.architecture.starts_with("qwen4_exp") {
            qwen4_exp::add_mtp(self, head)
        } else {
            qwen3_5::add_mtp(self, head)
        }
    }

    /// Applies rotary scaling that is stored as a tensor rather than as settings.
    fn divide_frequencies(&mut self, checkpoint: &Checkpoint) -> spillway_checkpoint::Result<()> {
        for op in &mut self.whole.ops {
            let Op::Attention(Attention { frequencies, .. }) = op else { continue };
            let divisors = checkpoint.vector(ROPE_FREQS, &[frequencies.len()])?;
            *frequencies = frequencies.iter().zip(&*divisors).map(|(frequency, divisor)| frequency / divisor).collect();
        }
        Ok(())
    }

    /// The `model_type`, as in `qwen3_moe`.
    pub fn architecture(&self) -> &str {
        &self.architecture
    }

    pub fn layers(&self) -> usize {
        self.bounds.len() - 1
    }

    /// The longest sequence that the model was made for, in tokens.
    pub fn max_context(&self) -> usize {
        self.max_context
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
        let mut program = Program { buffers: vec![self.whole.buffers[Self::HIDDEN.0]], ..Program::default() };
        if layers.end == count && self.whole.has_draft_head() {
            program.roles = self.whole.roles[start..].to_vec();
        }
        let mut renumbered = vec![None; self.whole.buffers.len()];
        for mut op in self.whole.ops[start..end].iter().cloned() {
            // Renumbering leaves out the buffers that only other layers use.
            for buf in op.buffers_mut().into_iter().filter(|buf| **buf != Self::HIDDEN) {
                let Buffer { width, precision } = self.whole.buffers[buf.0];
                *buf = *renumbered[buf.0].get_or_insert_with(|| program.buffer(width, precision));
            }
            if let Op::Sample(sample) = &mut op {
                sample.vocabulary = vocabulary.min(self.vocabulary);
            }
            program.ops.push(op);
        }
        program.check()?;
        Ok(program)
    }
}
