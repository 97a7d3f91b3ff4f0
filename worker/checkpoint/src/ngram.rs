//! A hashed n-gram embedding. Its table may be cut into many tensors, which stay in their files and read as one.

use std::ops::Range;

use spillway_ir::{Blob, Format, Matrix};

use crate::{Checkpoint, Error, Result};

/// The names of the hash's constants within the module.
const MULTIPLIERS: &str = "layer_multipliers";
const OFFSETS: &str = "ngram_heads_offsets";
const SIZES: &str = "ngram_heads_vocab_sizes";

pub struct NgramTable {
    pub table: Matrix,
    pub multipliers: Vec<u64>,
    /// Each head's rows.
    pub heads: Vec<Range<u32>>,
}

/// What the settings say of a table.
#[derive(Clone, Copy)]
pub struct NgramShape {
    /// The most tokens in a hash.
    pub tokens: usize,
    pub heads: usize,
    pub cols: usize,
}

impl Checkpoint {
    /// `module` is as in `layers.1.ple.ple_embedding`.
    pub fn ngram_table(&self, module: &str, shape: NgramShape) -> Result<NgramTable> {
        let found =
            self.gguf.as_ref().map_or_else(|| self.stored_ngram_table(module, shape), |it| it.ngram_table(shape))?;
        Ok(NgramTable { table: self.record_matrix(&format!("{module}.ngram_embedding.weight"), found.table), ..found })
    }

    fn stored_ngram_table(&self, module: &str, shape: NgramShape) -> Result<NgramTable> {
        let constants = |leaf: &str, count: usize| {
            let tensor = self.tensor(&format!("{module}.{leaf}"))?;
            tensor.expect_shape(&[count]).and_then(|()| tensor.integers())
        };
        let (offsets, sizes) = (constants(OFFSETS, shape.heads)?, constants(SIZES, shape.heads)?);
        let table = self.joined_table(&format!("{module}.ngram_embedding"), shape.cols)?;
        let heads = head_rows(&offsets, &sizes, table.rows);
        let heads = heads.map_err(|why| Error::new(&self.folder, format!("tensor {module}.{SIZES} {why}")))?;
        Ok(NgramTable { table, multipliers: constants(MULTIPLIERS, shape.tokens)?, heads })
    }

    /// One tensor, or its shards in the order of their numbers. FP8 shards may share the module's one scale.
    fn joined_table(&self, module: &str, cols: usize) -> Result<Matrix> {
        let (whole, shard) = (format!("{module}.weight"), |index: usize| format!("{module}.shard_{index}.weight"));
        let rows = |name: &str| Ok(self.tensor(name)?.shape.first().copied().unwrap_or(0));
        if self.contains(&whole) {
            return self.read_matrix(&whole, rows(&whole)?, cols);
        }
        let stored = (0..).take_while(|&index| self.contains(&shard(index))).count();
        let scale = self.take(&format!("{module}.weight_scale"));
        let part = |index: usize| {
            let name = shard(index);
            let (tensor, rows) = (self.tensor(&name)?, rows(&name)?);
            let Some(scale) = scale else { return self.read_matrix(&name, rows, cols).map(|it| it.named(&name)) };
            tensor.expect_shape(&[rows, cols])?;
            let (true, &[value]) = (tensor.is_e4m3(), &scale.scales()?[..]) else {
                return Err(scale.refuse(format_args!("must be one value, and {} F8_E4M3", tensor.name)));
            };
            with_one_scale(Format::Fp8Block, rows, cols, tensor.data.clone(), value)
                .map(|part| part.named(&tensor.name))
                .map_err(|why| tensor.refuse(why))
        };
        let count = self.config.size("split_ngram_parts", Some(stored.max(1)))?.max(stored);
        let parts = (0..count).map(part).collect::<Result<Vec<_>>>()?;
        join(&parts).map_err(|why| Error::new(&self.folder, format!("tensor {} {why}", shard(0))))
    }
}

pub(crate) fn with_one_scale(
    format: Format,
    rows: usize,
    cols: usize,
    data: Blob,
    scale: f32,
) -> std::result::Result<Matrix, String> {
    let scales = std::iter::repeat_n(scale, format.scale_count(rows, cols)).collect();
    Matrix::new(format, rows, cols, data, scales).map_err(|error| format!("is unusable: {error}"))
}

/// The rows of one or more matrices as one. An error is what to say after the name of the first.
pub(crate) fn join(parts: &[Matrix]) -> std::result::Result<Matrix, String> {
    let Matrix { format, cols, .. } = parts[0];
    let scale = parts[0].scales.first().copied().unwrap_or(1.0);
    if let Some(odd) = parts.iter().position(|part| part.format != format || part.scales.iter().any(|&it| it != scale))
    {
        return Err(format!("starts a table whose parts must share one format and one scale, but part {odd} differs"));
    }
    let data = Blob::joined(parts.iter().map(|part| part.data.clone()).collect());
    let names = parts.iter().flat_map(|part| part.names.iter().cloned()).collect();
    Ok(Matrix { names, ..with_one_scale(format, parts.iter().map(|part| part.rows).sum(), cols, data, scale)? })
}

/// An error is what to say after the name of the sizes.
pub(crate) fn head_rows(offsets: &[u64], sizes: &[u64], rows: usize) -> std::result::Result<Vec<Range<u32>>, String> {
    let range = |(head, (&start, &size)): (usize, (&u64, &u64))| match start.saturating_add(size) {
        end if size > 0 && end <= rows as u64 => Ok(start as u32..end as u32),
        end => Err(format!("gives head {head} the rows from {start} to {end}, but the n-gram table has {rows}")),
    };
    offsets.iter().zip(sizes).enumerate().map(range).collect()
}
