//! The cases for parts that Gemma 4, MiniMax-M2, Ministral 3, Muse-Glimmer and Nemotron-3 have.

use spillway_ir::Format::{Bf16, F32, Fp8Block, Nvfp4, Q8_0};
use spillway_ir::{
    Activation, Attention, Buf, Format, Mlp, Moe, Noise, Op, OutputGate, Router, Sample, SharedExpert, Temperature,
};

use super::cases::{BRIEF, Table, USUAL, ffn};
use super::models;
use crate::probe::Coverage;

fn gelu(mlp: Mlp) -> Mlp {
    Mlp { activation: Activation::GeluTanh, ..mlp }
}

fn ungated(mlp: Mlp) -> Mlp {
    Mlp::ungated(mlp.up, mlp.down)
}

fn ungated_moe(moe: Moe) -> Moe {
    let shared = moe.shared.map(|shared| SharedExpert { mlp: ungated(shared.mlp), gate: None });
    Moe { experts: moe.experts.into_iter().map(ungated).collect(), shared, ..moe }
}

/// The router reads an input of its own, which is this wide, and each expert has a scale.
fn routed_apart(noise: &mut Noise, moe: Moe, width: usize) -> Moe {
    let count = moe.experts.len();
    let expert_scales = Some(noise.vector(count, 1.0, 0.4));
    let router = Router { weights: noise.matrix(Bf16, count, width), expert_scales, ..moe.router };
    Moe { router_input: Some(Buf::UNSET), router, ..moe }
}

fn gemma_moe(noise: &mut Noise, format: Format, shape: [usize; 4]) -> Op {
    let moe = noise.moe(format, shape, None);
    let moe = Moe { experts: moe.experts.into_iter().map(gelu).collect(), ..moe };
    Op::Moe(routed_apart(noise, moe, shape[0]))
}

fn latent_moe(noise: &mut Noise, format: Format, shape: [usize; 4], hidden: usize) -> Op {
    let moe = ungated_moe(noise.moe(format, shape, None));
    Op::Moe(routed_apart(noise, moe, hidden))
}

pub fn quick(table: &mut Table, noise: &mut Noise) {
    table.coverage = USUAL;
    table.add("gelu-odd", ffn(gelu(noise.mlp(F32, 67, 35)), 0.3));
    table.add("relu2-odd", ffn(ungated(noise.mlp(F32, 67, 35)), 0.3));
    for format in [Bf16, Nvfp4] {
        table.add("gelu", ffn(gelu(noise.mlp(format, 128, 192)), 1.0));
        table.add("relu2", ffn(ungated(noise.mlp(format, 128, 192)), 1.0));
    }
    table.add("gelu-routed-apart", gemma_moe(noise, Bf16, [128, 64, 2, 6]));
    table.add("relu2", Op::Moe(ungated_moe(noise.moe(Nvfp4, [128, 192, 2, 6], Some(64)))));
    table.add("relu2-latent", latent_moe(noise, Fp8Block, [64, 128, 3, 6], 192));
    let head = noise.matrix(Bf16, 203, 128);
    table.add("softcap", Op::Sample(Sample { scale: 2.0, softcap: Some(3.0), ..Sample::new(Buf::UNSET, head, 150) }));

    table.add("across-heads", Op::Attention(noise.normed_across_heads([6, 2, 16])));
    table.add("keys-as-values", Op::Attention(noise.keys_as_values([4, 2, 16])));
    let temperature = Some(Temperature { beta: 0.3, period: 20 });
    table.add("temperature", Op::Attention(Attention { temperature, ..noise.attention([2, 1, 16, 16], false, false) }));
    for (name, shape) in [("gates-apart", [4, 2, 16, 16]), ("dim320-gates-apart", [2, 2, 320, 64])] {
        let op = Attention { output_gate: Some(OutputGate::Apart), ..noise.attention(shape, true, true) };
        table.add(name, Op::Attention(op));
    }
    table.add("dim512-group8", Op::Attention(noise.keys_as_values([8, 1, 512])));
    table.add("dim512-group16", Op::Attention(noise.keys_as_values([16, 1, 512])));
    table.add("dim512-window19-sinks", noise.windowed([2, 1, 512], Some(19), true));
    table.add_program("drained", models::drained(Fp8Block));
    table.add("state128", Op::Mamba2(noise.mamba2([4, 64, 2, 128], 4)));

    table.coverage = Coverage { long: 300, ..USUAL };
    table.add("dim512-long", Op::Attention(noise.keys_as_values([1, 1, 512])));
    table.coverage = Coverage { poison: true, ..USUAL };
    table.add("dim512-after-nan", Op::Attention(noise.keys_as_values([1, 1, 512])));
    table.add("after-nan", Op::Mamba2(noise.mamba2([2, 32, 2, 32], 4)));
}

/// The widths of Gemma-4-26B-A4B, MiniMax-M2, and Nemotron-3 Nano and Super.
pub fn full(table: &mut Table, noise: &mut Noise) {
    table.coverage = Coverage { distinct_rows: 61, long: 2300, ..USUAL };
    table.add("gemma4", Op::Attention(noise.keys_as_values([16, 2, 512])));
    table.add("minimax-m2", Op::Attention(noise.normed_across_heads([48, 8, 128])));
    table.add("nemotron", Op::Mamba2(noise.mamba2([64, 64, 8, 128], 4)));
    table.coverage = Coverage { brief: false, ..BRIEF };
    table.add("gemma4", gemma_moe(noise, Q8_0, [2816, 704, 8, 128]));
    table.add("nemotron", Op::Moe(ungated_moe(noise.moe(Nvfp4, [2688, 1856, 6, 128], Some(3712)))));
    table.add("nemotron-latent", latent_moe(noise, Fp8Block, [1024, 2688, 22, 64], 4096));
}
