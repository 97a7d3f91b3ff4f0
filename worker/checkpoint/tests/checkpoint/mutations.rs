//! Whatever a file holds, the result is sound weights or a one-line refusal.

use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::json;
use spillway_checkpoint::Result;

use crate::folder::{Folder, Tensor, counting, header_and_data, join, mutate, mutations, safetensors, seeded};
use crate::metadata::{metadata, tokenizer};
use crate::weights::fp8_ones;

fn tensors() -> [Tensor; 5] {
    [
        counting("model.norm.weight", &[2]),
        fp8_ones("lm_head.weight", &[3, 2]),
        counting("lm_head.weight_scale_inv", &[1, 1]),
        counting("model.layers.0.e.gate_up_proj", &[2, 2, 2]),
        counting("model.layers.0.e.down_proj", &[2, 2, 1]),
    ]
}

fn decode_everything(bytes: &[u8]) -> Result<()> {
    let folder = Folder::new(&[]);
    folder.write("model.safetensors", bytes);
    let checkpoint = spillway_models::open(folder.path())?;
    assert_eq!(checkpoint.vector("norm.weight", &[2])?.len(), 2);
    let (head, experts) = (checkpoint.matrix("lm_head.weight", 3, 2)?, checkpoint.experts("layers.0.e", 2, 2, 1)?);
    for matrix in experts.iter().flat_map(|expert| expert.matrices()).chain([&head]) {
        matrix.view().decode_row(matrix.rows - 1, &mut vec![0.0; matrix.cols]);
    }
    Ok(())
}

pub fn is_one_line<T>(result: Result<T>) -> bool {
    result.err().is_none_or(|error| error.to_string().lines().count() == 1)
}

#[test]
fn only_the_whole_file_loads() {
    let whole = safetensors(&tensors());
    decode_everything(&whole).unwrap();
    for length in 0..whole.len() {
        assert!(decode_everything(&whole[..length]).unwrap_err().to_string().contains("truncated"));
    }
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn changed_bytes(changes in prop::collection::vec(any::<(Index, u8)>(), 1..4)) {
        let mut bytes = safetensors(&tensors());
        for (index, byte) in changes {
            *index.get_mut(&mut bytes) = byte;
        }
        prop_assert!(is_one_line(decode_everything(&bytes)));
    }

    #[test]
    fn changed_headers(changes in mutations()) {
        let (header, data) = header_and_data(&tensors());
        prop_assert!(is_one_line(decode_everything(&join(&mutate(header, changes), &data))));
    }

    #[test]
    fn changed_settings(changes in mutations()) {
        let files = mutate(json!({
            "config.json": {
                "eos_token_id": 1, "text_config": {"eos_token_id": [2]},
                "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
            },
            "tokenizer.json": tokenizer(),
            "tokenizer_config.json": {
                "eos_token": {"content": "a"}, "chat_template": [{"name": "default", "template": ""}],
            },
            "generation_config.json": {"temperature": 1, "top_k": 1, "top_p": 1, "do_sample": true},
        }), changes);
        let files = files.as_object().into_iter().flatten().map(|(name, content)| (name.as_str(), content.clone()));
        prop_assert!(is_one_line(metadata(&files.collect::<Vec<_>>())));
    }
}
