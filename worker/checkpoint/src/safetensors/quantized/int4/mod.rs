//! INT4 as GPTQ, AWQ and compressed-tensors store it: codes and zero points eight to an I32, and a scale for each group
//! of columns. Bits and groups may differ between modules, so they are taken from the shapes.

mod repack;
mod settings;

use safetensors::Dtype;
use spillway_ir::{Format, GROUP_COLS};

pub use self::settings::{SETTINGS_FILES, check_compressed, layout};
use super::Shape;
use crate::safetensors::tensor::Tensor;
use crate::{Checkpoint, Result};

/// Four-bit values in an I32.
const PER_WORD: usize = 8;
pub const QWEIGHT: &str = "qweight";

/// How a matrix of N rows, K columns and G groups is laid out.
#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// Codes [N, K/8], scales [N, G] and any zero points [N/8, G].
    PackQuantized,
    /// Codes [K/8, N], scales [G, N] and zero points [G, N/8], which version 1 stores less one.
    Gptq { v1: bool },
    /// Codes [K, N/8], and the rest as in GPTQ. A word has its even rows first.
    Awq,
}

/// The tensors beside the codes, whose shapes have been checked.
#[derive(Clone)]
pub struct Int4 {
    pub format: Format,
    layout: Layout,
    group_cols: usize,
    scales: Tensor,
    zeros: Option<Tensor>,
    /// `g_idx`, which names each column's group.
    groups: Option<Tensor>,
}

/// The name that GPTQ and AWQ give a matrix's tensor in place of its `weight`.
pub fn renamed(matrix: &str, leaf: &str) -> Option<String> {
    Some(format!("{}.{leaf}", matrix.strip_suffix(".weight")?))
}

impl Checkpoint {
    pub(super) fn pack_quantized(&self, name: &str, codes: &Tensor, shape: Shape<'_>) -> Result<Int4> {
        let [scales, zeros, groups, _] = ["scale", "zero_point", "g_idx", "shape"].map(|leaf| self.sibling(name, leaf));
        // Those of symmetric weights may be there too, signed and not packed.
        let zeros = zeros.filter(|zeros| zeros.dtype == Dtype::I32 || !zeros.is_few_zeros());
        Int4::new(Layout::PackQuantized, codes, [scales, zeros, groups], shape)
    }

    pub(super) fn qweight(&self, name: &str, codes: &Tensor, shape: Shape<'_>) -> Result<Int4> {
        let layout = self.qweight_layout.ok_or_else(|| {
            codes.refuse("belongs to GPTQ or AWQ, but config.json has no quantization_config that says which")
        })?;
        // AutoGPTQ gave every module a bias.
        if let Some(bias) = renamed(name, "bias").filter(|it| self.tensors.get(it).is_some_and(Tensor::is_few_zeros)) {
            self.used.insert(&bias);
        }
        Int4::new(layout, codes, ["scales", "qzeros", "g_idx"].map(|leaf| self.take(&renamed(name, leaf)?)), shape)
    }
}

impl Int4 {
    fn new(layout: Layout, codes: &Tensor, others: [Option<&Tensor>; 3], shape: Shape<'_>) -> Result<Self> {
        let ([scales, zeros, groups], Shape { rows, cols, .. }) = (others, shape);
        if !cols.is_multiple_of(GROUP_COLS) {
            return Err(codes.refuse(format_args!("has {cols} columns, but INT4 needs a multiple of {GROUP_COLS}")));
        }
        let codes_of = |bits: usize| match layout {
            Layout::PackQuantized => shape.with(&[rows, cols / 32 * bits]),
            Layout::Gptq { .. } => shape.with(&[cols / 32 * bits, rows]),
            Layout::Awq => shape.with(&[cols, rows.saturating_mul(bits).div_ceil(32)]),
        };
        if let Some(bits) = [4, 8, 2, 3, 5, 6].into_iter().find(|&it| codes.shape == codes_of(it)).filter(|&it| it != 4)
        {
            return Err(codes.refuse(format_args!("holds {bits}-bit integers, but only 4 bits are supported")));
        }
        expect_words(codes, &codes_of(4))?;

        let scales = scales.ok_or_else(|| codes.refuse("holds INT4 codes, but their scales are missing"))?;
        let (by_rows, scale_format) = (layout == Layout::PackQuantized, scales.float_format()?);
        let count = scales.shape.get(shape.leading.len() + usize::from(by_rows)).map_or(1, |&count| count.max(1));
        let grid = |rows: usize| shape.with(&if by_rows { [rows, count] } else { [count, rows] });
        scales.expect_shape(&grid(rows))?;
        // The last group may be short.
        let group_cols = cols.div_ceil(count).next_power_of_two();
        if group_cols < GROUP_COLS || cols.div_ceil(group_cols) != count {
            let why = format!("cuts {cols} columns into {count} groups, but their size must be a power of two from 32");
            return Err(scales.refuse(why));
        }
        match zeros {
            Some(zeros) => expect_words(zeros, &grid(rows.div_ceil(PER_WORD)))?,
            None if by_rows => {}
            None => return Err(codes.refuse("holds INT4 codes, but their zero points, qzeros, are missing")),
        }
        groups.map(|groups| expect_words(groups, &[cols])).transpose()?;

        let long = Format::Int4G128.block_cols();
        let format = match (zeros, scale_format) {
            _ if group_cols >= long && cols.is_multiple_of(long) => Format::Int4G128,
            (None, Format::Bf16) => Format::Int4Sym,
            _ => Format::Int4G32,
        };
        Ok(Self { format, layout, group_cols, scales: scales.clone(), zeros: zeros.cloned(), groups: groups.cloned() })
    }
}

fn expect_words(tensor: &Tensor, shape: &[usize]) -> Result<()> {
    if tensor.dtype != Dtype::I32 {
        return Err(tensor.refuse(format_args!("is {}, but INT4 needs I32", tensor.dtype)));
    }
    tensor.expect_shape(shape)
}
