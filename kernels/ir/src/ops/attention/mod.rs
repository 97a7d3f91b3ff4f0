//! Paged attention: GQA with RoPE, a sliding window, sinks, and an indexer for sparse attention.

mod parts;

pub use self::parts::{ImageAttention, Indexer, KvHeads, OutputGate, QkNorm, Rope, Temperature};
use crate::operator::operands;
use crate::{Buf, CacheDtype, CacheKind, CacheSpec, Format, Noise, Op, Operator, Result, Setting, Vector, ensure};

/// The self-test's sequences must outrun a sliding window, and an indexer's budget.
const SHRUNK_WINDOW: usize = 37;

/// Causal grouped-query attention over the paged cache, from an f32 buffer to a bf16 one.
///
/// A row of `input` is all query heads, then all key heads, then all value heads. The parts apply in the order of the
/// fields. They are data and not ops of their own, so that a back end fuses them as it likes.
#[derive(Debug, Clone)]
pub struct Attention {
    pub input: Buf,
    /// Query heads.
    pub heads: usize,
    /// `input` has no value heads. The key heads serve as those, as they are before their norm and RoPE.
    pub keys_are_values: bool,
    pub qk_norm: Option<QkNorm>,
    pub rope: Rope,
    pub images: ImageAttention,
    pub temperature: Option<Temperature>,
    pub kv: KvHeads,
    /// What the cache holds them as: [`CacheDtype::Half`] or [`CacheDtype::Fp8`].
    pub kv_dtype: CacheDtype,
    /// Multiplies the scores.
    pub scale: f32,
    /// A token sees only this many, itself included.
    pub window: Option<usize>,
    /// It belongs to a draft head, whose entry for position 0 means nothing, so no later token sees that. A step that
    /// is not drafting may only store its keys and values, and leave `out` undefined.
    pub drafts: bool,
    /// Makes the op sparse. Such an op has no window and does not draft.
    pub indexer: Option<Indexer>,
    /// For each head, one more logit in the softmax. It is not scaled, and has no value.
    pub sinks: Option<Vector>,
    pub output_gate: Option<OutputGate>,
    pub out: Buf,
}

impl Attention {
    pub fn with_fp8_cache(self) -> Self {
        Self { kv_dtype: CacheDtype::Fp8, ..self }
    }

    fn norms(&self) -> impl Iterator<Item = &QkNorm> {
        self.qk_norm.iter().chain(self.indexer.as_ref().map(|indexer| &indexer.norm))
    }

    /// Where the keys start in a row of `input`.
    pub fn query_width(&self) -> usize {
        self.heads * self.kv.key_dim + self.output_gate.map_or(0, |_| self.output_width())
    }

    /// From one query head to the next in a row of `input`.
    pub fn query_stride(&self) -> usize {
        self.kv.key_dim + if self.output_gate == Some(OutputGate::Interleaved) { self.kv.value_dim } else { 0 }
    }

    /// Where a head's output gates start in a row of `input`.
    pub fn gate_start(&self, head: usize) -> Option<usize> {
        self.output_gate.map(|gate| match gate {
            OutputGate::Interleaved => head * self.query_stride() + self.kv.key_dim,
            OutputGate::Apart => self.heads * self.kv.key_dim + head * self.kv.value_dim,
        })
    }

    /// Where the values start in a row of `input`.
    pub fn value_start(&self) -> usize {
        self.query_width() + if self.keys_are_values { 0 } else { self.kv.key_width() }
    }

    /// The earliest position that a token at this one sees.
    pub fn first_seen(&self, position: usize) -> usize {
        let outside = self.window.map_or(0, |window| (position + 1).saturating_sub(window));
        outside.max(usize::from(self.drafts && position > 0))
    }

    pub fn output_width(&self) -> usize {
        self.heads * self.kv.value_dim
    }

    /// Where the indexer's queries start in a row of `input`.
    pub fn index_start(&self) -> usize {
        self.value_start() + self.kv.heads * self.kv.value_dim
    }

    /// The width of the indexer's key, or 0.
    pub fn index_dim(&self) -> usize {
        self.indexer.as_ref().map_or(0, |indexer| indexer.dim)
    }

    pub fn input_width(&self) -> usize {
        self.index_start() + self.indexer.as_ref().map_or(0, |indexer| (indexer.heads + 1) * indexer.dim)
    }
}

