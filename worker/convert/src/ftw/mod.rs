//! An FTW folder, with the buffers that FreeToken 0.2 builds from the folder's `config.json`.

mod shards;
mod table;

use serde_json::{Value, json};
use spillway_checkpoint::ftw::{FUSIONS, INDEX, LAYER_FORMATS, PADDED};
use spillway_checkpoint::{FtwSchema, Weight};
use spillway_ir::{FP8_BLOCK, Format, Matrix};

use self::shards::{Kind, ShardWriter};
use crate::canonical::{LM_HEAD, MTP_PREFIX, expert_parts};
use crate::part::File;
use crate::plan::TypeRequest;
use crate::{CanonicalModel, Error, Planner, Result, folder};

/// FreeToken's own default.
const SHARD_BYTES: usize = 8 << 30;
const INDEXER: (&str, &[&str]) = ("index_qk_proj", &["q_proj", "k_proj"]);
const LARGE: &str = ".in_proj_qkvz.";
const SMALL: &str = ".in_proj_ba.";
const UNQUANTIZED: &str = "FreeToken holds it unquantized";
const PARTIAL_BLOCKS: &str = "FreeToken takes FP8 only in whole blocks of 128 × 128";

pub fn lay_out(source: &CanonicalModel, planner: &mut Planner<'_>) -> Result<Vec<File>> {
    let Some(schema) = &source.schema().ftw else {
        let (known, found) = (spillway_models::REGISTRY.ftw_model_types(), source.schema().model_type);
        return Err(Error::new(format_args!("FTW is written for {known}, and this is {found}")));
    };
    let mut writer =
        Writer { source, schema, planner, out_shards: ShardWriter::new(SHARD_BYTES), unquantized: Vec::new() };
    let mut config = folder::config(source)?;
    let mut tables = Vec::new();
    for weight in &source.weights {
        if weight.name.starts_with(MTP_PREFIX) {
            writer.planner.omit(weight, "FTW has no draft head");
        } else if weight.name.ends_with(".ngram_embedding.weight") {
            let (table, shards) = writer.table(weight, tables.len())?;
            tables.push(table);
            config["split_ngram_parts"] = shards.into();
        } else if expert_parts(&weight.name).is_none() {
            writer.dense(weight)?;
        }
    }
    let layout = writer.banks()?;
    let Writer { out_shards, unquantized, planner, .. } = writer;
    planner.note("the result is for FreeToken 0.2, and has no vision tower; 0.1 would misread it");

    if let Some(class) = schema.class {
        config["architectures"] = json!([class]);
    }
    config["dtype"] = "bfloat16".into();
    if let Some(settings) = quantization(planner.format, unquantized) {
        config["quantization_config"] = settings;
    }
    let mut files = folder::tokenizer_files(source)?;
    files.push(folder::json_file("config.json", &config));
    let (shards, mut index) = out_shards.finish();
    let names = |files: &[File]| Value::from_iter(files.iter().map(|file| file.name.clone()));
    (index["copied_metadata"], index["side_files"]) = (names(&files), names(&tables));
    (index["quant_format"], index[LAYER_FORMATS]) = (layout.into(), Value::Null);
    index["expert_bank_num_layers"] = layout.map(|_| source.model.layers()).into();
    files.extend(tables.into_iter().chain(shards).chain([File::of_bytes(INDEX, index.to_string())]));
    Ok(files)
}

/// What makes FreeToken expect `format` in all modules but the listed ones.
fn quantization(format: Format, unquantized: Vec<String>) -> Option<Value> {
    match format {
        Format::Fp8Block => Some(json!({
            "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
            "weight_block_size": [FP8_BLOCK, FP8_BLOCK], "modules_to_not_convert": unquantized,
        })),
        Format::Nvfp4 => Some(json!({
            "quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "group_size": 16, "ignore": unquantized,
        })),
        _ => None,
    }
}

struct Writer<'a, 'b> {
    source: &'a CanonicalModel,
    schema: &'static FtwSchema,
    planner: &'a mut Planner<'b>,
    out_shards: ShardWriter,
    /// Patterns of module names, which hold whatever FreeToken puts before `layers`.
    unquantized: Vec<String>,
}

