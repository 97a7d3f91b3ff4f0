//! Sandwich norms, as in Gemma: a block's result is normalized too, before it joins the residual stream.

use spillway_checkpoint::Result;
use spillway_ir::{Buf, Op, PostNorm};

use crate::Model;
use crate::builder::Layer;
use crate::layers::attention::AttentionBlock;

/// The layers' norms of results.
#[derive(Clone, Copy)]
pub struct PostNorms {
    pub eps: f32,
}

impl PostNorms {
    /// Appends attention and an FFN, and multiplies the hidden states by `scalar`. `ffn` is given the FFN's input, adds
    /// to [`Layer::result`], which holds zeros, and returns the buffer with its result.
    pub fn append_layer(
        self,
        layer: &mut Layer<'_>,
        attention: &AttentionBlock,
        scalar: f32,
        ffn: impl FnOnce(&mut Layer<'_>, Buf) -> Result<Buf>,
    ) -> Result<()> {
        layer.branch = Some(layer.f32_buffer(layer.hidden));
        attention.append(layer)?;
        self.append(layer, "post_attention_layernorm", layer.result(), Model::HIDDEN, Some(1.0))?;
        let input = layer.normed("pre_feedforward_layernorm.weight")?;
        let result = ffn(layer, input)?;
        layer.branch = None;
        self.append(layer, "post_feedforward_layernorm", result, Model::HIDDEN, Some(scalar))
    }

    /// Appends one norm, which leaves zeros in `input`.
    pub fn append(self, layer: &mut Layer<'_>, module: &str, input: Buf, out: Buf, add: Option<f32>) -> Result<()> {
        let weight = layer.norm_weight(&layer.name(&format!("{module}.weight")), layer.hidden)?;
        layer.push(Op::PostNorm(PostNorm { input, weight, eps: self.eps, out, add }));
        Ok(())
    }
}
