//! An output file as a list of parts, each of a known length and made by jobs that can run in any order.

use std::ops::Range;

use spillway_ir::{Blob, FP8_BLOCK, Format, Matrix};

use crate::encode::{self, Encoded};
use crate::{Error, Result, views};

/// About how many values one job holds at once.
const JOB_VALUES: usize = 1 << 19;
/// The bytes that a job holds for each: as read, as decoded, in views, and as encoded.
const BYTES_PER_VALUE: usize = 20;

pub struct File {
    pub name: String,
    /// End to end.
    pub parts: Vec<Part>,
}

impl File {
    pub fn of_bytes(name: &str, bytes: impl Into<Vec<u8>>) -> Self {
        Self { name: name.into(), parts: vec![Part::bytes(bytes.into())] }
    }

    /// Makes a small file in memory.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let bytes = std::cell::RefCell::new(Vec::new());
        for part in &self.parts {
            let start = bytes.borrow().len();
            bytes.borrow_mut().resize(start + part.size, 0);
            let write = |offset: usize, more: &[u8]| {
                bytes.borrow_mut()[start + offset..][..more.len()].copy_from_slice(more);
                Ok(())
            };
            (0..part.jobs).try_for_each(|job| (part.make)(job, &Out(&write)))?;
        }
        Ok(bytes.into_inner())
    }

    pub fn size(&self) -> u64 {
        self.parts.iter().map(|part| part.size as u64).sum()
    }
}

/// Where a job puts its bytes.
pub struct Out<'a>(pub(crate) &'a dyn Fn(usize, &[u8]) -> Result<()>);

impl Out<'_> {
    /// `offset` counts from the start of the part. Its jobs together must write each byte once.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.0(offset, bytes)
    }
}

type Make = dyn Fn(usize, &Out<'_>) -> Result<()> + Send + Sync;

pub struct Part {
    pub size: usize,
    pub(crate) jobs: usize,
    /// The most bytes that a job holds.
    pub(crate) memory: usize,
    pub(crate) make: Box<Make>,
}

impl Part {
    pub fn new(size: usize, jobs: usize, make: impl Fn(usize, &Out<'_>) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { size, jobs, memory: JOB_VALUES * BYTES_PER_VALUE, make: Box::new(make) }
    }

    /// Says how many values a job holds, which limits how many run at once.
    pub fn holding(self, values: usize) -> Self {
        Self { memory: values * BYTES_PER_VALUE, ..self }
    }

    pub fn bytes(bytes: Vec<u8>) -> Self {
        Self::new(bytes.len(), 1, move |_, out| out.write(0, &bytes))
    }

    pub fn blob(blob: Blob) -> Self {
        const PIECE: usize = 4 * JOB_VALUES;
        Self::new(blob.len(), blob.len().div_ceil(PIECE), move |job, out| {
            let mut bytes = vec![0; PIECE.min(blob.len() - job * PIECE)];
            blob.read_at(job * PIECE, &mut bytes)?;
            out.write(job * PIECE, &bytes)
        })
    }

    /// Plain rows, in a format that has no scales beside them. A matrix that is in it already is copied.
    pub fn encoded(matrix: &Matrix, format: Format) -> Self {
        let (own, height, width) = (matrix.clone(), band_height(matrix), format.row_bytes(matrix.cols));
        let part = Self::new(matrix.rows * width, matrix.rows.div_ceil(height), move |job, out| {
            let rows = band(&own, height, job);
            out.write(rows.start * width, &encoded(&own, rows, format, 1.0)?.data)
        });
        part.holding(height * matrix.cols)
    }

    /// Floats, column by column. One job holds them all.
    pub fn transposed(matrix: &Matrix, format: Format) -> Self {
        let (own, height, size) = (matrix.clone(), band_height(matrix), format.row_bytes(matrix.rows * matrix.cols));
        let part = Self::new(size, 1, move |_, out| {
            let (mut columns, bytes) = (vec![0; size], format.block_bytes());
            for rows in (0..own.rows.div_ceil(height)).map(|job| band(&own, height, job)) {
                let data = encoded(&own, rows.clone(), format, 1.0)?.data;
                for (col, column) in columns.chunks_mut(own.rows * bytes).enumerate() {
                    let values = data[col * bytes..].chunks(own.cols * bytes).flat_map(|row| &row[..bytes]);
                    column[rows.start * bytes..].iter_mut().zip(values).for_each(|(out, byte)| *out = *byte);
                }
            }
            out.write(0, &columns)
        });
        part.holding(height * matrix.cols + size / BYTES_PER_VALUE)
    }

    /// A part that is made from a matrix, `height` rows at a time. `make` gets the first row's number and the values.
    pub fn bands(
        matrix: &Matrix,
        height: usize,
        size: usize,
        make: impl Fn(usize, &[f32], &Out<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let own = matrix.clone();
        let part = Self::new(size, matrix.rows.div_ceil(height), move |job, out| {
            let rows = band(&own, height, job);
            make(rows.start, &views::read(&own, rows)?, out)
        });
        part.holding(height.min(matrix.rows) * matrix.cols)
    }
}

/// Some rows in a format, from a multiple of FP8's blocks on. `global_scale` is for NVFP4 that has to be encoded.
pub fn encoded(matrix: &Matrix, rows: Range<usize>, format: Format, global_scale: f32) -> Result<Encoded> {
    let (data, values) = views::read_both(matrix, rows.clone())?;
    if format == matrix.format {
        let [from, to] = [rows.start, rows.end].map(|row| format.scale_count(row, matrix.cols));
        return Ok(Encoded { data, scales: matrix.scales[from..to].into() });
    }
    if format == Format::F16 && encode::largest(&values) > half::f16::MAX.to_f32() {
        let (name, largest) = (views::name(matrix), encode::largest(&values));
        return Err(Error::new(format_args!("tensor {name} reaches {largest}, which f16 cannot hold; use bf16")));
    }
    let mut encoded = encode::rows(format, &values, matrix.cols, global_scale);
    encode::keep_codes(matrix.format, &data, format, &mut encoded.data);
    Ok(encoded)
}

/// The same for FP8, NVFP4 or MXFP4 as safetensors hold them: the codes, and the bytes of the block scales. FP8's are F32.
pub fn encoded_split(
    matrix: &Matrix,
    rows: Range<usize>,
    format: Format,
    global_scale: f32,
) -> Result<(Vec<u8>, Vec<u8>)> {
    let Encoded { data, scales } = encoded(matrix, rows, format, global_scale)?;
    Ok(match format {
        Format::Fp8Block => (data, scales.iter().flat_map(|scale| scale.to_le_bytes()).collect()),
        _ => encode::split_blocks(format, &data),
    })
}

/// How many rows make a job: a whole number of FP8's blocks.
pub fn band_height(matrix: &Matrix) -> usize {
    (JOB_VALUES / matrix.cols).max(1).next_multiple_of(FP8_BLOCK)
}

pub fn band(matrix: &Matrix, height: usize, job: usize) -> Range<usize> {
    job * height..matrix.rows.min((job + 1) * height)
}
