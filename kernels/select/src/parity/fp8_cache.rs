//! The cases for attention over an FP8 KV cache.

use spillway_ir::{Attention, Noise, Op};

use super::cases::{Table, USUAL};
use crate::probe::Coverage;

pub fn quick(table: &mut Table) {
    let noise = &mut Noise::new(8);
    let fp8 = |op: Attention| Op::Attention(op.with_fp8_cache());
    table.coverage = USUAL;
    table.add("fp8-dim16-gated", fp8(noise.attention([4, 2, 16, 4], true, true)));
    table.add("fp8-dim80-window", fp8(Attention { window: Some(19), ..noise.attention([3, 1, 80, 80], false, false) }));
    table.add("fp8-dim256-group8", fp8(noise.attention([8, 1, 256, 64], true, true)));
    table.add("fp8-dim512", fp8(noise.keys_as_values([2, 1, 512])));
    table.add("fp8", fp8(noise.sparse([4, 2, 16, 4], [2, 32, 4, 3])));
    table.coverage.long = 500;
    table.add("fp8-long", fp8(noise.attention([2, 1, 64, 64], false, false)));
    table.coverage = Coverage { poison: true, ..USUAL };
    table.add("fp8-after-nan", fp8(noise.attention([2, 1, 64, 64], false, false)));
    table.coverage = USUAL;
}
