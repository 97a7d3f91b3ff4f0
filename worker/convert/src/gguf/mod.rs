//! One GGUF file, as llama.cpp's converter and quantizer would make it.

mod mix;
mod tokenizer;

use spillway_checkpoint::gguf::writer::{self, ALIGNMENT, Entry, Metadata};
use spillway_checkpoint::{Fusion, GgufModel, MinPrecision, Weight};
use spillway_ir::{Format, Matrix, Op};
use spillway_models::gguf::Writer;

pub use self::mix::MIXES;
use self::mix::Recipe;
use crate::canonical::{EMBEDDING, LM_HEAD, MTP_PREFIX, expert_parts, with_value_heads};
use crate::part::{File, Part};
use crate::plan::TypeRequest;
use crate::{CanonicalModel, Error, Planner, Result, encode, views};

/// `general.file_type`, by the type of most matrices.
const FILE_TYPES: [(Format, u32); 11] = [
    (Format::F32, 0),
    (Format::F16, 1),
    (Format::Q4_0, 2),
    (Format::Q4_1, 3),
    (Format::Q8_0, 7),
    (Format::Q5_0, 8),
    (Format::Q5_1, 9),
    (Format::Q4K, 14),
    (Format::Q5K, 16),
    (Format::Q6K, 18),
    (Format::Bf16, 32),
];

pub fn lay_out(source: &CanonicalModel, planner: &mut Planner<'_>) -> Result<Vec<File>> {
    let schema = source.schema();
    let stem = stem(&source.name);
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", schema.gguf.name);
    metadata.set("general.type", "model");
    metadata.set("general.name", stem.as_str());
    metadata.set("general.quantization_version", 2_u32);
    let mix = MIXES.into_iter().find(|(name, ..)| name.eq_ignore_ascii_case(&planner.options.format));
    let of_format = || FILE_TYPES.iter().find(|it| it.0 == planner.format).map(|it| it.1);
    metadata.set_any("general.file_type", mix.map(|(.., mix)| mix as u32).or_else(of_format));
    let (CanonicalModel { model, checkpoint, weights, .. }, mut notes) = (source, Vec::new());
    let keys = Writer { model, checkpoint, weights, keys: &mut metadata, notes: &mut notes, constants: Vec::new() };
    let constants = keys.write().map_err(Error::new)?;
    notes.into_iter().for_each(|note| planner.note(note));
    tokenizer::describe(source, &mut metadata, planner)?;

    let mut fusions = (schema.fusions)(&source.config)?;
    fusions.retain(|fusion| schema.gguf.fused.contains(&fusion.name));
    let mut tensors = Tensors { source, fusions, recipe: None, entries: Vec::new(), parts: Vec::new() };
    let names = source.groups().into_iter().map(|group| tensors.name(&group[0].name));
    tensors.recipe = mix.map(|(_, main, mix)| Recipe::new(mix, main, source, names));
    for (canonical, values) in constants {
        let (name, bytes) = (tensors.name(&canonical), values.iter().flat_map(|it| it.to_le_bytes()).collect());
        tensors.push(Entry { name, shape: vec![values.len()], format: Format::F32 }, vec![Part::bytes(bytes)]);
    }
    source.groups().into_iter().try_for_each(|group| tensors.add(group, planner))?;
    let header = Part::bytes(writer::encode(&metadata, &tensors.entries).map_err(Error::new)?);
    let name = format!("{stem}-{}.gguf", mix.map_or(planner.format.name(), |(name, ..)| name).to_uppercase());
    Ok(vec![File { name, parts: [header].into_iter().chain(tensors.parts).collect() }])
}

/// A model's name without its owner and any type, in letters that every file system takes.
fn stem(name: &str) -> String {
    const MAX_CHARS: usize = 60;
    let name = name.rsplit('/').next().unwrap_or(name).split(':').next().unwrap_or_default().trim_end_matches(".gguf");
    let is_type = |end: &str| {
        let end = end.to_lowercase();
        end == "gguf" || Format::ALL.iter().any(|format| end.starts_with(format.name()))
    };
    let name = name.rsplit_once(['-', '.']).filter(|(_, end)| is_type(end)).map_or(name, |(start, _)| start);
    let plain = |letter: char| if letter.is_alphanumeric() || "._".contains(letter) { letter } else { '-' };
    let stem: String = name.chars().take(MAX_CHARS).map(plain).collect();
    // A folder's search for its model passes over the files that are named as companions of one.
    let is_companion = GgufModel::among([format!("{}-F32.gguf", stem.trim_matches(['.', '-'])).as_str()]).is_empty();
    Some(stem.trim_matches(['.', '-'])).filter(|stem| !stem.is_empty() && !is_companion).unwrap_or("model").into()
}

struct Tensors<'a> {
    source: &'a CanonicalModel,
    fusions: Vec<Fusion>,
    recipe: Option<Recipe>,
    entries: Vec<Entry>,
    parts: Vec<Part>,
}

impl<'a> Tensors<'a> {
    fn name(&self, canonical: &str) -> String {
        if canonical.ends_with(".ngram_embedding.weight") {
            return "per_layer_token_embd.weight".into();
        }
        self.source.schema().gguf.tensor_name(canonical, self.source.model.layers())
    }

    fn push(&mut self, entry: Entry, parts: Vec<Part>) {
        let padding = entry.size().next_multiple_of(ALIGNMENT) - entry.size();
        self.parts.extend(parts.into_iter().chain([Part::bytes(vec![0; padding])]));
        self.entries.push(entry);
    }

