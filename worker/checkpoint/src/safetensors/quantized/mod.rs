//! How a matrix is packed, which its own tensor and the tensors beside it tell.

mod declared;
mod int4;
mod repack;
mod stack;

use safetensors::Dtype;
use spillway_ir::{FP8_BLOCK, Format};

pub(crate) use self::declared::{check_settings, check_tensors, is_all_zero_point};
pub(crate) use self::int4::Layout as Int4Layout;
use self::int4::QWEIGHT;
pub use self::int4::SETTINGS_FILES as INT4_SETTINGS_FILES;
pub(crate) use self::repack::transposed;
use self::stack::{Packing, ScaleGranularity};
pub(crate) use self::stack::{Rows, Stack};
use crate::safetensors::names;
use crate::safetensors::tensor::Tensor;
use crate::{Checkpoint, Result};

/// What sets the name of a matrix's values apart from its own: nothing, or the mark of codes that compressed-tensors,
/// OpenAI, or GPTQ and AWQ use.
const CODES: [&str; 4] = ["", "_packed", "_blocks", QWEIGHT];

fn marked(name: &str, mark: &str) -> Option<String> {
    if mark == QWEIGHT { int4::renamed(name, mark) } else { Some(format!("{name}{mark}")) }
}

/// Matrices of one size, under the leading dimensions of their tensor.
#[derive(Clone, Copy)]
pub(crate) struct Shape<'a> {
    pub leading: &'a [usize],
    pub rows: usize,
    pub cols: usize,
}

impl Shape<'_> {
    fn with(&self, last: &[usize]) -> Vec<usize> {
        [self.leading, last].concat()
    }

    /// Whether a tensor has one value for each matrix, or one for all.
    fn is_one_each(&self, tensor: &Tensor) -> bool {
        let rest = tensor.shape.strip_prefix(self.leading).unwrap_or(&tensor.shape);
        rest.iter().all(|&size| size == 1)
    }
}

impl Checkpoint {
    /// The tensor that holds a matrix's values or codes, and the mark in its name.
    pub(crate) fn codes(&self, name: &str) -> Option<(&Tensor, &'static str)> {
        CODES.into_iter().find_map(|mark| Some((self.tensors.get(&marked(name, mark)?)?, mark)))
    }

    /// ModelOpt puts `weight` into the names of fused tensors' scales, although their own names lack it.
    fn sibling(&self, name: &str, suffix: &str) -> Option<&Tensor> {
        ["", "_weight"].into_iter().find_map(|infix| self.take(&format!("{name}{infix}_{suffix}")))
    }

