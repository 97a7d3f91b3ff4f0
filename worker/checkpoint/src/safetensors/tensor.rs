//! One tensor, as its file stores it.

use std::fmt::Display;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;
use spillway_ir::{Blob, Format, MatrixView};

use crate::{Error, Result};

#[derive(Clone)]
pub struct Tensor {
    pub file: Arc<Path>,
    /// As published, for messages.
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// Exactly the bytes that the type and the shape call for.
    pub data: Blob,
    /// The type that the file has it in, if it may be read as F32 instead.
    pub origin: Option<Format>,
}

impl Tensor {
    pub fn refuse(&self, why: impl Display) -> Error {
        Error::new(&self.file, format!("tensor {} {why}", self.name))
    }

    pub fn expect_shape(&self, shape: &[usize]) -> Result<()> {
        if self.shape != shape {
            return Err(self.refuse(format_args!("has shape {:?}, but config.json calls for {shape:?}", self.shape)));
        }
        Ok(())
    }

    pub fn format(&self) -> Result<Format> {
        match self.dtype {
            Dtype::F32 => Ok(Format::F32),
            Dtype::F16 => Ok(Format::F16),
            Dtype::BF16 => Ok(Format::Bf16),
            Dtype::F8_E4M3 => Ok(Format::Fp8Block),
            other => Err(self.refuse(format_args!("is {other}, but must be F32, F16, BF16, FP8 E4M3, NVFP4 or MXFP4"))),
        }
    }

    pub fn is_bytes(&self) -> bool {
        self.dtype == Dtype::U8
    }

    pub fn is_e4m3(&self) -> bool {
        self.dtype == Dtype::F8_E4M3
    }

    pub fn is_e8m0(&self) -> bool {
        self.is_bytes() || self.dtype == Dtype::F8_E8M0
    }

    /// Whether the tensor is small enough to read on opening, and all its bits are zero.
    pub fn is_few_zeros(&self) -> bool {
        self.data.len() <= 1 << 20 && self.read().is_ok_and(|bytes| bytes.iter().all(|&byte| byte == 0))
    }

    pub fn float_format(&self) -> Result<Format> {
        let format = self.format().ok().filter(|format| format.is_float());
        format.ok_or_else(|| self.refuse(format_args!("is {}, but must be F32, F16 or BF16", self.dtype)))
    }

    /// Reads a tensor of plain, finite floats.
    pub fn floats(&self) -> Result<Vec<f32>> {
        let (format, data) = (self.float_format()?, &self.read()?);
        let mut values = vec![0.0; data.len() / format.row_bytes(1)];
        MatrixView { format, rows: 1, cols: values.len(), data, scales: &[] }.decode_row(0, &mut values);
        self.finite(values)
    }

    /// The F32 tensor that `change` makes of each value whenever it is read.
    pub fn mapped(self, change: fn(f32) -> f32) -> Result<Self> {
        let (format, stored) = (self.float_format()?, self.data);
        let size = format.block_bytes();
        let data = Blob::derived(stored.len() / size, size_of::<f32>(), move |first, out| {
            let (out, _) = out.as_chunks_mut();
            let (mut data, mut values) = (vec![0; out.len() * size], vec![0.0; out.len()]);
            stored.read_at(first * size, &mut data)?;
            MatrixView { format, rows: 1, cols: out.len(), data: &data, scales: &[] }.decode_row(0, &mut values);
            out.iter_mut().zip(values).for_each(|(out, value)| *out = change(value).to_le_bytes());
            Ok(())
        });
        Ok(Self { dtype: Dtype::F32, data, origin: Some(format), ..self })
    }

    /// A range of the first dimension.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        let width = self.shape.first().and_then(|&all| self.data.len().checked_div(all));
        let data = width.and_then(|width| self.data.slice(rows.start * width..rows.end * width));
        let data = data.ok_or_else(|| self.refuse(format_args!("has no rows {rows:?}")))?;
        Ok(Self { shape: [&[rows.len()], &self.shape[1..]].concat(), data, ..self.clone() })
    }

    /// Reads a tensor of 64-bit integers, none of them negative.
    pub fn integers(&self) -> Result<Vec<u64>> {
        if self.dtype != Dtype::I64 {
            return Err(self.refuse(format_args!("is {}, but must be I64", self.dtype)));
        }
        let whole = |&bytes: &[u8; 8]| {
            let value = i64::from_le_bytes(bytes);
            u64::try_from(value).map_err(|_| self.refuse(format_args!("holds {value}, which is negative")))
        };
        self.read()?.as_chunks().0.iter().map(whole).collect()
    }

    /// Reads a tensor of block scales.
    pub fn scales(&self) -> Result<Vec<f32>> {
        if self.is_e8m0() { self.finite(self.read()?.into_iter().map(e8m0).collect()) } else { self.floats() }
    }

    fn finite(&self, values: Vec<f32>) -> Result<Vec<f32>> {
        match values.iter().position(|value| !value.is_finite()) {
            Some(index) => Err(self.refuse(format_args!("holds {} at index {index}", values[index]))),
            None => Ok(values),
        }
    }

    fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.data.len()];
        self.data.read_at(0, &mut bytes).map_err(|error| self.refuse(format_args!("is unreadable: {error}")))?;
        Ok(bytes)
    }
}

/// `2^(code − 127)`. An f32's exponent field has the same bias, but other meanings at both ends.
fn e8m0(code: u8) -> f32 {
    match code {
        0 => f32::MIN_POSITIVE / 2.0,
        255 => f32::NAN,
        _ => f32::from_bits(u32::from(code) << 23),
    }
}
