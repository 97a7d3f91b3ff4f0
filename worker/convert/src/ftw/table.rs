//! An n-gram table, which FreeToken reads from safetensors beside its own shards, in parts of equal height.

use spillway_checkpoint::Weight;
use spillway_ir::Format;

use super::Writer;
use crate::part::{File, Part};
use crate::plan::TypeRequest;
use crate::safetensors::{Entry, dtype, hash_constants, header};
use crate::{Result, views};

impl Writer<'_, '_> {
    /// The table's file, and the number of its shards.
    pub(super) fn table(&mut self, weight: &Weight, number: usize) -> Result<(File, usize)> {
        let Weight { matrix, shape, .. } = weight;
        let module = weight.name.trim_end_matches(".ngram_embedding.weight");
        let ngrams = self.source.ngrams().filter(|(name, _)| *name == weight.name);
        for (leaf, numbers) in ngrams.flat_map(|(_, ngram)| hash_constants(ngram)) {
            self.out_shards.integers(format!("model.{module}.{leaf}"), &numbers);
        }
        let name = &format!("model.language_model.{module}.ngram_embedding");
        let scale = views::only_scale(matrix).filter(|_| matrix.format == Format::Fp8Block);
        let wanted = if scale.is_some() { Format::Fp8Block } else { Format::Bf16 };
        let why = Some("a table is BF16, unless it is FP8 with one scale already");
        self.planner.choose(TypeRequest { name, weights: &[weight], shape, wanted, why, allowed: &[wanted] })?;

        let published = self.source.config.size("split_ngram_parts", Some(128))?;
        let divides = self.source.ngrams().all(|(_, ngram)| ngram.table.rows.is_multiple_of(published));
        let count = if divides { published } else { 1 };
        let of_shard = vec![matrix.rows / count, matrix.cols];
        let shard = |index| Entry::new(format!("{name}.shard_{index}.weight"), dtype(wanted), of_shard.clone());
        let first = scale.map(|_| Entry::new(format!("{name}.weight_scale"), dtype(Format::F32), vec![1]));
        let mut start = header(&Vec::from_iter(first.into_iter().chain((0..count).map(shard))), None);
        start.extend(scale.into_iter().flat_map(f32::to_le_bytes));
        let parts = vec![Part::bytes(start), Part::encoded(matrix, wanted)];
        Ok((File { name: format!("ple-table-{number:05}.safetensors"), parts }, count))
    }
}
