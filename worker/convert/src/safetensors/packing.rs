//! Matrices as safetensors' codes and scales, which lie in tensors of their own.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use safetensors::Dtype;
use spillway_ir::{FP8_BLOCK, Format, Matrix, Ngram};

use super::container::{Entry, Stored, dtype};
use super::names::{EACH, Kind, Tensor};
use super::quantization::QuantMethod;
use crate::part::{Part, band, band_height, encoded_split};
use crate::{CanonicalModel, Result, encode, views};

/// Projections that engines run as one matrix, with one global scale, and the first of each group.
const FUSED_BY_ENGINES: [(&str, &str); 5] =
    [("k_proj", "q_proj"), ("v_proj", "q_proj"), ("up_proj", "gate_proj"), ("w3", "w1"), ("in_proj_z", "in_proj_qkv")];

/// NVFP4's scale for a group of matrices, found when the first of them is written.
#[derive(Default)]
pub struct GlobalScale {
    matrices: Vec<Matrix>,
    scale: OnceLock<Result<f32>>,
}

impl GlobalScale {
    pub fn of(matrix: Matrix) -> Self {
        Self { matrices: vec![matrix], scale: OnceLock::new() }
    }

    pub fn get(&self) -> Result<f32> {
        let find = || {
            let mut largest = 0_f32;
            for matrix in &self.matrices {
                let height = band_height(matrix);
                for job in 0..matrix.rows.div_ceil(height) {
                    largest = largest.max(encode::largest(&views::read(matrix, band(matrix, height, job))?));
                }
            }
            Ok(encode::nvfp4_global_scale(largest))
        };
        self.scale.get_or_init(find).clone()
    }
}

fn group(tensor: &Tensor<'_>, index: usize) -> (String, usize) {
    let respell = |name: String, (from, to): &(&str, &str)| name.replace(&format!(".{from}."), &format!(".{to}."));
    (FUSED_BY_ENGINES.iter().fold(tensor.name.clone(), respell), index)
}

