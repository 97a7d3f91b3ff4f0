//! FastFlowLM's Q4NX. Its NPU kernels are compiled for one type of each tensor, so the mixture is theirs.

use ::safetensors::Dtype;
use serde_json::{Value, json};
use spillway_checkpoint::q4nx::{FILE, Order, TILE_COLS, TILE_ROWS, Tile, pack};
use spillway_checkpoint::{Q4nxSchema, Weight};
use spillway_ir::{Format, Matrix};

use crate::canonical::{CanonicalModel, EMBEDDING, LM_HEAD, MTP_PREFIX};
use crate::part::{File, Part, band, band_height};
use crate::plan::{Planner, TypeRequest};
use crate::safetensors::{Entry, dtype, header};
use crate::{Error, Result, encode, folder, views};

const AS_PUBLISHED: &str = "as in FastFlowLM's own builds";

pub fn lay_out(source: &CanonicalModel, planner: &mut Planner<'_>) -> Result<Vec<File>> {
    let Some(schema) = &source.schema().q4nx else {
        let ([titles, types], found) = (spillway_models::REGISTRY.q4nx_models(), source.schema().model_type);
        return Err(Error::new(format_args!(
            "Q4NX is written for the dense {titles} models ({types}), and this is {found}"
        )));
    };
    if source.config.get("attention_bias")? == Some(true) {
        return Err(source.config.refuse("attention_bias", "Q4NX has no place for attention's biases").into());
    }
    let order = planner.options.q4nx_order.unwrap_or_default();
    let mut writer = Writer { source, schema, planner, order, tensors: Vec::new() };
    for weight in &source.weights {
        writer.add(weight)?;
    }
    let Writer { mut tensors, planner, .. } = writer;
    planner.note(match order {
        Order::P16 => {
            "the element order is p16, as in FastFlowLM's builds for 0.9.45; later ones take --q4nx-order p32"
        }
        Order::P32 => {
            "the element order is p32, as in FastFlowLM's later builds; those for 0.9.45 take --q4nx-order p16"
        }
    });
    planner.note("no NPU has run a file from this converter");
    if !planner.options.rules.is_empty() {
        planner.note("FastFlowLM may not load other types than its own builds have, and exits without a word if so");
    }

    // The order of the safetensors library, which keeps every tensor aligned.
    tensors.sort_by(|(one, _), (other, _)| (other.dtype, &one.name).cmp(&(one.dtype, &other.name)));
    let (entries, parts): (Vec<_>, Vec<_>) = tensors.into_iter().unzip();
    let parts = [Part::bytes(header(&entries, None))].into_iter().chain(parts).collect();
    let mut files = settings(source, order)?;
    files.push(File { name: FILE.into(), parts });
    Ok(files)
}

/// FastFlowLM reads the model's sizes from the top of `config.json`, and stops only at `tokenizer_config.json`'s ids.
fn settings(source: &CanonicalModel, order: Order) -> Result<Vec<File>> {
    const TOKENIZER: &str = "tokenizer_config.json";
    let mut files = folder::tokenizer_files(source)?;
    let own = files.iter().find(|file| file.name == TOKENIZER).map(File::to_bytes).transpose()?.unwrap_or_default();
    let own = serde_json::from_str(String::from_utf8_lossy(&own).trim_start_matches('\u{feff}'));
    let mut tokenizer = Value::Object(own.unwrap_or_default());
    tokenizer["eos_token_id"] = json!(source.metadata.stop_ids);
    let mut config = folder::config(source)?;
    config["flm_version"] = if order == Order::P16 { "0.9.45" } else { "1.0.2" }.into();
    files.retain(|file| file.name != TOKENIZER);
    files.extend([folder::json_file(TOKENIZER, &tokenizer), folder::json_file("config.json", &config)]);
    Ok(files)
}

struct Writer<'a, 'b> {
    source: &'a CanonicalModel,
    schema: &'static Q4nxSchema,
    planner: &'a mut Planner<'b>,
    order: Order,
    tensors: Vec<(Entry, Part)>,
}

