//! A model as transformers would hold it, whichever files it came from.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use spillway_checkpoint::{Checkpoint, Fusion, ModelMetadata, ROPE_FREQS, Schema, Settings, Weight};
use spillway_ir::{Attention, GatedDelta, Matrix, Ngram, Op, Program};
use spillway_models::Model;

use crate::{Error, Result, views};

pub const EMBEDDING: &str = "embed_tokens.weight";
pub const LM_HEAD: &str = "lm_head.weight";
/// Leads the names of a draft head's weights.
pub const MTP_PREFIX: &str = "mtp.";

pub struct CanonicalModel {
    pub path: PathBuf,
    /// What to call the model, where the output has a place for that.
    pub name: String,
    pub checkpoint: Checkpoint,
    /// With the architecture's defaults.
    pub config: Settings,
    pub metadata: ModelMetadata,
    /// Without its draft head.
    pub model: Model,
    /// All of its layers. Its ops hold the settings with their defaults resolved.
    pub program: Program,

    /// Value heads are in transformers' order, the two projections of an indexer, and of a draft head that has two, are
    /// apart, and a matrix that serves as both embedding and output is the embedding. Rotary divisors count as a setting.
    pub weights: Vec<Weight>,
    /// Why a draft head that the files hold is not among the weights.
    pub draft_head_error: Option<String>,
    /// Names the tensors that are below their precision floor.
    pub precision_warning: Option<String>,
    /// An adapter has been merged into weights that the program holds in another layout, and so without it.
    pub program_lacks_adapter: bool,
    by_name: HashMap<String, usize>,
}

impl CanonicalModel {
    /// Reads headers, vectors and the tokenizer. It refuses whatever could not be served.
    pub fn open(path: &Path) -> Result<Self> {
        let checkpoint = spillway_models::open(path)?;
        let model = Model::from_checkpoint(&checkpoint)?;
        let (metadata, config) = (checkpoint.model_metadata()?, checkpoint.config().clone());
        let program = model.program(0..model.layers(), metadata.vocabulary)?;
        let head = draft_head(&mut model.clone(), &checkpoint, path);
        let draft_head_error = head.as_ref().err().map(Error::to_string);
        let head = head.unwrap_or_default();
        let precision_warning = checkpoint.precision_warning(head.as_ref());

        let all = checkpoint.weights().into_iter().chain(head.iter().flat_map(Checkpoint::weights));
        let mut weights = Vec::new();
        for weight in all.filter(|weight| weight.name != ROPE_FREQS) {
            weights.extend(unfuse(weight, &model, &config)?);
        }
        if !weights.iter().any(|weight| weight.name == EMBEDDING) {
            weights
                .iter_mut()
                .filter(|weight| weight.name == LM_HEAD)
                .for_each(|weight| weight.name = EMBEDDING.into());
        }
        let mut source = Self {
            name: path.file_name().map_or("model".into(), |name| name.to_string_lossy().into()),
            path: path.to_owned(),
            by_name: weights.iter().enumerate().map(|(index, weight)| (weight.name.clone(), index)).collect(),
            checkpoint,
            config,
            metadata,
            model,
            program,
            weights,
            draft_head_error,
            precision_warning,
            program_lacks_adapter: false,
        };
        if let Some(delta) = source.delta().filter(|delta| delta.interleaved).cloned() {
            let groups = delta.value_heads / delta.key_heads;
            for weight in &mut source.weights {
                weight.matrix =
                    with_value_heads(weight, &delta, |head| head % groups * delta.key_heads + head / groups);
            }
        }
        Ok(source)
    }

    /// Refuses files that were given their size, but not their contents. This is apart from [`Self::open`], which also
    /// serves for headers alone.
    pub fn expect_filled(&self) -> Result<()> {
        let is_empty = |op: &Op| matches!(op, Op::Norm(norm) if norm.weight.iter().all(|&weight| weight == 0.0));
        if self.program.ops.iter().any(is_empty) {
            let why = "a norm holds only zeros, as after an interrupted download; download the weights again";
            return Err(Error::new(format_args!("{}: {why}", self.path.display())));
        }
        Ok(())
    }

    pub fn get(&self, name: &str) -> Option<&Weight> {
        self.by_name.get(name).map(|&index| &self.weights[index])
    }

    pub fn weight(&self, name: &str) -> Result<&Weight> {
        self.get(name).ok_or_else(|| Error::new(format_args!("{} has no tensor {name}", self.path.display())))
    }

    /// The first Gated DeltaNet layer. The others have the same sizes.
    pub fn delta(&self) -> Option<&GatedDelta> {
        self.program.ops.iter().find_map(|op| if let Op::GatedDelta(delta) = op { Some(delta) } else { None })
    }

