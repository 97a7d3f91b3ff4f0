//! The pre-norm residual decoder that every architecture is, and the pieces that its blocks share.

use spillway_checkpoint::{Checkpoint, Result, Settings};
use spillway_ir::{Buf, Embed, Linear, Matrix, Norm, Op, PostNorm, Precision, Program, Role, Sample, Vector};

use crate::layers::hyper_connection::HyperConnections;
use crate::layers::rope::Rope;
use crate::{Architecture, Model};

pub const EMBEDDING: &str = "embed_tokens.weight";
pub const LM_HEAD: &str = "lm_head.weight";

/// How a family departs from the plain decoder throughout the model.
#[derive(Clone, Copy)]
pub struct Style {
    pub embedding_scale: f32,
    /// Whether embeddings pass an RMSNorm without weights.
    pub normed_embedding: bool,
    /// Multiplies what each block adds to the hidden states.
    pub residual_scale: f32,
    pub logit_scale: f32,
    pub logit_softcap: Option<f32>,
    /// Whether dense feed-forward blocks have biases.
    pub mlp_bias: bool,
    /// Hyper-connections, in place of the one residual stream and its norms.
    pub hyper: Option<HyperConnections>,
}

impl Default for Style {
    fn default() -> Self {
        Self {
            embedding_scale: 1.0,
            normed_embedding: false,
            residual_scale: 1.0,
            logit_scale: 1.0,
            logit_softcap: None,
            mlp_bias: false,
            hyper: None,
        }
    }
}

/// One layer under construction. Each block appends its ops, starting with its norm.
pub struct Layer<'a> {
    pub index: usize,
    pub checkpoint: &'a Checkpoint,
    pub hidden: usize,
    pub eps: f32,
    pub style: Style,
    pub program: Program,
    /// If set, blocks leave their results here, and not in the hidden states.
    pub branch: Option<Buf>,
}