impl Writer<'_, '_> {
    fn add(&mut self, weight: &Weight) -> Result<()> {
        let (Weight { name, matrix, shape, .. }, config) = (weight, &self.source.config);
        let (stored, ends) = (self.schema.stored_name(name), |end: &str| name.ends_with(end));
        if name.starts_with(MTP_PREFIX) {
            self.planner.omit(weight, "Q4NX has no draft head");
            Ok(())
        } else if name == EMBEDDING {
            self.floats(stored, weight, matrix, shape, Format::Bf16)?;
            if self.source.get(LM_HEAD).is_some() {
                Ok(())
            } else {
                self.tiles(LM_HEAD.into(), weight, matrix, Format::Q8_0)
            }
        } else if ends("A_log") {
            self.floats(stored, weight, &views::mapped(matrix, |log| -log.exp()), shape, Format::F32)
        } else if ends("dt_bias") {
            self.floats(stored, weight, matrix, shape, Format::F32)
        } else if ends("conv1d.weight") {
            self.floats(stored, weight, &views::transposed(matrix), &[matrix.cols, matrix.rows], Format::Bf16)
        } else if self.source.schema().is_zero_centered(name) {
            self.floats(stored, weight, &views::mapped(matrix, |weight| weight + 1.0), shape, Format::Bf16)
        } else if weight.is_vector {
            self.floats(stored, weight, matrix, shape, Format::Bf16)
        } else if let Some(copy) = self.schema.copy_name(name) {
            self.floats(copy, weight, matrix, shape, Format::Bf16)?;
            let filled = views::rows(matrix, (0..matrix.rows).cycle().take(matrix.rows.max(TILE_ROWS)));
            self.tiles_among(stored, weight, &filled, Format::Q8_0, &[Format::Q8_0])
        } else if self.source.schema().gated_attention && ends("self_attn.q_proj.weight") {
            // All queries, and then all gates.
            let width = matrix.rows / config.size("num_attention_heads", None)? / 2;
            let half = |gate| (0..matrix.rows).filter(move |row| row / width % 2 == gate);
            self.tiles(stored, weight, &views::rows(matrix, half(0).chain(half(1))), Format::Q4_1)
        } else {
            let is_q8 = name == LM_HEAD || (self.schema.is_q8)(name, shape);
            self.tiles(stored, weight, matrix, if is_q8 { Format::Q8_0 } else { Format::Q4_1 })
        }
    }

    fn choose(
        &mut self,
        name: &str,
        weight: &Weight,
        shape: &[usize],
        wanted: Format,
        allowed: &[Format],
    ) -> Result<Format> {
        self.planner.choose(TypeRequest { name, weights: &[weight], shape, wanted, why: Some(AS_PUBLISHED), allowed })
    }

    fn floats(
        &mut self,
        name: String,
        weight: &Weight,
        matrix: &Matrix,
        shape: &[usize],
        format: Format,
    ) -> Result<()> {
        let part = Part::encoded(matrix, self.choose(&name, weight, shape, format, &[format])?);
        self.tensors.push((Entry { name, dtype: dtype(format), shape: shape.into() }, part));
        Ok(())
    }

    fn tiles(&mut self, name: String, weight: &Weight, matrix: &Matrix, wanted: Format) -> Result<()> {
        self.tiles_among(name, weight, matrix, wanted, &[Format::Q4_1, Format::Q8_0])
    }

    fn tiles_among(
        &mut self,
        name: String,
        weight: &Weight,
        matrix: &Matrix,
        wanted: Format,
        allowed: &[Format],
    ) -> Result<()> {
        let kind = |format| if format == Format::Q8_0 { Tile::Q8_0 } else { Tile::Q4_1 };
        let shape =
            |format| vec![matrix.rows.div_ceil(TILE_ROWS), matrix.cols.div_ceil(TILE_COLS), kind(format).bytes()];
        let format = self.choose(&name, weight, &shape(wanted), wanted, allowed)?;
        self.planner.reshape(shape(format));
        self.tensors
            .push((Entry { name, dtype: Dtype::I8, shape: shape(format) }, tiled(matrix, kind(format), self.order)));
        Ok(())
    }
}

/// Zeros fill the last tiles. A matrix that has the tiles' type already keeps its codes.
fn tiled(matrix: &Matrix, kind: Tile, order: Order) -> Part {
    let (matrix, format, height) = (matrix.clone(), kind.format(), band_height(matrix));
    let width = format.row_bytes(matrix.cols.next_multiple_of(TILE_COLS));
    Part::new(matrix.rows.next_multiple_of(TILE_ROWS) * width, matrix.rows.div_ceil(height), move |job, out| {
        let rows = band(&matrix, height, job);
        let (stored, values) = views::read_both(&matrix, rows.clone())?;
        let (mut blocks, mut row) = (vec![0; rows.len().next_multiple_of(TILE_ROWS) * width], Vec::new());
        let sources = stored.chunks(stored.len() / rows.len()).zip(values.chunks(matrix.cols));
        for (blocks, (stored, values)) in blocks.chunks_mut(width).zip(sources) {
            if matrix.format == format {
                blocks[..stored.len()].copy_from_slice(stored);
            } else {
                values.clone_into(&mut row);
                row.resize(matrix.cols.next_multiple_of(TILE_COLS), 0.0);
                encode::blocks(format, &row, blocks);
            }
        }
        let mut tiles = vec![0; blocks.len()];
        for (blocks, tiles) in blocks.chunks(TILE_ROWS * width).zip(tiles.chunks_mut(TILE_ROWS * width)) {
            pack(kind, order, blocks, tiles);
        }
        out.write(rows.start * width, &tiles)
    })
}
