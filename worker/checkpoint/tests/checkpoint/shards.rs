//! Which files are read, and whether their headers hold together.

use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::{Value, json};
use spillway_checkpoint::Result;

use crate::folder::{Folder, assert_refused, counting, header_and_data, join, mutate, mutations, safetensors, seeded};

const INDEX: &str = "model.safetensors.index.json";
const SHARDS: [&str; 2] = ["m-00001-of-00002.safetensors", "m-00002-of-00002.safetensors"];

fn sharded() -> Folder {
    let folder = Folder::new(&[]);
    folder.write(SHARDS[0], safetensors(&[counting("norm.weight", &[2])]));
    folder.write(SHARDS[1], safetensors(&[counting("lm_head.weight", &[3])]));
    folder
}

fn index() -> Value {
    json!({"metadata": {"total_size": 20}, "weight_map": {"norm.weight": SHARDS[0], "lm_head.weight": SHARDS[1]}})
}

fn values(folder: &Folder) -> Result<Vec<f32>> {
    let checkpoint = spillway_models::open(folder.path())?;
    Ok([checkpoint.vector("norm.weight", &[2])?, checkpoint.vector("lm_head.weight", &[3])?].concat())
}

fn is_right_or_one_line(folder: &Folder) -> bool {
    values(folder).map_or_else(|error| error.to_string().lines().count() == 1, |all| all == [0.0, 1.0, 0.0, 1.0, 2.0])
}

#[test]
fn numbered_shards_need_no_index_to_be_found_or_missed() {
    let folder = sharded();
    assert!(spillway_models::open(&folder.path().join(SHARDS[0])).unwrap().contains("lm_head.weight"));
    std::fs::remove_file(folder.path().join(SHARDS[1])).unwrap();
    assert_refused(values(&folder), &[SHARDS[1], "missing"]);
    folder.write("m-00000-of-00002.safetensors", safetensors(&[counting("lm_head.weight", &[3])]));
    assert_eq!(values(&folder).unwrap().len(), 5);
}

#[test]
fn tensors_that_share_bytes_are_refused() {
    let (mut header, data) = header_and_data(&[counting("norm.weight", &[2]), counting("lm_head.weight", &[3])]);
    header["lm_head.weight"]["data_offsets"] = json!([4, 16]);
    let folder = Folder::new(&[]);
    folder.write("model.safetensors", join(&header, &data));
    assert_refused(values(&folder), &["model.safetensors", "norm.weight", "0 to 8", "lm_head.weight", "at 4"]);
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn changed_indexes(changes in mutations()) {
        let folder = sharded();
        folder.write(INDEX, mutate(index(), changes).to_string());
        prop_assert!(is_right_or_one_line(&folder));
    }

    #[test]
    fn changed_bytes_of_an_index_or_a_config(
        of_index in any::<bool>(),
        changes in prop::collection::vec(any::<(Index, u8)>(), 1..4),
    ) {
        let config = json!({"text_config": {"model_type": "llama", "eos_token_id": [1, 2]}, "eos_token_id": 1});
        let (name, document) = if of_index { (INDEX, index()) } else { ("config.json", config) };
        let (folder, mut bytes) = (sharded(), document.to_string().into_bytes());
        for (at, byte) in changes {
            *at.get_mut(&mut bytes) = byte;
        }
        folder.write(name, bytes);
        prop_assert!(is_right_or_one_line(&folder));
    }
}
