//! Multi-token prediction heads, which draft the tokens that the model then verifies.

use spillway_backend::{Blob, Buf, Carry, Embed, FP8_BLOCK, Format, Linear, Matrix, Norm, Op, Precision, Role, Sample};
use spillway_checkpoint::{Checkpoint, Result};

use crate::Model;
use crate::builder::{EMBEDDING, HEAD, Layer, Style};

/// Appends Qwen3.5's head: one layer, built by `blocks`, over a projection of the next token's embedding and the
/// normalized hidden state. `head` is as [`Checkpoint::open_head`] gives it.
pub fn append(
    model: &mut Model,
    head: &Checkpoint,
    style: Style,
    blocks: impl Fn(&mut Layer<'_>) -> Result<()>,
) -> Result<()> {
    let mut layer = Layer::new(head, style, model.whole.clone())?;
    let (hidden, vocabulary) = (layer.hidden, model.vocabulary);
    // The blocks' own buffers are found first, so they leave this one alone.
    let state = layer.program.buffer(hidden, Precision::Operand);
    let [Op::Embed(embed), .., Op::Norm(norm), Op::Sample(sample)] = &mut layer.program.ops[..] else {
        return Err(head.config().refuse("model_type", "it cannot take this kind of draft head"));
    };
    (norm.out, sample.input) = (state, state);
    let (embed, sample) = (embed.clone(), sample.clone());
    let own = |name| head.contains(name).then(|| head.matrix(name, vocabulary, hidden)).transpose();
    let (table, output) = (own(EMBEDDING)?.unwrap_or(embed.table), own(HEAD)?);
    layer.program.ops.pop();
    layer.assign(Role::Target);

    let [of_token, of_state] = halves(head, &head.matrix("fc.weight", hidden, 2 * hidden)?)?;
    let project =
        |input, weights, add| Op::Linear(Linear { input, weights: vec![weights], bias: None, out: Model::HIDDEN, add });
    layer.push(Op::Embed(Embed { table, ..embed }));
    let input = layer.norm("pre_fc_norm_embedding.weight")?;
    layer.push(project(input, of_token, None));
    let carry = Carry { input: state, width: hidden, out: layer.wide(hidden) };
    layer.push(Op::Carry(carry.clone()));
    layer.push(norm_of(&layer, "pre_fc_norm_hidden.weight", carry.out, input)?);
    layer.push(project(input, of_state, Some(1.0)));
    blocks(&mut layer)?;
    layer.push(norm_of(&layer, "norm.weight", Model::HIDDEN, state)?);
    layer.push(Op::Carry(carry));
    head.expect_all_used()?;
    finish(layer, model, sample, output);
    Ok(())
}

fn norm_of(layer: &Layer<'_>, name: &str, input: Buf, out: Buf) -> Result<Op> {
    Ok(Op::Norm(Norm { input, weight: layer.norm_weight(name, layer.hidden)?, eps: layer.eps, out }))
}

/// Gives the head's ops their roles, and ends with sampling: the target's, and the head's if it has its own `output`.
pub fn finish(mut layer: Layer<'_>, model: &mut Model, sample: Sample, output: Option<Matrix>) {
    let program = &mut layer.program;
    for op in &mut program.ops[program.roles.len()..] {
        program.roles.push(Role::Both);
        if let Op::Attention(attention) = op {
            attention.drafts = true;
            break;
        }
    }
    let shared = output.is_none();
    program.ops.extend(output.map(|head| Op::Sample(Sample { head, ..sample.clone() })));
    layer.assign(Role::Draft);
    layer.push(Op::Sample(sample));
    layer.assign(if shared { Role::Both } else { Role::Target });
    model.whole = layer.program;
}

/// The matrices of the first half of the columns, and of the second.
pub fn halves(head: &Checkpoint, matrix: &Matrix) -> Result<[Matrix; 2]> {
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
        Matrix { format, rows, cols, data, scales }
    }))
}
