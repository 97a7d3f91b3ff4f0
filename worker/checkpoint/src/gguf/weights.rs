//! Stored tensors as canonical weights.

use std::ops::Range;

use spillway_ir::{Format, Matrix, Mlp, Vector};

use super::Gguf;
use super::header::GgufTensor;
use super::names::{Name, ROPE_FREQS};
use crate::ngram::with_one_scale;
use crate::weights::mlp_of;
use crate::{Error, Fusion, Result, views};

/// A module's share of a tensor that holds `height` rows for each expert, or once.
struct Part<'a> {
    tensor: &'a GgufTensor,
    height: usize,
    rows: Range<usize>,
    cols: usize,
    /// One for each expert, for the formats that have a scale beside the tensor.
    scales: Vec<f32>,
}

impl Gguf {
    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(&self.name(name).to_string())
    }

    /// The type of a tensor that is stored alone.
    pub fn format(&self, name: &str) -> Option<Format> {
        self.tensors.get(&self.name(name).to_string()).map(|tensor| tensor.format)
    }

    pub fn vector(&self, canonical: &str, shape: &[usize]) -> Result<Vector> {
        let name = self.name(canonical);
        let stored = |suffix: &str| self.tensors.get(&Name { suffix: suffix.into(), ..name.clone() }.to_string());
        // Beside NVFP4 or FP8, a `.scale` is part of the matrices, and includes any factor that the model has there.
        if name.suffix == ".scale" && stored(".weight").is_some_and(|matrix| matrix.format.scale_count(1, 1) > 0) {
            return Ok(vec![1.0; shape.iter().product()].into());
        }
        // Mamba2's norm has a row for each group.
        let by_group = stored(&name.suffix).map(|tensor| &tensor.shape[..]).filter(|_| name.module == "ssm_norm");
        let shape = by_group.filter(|own| [own.iter().product::<usize>()] == shape).unwrap_or(shape);
        let Some((&last, outer)) = shape.split_last() else { return self.vector(canonical, &[1]) };
        let (tensor, mut values) = if outer.is_empty() {
            self.row(&name, last)?
        } else {
            let rows = outer.iter().fold(1, |rows: usize, &size| rows.saturating_mul(size));
            let part = self.part(&name, 1, rows, last)?;
            (part.tensor, part.decode(0)?)
        };
        let expect = |values: &[f32], rule: &str, fits: fn(f32) -> bool| match values.iter().position(|&x| !fits(x)) {
            Some(at) => Err(tensor.refuse(format_args!("holds {} at index {at}, but must be {rule}", values[at]))),
            None => Ok(()),
        };
        if let Some(head) = self.paired_rows(&name, tensor, values.len())? {
            values = (0..values.len()).map(|row| values[paired_row(row, head)]).collect();
        } else if name.module == "ssm_a" {
            expect(&values, "-exp(A_log)", |decay| decay <= 0.0)?;
            values.iter_mut().for_each(|decay| *decay = decay.abs().ln());
        } else if self.schema.is_zero_centered(canonical) {
            values.iter_mut().for_each(|weight| *weight -= 1.0);
        } else if canonical == ROPE_FREQS {
            expect(&values, "positive", |divisor| divisor.is_normal() && divisor > 0.0)?;
        }
        Ok(values.into())
    }

    pub fn matrix(&self, name: &str, rows: usize, cols: usize) -> Result<Matrix> {
        let name = self.name(name);
        let part = self.part(&name, 1, rows, cols)?;
        let matrix = part.matrix(0)?;
        Ok(match self.paired_rows(&name, part.tensor, rows)? {
            Some(head) => views::rows(&matrix, (0..rows).map(|row| paired_row(row, head))),
            None => matrix,
        })
    }

    /// The matrices of all heads, one below the other.
    pub fn heads(&self, name: &str, heads: usize, rows: usize, cols: usize) -> Result<Matrix> {
        let part = self.part(&self.name(name), heads, rows, cols)?;
        let matrices = (0..heads).map(|head| part.matrix(head)).collect::<Result<Vec<_>>>()?;
        Ok(views::stacked(&Vec::from_iter(&matrices)))
    }

    /// A table of any number of rows, by its stored name. FP8's one scale is repeated by block, as by row it would take
    /// gigabytes.
    pub(super) fn table(&self, stored: &str, cols: usize) -> Result<Matrix> {
        let rows = self.tensors.get(stored).and_then(|tensor| tensor.shape.first().copied()).unwrap_or(1);
        let Part { tensor, scales, .. } = self.part(&self.name(stored), 1, rows, cols)?;
        let format = if tensor.format == Format::Fp8Row { Format::Fp8Block } else { tensor.format };
        let table = with_one_scale(format, rows, cols, tensor.data.clone(), scales[0]);
        Ok(table.map_err(|why| tensor.refuse(why))?.named(&tensor.name))
    }

    pub fn experts(&self, module: &str, count: usize, hidden: usize, width: usize) -> Result<Vec<Mlp>> {
        let projection = |projection, rows, cols| -> Result<Vec<Matrix>> {
            let name = |expert| Name::of_experts(&self.in_file(module), projection, expert, ".weight");
            // The first MoE files have a tensor for each expert.
            let Some(first) = self.tensors.get(&name(Some(0)).to_string()) else {
                let part = self.part(&name(None), count, rows, cols)?;
                return (0..count).map(|expert| part.matrix(expert)).collect();
            };
            let alone = |expert| match self.part(&name(Some(expert)), 1, rows, cols)? {
                part if part.tensor.format == first.format => part.matrix(0),
                part => Err(part.tensor.refuse(format_args!("must be {} like {}", first.format.name(), first.name))),
            };
            (0..count).map(alone).collect()
        };
        let gates = self.schema.gated_mlps.then(|| projection("gate", width, hidden)).transpose()?;
        let mut gates = gates.into_iter().flatten();
        let matrices = projection("up", width, hidden)?.into_iter().zip(projection("down", hidden, width)?);
        Ok(matrices.map(|(up, down)| mlp_of(gates.next(), up, down)).collect())
    }

    pub fn expert_biases(&self, module: &str, count: usize, hidden: usize, width: usize) -> Result<Vec<[Vector; 3]>> {
        let read = |projection, length| {
            let name = Name::of_experts(module, projection, None, ".bias");
            let part = self.part(&name, count, 1, length)?;
            (0..count).map(|expert| part.decode(expert).map(Vector::from)).collect::<Result<Vec<_>>>()
        };
        let biases = read("gate", width)?.into_iter().zip(read("up", width)?).zip(read("down", hidden)?);
        Ok(biases.map(|((gate, up), down)| [gate, up, down]).collect())
    }

    /// For messages: the tensor that a weight was read from.
    pub fn stored_name(&self, canonical: &str, matrix: &Matrix) -> String {
        let fused = matrix.names.first().filter(|name| self.tensors.contains_key(*name));
        fused.cloned().unwrap_or_else(|| self.name(canonical).to_string())
    }

    fn name(&self, canonical: &str) -> Name {
        let is_stored = |stored: &str| self.tensors.contains_key(stored);
        let of_head = self.head.and_then(|block| self.schema.gguf.find_in_head(canonical, block, is_stored));
        of_head.unwrap_or_else(|| self.schema.gguf.find(&self.in_file(canonical), is_stored))
    }

    /// A head's layer has the number of its block.
    fn in_file(&self, canonical: &str) -> String {
        match self.head.zip(canonical.strip_prefix("layers.0.")) {
            Some((block, leaf)) => format!("layers.{block}.{leaf}"),
            None => canonical.into(),
        }
    }

    fn take(&self, name: &Name) -> Option<&GgufTensor> {
        let tensor = self.tensors.get(&name.to_string())?;
        self.used.insert(&tensor.name);
        Some(tensor)
    }

    /// The stored tensor that holds a module's `length` outputs, how many it holds in all, and which are the module's.
    fn locate(&self, name: &Name, length: usize) -> Result<(Name, &GgufTensor, usize, Range<usize>)> {
        if let Some(tensor) = self.take(name) {
            return Ok((name.clone(), tensor, length, 0..length));
        }
        let within = |fusion: &Fusion| {
            let rows = fusion.split(&name.module).pop().filter(|rows| rows.len() == length)?;
            let name = Name { module: fusion.name.into(), ..name.clone() };
            Some((name.clone(), self.take(&name)?, fusion.rows(), rows))
        };
        let missing = || Error::new(&self.file, format!("tensor {name} is missing, but the metadata calls for it"));
        self.storage.fusions.iter().find_map(within).ok_or_else(missing)
    }

    fn part(&self, name: &Name, experts: usize, rows: usize, cols: usize) -> Result<Part<'_>> {
        let (name, tensor, height, rows) = self.locate(name, rows)?;
        self.shaped(&name, tensor, [experts, height, cols], rows)
    }

    fn shaped<'a>(
        &self,
        name: &Name,
        tensor: &'a GgufTensor,
        shape: [usize; 3],
        rows: Range<usize>,
    ) -> Result<Part<'a>> {
        let [experts, height, cols] = shape;
        expect_shape(tensor, &shape)?;
        let (has_scales, mut scales) = (tensor.format.scale_count(1, cols) > 0, vec![1.0; experts]);
        if let Some(stored) = has_scales.then(|| self.take(&Name { suffix: ".scale".into(), ..name.clone() })).flatten()
        {
            expect_shape(stored, &[experts])?;
            scales = Part { tensor: stored, height: 1, rows: 0..1, cols: experts, scales: vec![1.0] }.decode(0)?;
            if let Some(at) = scales.iter().position(|scale| !scale.is_finite()) {
                return Err(stored.refuse(format_args!("holds {} at index {at}", scales[at])));
            }
        }
        Ok(Part { tensor, height, rows, cols, scales })
    }

    /// Reads a tensor of one dimension, where modules that are fused lie side by side.
    fn row(&self, name: &Name, length: usize) -> Result<(&GgufTensor, Vec<f32>)> {
        let (name, tensor, all, range) = self.locate(name, length)?;
        Ok((tensor, self.shaped(&name, tensor, [1, 1, all], 0..1)?.decode(0)?[range].to_vec()))
    }

    /// The width of a head, if a module's rows must be put back in order.
    fn paired_rows(&self, name: &Name, tensor: &GgufTensor, rows: usize) -> Result<Option<usize>> {
        match (self.schema.gguf.permuted_qk && matches!(name.module.as_str(), "attn_q" | "attn_k"))
            .then_some(self.storage.head_dim)
        {
            Some(head) if !rows.is_multiple_of(head) => {
                Err(tensor.refuse(format_args!("is not made of heads of {head}")))
            }
            head => Ok(head),
        }
    }
}

