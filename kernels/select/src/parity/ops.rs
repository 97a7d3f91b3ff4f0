//! Seeded ops of any shape. Their buffers are assigned later.

use spillway_ir::{Activation, Attention, Buf, Format, GatedDelta, Linear, Mlp, Moe, Op, SharedExpert};

use crate::noise::Noise;

pub const UNSET: Buf = Buf(0);

impl Noise {
    pub fn linear(&mut self, parts: &[(Format, usize)], cols: usize, bias: bool, add: Option<f32>) -> Linear {
        let weights = parts.iter().map(|&(format, rows)| self.matrix(format, rows, cols)).collect();
        let bias = bias.then(|| self.vector(parts.iter().map(|part| part.1).sum(), 0.0, 0.5));
        Linear { input: UNSET, weights, bias, out: UNSET, add }
    }

    pub fn mlp(&mut self, format: Format, hidden: usize, inner: usize) -> Mlp {
        self.mlps(1, [format; 3], hidden, inner).remove(0)
    }

    pub fn mlps(&mut self, count: usize, [gate, up, down]: [Format; 3], hidden: usize, inner: usize) -> Vec<Mlp> {
        let [gates, ups, downs] = [(gate, inner, hidden), (up, inner, hidden), (down, hidden, inner)]
            .map(|(format, rows, cols)| self.matrices(count, format, rows, cols).into_iter());
        gates.zip(ups).zip(downs).map(|((gate, up), down)| Mlp::new(gate, up, down)).collect()
    }

    pub fn biased(&mut self, mlp: Mlp, activation: Activation) -> Mlp {
        Mlp { biases: Some(mlp.matrices().map(|matrix| self.vector(matrix.rows, 0.0, 0.5))), activation, ..mlp }
    }

    /// Gives the router and every expert biases of their own.
    pub fn biased_moe(&mut self, moe: Moe, activation: Activation) -> Moe {
        Moe {
            router_bias: Some(self.vector(moe.experts.len(), 0.0, 0.7)),
            experts: moe.experts.into_iter().map(|mlp| self.biased(mlp, activation)).collect(),
            shared: moe.shared.map(|shared| SharedExpert { mlp: self.biased(shared.mlp, activation), ..shared }),
            ..moe
        }
    }

    /// `top_k` of `count` experts, with a shared one of the given inner width.
    pub fn moe(&mut self, format: Format, [hidden, inner, top_k, count]: [usize; 4], shared: Option<usize>) -> Moe {
        // Checkpoints do not quantize routers and gates.
        let plain = if format.is_float() { format } else { Format::Bf16 };
        Moe {
            input: UNSET,
            router: self.matrix(plain, count, hidden),
            router_bias: None,
            top_k,
            normalize: true,
            experts: self.mlps(count, [format; 3], hidden, inner),
            shared: shared.map(|inner| SharedExpert {
                mlp: self.mlp(format, hidden, inner),
                gate: self.matrix(plain, 1, hidden),
            }),
            scale: 1.0,
            out: UNSET,
        }
    }

    /// `rotated` dimensions of each head turn.
    pub fn attention(
        &mut self,
        [heads, kv_heads, head_dim, rotated]: [usize; 4],
        gated: bool,
        norm: bool,
    ) -> Attention {
        Attention {
            input: UNSET,
            heads,
            kv_heads,
            head_dim,
            gated,
            qk_norm: norm.then(|| (self.vector(head_dim, 1.0, 0.2), self.vector(head_dim, 1.0, 0.2))),
            eps: 1e-6,
            frequencies: (0..rotated / 2).map(|j| 1e4f32.powf(-2.0 * j as f32 / rotated as f32)).collect(),
            rotary_scale: 1.0,
            scale: 1.25 / (head_dim as f32).sqrt(),
            window: None,
            sinks: None,
            drafts: false,
            indexer: None,
            out: UNSET,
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

    pub fn gated_delta(&mut self, [key_heads, value_heads, key_dim, value_dim]: [usize; 4], taps: usize) -> GatedDelta {
        let channels = 2 * key_heads * key_dim + value_heads * value_dim;
        GatedDelta {
            input: UNSET,
            key_heads,
            value_heads,
            key_dim,
            value_dim,
            interleaved: false,
            sigmoid_gate: false,
            taps,
            conv: self.vector(channels * taps, 0.0, 0.6),
            // Heads that remember hundreds of tokens, a few, and hardly one.
            decay: [-0.004, -0.2, -12.0, -0.03].into_iter().cycle().take(value_heads).collect(),
            dt_bias: self.vector(value_heads, 0.0, 1.0),
            norm: self.vector(value_dim, 1.0, 0.2),
            eps: 1e-4,
            out: UNSET,
        }
    }
}