/// Builds the embedding, then each layer through `blocks`, then the final norm and the head.
pub fn decoder(
    checkpoint: &Checkpoint,
    style: Style,
    rope: &Rope,
    blocks: impl Fn(&mut Layer<'_>) -> Result<()>,
) -> Result<Model> {
    let config = checkpoint.config();
    config.only("mlp_bias", &[style.mlp_bias])?;
    let mut layer = Layer::new(checkpoint, style, Program::default())?;
    let (hidden, vocabulary) = (layer.hidden, config.size("vocab_size", None)?);
    match style.hyper {
        Some(hyper) => hyper.declare(&mut layer.program, hidden),
        None => _ = layer.program.buffer(hidden, Precision::F32),
    }

    let (table, head) = embedding_and_head(checkpoint, vocabulary, hidden)?;
    let out = if style.normed_embedding { layer.f32_buffer(hidden) } else { layer.result() };
    layer.push(Op::Embed(Embed { table, scale: style.embedding_scale, out }));
    if style.normed_embedding {
        let (weight, eps) = (vec![1.0; hidden].into(), layer.eps);
        layer.push(Op::PostNorm(PostNorm { input: out, weight, eps, out: layer.result(), add: None }));
    }
    if let Some(hyper) = style.hyper {
        hyper.post(&mut layer, false);
    }
    let mut bounds = vec![layer.program.ops.len()];
    for index in 0..config.size("num_hidden_layers", None)? {
        layer.index = index;
        blocks(&mut layer)?;
        bounds.push(layer.program.ops.len());
    }
    let input = layer.bf16_buffer(hidden);
    layer.final_norm(input)?;
    layer.push(Op::Sample(Sample { input, head, scale: style.logit_scale, softcap: style.logit_softcap, vocabulary }));
    let (architecture, model_type) = (Architecture::of(config)?, config.get("model_type")?.unwrap_or_default());
    Ok(Model { architecture, model_type, rope: rope.clone(), vocabulary, whole: layer.program, bounds })
}

/// Tied weights may be stored under either name. If both are stored, both are used, as in transformers.
fn embedding_and_head(checkpoint: &Checkpoint, vocabulary: usize, hidden: usize) -> Result<(Matrix, Matrix)> {
    let tied = checkpoint.config().flag("tie_word_embeddings")?;
    let read = |name| checkpoint.matrix(name, vocabulary, hidden);
    if tied && checkpoint.contains(EMBEDDING) != checkpoint.contains(LM_HEAD) {
        let both = read(if checkpoint.contains(LM_HEAD) { LM_HEAD } else { EMBEDDING })?;
        return Ok((both.clone(), both));
    }
    Ok((read(EMBEDDING)?, read(LM_HEAD)?))
}

impl<'a> Layer<'a> {
    /// The first layer, to be appended to `program`.
    pub fn new(checkpoint: &'a Checkpoint, style: Style, program: Program) -> Result<Self> {
        let config = checkpoint.config();
        let (hidden, eps) = (config.size("hidden_size", None)?, config.positive("rms_norm_eps", Some(1e-6))? as f32);
        Ok(Self { index: 0, checkpoint, hidden, eps, style, program, branch: None })
    }

    /// Gives a role to the ops that have none yet.
    pub fn assign(&mut self, role: Role) {
        self.program.roles.resize(self.program.ops.len(), role);
    }

    /// A value of its own. Values come to share memory in [`Model::program`].
    pub fn f32_buffer(&mut self, width: usize) -> Buf {
        self.program.buffer(width, Precision::F32)
    }

    /// The canonical name of one of this layer's tensors or modules.
    pub fn name(&self, leaf: &str) -> String {
        format!("layers.{}.{leaf}", self.index)
    }

    pub fn push(&mut self, op: Op) {
        self.program.ops.push(op);
    }

    pub fn bf16_buffer(&mut self, width: usize) -> Buf {
        self.program.buffer(width, Precision::Bf16)
    }

    pub fn matrix(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        self.checkpoint.matrix(&self.name(&format!("{module}.weight")), rows, cols)
    }

    pub fn vector(&self, leaf: &str, shape: &[usize]) -> Result<Vector> {
        self.checkpoint.vector(&self.name(leaf), shape)
    }

    pub fn norm_weight(&self, name: &str, width: usize) -> Result<Vector> {
        let offset = f32::from(self.checkpoint.schema().is_zero_centered(name));
        Ok(self.checkpoint.vector(name, &[width])?.iter().map(|weight| weight + offset).collect())
    }

    pub fn norm(&mut self, name: &str, input: Buf, out: Buf) -> Result<()> {
        let weight = self.norm_weight(name, self.hidden)?;
        self.push(Op::Norm(Norm { input, weight, eps: self.eps, out }));
        Ok(())
    }

    /// Appends one of the layer's norms of the hidden states, and returns its bf16 result.
    pub fn normed(&mut self, norm: &str) -> Result<Buf> {
        let out = self.bf16_buffer(self.hidden);
        self.norm(&self.name(norm), Model::HIDDEN, out).map(|()| out)
    }

    /// Opens a block with its norm, or with its hyper-connection if the model has those, and returns its bf16 input.
    pub fn begin_block(&mut self, norm: &str, connection: &str) -> Result<Buf> {
        let Some(hyper) = self.style.hyper else { return self.normed(norm) };
        let out = self.bf16_buffer(self.hidden);
        hyper.pre(self, &self.name(connection), true, out).map(|()| out)
    }

    /// The buffer that a block adds its result to.
    pub fn result(&self) -> Buf {
        if self.style.hyper.is_some() { HyperConnections::RESULT } else { self.branch.unwrap_or(Model::HIDDEN) }
    }

    /// Closes a block with the op that writes its result.
    pub fn end_block(&mut self, last: Op) {
        self.push(last);
        if let Some(hyper) = self.style.hyper {
            hyper.post(self, true);
        }
    }

    /// Turns the last layer's hidden states into the input of an output head.
    pub fn final_norm(&mut self, out: Buf) -> Result<()> {
        match self.style.hyper {
            Some(hyper) => hyper.pre(self, HyperConnections::FINAL_MODULE, false, out),
            None => self.norm("norm.weight", Model::HIDDEN, out),
        }
    }

    /// Appends several projections (module and rows) of one input as one op.
    pub fn project(&mut self, input: Buf, parts: &[(&str, usize)], biased: bool) -> Result<Buf> {
        let out = self.f32_buffer(parts.iter().map(|(_, rows)| rows).sum());
        let linear = self.linear(parts, biased, input, out)?;
        self.push(Op::Linear(linear));
        Ok(out)
    }

    /// Opens a mixer, and returns its bf16 input.
    pub fn open_mixer(&mut self) -> Result<Buf> {
        self.begin_block("input_layernorm.weight", "attn_hyper_connection")
    }

    /// Opens a mixer, and appends its input projections.
    pub fn project_in(&mut self, parts: &[(&str, usize)], biased: bool) -> Result<Buf> {
        let input = self.open_mixer()?;
        self.project(input, parts, biased)
    }

    /// Closes a mixer with its output projection.
    pub fn project_out(&mut self, module: &str, biased: bool, input: Buf) -> Result<()> {
        let linear = self.linear(&[(module, self.hidden)], biased, input, self.result())?;
        // A range of layers may start here, with anything in a result that is apart from the streams.
        let add = (self.result() == Model::HIDDEN).then_some(self.style.residual_scale);
        self.end_block(Op::Linear(Linear { add, ..linear }));
        Ok(())
    }

    fn linear(&self, parts: &[(&str, usize)], biased: bool, input: Buf, out: Buf) -> Result<Linear> {
        let cols = self.program.buffers[input.0].width;
        let weights = parts.iter().map(|&(module, rows)| self.matrix(module, rows, cols)).collect::<Result<_>>()?;
        let biases = parts.iter().map(|&(module, rows)| self.vector(&format!("{module}.bias"), &[rows]));
        let bias = if biased { Some(biases.collect::<Result<Vec<_>>>()?.concat().into()) } else { None };
        Ok(Linear { input, weights, bias, out, add: None })
    }
}

/// The `layer_types` list, if there is one, checked against the kinds that the architecture implements.
pub fn layer_types(config: &Settings, supported: &[&str]) -> Result<Option<Vec<String>>> {
    layer_list(config, "layer_types", supported)
}

/// The same for any list with a kind for each layer.
pub fn layer_list(config: &Settings, key: &str, supported: &[&str]) -> Result<Option<Vec<String>>> {
    let Some(types) = config.get::<Vec<String>>(key)? else { return Ok(None) };
    let layers = config.size("num_hidden_layers", None)?;
    if types.len() != layers {
        let why = format!("it lists {} layers, but num_hidden_layers is {layers}", types.len());
        return Err(config.refuse(key, why));
    }
    match types.iter().find(|kind| !supported.contains(&kind.as_str())) {
        Some(kind) => Err(config.refuse(key, format_args!("{kind:?} layers are not supported"))),
        None => Ok(Some(types)),
    }
}

pub const SOFTCAP: &str = "final_logit_softcapping";

/// The cap on logits, unless it is absent or null.
pub fn logit_softcap(config: &Settings) -> Result<Option<f32>> {
    config.value(SOFTCAP).map(|_| Ok(config.positive(SOFTCAP, None)? as f32)).transpose()
}

/// Refuses head counts that cannot be grouped.
pub fn expect_multiple(config: &Settings, (key, count): (&str, usize), (of_key, of): (&str, usize)) -> Result<()> {
    if !count.is_multiple_of(of) {
        return Err(config.refuse(key, format_args!("it must be a multiple of {of_key}, which is {of}")));
    }
    Ok(())
}