/// Conversion drops and adds axes of length 1 freely.
fn expect_shape(tensor: &GgufTensor, wanted: &[usize]) -> Result<()> {
    let squeeze = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
    if squeeze(&tensor.shape) != squeeze(wanted) {
        let wanted = Some(squeeze(wanted)).filter(|shape| !shape.is_empty()).unwrap_or(vec![1]);
        return Err(tensor.refuse(format_args!("has shape {:?}, but the metadata calls for {wanted:?}", tensor.shape)));
    }
    Ok(())
}

impl Part<'_> {
    fn matrix(&self, expert: usize) -> Result<Matrix> {
        let Self { tensor, height, cols, .. } = *self;
        let (format, rows) = (tensor.format, self.rows.len());
        let start = (expert * height + self.rows.start) * format.row_bytes(cols);
        let data = tensor.data.slice(start..start + rows * format.row_bytes(cols));
        let data =
            data.ok_or_else(|| tensor.refuse(format_args!("has no rows {:?} for expert {expert}", self.rows)))?;
        let scales = vec![self.scales[expert]; format.scale_count(rows, cols)];
        Matrix::new(format, rows, cols, data, scales.into())
            .map(|matrix| matrix.named(&tensor.name))
            .map_err(|error| tensor.refuse(format_args!("is unusable: {error}")))
    }

    fn decode(&self, expert: usize) -> Result<Vec<f32>> {
        let matrix = self.matrix(expert)?;
        let mut bytes = vec![0; matrix.data.len()];
        matrix
            .data
            .read_at(0, &mut bytes)
            .map_err(|error| self.tensor.refuse(format_args!("is unreadable: {error}")))?;
        let (view, mut values) = (matrix.view_of(&bytes), vec![0.0; matrix.rows * matrix.cols]);
        values.chunks_mut(matrix.cols).enumerate().for_each(|(row, out)| view.decode_row(row, out));
        Ok(values)
    }
}

/// Where the file keeps a row: the first half of its head on the even rows, and the second on the odd ones.
fn paired_row(row: usize, head: usize) -> usize {
    row / head * head + row % (head / 2) * 2 + row % head / (head / 2)
}