    pub fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.program.ops.iter().filter_map(|op| if let Op::Attention(attention) = op { Some(attention) } else { None })
    }

    /// Each n-gram embedding, with the name of its table.
    pub fn ngrams(&self) -> impl Iterator<Item = (&str, &Ngram)> {
        self.program.ops.iter().filter_map(|op| match op {
            Op::Ngram(ngram) => Some((ngram.table.names.last()?.as_str(), ngram)),
            _ => None,
        })
    }

    pub fn schema(&self) -> &'static Schema {
        self.checkpoint.schema()
    }

    /// The tensor of one of `fusions` that a weight is a member of.
    pub fn fused(&self, weight: &Weight, fusions: &[Fusion]) -> Result<Option<Fused<'_>>> {
        let found = fusions.iter().find_map(|fusion| Some((fusion, fusion.member_of(&weight.name)?.0)));
        let Some((fusion, layer)) = found else { return Ok(None) };
        let members = fusion.members().map(|member| self.weight(&format!("{layer}{member}.weight")));
        let members = members.collect::<Result<Vec<_>>>()?;
        let stacked = views::stacked(&Vec::from_iter(members.iter().map(|member| &member.matrix)));
        let (name, matrix) = (format!("{layer}{}.weight", fusion.name), views::row_runs(&stacked, &fusion.join()));
        Ok(Some(Fused { name, members, matrix }))
    }

    /// The weights in groups that share a type: one projection of all of a layer's experts, or one other weight.
    pub fn groups(&self) -> Vec<Vec<&Weight>> {
        let (mut groups, mut places) = (Vec::<Vec<&Weight>>::new(), HashMap::new());
        for weight in &self.weights {
            let key = expert_parts(&weight.name).unwrap_or((&weight.name, ""));
            let place = *places.entry(key).or_insert(groups.len());
            groups.resize_with(groups.len().max(place + 1), Vec::new);
            groups[place].push(weight);
        }
        groups
    }

    pub fn has_draft_head(&self) -> bool {
        self.weights.last().is_some_and(|weight| weight.name.starts_with(MTP_PREFIX))
    }
}

/// Several weights that are written as one tensor.
pub struct Fused<'a> {
    /// The canonical one.
    pub name: String,
    pub members: Vec<&'a Weight>,
    pub matrix: Matrix,
}

/// For a routed expert's weight, what comes before `.mlp.experts.N.` in its name, and what comes after.
pub fn expert_parts(name: &str) -> Option<(&str, &str)> {
    let (layer, rest) = name.split_once(".mlp.experts.")?;
    Some((layer, rest.split_once('.')?.1))
}

fn draft_head(model: &mut Model, checkpoint: &Checkpoint, path: &Path) -> Result<Option<Checkpoint>> {
    let head = if model.takes_draft_head() { checkpoint.open_draft_head(path, false)? } else { None };
    let Some(head) = head else { return Ok(None) };
    model.add_draft_head(&head)?;
    ask_for_indexer(&head)?;
    Ok(Some(head))
}

/// Spillway's draft heads attend densely, but other engines use this.
fn ask_for_indexer(head: &Checkpoint) -> Result<()> {
    let name = |module: &str| format!("layers.0.self_attn.indexer.{module}.weight");
    if !head.contains(&name("q_layernorm")) {
        return Ok(());
    }
    let size = |key| head.config().size(key, None);
    let (dim, queries) = (size("indexer_head_dim")?, size("indexer_n_heads")? * size("indexer_head_dim")?);
    let projections = [("index_qk_proj", queries + dim), ("q_proj", queries), ("k_proj", dim)];
    for (module, rows) in projections.into_iter().filter(|(module, _)| head.contains(&name(module))) {
        head.matrix(&name(module), rows, size("hidden_size")?)?;
    }
    Ok(["q_layernorm", "k_layernorm"].into_iter().try_for_each(|norm| head.vector(&name(norm), &[dim]).map(drop))?)
}

/// Cuts the matrices in two that only some formats store as one.
fn unfuse(weight: Weight, model: &Model, config: &Settings) -> Result<Vec<Weight>> {
    let Matrix { rows, cols, .. } = weight.matrix;
    let part =
        |name: String, matrix: Matrix| Weight { name, shape: vec![matrix.rows, matrix.cols], matrix, ..weight.clone() };
    if let Some(module) = weight.name.strip_suffix("index_qk_proj.weight") {
        let queries = rows - config.size("indexer_head_dim", None)?;
        let sides = [("q", 0..queries), ("k", queries..rows)];
        let side = |(side, rows)| part(format!("{module}{side}_proj.weight"), views::rows(&weight.matrix, rows));
        return Ok(sides.map(side).into());
    }
    if weight.name == "mtp.fc.weight" && model.architecture.split_mtp_projection {
        let sides = [("embedding", 0..cols / 2), ("hidden", cols / 2..cols)];
        let side = |(side, cols)| part(format!("mtp.fc_{side}.weight"), views::columns(&weight.matrix, cols));
        return Ok(sides.map(side).into());
    }
    Ok(vec![weight])
}

/// A weight's matrix with value head `from(head)` in the place of each head. Most weights have no value heads.
pub fn with_value_heads(weight: &Weight, delta: &GatedDelta, from: impl Fn(usize) -> usize) -> Matrix {
    let matrix = &weight.matrix;
    let order = |before: usize, width: usize| {
        let heads = (0..delta.value_heads).flat_map(|head| {
            (0..width).map({
                let start = before + from(head) * width;
                move |index| start + index
            })
        });
        Vec::from_iter((0..before).chain(heads))
    };
    match weight.name.split_once(".linear_attn.").map(|(_, leaf)| leaf) {
        Some("in_proj_qkv.weight" | "conv1d.weight") => {
            views::rows(matrix, order(2 * delta.key_heads * delta.key_dim, delta.value_dim))
        }
        Some("in_proj_z.weight") => views::rows(matrix, order(0, delta.value_dim)),
        Some("in_proj_a.weight" | "in_proj_b.weight") => views::rows(matrix, order(0, 1)),
        Some("A_log" | "dt_bias") => views::columns(matrix, order(0, 1)),
        Some("out_proj.weight") => views::columns(matrix, order(0, delta.value_dim)),
        _ => matrix.clone(),
    }
}
