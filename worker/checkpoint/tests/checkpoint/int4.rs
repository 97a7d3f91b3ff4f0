//! What the values are is checked against each layout's own library, in tests/e2e/formats/test_int4.py.

use proptest::prelude::*;
use serde_json::json;
use spillway_checkpoint::{Result, views};
use spillway_ir::Matrix;

use crate::folder::{Folder, Tensor, counting, header_and_data, join, mutate, mutations, seeded};

const ROWS: usize = 24;
const COLS: usize = 256;
const METHODS: [&str; 3] = ["gptq", "awq", "compressed-tensors"];

fn tensors(method: &str) -> Vec<Tensor> {
    let words = |leaf: &str, shape: [usize; 2]| {
        let bytes = (0..4 * shape[0] * shape[1]).map(|index| (index * index / 7 + index) as u8).collect();
        (format!("lm_head.{leaf}"), "I32", shape.into(), bytes)
    };
    if method == "compressed-tensors" {
        let scales = counting("lm_head.weight_scale", &[ROWS, 2]);
        return vec![words("weight_packed", [ROWS, COLS / 8]), words("weight_zero_point", [ROWS / 8, 2]), scales];
    }
    let codes = if method == "awq" { [COLS, ROWS / 8] } else { [COLS / 8, ROWS] };
    vec![words("qweight", codes), words("qzeros", [2, ROWS / 8]), counting("lm_head.scales", &[2, ROWS])]
}

fn head(folder: &Folder, method: &str) -> Result<Matrix> {
    folder.write("config.json", json!({"quantization_config": {"quant_method": method}}).to_string());
    spillway_models::open(folder.path())?.matrix("lm_head.weight", ROWS, COLS)
}

#[test]
fn any_run_of_rows_reads_as_its_part_of_the_whole() {
    for method in METHODS {
        let folder = Folder::new(&tensors(method));
        let matrix = head(&folder, method).unwrap();
        let whole = views::read(&matrix, 0..ROWS).unwrap();
        for (first, end) in (0..ROWS).flat_map(|first| (first + 1..=ROWS).map(move |end| (first, end))) {
            assert_eq!(views::read(&matrix, first..end).unwrap(), whole[first * COLS..end * COLS], "{method}");
        }
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn changed_headers_are_refused_or_load(method in prop::sample::select(&METHODS[..]), changes in mutations()) {
        let (folder, (header, data)) = (Folder::new(&[]), header_and_data(&tensors(method)));
        folder.write("model.safetensors", join(&mutate(header, changes), &data));
        if let Ok(matrix) = head(&folder, method) {
            prop_assert_eq!(views::read(&matrix, 0..ROWS).unwrap().len(), ROWS * COLS);
        }
    }
}