impl<'a> Writer<'a, '_> {
    /// Adds a weight with those that are stacked on it, unless it is one of the latter.
    fn dense(&mut self, weight: &'a Weight) -> Result<()> {
        let Some((name, members)) = self.fusion(weight).filter(|(name, _)| !name.contains(SMALL)) else {
            return Ok(());
        };
        let format = self.choose(&name, &members)?;
        let small = name.contains(LARGE).then(|| self.source.get(&weight.name.replace("in_proj_qkv", "in_proj_b")));
        let Some((small_name, small)) = small.flatten().and_then(|small| self.fusion(small)) else {
            self.stack(&name, &members, format);
            return Ok(());
        };
        // A DeltaNet's small projections are floats, and join the large ones if those are too.
        let small_format = self.choose(&small_name, &small)?;
        if format.is_float() {
            self.stack(&name.replace(LARGE, ".in_proj."), &[members, small].concat(), format);
        } else {
            self.stack(&name, &members, format);
            self.stack(&small_name, &small, small_format);
        }
        Ok(())
    }

    /// The name of the tensor that a weight comes first in, and all that the tensor holds.
    fn fusion(&self, weight: &'a Weight) -> Option<(String, Vec<&'a Weight>)> {
        let stored = |name: &str| if name == LM_HEAD { name.into() } else { format!("model.{name}") };
        if let [role, leaf, parent] = weight.name.rsplitn(3, '.').collect::<Vec<_>>()[..] {
            let known = FUSIONS.into_iter().filter(|(fused, _)| *fused != "in_proj").chain([INDEXER]);
            for (fused, members) in known.filter(|(_, members)| members.contains(&leaf)) {
                let found = members.iter().map(|member| self.source.get(&format!("{parent}.{member}.{role}")));
                if let Some(found) = found.collect() {
                    return (members[0] == leaf).then(|| (stored(&format!("{parent}.{fused}.{role}")), found));
                }
            }
        }
        Some((stored(&weight.name), vec![weight]))
    }

    fn choose(&mut self, name: &str, members: &[&Weight]) -> Result<Format> {
        let (first, target) = (members[0], self.planner.format);
        if name.ends_with(".bias") && !(self.schema.qkv_bias && name.contains(".qkv_proj.")) {
            return Err(Error::new(format_args!("FreeToken has no place for the bias {}", first.name)));
        }
        let is_projection = name.ends_with("_proj.weight") || name.contains(LARGE);
        let is_special = [".indexer.", ".ple."].iter().any(|module| name.contains(module));
        let (wanted, why, allowed) = if name.ends_with(".A_log") || name.ends_with(".dt_bias") {
            (Format::F32, Some("FreeToken holds it in F32"), vec![Format::F32])
        } else if name != LM_HEAD && (!is_projection || is_special) {
            (Format::Bf16, Some(UNQUANTIZED), vec![Format::Bf16])
        } else if self.has_partial_blocks(members) {
            (Format::Bf16, Some(PARTIAL_BLOCKS), vec![Format::Bf16])
        } else if name == LM_HEAD {
            (Format::Bf16, Some("it is BF16 unless a rule says otherwise"), vec![Format::Bf16, target])
        } else {
            (target, None, vec![Format::Bf16, target])
        };
        self.planner.choose(TypeRequest {
            name,
            weights: members,
            shape: &shape(members),
            wanted,
            why,
            allowed: &allowed,
        })
    }

    fn has_partial_blocks(&self, weights: &[&Weight]) -> bool {
        let sizes = || weights.iter().flat_map(|weight| &weight.shape);
        self.planner.format == Format::Fp8Block && !sizes().all(|size| size.is_multiple_of(FP8_BLOCK))
    }

    fn stack(&mut self, name: &str, members: &[&Weight], format: Format) {
        let (mut shape, mut matrices) = (shape(members), Vec::from_iter(members.iter().map(|it| it.matrix.clone())));
        if name.contains(PADDED.0) {
            let (spare, cols) = (shape[0].next_multiple_of(PADDED.1) - shape[0], shape[1]);
            let zeros =
                Matrix::new(Format::Bf16, spare, cols, vec![0; Format::Bf16.row_bytes(spare * cols)].into(), [].into());
            matrices.extend(zeros);
            shape[0] += spare;
        }
        if format.is_float() && !members[0].is_vector {
            self.leave_unquantized(members.iter().map(|member| member.name.trim_end_matches(".weight")));
            self.leave_unquantized(
                name.contains(INDEXER.0).then(|| name["model.".len()..].trim_end_matches(".weight")),
            );
        }
        self.out_shards.matrices(Kind::Weight, name, &shape, matrices, format);
    }

    fn leave_unquantized<'m>(&mut self, modules: impl IntoIterator<Item = &'m str>) {
        let pattern = |module: &str| if module == "lm_head" { module.into() } else { format!("*.{module}") };
        self.unquantized.extend(modules.into_iter().map(pattern));
    }

    /// Adds the routed experts, which all take one format, and returns the name of their layout.
    fn banks(&mut self) -> Result<Option<&'static str>> {
        let groups = self.source.groups();
        let routed =
            |group: &&Vec<&Weight>| expert_parts(&group[0].name).is_some() && !group[0].name.starts_with(MTP_PREFIX);
        let groups: Vec<_> = groups.iter().filter(routed).collect();
        let Some(first) = groups.first() else { return Ok(None) };
        if groups.len() != 3 * self.source.model.layers() {
            return Err(Error::new("FreeToken needs experts in every layer, and some of this model's are dense"));
        }
        let fits = first[0].shape.iter().all(|size| size.is_multiple_of(self.planner.format.block_cols()));
        let format = if fits && !self.has_partial_blocks(first) { self.planner.format } else { Format::Bf16 };
        let (why, allowed) = (Some("all experts take one type, whose blocks must fit them"), &[format]);
        for (layer, [gates, ups, downs]) in groups.as_chunks().0.iter().enumerate() {
            let gates_and_ups = gates.iter().zip(*ups).flat_map(|(&gate, &up)| [gate, up]).collect();
            for (bank, weights) in [("gate_up", &gates_and_ups), ("down", *downs)] {
                let Matrix { rows, cols, .. } = weights[0].matrix;
                let name = &format!("{bank}#L{layer:05}");
                let shape = &[gates.len(), weights.len() / gates.len() * rows, cols];
                self.planner.choose(TypeRequest { name, weights, shape, wanted: format, why, allowed })?;
                let matrices = weights.iter().map(|weight| weight.matrix.clone()).collect();
                self.out_shards.matrices(Kind::Bank(layer), bank, shape, matrices, format);
            }
        }
        self.leave_unquantized(format.is_float().then_some("mlp.experts"));
        Ok(Some(match format {
            Format::Fp8Block => "fp8_block",
            Format::Nvfp4 => "nvfp4",
            _ => "bf16",
        }))
    }
}

/// That of weights which are stacked.
fn shape(members: &[&Weight]) -> Vec<usize> {
    [&[members.iter().map(|member| member.shape[0]).sum()], &members[0].shape[1..]].concat()
}
