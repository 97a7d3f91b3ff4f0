//! Whatever a GGUF file holds, the result is sound weights or a one-line refusal.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::json;
use spillway_checkpoint::Result;

use super::file::{File, open};
use crate::folder::{mutate, mutations, seeded};
use crate::mutations::is_one_line;

/// Has fused, permuted, quantized and scaled tensors, and SentencePiece's keys beside those of BPE.
fn file() -> File {
    File::new("llama")
        .settings(json!({
            "expert_count": 2, "expert_used_count": 1, "attention.sliding_window": 8, "rope.dimension_count": 4,
            "rope.scaling.type": "yarn", "rope.scaling.factor": 2.0, "nextn_predict_layers": 0,
        }))
        .with(json!({
            "general.alignment": 32, "split.count": 1, "tokenizer.ggml.scores": [0.0, -1.0, -2.0],
            "tokenizer.ggml.bos_token_id": 0, "tokenizer.ggml.add_bos_token": true,
        }))
        .counting("blk.0.attn_qkv.weight", &[16, 2])
        .counting("blk.0.attn_qkv.bias", &[16])
        .tensor("blk.0.ffn_gate_up_exps.weight", 40, &[2, 4, 64], vec![0x38; 8 * 36])
        .floats("blk.0.ffn_gate_up_exps.scale", &[1.0, 2.0])
        .counting("blk.0.ffn_down_exps.weight", &[2, 64, 2])
}

fn decode_everything(bytes: &[u8]) -> Result<()> {
    let checkpoint = open(bytes)?;
    assert_eq!(checkpoint.vector("layers.0.self_attn.q_proj.bias", &[8])?.len(), 8);
    let keys = checkpoint.matrix("layers.0.self_attn.k_proj.weight", 4, 2)?;
    let experts = checkpoint.experts("layers.0.mlp.experts", 2, 64, 2)?;
    for matrix in experts.iter().flat_map(|expert| expert.matrices()).chain([&keys]) {
        matrix.view().decode_row(matrix.rows - 1, &mut vec![0.0; matrix.cols]);
    }
    checkpoint.model_metadata().map(drop)
}

#[test]
fn only_the_whole_file_loads() {
    let whole = file().bytes();
    decode_everything(&whole).unwrap();
    for length in 0..whole.len() {
        assert!(decode_everything(&whole[..length]).unwrap_err().to_string().contains("truncated"));
    }
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn changed_bytes(changes in prop::collection::vec(any::<(Index, u8)>(), 1..4)) {
        let (mut bytes, data) = (file().bytes(), file().tensors.iter().map(|tensor| tensor.data.len()).sum::<usize>());
        let header = bytes.len() - data;
        for (index, byte) in changes {
            *index.get_mut(&mut bytes[..header]) = byte;
        }
        prop_assert!(is_one_line(decode_everything(&bytes)));
    }

    #[test]
    fn changed_metadata(changes in mutations(), model in select(&["gpt2", "llama"])) {
        let file = file().with(json!({"tokenizer.ggml.model": model}));
        let file = File { metadata: mutate(file.metadata, changes), ..file };
        prop_assert!(is_one_line(decode_everything(&file.bytes())));
    }

    #[test]
    fn changed_tensors(
        index: Index,
        type_id in prop::option::of(0..48u32),
        shape in prop::option::of(prop::collection::vec(select(&[0, 1, 2, 16, 64, 1 << 30, u64::MAX]), 0..5)),
        offset in prop::option::of(select(&[0, 32, 1 << 50, u64::MAX - 31])),
    ) {
        let mut file = file();
        let tensor = index.get_mut(&mut file.tensors);
        (tensor.type_id, tensor.offset) = (type_id.unwrap_or(tensor.type_id), offset);
        tensor.shape = shape.unwrap_or(tensor.shape.clone());
        prop_assert!(is_one_line(decode_everything(&file.bytes())));
    }
}