pub fn stored(source: &CanonicalModel, tensors: &[(Tensor<'_>, Format)], method: Option<QuantMethod>) -> Vec<Stored> {
    let mut globals = HashMap::<_, GlobalScale>::new();
    for (tensor, _) in tensors.iter().filter(|(_, format)| *format == Format::Nvfp4) {
        for (index, matrix) in tensor.matrices.iter().enumerate() {
            globals.entry(group(tensor, index)).or_default().matrices.push(matrix.clone());
        }
    }
    let globals: HashMap<_, _> = globals.into_iter().map(|(key, global)| (key, Arc::new(global))).collect();
    let mut stored = Vec::new();
    for &(ref tensor, format) in tensors {
        let members = tensor.matrices.iter().enumerate().map(|(index, matrix)| Member {
            matrix: matrix.clone(),
            global: (format == Format::Nvfp4).then(|| globals[&group(tensor, index)].clone()),
        });
        let pack = |name: String, leading: &[usize], members: Vec<Member>| match method.filter(|_| !format.is_float()) {
            Some(method) => quantized(&name, leading, members, format, method),
            None => floats(name, leading, tensor, members, format),
        };
        if matches!(tensor.kind, Kind::Fused | Kind::Interleaved) {
            stored.push(pack(tensor.name.clone(), &[tensor.matrices.len()], members.collect()));
        } else {
            let name = |index: usize| tensor.name.replace(EACH, &index.to_string());
            stored.extend(members.enumerate().map(|(index, member)| pack(name(index), &[], vec![member])));
        }
        if tensor.kind == Kind::Table {
            stored.extend(stored_constants(source, tensor));
        }
    }
    stored
}

struct Member {
    matrix: Matrix,
    global: Option<Arc<GlobalScale>>,
}

impl Member {
    /// NVFP4 that is copied keeps its own.
    fn global_scale(&self) -> Result<f32> {
        match &self.global {
            Some(_) if self.matrix.format == Format::Nvfp4 => Ok(self.matrix.scales[0]),
            Some(global) => global.get(),
            None => Ok(1.0),
        }
    }
}

fn floats(name: String, leading: &[usize], tensor: &Tensor<'_>, members: Vec<Member>, format: Format) -> Stored {
    let mut shape = tensor.shape_of(&members[0].matrix);
    let transposes = tensor.kind == Kind::Interleaved && shape.len() == 2;
    let part = |Member { matrix, .. }| (if transposes { Part::transposed } else { Part::encoded })(&matrix, format);
    if transposes {
        shape.reverse();
    }
    let entry = Entry::new(name, dtype(format), [leading, &shape].concat());
    Stored { entries: vec![entry], parts: members.into_iter().map(part).collect() }
}

/// Matrices of one size: any global scales, then all block scales, then all codes.
fn quantized(name: &str, leading: &[usize], mut members: Vec<Member>, format: Format, method: QuantMethod) -> Stored {
    for Member { matrix, .. } in &mut members {
        // The tensor has room for one global scale, and stores its reciprocal.
        if matrix.format == Format::Nvfp4 && !views::only_scale(matrix).is_some_and(|scale| scale.recip().is_normal()) {
            *matrix = views::span(matrix, 0..matrix.rows);
        }
    }
    let Matrix { rows, cols, .. } = members[0].matrix;
    let entry =
        |suffix: &str, dtype, last: &[usize]| Entry::new([name, suffix].concat(), dtype, [leading, last].concat());
    let (scales, codes) = match (format, method) {
        (Format::Fp8Block, _) => {
            let suffix = if method == QuantMethod::Fp8 { "_scale_inv" } else { "_scale" };
            let grid = [rows, cols].map(|size| size.div_ceil(FP8_BLOCK));
            (entry(suffix, Dtype::F32, &grid), entry("", Dtype::F8_E4M3, &[rows, cols]))
        }
        (_, QuantMethod::Mxfp4) => {
            (entry("_scales", Dtype::U8, &[rows, cols / 32]), entry("_blocks", Dtype::U8, &[rows, cols / 32, 16]))
        }
        _ => {
            let (dtype, group) = if format == Format::Nvfp4 { (Dtype::F8_E4M3, 16) } else { (Dtype::U8, 32) };
            (entry("_scale", dtype, &[rows, cols / group]), entry("_packed", Dtype::U8, &[rows, cols / 2]))
        }
    };
    let globals = (format == Format::Nvfp4).then(|| entry("_global_scale", Dtype::F32, &[1]));
    let scales_start = globals.as_ref().map_or(0, Entry::size);
    let codes_start = scales_start + scales.size();
    let (scale_bytes, code_bytes) = (scales.size() / members.len(), codes.size() / members.len());

    let height = band_height(&members[0].matrix);
    let bands = rows.div_ceil(height);
    let part = Part::new(codes_start + codes.size(), members.len() * bands, move |job, out| {
        let (index, member) = (job / bands, &members[job / bands]);
        let (own, global) = (band(&member.matrix, height, job % bands), member.global_scale()?);
        let (codes, scales) = encoded_split(&member.matrix, own.clone(), format, global)?;
        let scales_before = match format {
            Format::Fp8Block => format.scale_count(own.start, cols) * size_of::<f32>(),
            _ => own.start * (scale_bytes / rows),
        };
        if format == Format::Nvfp4 && own.start == 0 {
            out.write(index * size_of::<f32>(), &global.recip().to_le_bytes())?;
        }
        out.write(scales_start + index * scale_bytes + scales_before, &scales)?;
        out.write(codes_start + index * code_bytes + own.start * (code_bytes / rows), &codes)
    });
    Stored { entries: globals.into_iter().chain([scales, codes]).collect(), parts: vec![part.holding(height * cols)] }
}

/// The tensors from which the rows of an n-gram table are found, by the last part of their names.
pub fn hash_constants(ngram: &Ngram) -> [(&'static str, Vec<u64>); 3] {
    [
        ("layer_multipliers", ngram.multipliers.clone()),
        ("ngram_heads_offsets", ngram.heads.iter().map(|rows| rows.start.into()).collect()),
        ("ngram_heads_vocab_sizes", ngram.heads.iter().map(|rows| rows.len() as u64).collect()),
    ]
}

fn stored_constants(source: &CanonicalModel, table: &Tensor<'_>) -> Vec<Stored> {
    let module = table.name.split(".ngram_embedding.").next().unwrap_or_default();
    let own =
        source.ngrams().filter(|(name, _)| *name == table.weights[0].name).flat_map(|(_, ngram)| hash_constants(ngram));
    let store = |(leaf, numbers): (&str, Vec<u64>)| Stored {
        entries: vec![Entry::new(format!("{module}.{leaf}"), Dtype::I64, vec![numbers.len()])],
        parts: vec![Part::bytes(numbers.iter().flat_map(|number| number.to_le_bytes()).collect())],
    };
    own.map(store).collect()
}
