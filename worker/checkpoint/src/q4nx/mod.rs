//! Q4NX, FastFlowLM's format for AMD's NPUs, read as the checkpoint that it was converted from.
//!
//! The file is safetensors. Its quantized matrices are tiles, which become GGUF's blocks as they load.

mod names;
mod order;
mod tiles;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use serde_json::Value;
use spillway_ir::{Blob, Format, Matrix, MatrixView};

pub use tiles::{Order, TILE_COLS, TILE_ROWS, Tile, pack, unpack};

use crate::gguf::PreTokenizer;
use crate::safetensors::header;
use crate::safetensors::quantized::{Rows, transposed};
use crate::safetensors::tensor::Tensor;
use crate::{Checkpoint, Error, Q4nxSchema, Registry, Result, Schema, Settings, files, views};

pub const FILE: &str = "model.q4nx";
/// Q8_0 with room for offsets, which it does not have.
const BIASED_Q8: usize = 9216;
const REMEDY: &str = "convert the original model again with `spillway convert --format q4nx`";

/// The Q4NX file that a path stands for: itself, or that of a folder which has no safetensors model.
pub(crate) fn find(path: &Path) -> Option<PathBuf> {
    if !path.is_dir() {
        return path.extension().is_some_and(|end| end.eq_ignore_ascii_case("q4nx")).then(|| path.to_owned());
    }
    let has = |name: &str| files::is_listed(&path.join(name));
    (has(FILE) && !has("model.safetensors") && !has("model.safetensors.index.json")).then(|| path.join(FILE))
}

/// All tensors but the tiles become as transformers has them.
pub(crate) fn read(file: &Path, registry: &'static Registry) -> Result<Checkpoint> {
    let folder = files::folder_of(file);
    let (empty, stored) = (Checkpoint::new(folder, Settings::of_model(folder)?, registry)?, header::read(file)?);
    let Some(own) = &empty.schema.q4nx else { return Err(unsupported(&empty, &stored)) };
    let mut tensors = HashMap::new();
    for tensor in stored {
        let Some(name) = own.canonical_name(&tensor.name) else { continue };
        let tensor = restored(empty.schema, own, &name, tensor)?;
        if let Some(other) = tensors.insert(name, tensor) {
            return Err(other.refuse("is stored under two names"));
        }
    }
    if tensors.is_empty() {
        return Err(Error::new(file, format!("this file holds no language model; name {FILE} or its folder")));
    }
    let order = order::detect(own, &tensors)?;
    // A BF16 copy is more exact than its tiles.
    let copies = tensors.keys().filter_map(|name| Some((name.clone(), own.copy_key(name)?)));
    for (name, copy) in Vec::from_iter(copies) {
        if let Some(copy) = tensors.remove(&copy) {
            tensors.insert(name, copy);
        }
    }
    Ok(Checkpoint { tensors, q4nx: Some(order), ..empty })
}

/// Some published builds have the `model_type` of another architecture, which their tensors' names give away.
fn unsupported(checkpoint: &Checkpoint, stored: &[Tensor]) -> Error {
    let Checkpoint { config, registry, .. } = checkpoint;
    let is_named = |own: &Q4nxSchema| own.endings.iter().all(|(_, end)| stored.iter().any(|it| it.name.ends_with(end)));
    let is_dense = config.value("model_type").is_none_or(|name| !name.to_string().contains("moe"));
    let why = match registry.schemas.iter().find(|schema| is_dense && schema.q4nx.as_ref().is_some_and(is_named)) {
        Some(Schema { title, model_type, .. }) => {
            format!("the weights are {title}'s, so use the original model's config.json, which says {model_type:?}")
        }
        None => format!("Q4NX is supported for the dense {} models only", registry.q4nx_models()[0]),
    };
    config.refuse("model_type", why)
}

/// Undoes what conversion did to a tensor of floats.
fn restored(schema: &Schema, own: &Q4nxSchema, name: &str, tensor: Tensor) -> Result<Tensor> {
    if let Some(Tiled { kind, .. }) = Tiled::of(&tensor)? {
        Ok(Tensor { origin: Some(kind.format()), ..tensor })
    } else if name.ends_with("A_log") {
        // A positive value becomes NaN, which is refused when it is read.
        tensor.mapped(|decay| if decay == 0.0 { f32::MIN_POSITIVE } else { -decay }.ln())
    } else if schema.is_zero_centered(name) {
        tensor.mapped(|weight| weight - 1.0)
    } else if name.ends_with("conv1d.weight") {
        transposed_tensor(tensor).map(|tensor| Tensor { shape: vec![tensor.shape[0], 1, tensor.shape[1]], ..tensor })
    } else if own.copy_name(name).is_some() {
        transposed_tensor(tensor)
    } else {
        Ok(tensor)
    }
}

fn transposed_tensor(tensor: Tensor) -> Result<Tensor> {
    let &[cols @ (1..), rows @ (1..)] = &tensor.shape[..] else { return Err(tensor.refuse("must be a matrix")) };
    let transpose = if tensor.float_format()? == Format::F32 { transposed::<4> } else { transposed::<2> };
    Ok(Tensor { shape: vec![rows, cols], data: transpose(tensor.data, cols, Rows::all(rows)), ..tensor })
}

fn unusable(scale: f32) -> String {
    format!("holds the scale {scale}, which no sound weights have")
}

