use std::ops::Range;

use spillway_ir::Matrix;

use super::*;
use crate::formats::BAND_ROWS;
use crate::memory::Zeroed;
use crate::probe::Noise;

fn available() -> Vec<(&'static str, Units)> {
    let real = Isa::available().filter_map(|(name, isa)| Some((name, Units::of(isa)?)));
    let others = |avx2| [("without VNNI", Units::Avx2(avx2)), ("four lanes", Units::Twice(lanes::Twice(avx2)))];
    real.chain(Avx2::detect().into_iter().flat_map(others)).collect()
}

fn cases() -> impl Iterator<Item = (&'static str, Units, Format)> {
    let formats = Format::ALL.iter().filter(|&&format| takes(format));
    formats.flat_map(|&format| available().into_iter().map(move |(name, units)| (name, units, format)))
}

/// The outputs for some of the tokens, which must leave the others' results alone.
fn multiply(units: Units, matrix: &Matrix, values: &[f32], tokens: Range<usize>) -> Vec<f32> {
    let (rows, cols, count) = (matrix.rows, matrix.cols, values.len() / matrix.cols);
    let mut scratch = Zeroed::new(scratch_len([matrix.format], count, cols)).unwrap();
    scratch.fill(f32::NAN);
    let (inputs, needed) = (Inputs::new(values, cols), orders([matrix.format], cols));
    let rounded = round_on(&mut Pool::new(1).unwrap(), units, needed, inputs, cols, &mut scratch);
    let mut results = vec![7.0; count * rows];
    let (matrix, out) = (&matrix.view(), Grid::new(&mut results, rows));
    for rows in (0..rows.div_ceil(BAND_ROWS)).map(|band| block(band, BAND_ROWS, rows)) {
        // SAFETY: only this thread uses the output.
        assert!(unsafe { rounded.multiply(&Matmul { matrix, rows, inputs, tokens: tokens.clone(), out, next: 0 }) });
    }
    let found = results.drain(tokens.start * rows..tokens.end * rows).collect();
    assert!(results.iter().all(|&value| value == 7.0));
    found
}

/// Holds matmuls against plain arithmetic, where each input may be off by `slack` of its token's largest.
fn check(label: &str, matrix: &Matrix, inputs: &[f32], found: &[f32], slack: f64) {
    let mut weights = vec![0.0; matrix.cols];
    for row in 0..matrix.rows {
        matrix.view().decode_row(row, &mut weights);
        let length = weights.iter().map(|&weight| f64::from(weight).powi(2)).sum::<f64>().sqrt();
        for (token, inputs) in inputs.chunks(matrix.cols).enumerate() {
            let wanted: f64 = weights.iter().zip(inputs).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum();
            let largest = inputs.iter().fold(0.0, |largest, input| input.abs().max(largest));
            let found = f64::from(found[token * matrix.rows + row]);
            let limit = slack * f64::from(largest) * length;
            assert!((found - wanted).abs() <= limit, "{label}, row {row}, token {token}: {found} is not {wanted}");
        }
    }
}

#[test]
fn matmuls_err_only_by_rounding_and_are_independent_of_the_batch() {
    let (mut noise, tokens) = (Noise::default(), 19);
    for (name, units, format) in cases() {
        for (rows, cols) in [(1, 128), (3, 160), (133, 192), (6, 224), (37, 1120), (70, 2304)] {
            let cols = usize::next_multiple_of(cols, format.block_cols());
            let (matrix, mut inputs) = (noise.matrix(format, rows, cols), noise.values(tokens * cols));
            inputs[..cols].fill(0.0);
            inputs[cols + 5] = -3000.0;
            crate::math::scale(&mut inputs[2 * cols..3 * cols], 1e-20);
            let (all, label) = (multiply(units, &matrix, &inputs, 0..tokens), format!("{name} {format:?} × {cols}"));
            // Six standard deviations of uniform rounding.
            check(&label, &matrix, &inputs, &all, 6.0 / 12f64.sqrt() / 32_767.0);
            for count in 1..=9 {
                let found = multiply(units, &matrix, &inputs, 4..4 + count);
                assert_eq!(found, all[4 * rows..][..count * rows], "{label} depends on the batch");
            }
        }
    }
}

#[test]
fn every_weight_is_unpacked_as_the_ir_says() {
    let cols = 256;
    let identity: Vec<f32> = (0..cols * cols).map(|index| f32::from(index / cols == index % cols)).collect();
    for (name, units, format) in cases() {
        let mut matrix = Noise::default().matrix(format, 16, cols);
        if format == Format::Nvfp4 {
            let mut bytes = matrix.data.bytes().to_vec();
            bytes.chunks_mut(36).flat_map(|block| &mut block[..4]).zip(0..=255).for_each(|(scale, code)| *scale = code);
            matrix.data = bytes.into();
        }
        check(&format!("{name} {format:?}"), &matrix, &identity, &multiply(units, &matrix, &identity, 0..cols), 2e-7);
    }
}

#[test]
fn an_input_that_is_not_finite_spoils_its_own_token_only() {
    for (name, units, format) in cases() {
        let mut noise = Noise::default();
        let (matrix, mut inputs) = (noise.matrix(format, 1, 256), noise.values(3 * 256));
        (inputs[9], inputs[2 * 256 + 255]) = (f32::NAN, f32::NEG_INFINITY);
        let found = multiply(units, &matrix, &inputs, 0..3);
        assert!(found[0].is_nan() && found[1].is_finite() && found[2].is_nan(), "{name} {format:?}: {found:?}");
    }
}