    pub(crate) fn stack(&self, name: &str, shape: Shape<'_>) -> Result<Stack<'_>> {
        let (tensor, mark) = self.codes(name).ok_or_else(|| self.missing(name))?;
        self.used.insert(&marked(name, mark).unwrap_or_default());
        let scales = names::scales(name).find_map(|name| self.take(&name));
        let packing = if mark == QWEIGHT {
            Packing::Int4(self.qweight(name, tensor, shape)?.into())
        } else if mark == "_packed" && tensor.dtype == Dtype::I32 {
            Packing::Int4(self.pack_quantized(name, tensor, shape)?.into())
        } else if !mark.is_empty() || tensor.is_bytes() && scales.is_some() {
            self.four_bits(name, (tensor, mark), scales, shape)?
        } else {
            let format = tensor.format()?;
            tensor.expect_shape(&shape.with(&[shape.rows, shape.cols]))?;
            match (format, scales) {
                (Format::Fp8Block, Some(scales)) if is_mxfp8(scales, shape) => {
                    Packing::Microscaled { format: Format::Mxfp8, scales, global: Vec::new() }
                }
                (Format::Fp8Block, Some(scales)) => Packing::Fp8(scale_granularity(scales, shape)?, scales.scales()?),
                (Format::Fp8Block, None) => {
                    let name = &tensor.name;
                    return Err(
                        tensor.refuse(format_args!("is FP8, but has neither {name}_scale nor {name}_scale_inv"))
                    );
                }
                (_, Some(scales)) => {
                    let why = format!(
                        "is {}, yet has the scales {}, which may or may not be applied already",
                        format.name(),
                        scales.name
                    );
                    return Err(tensor.refuse(why));
                }
                (_, None) => Packing::AsStored(format),
            }
        };
        Ok(Stack { tensor, height: shape.rows, cols: shape.cols, packing })
    }

    /// Floats that are stored input dimension first.
    pub(crate) fn transposed_stack(&self, name: &str, shape: Shape<'_>) -> Result<Stack<'_>> {
        let tensor = self.tensor(name)?;
        let Some(format) = tensor.format().ok().filter(|format| format.is_float()) else {
            let title = self.schema.title;
            return Err(tensor
                .refuse(format_args!("is quantized, but fused {title} experts must be floats, or MXFP4 `_blocks`")));
        };
        tensor.expect_shape(&shape.with(&[shape.cols, shape.rows]))?;
        Ok(Stack { tensor, height: shape.rows, cols: shape.cols, packing: Packing::Transposed(format) })
    }

    /// NVFP4 if there is a global scale, else MXFP4.
    fn four_bits<'a>(
        &'a self,
        name: &str,
        (codes, mark): (&Tensor, &str),
        scales: Option<&'a Tensor>,
        shape: Shape<'_>,
    ) -> Result<Packing<'a>> {
        let Shape { rows, cols, .. } = shape;
        if !codes.is_bytes() {
            let why = format!("is {}, but packed weights must be U8 NVFP4 or MXFP4, or I32 INT4", codes.dtype);
            return Err(codes.refuse(why));
        }
        let scales = scales.ok_or_else(|| codes.refuse("holds 4-bit codes, but their block scales are missing"))?;
        // ModelOpt's global scale multiplies, and compressed-tensors' divides.
        let divides = mark == "_packed";
        let global_suffix = if divides { "global_scale" } else { "scale_2" };
        // The shards of a table share their module's.
        let (table, _) = name.split_once(".shard_").unzip();
        let global = self.sibling(name, global_suffix);
        let global = global.or_else(|| self.sibling(&format!("{}.weight", table?), global_suffix));
        let is_table = name.contains(".ngram_embedding.");
        let (format, group) = match global {
            Some(_) if scales.is_e4m3() && is_table && !cols.is_multiple_of(64) => (Format::Nvfp4Half, 16),
            Some(_) if scales.is_e4m3() => (Format::Nvfp4, 16),
            None if scales.is_e8m0() => (Format::Mxfp4, 32),
            None if scales.is_e4m3() => {
                return Err(
                    codes.refuse(format_args!("is NVFP4, but its global scale {name}_{global_suffix} is missing"))
                );
            }
            _ => {
                let wanted = "NVFP4 has F8_E4M3 block scales and a global one, and MXFP4 only E8M0 block scales";
                return Err(scales.refuse(format_args!("is {}, but {wanted}", scales.dtype)));
            }
        };
        let (name, block) = (format.name(), format.block_cols());
        if !cols.is_multiple_of(block) {
            return Err(codes.refuse(format_args!("has {cols} columns, but {name} needs a multiple of {block}")));
        }
        let last: &[usize] = if mark == "_blocks" { &[rows, cols / group, group / 2] } else { &[rows, cols / 2] };
        codes.expect_shape(&shape.with(last))?;
        let wanted = shape.with(&[rows, cols / group]);
        if scales.shape != wanted {
            let found = &scales.shape;
            return Err(
                scales.refuse(format_args!("has shape {found:?}, but {name}'s groups of {group} need {wanted:?}"))
            );
        }
        let global = global.map(|tensor| global_scales(tensor, divides, shape)).transpose()?.unwrap_or_default();
        Ok(Packing::Microscaled { format, scales, global })
    }
}

fn global_scales(tensor: &Tensor, divides: bool, shape: Shape<'_>) -> Result<Vec<f32>> {
    if !shape.is_one_each(tensor) {
        return Err(tensor.refuse(format_args!("has shape {:?}, but must hold one value per matrix", tensor.shape)));
    }
    let factor = |(index, scale): (usize, f32)| {
        let factor = if divides { scale.recip() } else { scale };
        factor.is_finite().then_some(factor).ok_or_else(|| {
            tensor.refuse(format_args!("holds {scale} at index {index}, which the weights cannot be divided by"))
        })
    };
    tensor.scales()?.into_iter().enumerate().map(factor).collect()
}

fn is_mxfp8(scales: &Tensor, shape: Shape<'_>) -> bool {
    let group = Format::Mxfp8.block_cols();
    scales.is_e8m0()
        && shape.cols.is_multiple_of(group)
        && scales.shape == shape.with(&[shape.rows, shape.cols / group])
}

/// Producers agree on no name or setting for what an FP8 scale covers, but its shape tells.
fn scale_granularity(scales: &Tensor, shape: Shape<'_>) -> Result<ScaleGranularity> {
    let Shape { rows, cols, .. } = shape;
    let (by_row, by_block) =
        (shape.with(&[rows, 1]), shape.with(&[rows.div_ceil(FP8_BLOCK), cols.div_ceil(FP8_BLOCK)]));
    if shape.is_one_each(scales) {
        Ok(ScaleGranularity::Matrix)
    } else if scales.shape == by_block {
        Ok(ScaleGranularity::Block)
    } else if scales.shape == by_row || scales.shape == shape.with(&[rows]) {
        Ok(ScaleGranularity::Row)
    } else {
        Err(scales.refuse(format_args!(
            "has shape {:?}, but FP8 needs one scale per matrix, per row {by_row:?} or per \
             {FP8_BLOCK} × {FP8_BLOCK} block {by_block:?}",
            scales.shape
        )))
    }
}