impl Operator for Attention {
    fn name(&self) -> &'static str {
        if self.indexer.is_some() { "sparse-attention" } else { "attention" }
    }

    fn check(&self) -> Result<()> {
        let Self { heads, kv, .. } = *self;
        ensure!(kv.heads > 0 && heads % kv.heads == 0, "{heads} heads cannot share {} key heads", kv.heads);
        ensure!(self.kv_dtype != CacheDtype::F32, "keys and values are cached in 16 or 8 bits");
        ensure!(kv.key_dim > 0, "keys cannot be empty");
        self.qk_norm.iter().try_for_each(|norm| norm.check(kv.key_dim, [heads, kv.heads]))?;
        let spans_gates =
            self.qk_norm.as_ref().is_some_and(|norm| norm.across_heads) && self.query_stride() > kv.key_dim;
        ensure!(!spans_gates, "a norm across heads needs them side by side");
        ensure!(!self.keys_are_values || kv.key_dim == kv.value_dim, "keys that are values must have their size");
        ensure!(self.temperature.is_none_or(|it| it.period > 0), "a temperature's period cannot be empty");
        self.rope.check(kv.key_dim)?;
        self.images.check(&self.rope)?;
        ensure!(self.window != Some(0), "a window cannot be empty");
        ensure!(self.sinks.iter().all(|sinks| sinks.len() == heads), "there must be a sink for each of {heads} heads");
        if let Some(indexer) = &self.indexer {
            ensure!(self.window.is_none() && !self.drafts, "sparse attention has no window and does not draft");
            ensure!(!self.images.bidirectional, "sparse attention is causal");
            ensure!(!indexer.by_head || indexer.heads == kv.heads, "the indexer needs a query for each key head");
            indexer.check(&self.rope)?;
        }
        Ok(())
    }

    operands! { |op|
        input: Read, F32, op.input_width();
        out: Write, Bf16, op.output_width();
    }

    fn vectors(&self) -> Vec<&Vector> {
        self.norms().flat_map(|norm| [&norm.query, &norm.key]).chain(&self.sinks).collect()
    }

    fn caches(&self) -> Vec<CacheSpec> {
        let spec = |kind, dtype, width| CacheSpec { kind, dtype, width, tokens_per_entry: 1, window: self.window };
        let index = self.indexer.as_ref().map(|indexer| spec(CacheKind::IndexKey, CacheDtype::F32, indexer.dim));
        [spec(CacheKind::KeyValue, self.kv_dtype, self.kv.width())].into_iter().chain(index).collect()
    }

    fn cache_read_bytes(&self) -> usize {
        match &self.indexer {
            // Beyond its budget, a longer context only gives the indexer more keys to score.
            Some(indexer) => indexer.dim * size_of::<f32>() / if indexer.by_head { 1 } else { indexer.group },
            None => self.caches()[0].entry_bytes(),
        }
    }

    fn specialization(&self) -> Vec<usize> {
        let sizes = [self.heads, self.kv.heads, self.kv.key_dim, self.kv.value_dim, self.rope.frequencies.len()];
        let norm = self.qk_norm.as_ref().map_or([false; 3], |norm| [true, norm.across_heads, norm.values]);
        let parts = [self.window.is_some(), self.sinks.is_some(), self.drafts, self.temperature.is_some()];
        let parts = parts.into_iter().chain([self.images.bidirectional, self.images.axes.is_empty()]);
        let layout = [self.query_stride(), self.query_width(), self.value_start(), self.kv_dtype.bytes()];
        let indexer =
            self.indexer.iter().flat_map(|indexer| [indexer.heads, indexer.dim, indexer.group, indexer.by_head.into()]);
        sizes.into_iter().chain(layout).chain(norm.into_iter().chain(parts).map(usize::from)).chain(indexer).collect()
    }

    fn settings(&self) -> Vec<Setting> {
        vec![
            Setting::size("the number of heads", self.heads),
            Setting::size("the number of key heads", self.kv.heads),
            Setting::list("a norm's epsilon", self.norms().map(|norm| norm.eps)),
            Setting::list("the rotary frequencies", self.rope.frequencies.iter().copied()),
            Setting::number("the rotary scale", self.rope.scale),
            Setting::number("the attention scale", self.scale),
            Setting::list(
                "the attention temperature",
                self.temperature.iter().flat_map(|it| [it.beta, it.period as f32]),
            ),
            Setting::number("the sliding window", self.window.map_or(f32::INFINITY, |window| window as f32)),
            Setting::size("the indexer's group", self.indexer.as_ref().map_or(0, |indexer| indexer.group)),
            Setting::size("the indexer's budget", self.indexer.as_ref().map_or(0, |indexer| indexer.budget)),
        ]
    }

    fn tolerance(&self) -> f64 {
        // Queries, keys, values, probabilities and the output are rounded.
        1.5e-2
    }

    fn shrink(&mut self, _: usize) -> Result<()> {
        // Trained norms and scales suit trained inputs. On noise they make scores so flat that a wrong key goes unseen,
        // or so sharp that rounding a right one fails.
        let mut noise = Noise::new(2);
        for norm in self.qk_norm.iter_mut().chain(self.indexer.as_mut().map(|indexer| &mut indexer.norm)) {
            for weight in [&mut norm.query, &mut norm.key] {
                *weight = noise.vector(weight.len(), 1.0, 0.2);
            }
        }
        self.scale = 1.25 / (self.kv.key_dim as f32).sqrt() / self.rope.scale.powi(2).max(1.0);
        self.window = self.window.map(|window| window.min(SHRUNK_WINDOW));
        if let Some(temperature) = &mut self.temperature {
            temperature.period = temperature.period.min(SHRUNK_WINDOW);
        }
        if let Some(indexer) = &mut self.indexer {
            indexer.budget = indexer.budget.min(SHRUNK_WINDOW.div_ceil(indexer.group));
        }
        Ok(())
    }

    fn examples(noise: &mut Noise, _: Format) -> Vec<(&'static str, Self)> {
        let mut scaled = noise.attention([3, 3, 16, 16], false, false);
        scaled.rope.scale = 1.1;
        vec![("dim16-group1", scaled), ("dim16-group2-gated", noise.attention([4, 2, 16, 4], true, true))]
    }
}

