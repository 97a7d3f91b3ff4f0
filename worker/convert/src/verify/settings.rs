//! The numbers that a model takes from its configuration, as its ops end up with them.

use spillway_ir::{Activation, Mlp, Op, Program};

/// Files hold these as f32 or as decimals, and rotary frequencies are worked out in more than one way.
const TOLERANCE: f64 = 1e-4;

type Numbers = Vec<(&'static str, Vec<f64>)>;

/// The first setting by which two programs would compute differently.
pub fn first_difference(source: &Program, output: &Program) -> Option<String> {
    let kinds = |program: &Program| Vec::from_iter(program.ops.iter().map(|op| op.key().op));
    if kinds(source) != kinds(output) {
        return Some("its layers are not those of the source".into());
    }
    let pairs = source.ops.iter().zip(&output.ops).flat_map(|(a, b)| numbers(a).into_iter().zip(numbers(b)));
    pairs.into_iter().find_map(|((name, wanted), (_, found))| {
        if wanted.len() != found.len() {
            return Some(format!("it has {} values for {name}, and the source {}", found.len(), wanted.len()));
        }
        let close = |a: f64, b: f64| a == b || (a - b).abs() <= TOLERANCE * a.abs().min(b.abs());
        let (wanted, found) = wanted.into_iter().zip(found).find(|&(wanted, found)| !close(wanted, found))?;
        Some(format!("it has {} for {name}, and the source {}", found as f32, wanted as f32))
    })
}

fn numbers(op: &Op) -> Numbers {
    let one = |name, value: f32| (name, vec![f64::from(value)]);
    let size = |name, value: usize| (name, vec![value as f64]);
    let flag = |name, value: bool| size(name, value.into());
    let eps = |value| one("a norm's epsilon", value);
    let activation = |mlp: &Mlp| match mlp.activation {
        Activation::Silu => ("an activation's constants", vec![]),
        Activation::Clamped { alpha, limit } => ("an activation's constants", vec![alpha.into(), limit.into()]),
    };
    match op {
        Op::Embed(op) => vec![one("the embedding's scale", op.scale)],
        Op::Norm(op) => vec![eps(op.eps)],
        Op::Linear(op) => vec![one("the residual scale", op.add.unwrap_or(0.0))],
        Op::Ffn(op) => vec![one("the residual scale", op.scale), activation(&op.mlp)],
        Op::Attention(op) => vec![
            size("the number of heads", op.heads),
            size("the number of key heads", op.kv_heads),
            eps(op.eps),
            ("the rotary frequencies", op.frequencies.iter().map(|&frequency| frequency.into()).collect()),
            one("the rotary scale", op.rotary_scale),
            one("the attention scale", op.scale),
            one("the sliding window", op.window.map_or(f32::INFINITY, |window| window as f32)),
            size("the indexer's group", op.indexer.as_ref().map_or(0, |indexer| indexer.group)),
            size("the indexer's budget", op.indexer.as_ref().map_or(0, |indexer| indexer.budget)),
        ],
        Op::GatedDelta(op) => vec![
            size("the number of linear key heads", op.key_heads),
            flag("the sigmoid output gate", op.sigmoid_gate),
            eps(op.eps),
        ],
        Op::Moe(op) => vec![
            size("the experts of a token", op.top_k),
            flag("the normalizing of routing weights", op.normalize),
            one("the residual scale", op.scale),
            activation(&op.experts[0]),
        ],
        Op::Sample(op) => vec![one("the logit scale", op.scale)],
        Op::HyperPre(op) => vec![eps(op.eps)],
        Op::NgramGate(op) => vec![eps(op.eps), size("the n-gram dilation", op.dilation)],
        Op::Ngram(op) => {
            // Whole numbers must be equal, which pieces this small are if they are close.
            let ranges = op.heads.iter().flat_map(|rows| [rows.start, rows.end]).chain([op.boundary]).map(u64::from);
            let bytes = op.multipliers.iter().copied().chain(ranges).flat_map(u64::to_le_bytes);
            vec![("a byte of the n-gram hash's constants", bytes.map(f64::from).collect())]
        }
        Op::TokenShift(_) | Op::HyperPost(_) | Op::HyperLinear(_) => vec![],
    }
}
