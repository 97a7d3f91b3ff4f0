//! MLA's `kv_b_proj`, as the two matrices that absorbed attention multiplies each head by.
//!
//! Canonically these are `k_b_proj`, with each head's matrix transposed, and `v_b_proj`, as GGUF has them.

use std::ops::Range;

use spillway_ir::{Format, Matrix};

use crate::{Checkpoint, Result, views};

#[derive(Clone, Copy)]
pub struct LatentShape {
    pub heads: usize,
    /// The width of a latent.
    pub rank: usize,
    /// That of a key head without its rotary part.
    pub key_dim: usize,
    pub value_dim: usize,
}

impl LatentShape {
    /// `kv_b_proj`, from its two parts.
    pub fn join(heads: usize, keys: &Matrix, values: &Matrix) -> Matrix {
        let keys = views::each_transposed(keys, heads);
        let run =
            |first: usize, rows: usize, head: usize| first + head * rows / heads..first + (head + 1) * rows / heads;
        let runs = (0..heads).flat_map(|head| [run(0, keys.rows, head), run(keys.rows, values.rows, head)]);
        views::row_runs(&views::stacked(&[&keys, values]), &Vec::from_iter(runs))
    }

    fn split(self, whole: &Matrix) -> [Matrix; 2] {
        let height = self.key_dim + self.value_dim;
        let part = |rows: Range<usize>| {
            let runs = (0..self.heads).map(|head| head * height + rows.start..head * height + rows.end);
            views::row_runs(whole, &Vec::from_iter(runs))
        };
        [views::each_transposed(&part(0..self.key_dim), self.heads), part(self.key_dim..height)]
    }
}

impl Checkpoint {
    /// The matrices of an attention module that take each head's query to a latent, and each head's latent to a value.
    /// Those whose blocks do not survive being cut into heads or transposed are held in F16.
    pub fn latent_projections(&self, module: &str, shape: LatentShape) -> Result<[Matrix; 2]> {
        let LatentShape { heads, rank, key_dim, value_dim } = shape;
        let [keys, values, both] = ["k", "v", "kv"].map(|part| format!("{module}.{part}_b_proj.weight"));
        let whole = || self.read_matrix(&both, heads * (key_dim + value_dim), rank);
        let parts = match self.gguf.as_ref().filter(|gguf| gguf.contains(&keys)) {
            Some(gguf) => {
                // Some files have the whole as well.
                if gguf.contains(&both) {
                    whole()?;
                }
                let parts = [gguf.heads(&keys, heads, rank, key_dim)?, gguf.heads(&values, heads, value_dim, rank)?];
                parts.map(|part| (part.format, part))
            }
            None => whole().map(|whole| shape.split(&whole).map(|part| (whole.format, part)))?,
        };
        let [first, second] = parts;
        Ok([(keys, first), (values, second)].map(|(name, (stored, part))| {
            let part = self.record_stored_as(&name, part, stored);
            let shares_scales = heads * part.format.scale_count(part.rows / heads, part.cols) != part.scales.len();
            let was_widened = part.format == Format::F32 && stored != Format::F32;
            if shares_scales || was_widened { views::in_f16(&part) } else { part }
        }))
    }
}