impl Noise {
    /// `rotated` dimensions of each head turn.
    pub fn attention(
        &mut self,
        [heads, kv_heads, head_dim, rotated]: [usize; 4],
        gated: bool,
        norm: bool,
    ) -> Attention {
        Attention {
            input: Buf::UNSET,
            heads,
            keys_are_values: false,
            qk_norm: norm.then(|| QkNorm::seeded(self, head_dim, 0.2, 1e-6)),
            rope: Rope {
                frequencies: (0..rotated / 2).map(|j| 1e4f32.powf(-2.0 * j as f32 / rotated as f32)).collect(),
                scale: 1.0,
            },
            images: ImageAttention::default(),
            temperature: None,
            kv: KvHeads { heads: kv_heads, key_dim: head_dim, value_dim: head_dim },
            kv_dtype: CacheDtype::Half,
            output_gate: gated.then_some(OutputGate::Interleaved),
            scale: 1.25 / (head_dim as f32).sqrt(),
            window: None,
            sinks: None,
            drafts: false,
            indexer: None,
            out: Buf::UNSET,
        }
    }

    /// Fully rotated heads. Sinks range from those that outweigh every key to those that hardly count.
    pub fn windowed(&mut self, [heads, kv_heads, head_dim]: [usize; 3], window: Option<usize>, sinks: bool) -> Op {
        let sinks = sinks.then(|| self.vector(heads, 3.0, 2.0));
        Op::Attention(Attention {
            window,
            sinks,
            ..self.attention([heads, kv_heads, head_dim, head_dim], false, false)
        })
    }

    /// As in Gemma 4's full layers: normalized keys that are also the values, of which a quarter turns.
    pub fn keys_as_values(&mut self, [heads, kv_heads, head_dim]: [usize; 3]) -> Attention {
        let op = self.attention([heads, kv_heads, head_dim, head_dim / 4], false, true);
        Attention { keys_are_values: true, qk_norm: op.qk_norm.map(|norm| QkNorm { values: true, ..norm }), ..op }
    }

    pub fn normed_across_heads(&mut self, [heads, kv_heads, head_dim]: [usize; 3]) -> Attention {
        let [query, key] = [heads, kv_heads].map(|heads| self.vector(heads * head_dim, 1.0, 0.2));
        let qk_norm = Some(QkNorm { across_heads: true, ..QkNorm::per_head(query, key, 1e-6) });
        Attention { qk_norm, ..self.attention([heads, kv_heads, head_dim, head_dim / 2], false, false) }
    }

    /// An op with M-RoPE, whose axes take turns.
    pub fn with_images(&mut self, op: Attention, bidirectional: bool) -> Op {
        let axes = (0..op.rope.frequencies.len()).map(|pair| pair as u8 % 3).collect();
        Op::Attention(Attention { images: ImageAttention { axes, bidirectional }, ..op })
    }

    pub fn sparse_by_head(&mut self, shape: [usize; 4], [dim, group, budget]: [usize; 3]) -> Attention {
        let op = self.sparse(shape, [shape[1], dim, group, budget]);
        Attention { indexer: op.indexer.map(|it| Indexer { by_head: true, ..it }), output_gate: None, ..op }
    }

    pub fn sparse(&mut self, shape: [usize; 4], [heads, dim, group, budget]: [usize; 4]) -> Attention {
        let indexer =
            Some(Indexer { heads, dim, group, budget, by_head: false, norm: QkNorm::seeded(self, dim, 0.3, 1e-6) });
        Attention { indexer, ..self.attention(shape, true, true) }
    }
}
