use super::*;
use crate::memory::block;
use crate::probe::Noise;
use crate::simd::Portable;

const TOKENS: usize = 13;

fn check(name: &str, formats: &[Format], run: impl Fn(&Matmul<'_>)) {
    let mut noise = Noise::default();
    for &format in formats {
        for (rows, cols) in [(1, 1), (3, 31), (4, 32), (7, 128), (133, 161), (260, 300), (21, 1400)] {
            let cols = usize::next_multiple_of(cols, format.block_cols());
            let (matrix, inputs) = (noise.matrix(format, rows, cols), noise.values(TOKENS * cols));
            let matrix = &matrix.view();
            let multiply = |tokens: Range<usize>| {
                let mut values = vec![f32::NAN; TOKENS * rows];
                let (inputs, out) = (Inputs::new(&inputs, cols), Grid::new(&mut values, rows));
                for rows in (0..rows.div_ceil(BAND_ROWS)).map(|band| block(band, BAND_ROWS, rows)) {
                    run(&Matmul { matrix, rows, inputs, tokens: tokens.clone(), out, next: 0 });
                }
                assert_eq!(values.iter().filter(|value| !value.is_nan()).count(), tokens.len() * rows);
                values[tokens.start * rows..tokens.end * rows].to_vec()
            };
            let all = multiply(0..TOKENS);
            let mut weights = vec![0.0; cols];
            for row in 0..rows {
                matrix.decode_row(row, &mut weights);
                for (token, inputs) in inputs.chunks(cols).enumerate() {
                    let terms = weights.iter().zip(inputs).map(|(&a, &b)| f64::from(a) * f64::from(b));
                    let error = f64::from(all[token * rows + row]) - terms.clone().sum::<f64>();
                    let limit = 1e-6 * terms.map(f64::abs).sum::<f64>();
                    assert!(error.abs() <= limit, "{name} {format:?} {rows} × {cols} is off by {error}");
                }
            }
            for first in 1..TOKENS {
                assert_eq!(multiply(first..TOKENS), all[first * rows..], "{name} {format:?} depends on the batch");
            }
        }
    }
}

#[test]
fn matmuls_are_right_and_independent_of_the_batch() {
    for (name, isa) in Isa::available() {
        // SAFETY: only this thread uses the output.
        check(name, Format::ALL, |matmul| unsafe { matmul.run(isa) });
    }
}

#[test]
fn the_shapes_of_avx512_work_on_any_processor() {
    let formats: Vec<_> = Format::ALL.iter().copied().filter(|&format| has_decoder(format)).collect();
    // SAFETY: only this thread uses the output.
    check("16 lanes", &formats, |matmul| unsafe { matmul.run_on(Portable::<16, 5>) });
}
