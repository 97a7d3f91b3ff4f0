//! A forward pass as data: buffers, and the ops that fill them in order.

use crate::{Attention, Carry, GatedDelta, Indexer, Mlp, Moe, Op, PAGE_TOKENS, Result, Sample, ensure};

/// An index into [`Program::buffers`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Buf(pub usize);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    /// Held in f32.
    Wide,
    /// Only ever multiplied by matrices, so a back end may round it to bf16.
    Operand,
}

/// `width` activations for each row of a batch. Layers reuse buffers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Buffer {
    pub width: usize,
    pub precision: Precision,
}

/// Which steps run an op, in a program with a draft head.
///
/// The head pairs a token with the hidden state of the token before it, and scores the token after it. A step of the
/// target runs the head as far as its attention, to fill its cache. A drafting step runs all of it and nothing else, on
/// the hidden state that the last step left in the state slot, and leaves the head's own there for a deeper draft.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Target,
    Draft,
    Both,
}

impl Role {
    pub fn runs(self, drafting: bool) -> bool {
        self != if drafting { Self::Target } else { Self::Draft }
    }
}

/// A model, or a range of its layers. Without [`Op::Embed`] the caller writes the hidden states in, and without
/// [`Op::Sample`] it reads them out.
#[derive(Debug, Clone, Default)]
pub struct Program {
    pub buffers: Vec<Buffer>,
    pub ops: Vec<Op>,
    /// One for each op, or none if there is no draft head.
    pub roles: Vec<Role>,
}

impl Program {
    pub fn buffer(&mut self, width: usize, precision: Precision) -> Buf {
        self.buffers.push(Buffer { width, precision });
        Buf(self.buffers.len() - 1)
    }

    pub fn role(&self, index: usize) -> Role {
        self.roles.get(index).copied().unwrap_or(Role::Both)
    }

    pub fn has_draft_head(&self) -> bool {
        !self.roles.is_empty()
    }

    /// The indices of the draft head's ops. They lie between the model's own and the sampling that ends it.
    pub fn draft_head(&self) -> std::ops::Range<usize> {
        let trunk = self.roles.iter().take_while(|&&role| role == Role::Target).count();
        trunk..self.roles.len().saturating_sub(1).max(trunk)
    }

    /// The ops that a step runs.
    pub fn ops_of(&self, drafting: bool) -> impl Iterator<Item = &Op> {
        self.ops.iter().enumerate().filter(move |&(index, _)| self.role(index).runs(drafting)).map(|(_, op)| op)
    }

    /// Each op with the next one, where the same steps run both.
    pub fn neighbours(&self) -> impl Iterator<Item = [&Op; 2]> {
        let seconds = (1..self.ops.len()).filter(|&index| self.role(index - 1) == self.role(index));
        seconds.map(|index| [&self.ops[index - 1], &self.ops[index]])
    }

    /// How many values of a state slot its [`Carry`] ops share.
    pub fn carried(&self) -> usize {
        self.ops.iter().map(|op| if let Op::Carry(op) = op { op.width } else { 0 }).max().unwrap_or(0)
    }

    /// Whether it starts from tokens. A pipeline's later stages do not.
    pub fn embeds(&self) -> bool {
        matches!(self.ops.first(), Some(Op::Embed(_)))
    }

    /// The op that it ends with, if that draws tokens. Of a pipeline's stages, only the last has one.
    pub fn sampler(&self) -> Option<&Sample> {
        if let Some(Op::Sample(op)) = self.ops.last() { Some(op) } else { None }
    }

    /// Whether it has both of a model's ends.
    pub fn is_whole(&self) -> bool {
        self.embeds() && self.sampler().is_some()
    }

    pub fn moes(&self) -> impl Iterator<Item = &Moe> {
        self.ops.iter().filter_map(|op| if let Op::Moe(moe) = op { Some(moe) } else { None })
    }

    /// Routed experts over all layers.
    pub fn expert_count(&self) -> usize {
        self.moes().map(|moe| moe.experts.len()).sum()
    }

    /// Checks that every shape agrees. Back ends call this before loading, and their unsafe code relies on it.
    pub fn check(&self) -> Result<()> {
        ensure!(self.roles.is_empty() || self.roles.len() == self.ops.len(), "every op needs a role, if any has one");
        let ids = |op: &Op| if let Op::Sample(op) = op { Some((op.head.rows, op.vocabulary)) } else { None };
        let last = self.ops.last().and_then(ids);
        let samples_once = |drafting| Vec::from_iter(self.ops_of(drafting).filter_map(ids)) == last.as_slice();
        ensure!(
            samples_once(false) && samples_once(true),
            "every step must sample once, from the same ids, or none may"
        );
        self.ops.iter().enumerate().try_for_each(|(index, op)| {
            self.check_op(op).map_err(|error| crate::Error::Invalid(format!("op {index} ({}): {error}", op.key().op)))
        })
    }

