//! The keys that every architecture has, of the decoder and its attention, and those of sliding windows.

use spillway_checkpoint::gguf::layer;
use spillway_checkpoint::{Fusion, Result};
use spillway_ir::Op;

use super::{Mapping, Reader, WriteResult, Writer, inexpressible};
use crate::builder::{SOFTCAP, logit_softcap};
use crate::layers::sliding_window::SlidingWindows;

/// For [`GgufSchema::tensors`](spillway_checkpoint::GgufSchema::tensors), where the FFN's norm has this name.
pub const POST_ATTENTION_NORM: (&str, &[&str]) = ("post_attention_layernorm", &["post_attention_norm", "ffn_norm"]);
pub const KV_HEADS: &str = "attention.head_count_kv";
const MTP_LAYERS: &str = "nextn_predict_layers";

pub const LOGIT_SOFTCAP: Mapping = Mapping::Custom {
    read: |reader| reader.keys.nonzero(SOFTCAP).map(|cap| reader.config[SOFTCAP] = cap.into()),
    write: |writer| Ok(logit_softcap(writer.config()).map(|cap| writer.keys.set_any(SOFTCAP, cap))?),
};

/// A window in every layer, which llama.cpp ignores.
pub const OPTIONAL_WINDOW: Mapping = Mapping::Custom {
    read: |reader| reader.keys.nonzero("attention.sliding_window")?.map_or(Ok(()), |_| reader.sliding_window()),
    write: |writer| writer.sliding_window(|_| true, false),
};

impl Reader<'_> {
    pub(super) fn decoder(&mut self, for_head: bool) -> Result<()> {
        self.storage.layers = self.trunk_layers(for_head)?;
        self.config["num_hidden_layers"] = self.storage.layers.into();
        self.config["rms_norm_eps"] = self.keys.positive("attention.layer_norm_rms_epsilon", None)?.into();
        self.config["tie_word_embeddings"] = (!self.tensors.contains_key("output.weight")).into();
        self.size("context_length", "max_position_embeddings", None)?;
        let hidden = self.size("embedding_length", "hidden_size", None)?;
        let heads = self.size("attention.head_count", "num_attention_heads", None)?;
        if self.architecture.is_latent {
            return self.latent_heads(heads);
        }
        let kv_heads = match self.architecture.kv_heads_by_layer {
            true => self
                .keys
                .by_layer(KV_HEADS, self.storage.layers)?
                .into_iter()
                .rfind(|count| (1..=heads).contains(count)),
            false => Some(self.keys.size(KV_HEADS, Some(heads))?),
        };
        let why = || self.keys.refuse(KV_HEADS, format_args!("some layer must have from 1 to {heads}"));
        let kv_heads = kv_heads.ok_or_else(why)?;
        self.config["num_key_value_heads"] = kv_heads.into();
        let head_dim = self.size("attention.key_length", "head_dim", Some(hidden / heads))?;
        if self.keys.size("attention.value_length", Some(head_dim))? != head_dim {
            return Err(self.keys.refuse("attention.value_length", format_args!("it must be {head_dim}, as for keys")));
        }
        self.fused_qkv([heads, kv_heads, head_dim]);
        self.storage.head_dim = head_dim;
        Ok(())
    }

    /// Lets layers of this shape have their projections in one tensor.
    pub fn fused_qkv(&mut self, [heads, kv_heads, head_dim]: [usize; 3]) {
        let queries = heads * head_dim * if self.architecture.schema.gated_attention { 2 } else { 1 };
        let parts = [("attn_q", queries), ("attn_k", kv_heads * head_dim), ("attn_v", kv_heads * head_dim)];
        self.storage.fusions.push(Fusion::stacked("attn_qkv", &parts));
    }

    /// The blocks but for a draft head's, checked against the tensors.
    fn trunk_layers(&self, for_head: bool) -> Result<usize> {
        let blocks = self.keys.size("block_count", None)?;
        let layers = blocks.saturating_sub(self.keys.get(MTP_LAYERS)?.unwrap_or(0));
        let stored = || self.tensors.keys().filter_map(|name| layer(name));
        if !for_head && layers < blocks && stored().all(|layer| layer >= layers) {
            let why = "this file holds only a draft head; name the model's own file, and this one with --draft-model";
            return Err(self.keys.refuse(MTP_LAYERS, why));
        }
        let last = stored().max().map_or(0, |last| last.saturating_add(1));
        if last > blocks || !for_head && layers > last.min(self.tensors.len()) {
            let why = format!("the {} tensors reach only to block {last}", self.tensors.len());
            let why = if last > blocks { format!("there are tensors for {last} blocks") } else { why };
            return Err(self.keys.refuse("block_count", why));
        }
        Ok(layers)
    }

    pub fn sliding_window(&mut self) -> Result<()> {
        self.size("attention.sliding_window", "sliding_window", None)?;
        self.layer_types("attention.sliding_window_pattern", "sliding_attention")
    }
}

