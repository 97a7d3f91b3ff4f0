use serde_json::json;
use spillway_ir::Precision::{Bf16, F32};
use spillway_ir::{Op, Precision, Program};
use spillway_models::Model;

use crate::folder::assert_refused;
use crate::{hybrid, llama, load};

fn ops(program: &Program) -> String {
    program.ops.iter().map(|op| op.key().op).collect::<Vec<_>>().join(" ")
}

fn buffers(program: &Program) -> Vec<(usize, Precision)> {
    program.buffers.iter().map(|buffer| (buffer.width, buffer.precision)).collect()
}

#[test]
fn only_the_end_ranges_embed_and_sample() {
    let model = load(hybrid(), json!({})).unwrap();
    let (delta, full) = ("norm linear gated-delta linear norm experts", "norm linear attention linear norm experts");
    assert_eq!(ops(&model.program(0..1, 5).unwrap()), format!("embed {delta}"));
    assert_eq!(ops(&model.program(1..3, 5).unwrap()), format!("{full} {delta}"));
    assert_eq!(ops(&model.program(3..4, 5).unwrap()), format!("{full} norm sample"));
    assert_refused(model.program(2..2, 5), &["2..2"]);
    assert_refused(model.program(3..5, 5), &["3..5", "4"]);
}

#[test]
fn layers_share_scratch_buffers_but_never_the_hidden_states() {
    let model = load(hybrid(), json!({})).unwrap();
    assert_eq!(buffers(&model.program(0..4, 5).unwrap()), [(8, F32), (8, Bf16), (26, F32), (8, F32), (2, Bf16)]);
    let middle = model.program(1..2, 5).unwrap();
    assert_eq!(buffers(&middle), [(8, F32), (8, Bf16), (8, F32), (2, Bf16)]);
    let [Op::Norm(norm), Op::Linear(inward), _, Op::Linear(outward), _, Op::Moe(moe)] = &middle.ops[..] else {
        panic!("{}", ops(&middle))
    };
    assert_eq!([norm.input, outward.out, moe.out], [Model::HIDDEN; 3]);
    assert_ne!(inward.out, Model::HIDDEN);
}

#[test]
fn a_tied_head_shares_its_bytes_and_bounds_the_vocabulary() {
    let model = load(llama(), json!({})).unwrap();
    for (tokenizer, sampled) in [(3, 3), (6, 5)] {
        let program = model.program(0..1, tokenizer).unwrap();
        let [Op::Embed(embed), .., Op::Sample(sample)] = &program.ops[..] else { panic!("{}", ops(&program)) };
        assert_eq!((&sample.head, sample.vocabulary), (&embed.table, sampled));
    }
}

/// Short test sequences cannot see an error in the slow frequencies. The expected values are transformers' `inv_freq`
/// at pairs 1, 30, 34 and 63, and its `attention_scaling`.
#[test]
fn frequencies_match_transformers_at_published_sizes() {
    let llama3 = json!({
        "rope_type": "llama3", "rope_theta": 5e5, "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 8192,
    });
    let yarn = json!({"type": "yarn", "factor": 4, "original_max_position_embeddings": 32768});
    let cases = [
        (json!({"rope_scaling": null}), [0.8058422, 0.0015399265, 0.00064938166, 1.2409378e-6], 1.0, 40960),
        (json!({"rope_parameters": llama3}), [0.8146172, 0.0013718937, 0.00017850779, 3.068926e-7], 1.0, 40960),
        (json!({"rope_scaling": yarn}), [0.8058422, 0.001064361, 0.00033424055, 3.1023444e-7], 1.1386294, 131072),
    ];
    for (mut changes, frequencies, scale, context) in cases {
        changes["rope_theta"] = json!(1e6);
        let model = load(llama(), changes).unwrap();
        let Op::Attention(op) = &model.program(0..1, 5).unwrap().ops[3] else { panic!("attention is out of place") };
        for (pair, expected) in [1, 30, 34, 63].into_iter().zip::<[f32; 4]>(frequencies) {
            // Libraries' powf differ in the last bit.
            let found = op.rope.frequencies[pair];
            assert!(found.to_bits().abs_diff(expected.to_bits()) <= 2, "pair {pair} is {found}, not {expected}");
        }
        assert_eq!((op.rope.scale, model.max_context()), (scale, context));
    }
}
