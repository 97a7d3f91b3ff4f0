//! Keeps the inputs of attention over an FP8 cache away from the points where rounding turns. There, f32 could give
//! either code, and the two differ by an eighth.

use spillway_ir::{Batch, CacheDtype, Noise, Op, Program};

use crate::reference::{as_cached, keys_and_values};

/// More than a kernel's norm and RoPE can be off by, relative to a value of 1 or more.
const MARGIN: f32 = 4e-6;
const MAX_TRIES: usize = 64;

/// Generates again each head that has such a value.
pub fn avoid(program: &Program, batch: &Batch, input: &mut [f32], noise: &mut Noise) {
    let [Op::Attention(op)] = &program.ops[..] else { return };
    if op.kv_dtype != CacheDtype::Fp8 {
        return;
    }
    let is_close = |&value: &f32| {
        let margin = MARGIN * value.abs().max(1.0);
        as_cached(op, value - margin) != as_cached(op, value + margin)
    };
    let rows = batch.sequences.iter().flat_map(|it| (it.position..it.position + it.rows).map(move |at| (it, at)));
    for ((sequence, position), row) in rows.zip(input.chunks_mut(op.input_width())) {
        for _ in 0..MAX_TRIES {
            let entry = keys_and_values(op, sequence, position, row);
            let (keys, values) = entry.split_at(op.kv.key_width());
            let parts = [(keys, op.query_width(), op.kv.key_dim), (values, op.value_start(), op.kv.value_dim)];
            let heads = parts.into_iter().flat_map(|(part, start, dim)| part.chunks(dim).zip((start..).step_by(dim)));
            let close = Vec::from_iter(heads.filter(|(head, _)| head.iter().any(is_close)));
            if close.is_empty() {
                break;
            }
            close.into_iter().for_each(|(head, start)| row[start..][..head.len()].fill_with(|| noise.normal()));
        }
    }
}
