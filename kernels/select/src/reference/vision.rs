//! The ops that only models with a vision tower have.

use std::f64::consts::{FRAC_2_PI, PI};

use spillway_ir::{Gelu, ImageEmbed, LayerNorm, PatchPool, Result};

use super::{Call, ReferenceOp, Rows};

impl ReferenceOp for ImageEmbed {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        let before = call.rows(self.out);
        let mut added = vec![vec![0.0; self.width]; before.len()];
        let given = call.batch.image_rows.get(self.part).into_iter().flat_map(|values| values.chunks(self.width));
        for (row, values) in call.batch.image_row_indices().zip(given) {
            let replaced = |old: &f32| if self.part == 0 { *old } else { 0.0 };
            added[row] = values.iter().zip(before[row]).map(|(new, old)| new - replaced(old)).collect();
        }
        Ok(vec![added])
    }
}

impl ReferenceOp for LayerNorm {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        let normalize = |run: &[f32]| {
            let average =
                |term: &dyn Fn(f64) -> f64| run.iter().map(|&x| term(x.into())).sum::<f64>() / run.len() as f64;
            let mean = average(&|x| x);
            let root = (average(&|x| (x - mean).powi(2)) + f64::from(self.eps)).sqrt();
            let value =
                |at: usize| (f64::from(run[at]) - mean) / root * f64::from(self.weight[at]) + f64::from(self.bias[at]);
            Vec::from_iter((0..run.len()).map(|at| value(at) as f32))
        };
        let rows = call.rows(self.input);
        Ok(vec![rows.iter().map(|row| row.chunks(self.weight.len()).flat_map(normalize).collect()).collect()])
    }
}

/// The normal distribution's CDF, by its series.
fn phi(x: f64) -> f64 {
    let x = x.clamp(-8.0, 8.0);
    let (mut sum, mut term, mut odd) = (x, x, 1.0);
    while term.abs() > 1e-17 * sum.abs() {
        odd += 2.0;
        term *= x * x / odd;
        sum += term;
    }
    0.5 + sum * (-x * x / 2.0).exp() / (2.0 * PI).sqrt()
}

impl ReferenceOp for Gelu {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        let approximate = |x: f64| 0.5 * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh());
        let gelu = |x: f64| x * if self.exact { phi(x) } else { approximate(x) };
        Ok(vec![call.rows(self.input).iter().map(|row| row.iter().map(|&x| gelu(x.into()) as f32).collect()).collect()])
    }
}

impl ReferenceOp for PatchPool {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        let width = self.weight.len();
        let pooled = |row: &[f32], at: usize| {
            let mean = row.chunks(width).map(|patch| f64::from(patch[at])).sum::<f64>() / self.patches as f64;
            (mean * f64::from(self.weight[at]) + f64::from(self.bias[at])) as f32
        };
        Ok(vec![call.rows(self.input).iter().map(|row| (0..width).map(|at| pooled(row, at)).collect()).collect()])
    }
}

#[cfg(test)]
mod tests {
    use spillway_ir::Buf;

    use super::*;

    /// The two kinds of GELU differ by less than the op's tolerance, so its self-test cannot tell.
    #[test]
    fn the_kernels_polynomial_gives_the_exact_gelu() {
        assert!((phi(1.0) - 0.841_344_746_068_543).abs() < 1e-14);
        let terms = Gelu { input: Buf::UNSET, width: 1, exact: true, out: Buf::UNSET }.terms();
        for x in (-4000..=4000).map(|step| f64::from(step) / 100.0) {
            let polynomial = terms.iter().rfold(0.0, |sum, &term| sum * x * x + f64::from(term));
            assert!((1.0 / (1.0 + (-x * polynomial).exp()) - phi(x)).abs() < 2e-6, "at {x}");
        }
    }
}