impl Q4nxSchema {
    /// A `tokenizer.json` with the model's own split pattern, if it has the generic one.
    pub(crate) fn corrected_tokenizer(&self, text: &[u8]) -> Option<Vec<u8>> {
        let mut tokenizer: Value = serde_json::from_slice(text).ok()?;
        let is_generic = |stage: &Value| stage["type"] == "ByteLevel" && stage["use_regex"] != false;
        *tokenizer.get_mut("pre_tokenizer").filter(|stage| is_generic(stage))? =
            PreTokenizer::named(self.pre_tokenizer)?.pre_tokenizer();
        Some(tokenizer.to_string().into_bytes())
    }
}

impl Checkpoint {
    pub(crate) fn q4nx_matrix(&self, order: Order, name: &str, rows: usize, cols: usize) -> Result<Matrix> {
        let tensor = self.tensor(name)?;
        let stored = match Tiled::of(tensor)? {
            Some(tiled) => tiled.matrix(order, rows, cols)?,
            None => {
                tensor.expect_shape(&[rows, cols])?;
                matrix(tensor, tensor.float_format()?, rows, cols, tensor.data.clone())?
            }
        };
        if !(self.schema.gated_attention && name.ends_with("self_attn.q_proj.weight")) {
            return Ok(stored);
        }
        // All queries come first and then all gates, where transformers has each head's gates after its queries.
        let heads = self.config.size("num_attention_heads", None)?;
        let width = rows / heads / 2;
        let runs = (0..heads).flat_map(|head| [head, heads + head]).map(|index| index * width..(index + 1) * width);
        Ok(views::row_runs(&stored, &Vec::from_iter(runs)))
    }
}

fn matrix(tensor: &Tensor, format: Format, rows: usize, cols: usize, data: Blob) -> Result<Matrix> {
    let matrix = Matrix::new(format, rows, cols, data, [].into());
    Ok(matrix.map_err(|error| tensor.refuse(format_args!("is unusable: {error}")))?.named(&tensor.name))
}

/// A tensor of one or more tiles.
struct Tiled<'a> {
    tensor: &'a Tensor,
    kind: Tile,
}

impl<'a> Tiled<'a> {
    fn of(tensor: &'a Tensor) -> Result<Option<Self>> {
        if tensor.dtype != Dtype::I8 {
            return Ok(None);
        }
        match tensor.shape[..] {
            [.., BIASED_Q8] => Err(tensor.refuse(format_args!(
                "has Q8_0 tiles of {BIASED_Q8} bytes, with 512 bytes of bias that the format does not have. An early \
                 mixed-precision converter wrote these, and FastFlowLM cannot load them either; {REMEDY}"
            ))),
            [(1..), (1..), bytes] if let Some(kind) = Tile::of_size(bytes) => Ok(Some(Self { tensor, kind })),
            _ => Err(tensor.refuse(format_args!(
                "has shape {:?}, but must be rows of tiles of 5120 (Q4_1), 8704 (Q8_0) or 4736 (Q4_K) bytes",
                tensor.shape
            ))),
        }
    }

    /// No weight is read.
    fn matrix(&self, order: Order, rows: usize, cols: usize) -> Result<Matrix> {
        let Self { tensor, kind } = *self;
        let (down, across) = (rows.div_ceil(TILE_ROWS), cols.div_ceil(TILE_COLS));
        let halves = [2 * across, cols.div_ceil(TILE_COLS / 2)];
        if kind == Tile::Q4_1 && tensor.shape[1] != across && halves.contains(&tensor.shape[1]) {
            return Err(tensor.refuse(format_args!(
                "has the old Q8_0 layout, with tiles of 32 × 128 padded to 5120 bytes, which later versions of \
                 FastFlowLM replaced with tiles of 8704; {REMEDY}"
            )));
        }
        tensor.expect_shape(&[down, across, kind.bytes()])?;
        let (packed, whole) = (kind.format(), cols.next_multiple_of(kind.format().block_cols()));
        // Rows that end partway through a block fit no packed format.
        let format = if whole == cols { packed } else { Format::F32 };
        let (stored, width) = (tensor.clone(), format.row_bytes(cols));
        let bands = Blob::derived(down, TILE_ROWS * width, move |first, out| {
            let (mut tiles, mut blocks) = (vec![0; across * kind.bytes()], Vec::new());
            let refuse = |scale| spillway_ir::Error::Invalid(stored.refuse(unusable(scale)).to_string());
            for (band, out) in (first..).zip(out.chunks_mut(TILE_ROWS * width)) {
                stored.data.read_at(band * tiles.len(), &mut tiles)?;
                if format == packed {
                    unpack(kind, order, &tiles, out).map_err(refuse)?;
                    continue;
                }
                blocks.resize(TILE_ROWS * packed.row_bytes(whole), 0);
                unpack(kind, order, &tiles, &mut blocks).map_err(refuse)?;
                let view = MatrixView { format: packed, rows: TILE_ROWS, cols: whole, data: &blocks, scales: &[] };
                let mut values = vec![0.0; whole];
                for (row, out) in out.chunks_mut(width).enumerate() {
                    view.decode_row(row, &mut values);
                    out.as_chunks_mut().0.iter_mut().zip(&values).for_each(|(out, value)| *out = value.to_le_bytes());
                }
            }
            Ok(())
        });
        matrix(tensor, format, rows, cols, bands.slice(0..rows * width).unwrap_or(bands))
    }
}
