//! The cases for MLA, the token indexer and grouped routing.

use spillway_ir::Format::{Bf16, F32, Fp8Block, Q8_0};
use spillway_ir::{ExpertGroups, Format, LatentAttention, Moe, Noise, Op, Precision, Router, Scoring};

use super::cases::{BRIEF, Table, USUAL};
use crate::probe::Coverage;

fn grouped(noise: &mut Noise, format: Format, shape: [usize; 4], [count, kept]: [usize; 2]) -> Op {
    let moe = noise.moe(format, shape, None);
    // Scores below 0 must still beat the experts of groups that lost.
    let (selection_bias, groups) = (Some(noise.vector(shape[3], -2.0, 0.2)), Some(ExpertGroups { count, kept }));
    Op::Moe(Moe {
        router: Router { scoring: Scoring::Sigmoid, selection_bias, groups, scale: 2.5, ..moe.router },
        ..moe
    })
}

pub fn quick(table: &mut Table, noise: &mut Noise) {
    table.coverage = USUAL;
    table.add("sigmoid-groups", grouped(noise, Bf16, [64, 64, 4, 60], [5, 2]));
    table.add("odd", Op::HeadLinear(noise.head_linear(F32, [3, 37, 22], 22, Precision::Bf16)));
    table.add(
        "drafts",
        Op::LatentAttention(LatentAttention { drafts: true, ..noise.latent_attention([2, 64, 0], None) }),
    );
    table.add("odd-sparse", Op::LatentAttention(noise.latent_attention([9, 22, 6], Some(11))));
    table.add("rank512", Op::LatentAttention(noise.latent_attention([2, 512, 64], None)));
    table.add("heads70-sparse", Op::LatentAttention(noise.latent_attention([70, 64, 0], Some(5))));
    table.add("dim128", Op::TokenIndexer(noise.token_indexer([32, 128, 64], 37, false)));

    table.coverage = Coverage { every_size: true, ..USUAL };
    table.add("tiled", Op::HeadLinear(noise.head_linear(Bf16, [3, 144, 64], 64, Precision::Bf16)));
    table.coverage = Coverage { long: 300, rope_offsets: true, ..USUAL };
    table.add("long", Op::LatentAttention(noise.latent_attention([3, 64, 64], None)));
    table.add("long-sparse", Op::LatentAttention(noise.latent_attention([2, 64, 64], Some(150))));
    table.add("long", Op::TokenIndexer(noise.token_indexer([16, 32, 16], 20, true)));
    table.coverage = Coverage { poison: true, ..USUAL };
    table.add("after-nan", Op::LatentAttention(noise.latent_attention([2, 64, 64], Some(100))));
    table.add("after-nan", Op::TokenIndexer(noise.token_indexer([16, 32, 16], 5, true)));
}

/// The widths of DeepSeek-V3.2 and of GLM-4.7-Flash.
pub fn full(table: &mut Table, noise: &mut Noise) {
    table.coverage = Coverage { distinct_rows: 61, long: 2300, ..USUAL };
    table.add("glm-4.7-flash", Op::LatentAttention(noise.latent_attention([20, 512, 64], None)));
    table.add("glm-5", Op::LatentAttention(noise.latent_attention([64, 512, 64], Some(2048))));
    table.add("deepseek", Op::TokenIndexer(noise.token_indexer([64, 128, 64], 37, false)));
    table.coverage = USUAL;
    table.add("deepseek", Op::LatentAttention(noise.latent_attention([128, 512, 64], None)));
    table.coverage = Coverage { brief: false, every_size: true, ..BRIEF };
    table.add("deepseek-keys", Op::HeadLinear(noise.head_linear(Fp8Block, [128, 512, 128], 192, Precision::F32)));
    table.add("deepseek-values", Op::HeadLinear(noise.head_linear(Fp8Block, [128, 128, 512], 512, Precision::Bf16)));
    table.add("glm-keys", Op::HeadLinear(noise.head_linear(Q8_0, [20, 512, 192], 256, Precision::F32)));
    table.add("deepseek", grouped(noise, Fp8Block, [7168, 256, 8, 256], [8, 4]));
}
