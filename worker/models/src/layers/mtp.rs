//! Multi-token prediction (MTP) heads, which draft the tokens that the model then verifies.

use spillway_checkpoint::{Checkpoint, Result};
use spillway_ir::{
    Attention, Blob, Buf, Embed, FP8_BLOCK, Format, HyperLinear, HyperPre, LatentAttention, Linear, Matrix, Norm, Op,
    Precision, Role, Sample, TokenShift,
};

use crate::Model;
use crate::builder::{EMBEDDING, LM_HEAD, Layer, Style};

/// A head under construction, after the model's own ops. Its checkpoint is as [`Checkpoint::open_draft_head`] gives it.
struct MtpHead<'a> {
    layer: Layer<'a>,
    /// The input of the output head, for the model and for its draft head.
    state: Buf,
    sample: Sample,
    /// The projection of the last hidden state.
    of_state: Matrix,
}

/// Appends a head: one layer, built by `blocks`, over a projection of the next token's embedding and the
/// normalized hidden state.
pub fn append(
    model: &mut Model,
    head: &Checkpoint,
    style: Style,
    blocks: impl Fn(&mut Layer<'_>) -> Result<()>,
) -> Result<()> {
    let mut head = MtpHead::start(model, head, style)?;
    let layer = &mut head.layer;
    let (shift, input) = (
        TokenShift {
            input: head.state,
            precision: Precision::Bf16,
            width: layer.hidden,
            out: layer.f32_buffer(layer.hidden),
        },
        layer.bf16_buffer(layer.hidden),
    );
    layer.push(Op::TokenShift(shift.clone()));
    layer.norm("pre_fc_norm_hidden.weight", shift.out, input)?;
    layer.push(project(input, head.of_state.clone(), Model::HIDDEN, Some(1.0)));
    blocks(layer)?;
    head.finish(model, shift)
}

/// Appends a head that does the same for each residual stream as it is before the final hyper-connection.
pub fn append_hyper_connected(
    model: &mut Model,
    head: &Checkpoint,
    style: Style,
    blocks: impl Fn(&mut Layer<'_>) -> Result<()>,
) -> Result<()> {
    let mut head = MtpHead::start(model, head, style)?;
    let (layer, width) = (&mut head.layer, model.whole.buffers[Model::HIDDEN.0].width);
    let shift = TokenShift { input: Model::HIDDEN, precision: Precision::F32, width, out: layer.f32_buffer(width) };
    layer.push(Op::TokenShift(shift.clone()));
    if let Some(hyper) = style.hyper {
        hyper.post(layer, false);
    }
    layer.push(Op::HyperLinear(HyperLinear {
        input: shift.out,
        streams: width / layer.hidden,
        norm: layer.norm_weight("pre_fc_norm_hidden.weight", width)?,
        eps: layer.eps,
        weights: head.of_state.clone(),
        out: Model::HIDDEN,
    }));
    blocks(layer)?;
    head.finish(model, shift)
}

fn project(input: Buf, weights: Matrix, out: Buf, add: Option<f32>) -> Op {
    Op::Linear(Linear { input, weights: vec![weights], bias: None, out, add })
}

impl<'a> MtpHead<'a> {
    /// Takes the model's sampling off, and leaves the projection of the next token's embedding as a block's result.
    fn start(model: &Model, head: &'a Checkpoint, style: Style) -> Result<Self> {
        let mut layer = Layer::new(head, style, model.whole.clone())?;
        let hidden = layer.hidden;
        let state = layer.bf16_buffer(hidden);
        let [Op::Embed(embed), .., Op::Norm(Norm { out, .. }) | Op::HyperPre(HyperPre { out, .. }), Op::Sample(sample)] =
            &mut layer.program.ops[..]
        else {
            return Err(head.config().refuse("model_type", "it cannot take this kind of draft head"));
        };
        (*out, sample.input) = (state, state);
        let (embed, sample) = (embed.clone(), sample.clone());
        layer.program.ops.pop();
        layer.assign(Role::Target);

        let [of_token, of_state] = match head.contains("fc_hidden.weight") || head.contains("fc_embedding.weight") {
            true => {
                [head.matrix("fc_embedding.weight", hidden, hidden)?, head.matrix("fc_hidden.weight", hidden, hidden)?]
            }
            false => halves(head, &head.matrix("fc.weight", hidden, 2 * hidden)?)?,
        };
        let (table, input) = (own(head, EMBEDDING, &embed.table)?.unwrap_or(embed.table), layer.bf16_buffer(hidden));
        layer.push(Op::Embed(Embed { table, ..embed }));
        layer.norm("pre_fc_norm_embedding.weight", embed.out, input)?;
        layer.push(project(input, of_token, embed.out, None));
        Ok(Self { layer, state, sample, of_state })
    }

    /// Keeps the head's hidden state for a deeper draft, gives its ops their roles, and ends with sampling: the
    /// target's, and the head's if it has its own output.
    fn finish(self, model: &mut Model, shift: TokenShift) -> Result<()> {
        let Self { mut layer, state, sample, .. } = self;
        let output = own(layer.checkpoint, LM_HEAD, &sample.head)?;
        layer.final_norm(state)?;
        layer.push(Op::TokenShift(shift));
        layer.checkpoint.expect_all_used()?;
        let program = &mut layer.program;
        for op in &mut program.ops[program.roles.len()..] {
            program.roles.push(Role::Both);
            if let Op::Attention(Attention { drafts, .. }) | Op::LatentAttention(LatentAttention { drafts, .. }) = op {
                *drafts = true;
                break;
            }
        }
        let shared = output.is_none();
        program.ops.extend(output.map(|head| Op::Sample(Sample { head, ..sample.clone() })));
        layer.assign(Role::Draft);
        layer.push(Op::Sample(sample));
        layer.assign(if shared { Role::Both } else { Role::Target });
        model.whole = layer.program;
        Ok(())
    }
}

/// The head's own matrix in place of one of the model's, if it has one.
fn own(head: &Checkpoint, name: &str, like: &Matrix) -> Result<Option<Matrix>> {
    head.contains(name).then(|| head.matrix(name, like.rows, like.cols)).transpose()
}

/// The matrices of the first half of the columns, and of the second.
fn halves(head: &Checkpoint, matrix: &Matrix) -> Result<[Matrix; 2]> {
    let Matrix { format, rows, .. } = *matrix;
    let (cols, by_block) = (matrix.cols / 2, format == Format::Fp8Block);
    let block = if by_block { FP8_BLOCK } else { format.block_cols() };
    if !cols.is_multiple_of(block) {
        let why = format_args!("the draft head's fc is {}, whose blocks of {block} it cuts in two", format.name());
        return Err(head.config().refuse("hidden_size", why));
    }
    Ok([0, 1].map(|half| {
        let (whole, bytes, blocks) = (matrix.data.clone(), format.row_bytes(cols), cols / block);
        let data = Blob::derived(rows, bytes, move |first, out| {
            (first..).zip(out.chunks_mut(bytes)).try_for_each(|(row, out)| whole.read_at((2 * row + half) * bytes, out))
        });
        let scales = match by_block {
            true => matrix.scales.chunks(blocks).skip(half).step_by(2).flatten().copied().collect(),
            false => matrix.scales.clone(),
        };
        Matrix { cols, data, scales, ..matrix.clone() }
    }))
}