    fn check_op(&self, op: &Op) -> Result<()> {
        use Precision::{Operand, Wide};
        match op {
            Op::Embed(op) => self.expect(op.out, op.table.cols, Wide),
            Op::Norm(op) => {
                self.expect(op.input, op.weight.len(), Wide)?;
                self.expect(op.out, op.weight.len(), Operand)
            }
            Op::Linear(op) => {
                let rows = op.weights.iter().map(|matrix| matrix.rows).sum();
                op.weights.iter().try_for_each(|matrix| self.expect(op.input, matrix.cols, Operand))?;
                ensure!(op.bias.as_ref().is_none_or(|bias| bias.len() == rows), "the bias must have {rows} values");
                self.expect(op.out, rows, Wide)
            }
            Op::Feed(op) => self.check_mlp(&op.mlp, op.input, op.out),
            Op::Attention(op) => self.check_attention(op),
            Op::GatedDelta(op) => self.check_gated_delta(op),
            Op::Moe(op) => self.check_moe(op),
            Op::Join(op) => self.check_join(op),
            Op::Mix(op) => self.check_mix(op),
            Op::StreamLinear(op) => self.check_stream_linear(op),
            Op::Ngram(op) => self.check_ngram(op),
            Op::NgramGate(op) => self.check_ngram_gate(op),
            Op::Carry(Carry { input, width, out }) => {
                ensure!(input != out, "a carry cannot write its input");
                self.expect(*input, *width, Operand).or_else(|_| self.expect(*input, *width, Wide))?;
                self.expect(*out, *width, Wide)
            }
            Op::Sample(op) => {
                let rows = op.head.rows;
                ensure!((1..=rows).contains(&op.vocabulary), "{} tokens do not fit {rows} rows", op.vocabulary);
                self.expect(op.input, op.head.cols, Operand)
            }
        }
    }

    pub(crate) fn expect(&self, buf: Buf, width: usize, precision: Precision) -> Result<()> {
        let (found, wanted) = (self.buffers.get(buf.0), Buffer { width, precision });
        ensure!(width > 0 && found == Some(&wanted), "needs {wanted:?}, but buffer {} is {found:?}", buf.0);
        Ok(())
    }

    fn check_mlp(&self, Mlp { gate, up, down, biases, .. }: &Mlp, input: Buf, out: Buf) -> Result<()> {
        ensure!((gate.rows, gate.cols) == (up.rows, up.cols), "gate and up must have one shape");
        let rows = [gate.rows, up.rows, down.rows];
        ensure!(
            biases.iter().all(|all| all.each_ref().map(|bias| bias.len()) == rows),
            "biases must have {rows:?} values"
        );
        ensure!(down.cols == up.rows, "down takes {} inputs, but up gives {}", down.cols, up.rows);
        self.expect(input, up.cols, Precision::Operand)?;
        self.expect(out, down.rows, Precision::Wide)
    }

    fn check_attention(&self, op: &Attention) -> Result<()> {
        let Attention { heads, kv_heads, head_dim, .. } = *op;
        ensure!(kv_heads > 0 && heads % kv_heads == 0, "{heads} heads cannot share {kv_heads} key heads");
        ensure!(2 * op.frequencies.len() <= head_dim, "more rotated dimensions than a head's {head_dim}");
        let norms_fit = op.qk_norm.as_ref().is_none_or(|(q, k)| q.len() == head_dim && k.len() == head_dim);
        ensure!(norms_fit, "query and key norms must have {head_dim} values");
        ensure!(op.window != Some(0), "a window cannot be empty");
        ensure!(op.sinks.iter().all(|sinks| sinks.len() == heads), "there must be a sink for each of {heads} heads");
        if let Some(Indexer { heads, dim, group, budget, query_norm, key_norm }) = &op.indexer {
            ensure!(op.window.is_none() && !op.drafts, "sparse attention has no window and does not draft");
            ensure!(*heads > 0 && *budget > 0, "an indexer needs heads and a budget");
            ensure!(PAGE_TOKENS.is_multiple_of(*group), "groups of {group} tokens do not divide a page");
            let fits = *dim >= (2 * op.frequencies.len()).max(1) && [query_norm.len(), key_norm.len()] == [*dim; 2];
            ensure!(fits, "the indexer's norms and rotated dimensions must fit its heads of {dim}");
        }
        self.expect(op.input, op.input_width(), Precision::Wide)?;
        self.expect(op.out, heads * head_dim, Precision::Operand)
    }

    fn check_gated_delta(&self, op: &GatedDelta) -> Result<()> {
        let GatedDelta { key_heads, value_heads, .. } = *op;
        ensure!(key_heads > 0 && value_heads % key_heads == 0, "{value_heads} heads cannot share {key_heads} keys");
        ensure!(op.key_dim > 0 && op.taps > 0, "keys and the convolution cannot be empty");
        let found = [op.conv.len(), op.decay.len(), op.dt_bias.len(), op.norm.len()];
        let wanted = [op.channels() * op.taps, value_heads, value_heads, op.value_dim];
        ensure!(found == wanted, "conv, decay, dt_bias and norm have {found:?} values, not {wanted:?}");
        self.expect(op.input, op.input_width(), Precision::Wide)?;
        self.expect(op.out, op.value_width(), Precision::Operand)
    }

    fn check_moe(&self, op: &Moe) -> Result<()> {
        let count = op.experts.len();
        ensure!(op.router.rows == count, "the router scores {} experts of {count}", op.router.rows);
        ensure!(op.router_bias.iter().all(|bias| bias.len() == count), "the router's bias must have {count} values");
        ensure!((1..=count).contains(&op.top_k), "cannot pick {} of {count} experts", op.top_k);
        let shape = |mlp: &Mlp| {
            let biases = mlp.biases.as_ref().map(|all| all.each_ref().map(|bias| bias.len()));
            (mlp.matrices().map(|matrix| (matrix.format, matrix.rows, matrix.cols)), biases, mlp.activation)
        };
        let first = shape(&op.experts[0]);
        ensure!(op.experts.iter().all(|mlp| shape(mlp) == first), "a layer's experts must share shape and format");
        if let Some(shared) = &op.shared {
            ensure!(shared.gate.rows == 1, "the shared expert's gate must have one row");
            self.expect(op.input, shared.gate.cols, Precision::Operand)?;
            self.check_mlp(&shared.mlp, op.input, op.out)?;
        }
        self.expect(op.input, op.router.cols, Precision::Operand)?;
        self.check_mlp(&op.experts[0], op.input, op.out)
    }
}
