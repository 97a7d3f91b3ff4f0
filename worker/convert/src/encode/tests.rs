use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use spillway_ir::{MatrixView, bell, e4m3};

use super::*;

const COLS: usize = 256;

fn formats() -> impl Iterator<Item = Format> {
    Format::ALL.iter().copied().filter(|&format| supports(format))
}

fn noise(col: usize) -> f32 {
    bell((col as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

/// A row as it reads after encoding.
fn round_trip(format: Format, values: &[f32]) -> Vec<f32> {
    let cols = values.len();
    let Encoded { data, scales } = rows(format, values, cols, nvfp4_global_scale(largest(values)));
    let mut found = vec![0.0; cols];
    MatrixView { format, rows: 1, cols, data: &data, scales: &scales }.decode_row(0, &mut found);
    found
}

fn relative_error(format: Format, values: &[f32]) -> f64 {
    let misses = round_trip(format, values).into_iter().zip(values).map(|(found, value)| found - value);
    let squares = |sum: f64, value: f32| sum + f64::from(value).powi(2);
    (misses.fold(0.0, squares) / values.iter().copied().fold(0.0, squares)).sqrt()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn any_bits_decode_to_finite_values(
        pool in prop::collection::vec(prop::num::f32::ANY | prop::num::f32::SIGNALING_NAN, 1..40),
        run in 1usize..70,
    ) {
        let values = Vec::from_iter((0..COLS).map(|col| pool[col / run % pool.len()]));
        for format in formats() {
            for (found, value) in round_trip(format, &values).into_iter().zip(&values) {
                let kept = format.is_float() && !value.is_finite();
                prop_assert_eq!(found.is_finite(), !kept, "{:?} gave {} for {}", format, found, value);
            }
        }
    }
}

#[test]
fn zeros_and_nan_give_zeros() {
    for format in formats() {
        assert_eq!(round_trip(format, &[0.0; COLS]), [0.0; COLS], "{format:?}");
        assert!(format.is_float() || round_trip(format, &[f32::NAN; COLS]) == [0.0; COLS], "{format:?}");
    }
}

#[test]
fn rows_of_any_kind_come_back_near() {
    let rows: [(&str, &dyn Fn(usize) -> f32); 8] = [
        ("noise", &|col| 0.02 * noise(col)),
        ("large", &|col| 3000.0 * noise(col)),
        ("positive", &|col| 8.0 + noise(col)),
        ("negative", &|col| noise(col) - 8.0),
        ("nearly equal", &|col| 4.5 + col as f32 / 40_000.0),
        ("equal", &|_| 0.3),
        ("equal and negative", &|_| -0.3),
        ("sparse", &|col| if col % 97 == 0 { noise(col) } else { 0.0 }),
    ];
    for format in formats() {
        // Half a step at the format's bits, where a block's peak is three times its typical value.
        let bits = 8.0 * format.block_bytes() as f64 / format.block_cols() as f64;
        let allowed = match format {
            Format::Fp8Block => 1.0 / 16.0,
            Format::Mxfp4 => 0.25,
            Format::Bf16 | Format::F16 | Format::F32 => 1.0 / 256.0,
            _ => 3.0 / 2f64.powf(bits.floor() - f64::from(matches!(format, Format::Q4_1 | Format::Q5_1))),
        };
        for (kind, row) in rows {
            let error = relative_error(format, &Vec::from_iter((0..4 * COLS).map(row)));
            assert!(error < allowed, "{format:?} is off by {error} on {kind} values");
        }
    }
}

#[test]
fn every_e4m3_code_encodes_to_itself() {
    let wanted = Vec::from_iter((0..=255).filter(|code| code & 0x7f != 0x7f));
    for half in wanted.chunks(127) {
        let (values, mut codes, mut scale) = (Vec::from_iter(half.iter().map(|&code| e4m3(code))), [0; 127], [0.0]);
        fp8_band(&values, 127, &mut codes, &mut scale);
        assert_eq!((&codes[..], scale), (half, [1.0]));
    }
}

#[test]
fn split_layouts_hold_what_the_blocks_do() {
    const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let values = Vec::from_iter((0..COLS).map(noise));

    let unpack = |codes: &[u8], scale: &dyn Fn(usize) -> f32| {
        let code = |col: usize| usize::from(codes[col / 2] >> (col % 2 * 4) & 15);
        Vec::from_iter((0..COLS).map(|col| E2M1[code(col) % 8] * if code(col) < 8 { 1.0 } else { -1.0 } * scale(col)))
    };
    let global = nvfp4_global_scale(largest(&values));
    let (codes, scales) = split_blocks(Format::Nvfp4, &rows(Format::Nvfp4, &values, COLS, global).data);
    let found = Vec::from_iter(unpack(&codes, &|col| e4m3(scales[col / 16])).iter().map(|value| value * global));
    assert_eq!(found, round_trip(Format::Nvfp4, &values));
    let (codes, scales) = split_blocks(Format::Mxfp4, &rows(Format::Mxfp4, &values, COLS, 1.0).data);
    let found = unpack(&codes, &|col| 2f32.powi(i32::from(scales[col / 32]) - 127));
    assert_eq!(found, round_trip(Format::Mxfp4, &values));
}