    fn add(&mut self, mut group: Vec<&'a Weight>, planner: &mut Planner<'_>) -> Result<()> {
        let first = group[0];
        let (name, matrices) = match first.name.strip_prefix(MTP_PREFIX) {
            Some("fc_hidden.weight") => return Ok(()),
            Some("fc_embedding.weight") => {
                group.push(self.source.weight("mtp.fc_hidden.weight")?);
                (self.name("mtp.fc.weight"), vec![views::beside(&first.matrix, &group[1].matrix)])
            }
            _ if let Some(fused) = self.source.fused(first, &self.fusions)? => {
                if fused.members[0].name != first.name {
                    return Ok(());
                }
                group = fused.members;
                (self.name(&fused.name), vec![fused.matrix])
            }
            _ => {
                let name = self.name(&first.name);
                let matrices = group.iter().map(|weight| self.as_stored(weight, &name)).collect();
                (name, matrices)
            }
        };
        let Matrix { rows, cols, .. } = matrices[0];
        let is_flat = first.is_vector && rows == 1 || name.contains("ffn_gate_inp_shexp");
        let experts = expert_parts(&first.name).map(|_| group.len());
        let shape = Vec::from_iter(experts.into_iter().chain((!is_flat).then_some(rows)).chain([cols]));
        let mut shape = self.mamba_shape(first).unwrap_or(shape);
        if name.contains(".attn_k_b.") || name.contains(".attn_v_b.") {
            let heads = self.source.config.size("num_attention_heads", None)?;
            shape = vec![heads, rows / heads, cols];
        }

        let is_output = first.name == if self.source.get(LM_HEAD).is_some() { LM_HEAD } else { EMBEDDING };
        let (wanted, why) = if first.is_vector || MinPrecision::of(&first.name) == Some(MinPrecision::Unquantized) {
            (Format::F32, Some("small tensors are F32 in GGUF"))
        } else if let Some(format) = self.recipe.as_ref().and_then(|recipe| recipe.exception(&name)) {
            (format, Some("llama.cpp's mix gives it more bits"))
        } else if is_output && planner.format.row_bytes(256) < Format::Q6K.row_bytes(256) {
            (Format::Q6K, Some("the output head's errors go straight into the logits"))
        } else {
            (planner.format, None)
        };
        // The two halves of a draft head's projection are used apart, so no block may span them.
        let span = if name.contains(".eh_proj.") { cols / 2 } else { 0 };
        let types = [Format::Bf16].into_iter().chain(Format::ALL.iter().copied()).filter(|&format| {
            let is_made = encode::supports(format) || matrices.iter().all(|matrix| matrix.format == format);
            is_made && !format.is_int4() && format.scale_count(1, 1) == 0 && span.is_multiple_of(format.block_cols())
        });
        let allowed = if first.is_vector || is_flat { vec![Format::F32] } else { types.collect() };
        let format = planner.choose(TypeRequest {
            name: &name,
            weights: &group,
            shape: &shape,
            wanted,
            why,
            allowed: &allowed,
        })?;
        self.push(Entry { name, shape, format }, matrices.iter().map(|it| Part::encoded(it, format)).collect());
        Ok(())
    }

    /// Mamba2's vectors that llama.cpp takes as matrices.
    fn mamba_shape(&self, weight: &Weight) -> Option<Vec<usize>> {
        let leaf = weight.name.split_once(".mixer.")?.1;
        let op = self.source.program.ops.iter().find_map(|op| if let Op::Mamba2(op) = op { Some(op) } else { None })?;
        match leaf {
            "A_log" | "D" => Some(vec![op.heads, 1]),
            "norm.weight" => Some(vec![op.groups, op.width() / op.groups]),
            _ => None,
        }
    }

    /// What llama.cpp's kernels want of a weight in place of transformers' form.
    fn as_stored(&self, weight: &Weight, name: &str) -> Matrix {
        let schema = self.source.schema();
        let matrix = match self
            .source
            .delta()
            .filter(|delta| schema.gguf.interleaved_value_heads && delta.value_heads > delta.key_heads)
        {
            Some(delta) => {
                let groups = delta.value_heads / delta.key_heads;
                with_value_heads(weight, delta, |head| head % delta.key_heads * groups + head / delta.key_heads)
            }
            None => weight.matrix.clone(),
        };
        let pairs = schema.gguf.permuted_qk && (name.contains(".attn_q.") || name.contains(".attn_k."));
        if let Some(head) = self.source.attentions().next().filter(|_| pairs).map(|attention| attention.kv.key_dim) {
            // Dimensions that rotate together become neighbours.
            let order = (0..weight.shape[0]).map(|row| row / head * head + row % head / 2 + row % 2 * head / 2);
            return if weight.is_vector { views::columns(&matrix, order) } else { views::rows(&matrix, order) };
        }
        if name.ends_with(".ssm_a") {
            views::mapped(&matrix, |log| -log.exp())
        } else if schema.is_zero_centered(&weight.name) {
            views::mapped(&matrix, |weight| weight + 1.0)
        } else {
            matrix
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_file_is_named_after_its_model() {
        for (name, wanted) in [
            ("Qwen/Qwen3.5-0.8B", "Qwen3.5-0.8B"),
            ("unsloth/Qwen3-30B-GGUF:Q4_K_M", "Qwen3-30B"),
            ("SmolLM2.Q4_K_M.gguf", "SmolLM2"),
            ("模型 a*b", "模型-a-b"),
            (".hidden", "hidden"),
            ("mtp-test", "model"),
            ("", "model"),
        ] {
            assert_eq!(super::stem(name), wanted);
        }
    }
}