impl Writer<'_> {
    pub(super) fn decoder(&mut self) -> WriteResult {
        self.keys.set("block_count", self.blocks().len());
        self.keys.set_any(MTP_LAYERS, self.has_draft_head().then_some(1_u32));
        let context = self.config().size("max_position_embeddings", None)?;
        self.keys.set("context_length", context.min(self.model.max_context()));
        self.size("vocab_size", "vocab_size")?;
        self.size("embedding_length", "hidden_size")?;
        self.keys.set_any("attention.layer_norm_rms_epsilon", self.model.whole.ops.iter().find_map(norm_eps));
        if self.model.architecture.is_latent {
            return Ok(());
        }
        // Where layers differ, the plain keys are those of full attention, which the last has.
        let Some(attention) = self.attentions().last() else { return inexpressible("a model without attention") };
        self.keys.set("attention.head_count", attention.heads);
        let mut counts = self.attentions().map(|attention| attention.kv.heads);
        let count = |attends| if attends { counts.next().unwrap_or(attention.kv.heads) } else { 0 };
        let by_layer = Vec::from_iter(self.blocks_with("self_attn.q_proj.weight").into_iter().map(count));
        if self.model.architecture.kv_heads_by_layer && by_layer.iter().any(|&count| count != attention.kv.heads) {
            self.keys.set(KV_HEADS, by_layer);
        } else {
            self.keys.set(KV_HEADS, attention.kv.heads);
        }
        self.keys.set("attention.key_length", attention.kv.key_dim);
        self.keys.set("attention.value_length", attention.kv.value_dim);
        Ok(())
    }

    pub(crate) fn window(&self) -> Option<usize> {
        self.attentions().find_map(|attention| attention.window)
    }

    /// For an architecture whose files always have a window and its pattern.
    pub(crate) fn window_pattern(&mut self, windows: &SlidingWindows) -> WriteResult {
        self.keys.set("attention.sliding_window_pattern", windows.pattern().to_vec());
        self.size("attention.sliding_window", "sliding_window")
    }

    /// `usual` tells which layers slide in a file without a pattern, and `honoured` whether llama.cpp slides those.
    pub(crate) fn sliding_window(&mut self, usual: fn(usize) -> bool, honoured: bool) -> WriteResult {
        let Some(size) = self.window() else { return Ok(()) };
        let slides: Vec<bool> = self.attentions().map(|attention| attention.window.is_some()).collect();
        let is_usual = slides.iter().enumerate().all(|(layer, &slides)| slides == usual(layer));
        if !(honoured && is_usual) {
            self.notes.push(format!("llama.cpp ignores this model's window, so it differs past {size} tokens"));
        }
        self.keys.set("attention.sliding_window", size);
        self.keys.set_any("attention.sliding_window_pattern", (!is_usual).then_some(slides));
        Ok(())
    }
}

/// That of the norm which opens a block.
fn norm_eps(op: &Op) -> Option<f32> {
    match op {
        Op::Norm(op) => Some(op.eps),
        Op::HyperPre(op) => Some(op.eps),
        _ => None,
    }
}
