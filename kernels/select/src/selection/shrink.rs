//! Cuts a model's op down to what a probe needs: its real columns and head shapes, but few rows and experts.

use spillway_ir::{
    Attention, Embed, FP8_BLOCK, Ffn, GatedDelta, HyperLinear, Indexer, Linear, Matrix, Mlp, Moe, Ngram, Op, Result,
    Sample, SharedExpert, Vector,
};

use crate::noise::Noise;

/// A probe's sequences must outrun a sliding window, and an indexer's budget.
const WINDOW: usize = 37;
/// More than most cards' caches hold.
const HEAD_BYTES: usize = 64 << 20;

/// Equal for ops that take the same paths through a kernel.
pub fn shape(op: &Op) -> String {
    let dimensions = |matrix: &Matrix| (matrix.format, matrix.rows, matrix.cols, matrix.placement);
    let dense: Vec<_> = op.own_matrices().into_iter().map(dimensions).collect();
    let mlp = |mlp: &Mlp| format!("{:?}", (mlp.matrices().map(dimensions), mlp.biases.is_some(), mlp.activation));
    let rest = match op {
        Op::Norm(op) => op.weight.len().to_string(),
        Op::Linear(op) => format!("{:?}", (op.bias.is_some(), op.add.is_some())),
        Op::Attention(op) => {
            let extras = [op.gated, op.qk_norm.is_some(), op.window.is_some(), op.sinks.is_some(), op.drafts];
            let indexer = op.indexer.as_ref().map(|indexer| (indexer.heads, indexer.dim, indexer.group));
            format!("{:?}", (op.heads, op.kv_heads, op.head_dim, op.frequencies.len(), extras, indexer))
        }
        Op::GatedDelta(op) => {
            format!(
                "{:?}",
                (op.key_heads, op.value_heads, op.key_dim, op.value_dim, op.taps, op.interleaved, op.sigmoid_gate)
            )
        }
        Op::Moe(op) => format!("{:?}", (op.top_k, op.normalize, op.router_bias.is_some(), mlp(&op.experts[0]))),
        Op::Ffn(op) => mlp(&op.mlp),
        Op::TokenShift(op) => op.width.to_string(),
        Op::HyperPost(op) => format!("{:?}", (op.streams, op.width, op.gates.is_some())),
        Op::HyperPre(op) => format!("{:?}", (op.streams, op.gates.is_some())),
        Op::HyperLinear(op) => op.streams.to_string(),
        Op::Ngram(op) => format!("{:?}", (op.table.cols, op.heads.len(), op.depth())),
        Op::NgramGate(op) => format!("{:?}", (op.streams, op.width(), op.taps, op.dilation)),
        Op::Embed(_) | Op::Sample(_) => String::new(),
    };
    format!("{dense:?} {rest}")
}

/// `scale` multiplies the rows and experts that are kept.
pub fn shrink(op: &Op, scale: usize) -> Result<Op> {
    // Two blocks of rows, and whatever ragged edge the matrix has.
    let few_rows = |matrix: &Matrix| leading(matrix, matrix.rows.min(2 * scale * FP8_BLOCK + matrix.rows % FP8_BLOCK));
    Ok(match op {
        Op::Embed(op) => Op::Embed(Embed { table: few_rows(&op.table)?, ..*op }),
        Op::Linear(op) => {
            let weights: Vec<Matrix> = op.weights.iter().map(few_rows).collect::<Result<_>>()?;
            let rows = weights.iter().map(|matrix| matrix.rows).sum();
            Op::Linear(Linear { weights, bias: op.bias.as_ref().map(|bias| bias[..rows].into()), ..*op })
        }
        Op::Ffn(op) => Op::Ffn(Ffn { mlp: whole(&op.mlp)?, ..*op }),
        Op::Attention(op) => {
            // Trained norms and scales suit trained inputs. On noise they make scores so flat that a wrong key goes
            // unseen, or so sharp that rounding a right one fails.
            let mut noise = Noise::new(2);
            let mut norm = || -> Vector { noise.vector(op.head_dim, 1.0, 0.2) };
            let qk_norm = op.qk_norm.as_ref().map(|_| (norm(), norm()));
            let scale = 1.25 / (op.head_dim as f32).sqrt() / op.rotary_scale.powi(2).max(1.0);
            let indexer = op.indexer.as_ref().map(|indexer| Indexer {
                budget: indexer.budget.min(WINDOW.div_ceil(indexer.group)),
                query_norm: noise.vector(indexer.dim, 1.0, 0.2),
                key_norm: noise.vector(indexer.dim, 1.0, 0.2),
                ..*indexer
            });
            Op::Attention(Attention {
                indexer,
                qk_norm,
                scale,
                window: op.window.map(|window| window.min(WINDOW)),
                ..op.clone()
            })
        }
        Op::Moe(op) => {
            let count = (scale * (op.top_k + 2).next_multiple_of(8)).min(op.experts.len());
            let shared = op.shared.as_ref().map(|shared| -> Result<_> {
                Ok(SharedExpert { mlp: whole(&shared.mlp)?, gate: leading(&shared.gate, 1)? })
            });
            let experts = op.experts[..count].iter().map(whole).collect::<Result<_>>()?;
            let router_bias = op.router_bias.as_ref().map(|bias| bias[..count].into());
            Op::Moe(Moe {
                router: leading(&op.router, count)?,
                router_bias,
                experts,
                shared: shared.transpose()?,
                ..*op
            })
        }
        Op::Sample(op) => {
            let head = few_rows(&op.head)?;
            Op::Sample(Sample { vocabulary: head.rows - head.rows / 8, head, ..*op })
        }
        Op::HyperPre(op) => {
            // Trained weights may drive the sigmoids so hard that rounding a right input fails.
            let (formats, shape) = ([op.down.format, op.up.format], [op.streams, op.width(), op.down.rows]);
            let mut hyper_pre = Noise::new(2).hyper_pre(formats, shape, op.gates.is_some());
            (hyper_pre.input, hyper_pre.out, hyper_pre.eps) = (op.input, op.out, op.eps);
            hyper_pre.gates =
                hyper_pre.gates.zip(op.gates.as_ref()).map(|((weights, _), &(_, gates))| (weights, gates));
            (hyper_pre.down.placement, hyper_pre.up.placement) = (op.down.placement, op.up.placement);
            Op::HyperPre(hyper_pre)
        }
        Op::HyperLinear(op) => Op::HyperLinear(HyperLinear { weights: few_rows(&op.weights)?, ..op.clone() }),
        Op::Ngram(op) => {
            let table = few_rows(&op.table)?;
            let heads = (0..op.heads.len()).map(|head| (head % table.rows) as u32..table.rows as u32).collect();
            Op::Ngram(Ngram { table, heads, boundary: op.boundary.min(9), ..op.clone() })
        }
        Op::GatedDelta(op) => {
            // A head that forgets at once gives q·k times v, normalized. On noise q·k is sometimes next to nothing, and
            // a trained model's small eps then lets the rounding of a right q or k decide the whole head.
            let shape = [op.key_heads, op.value_heads, op.key_dim, op.value_dim];
            let GatedDelta { interleaved, sigmoid_gate, .. } = *op;
            Op::GatedDelta(GatedDelta { interleaved, sigmoid_gate, ..Noise::new(2).gated_delta(shape, op.taps) })
        }
        Op::Norm(_) | Op::TokenShift(_) | Op::HyperPost(_) | Op::NgramGate(_) => op.clone(),
    })
}

/// The op at its own size, for timing, but for its number of experts and the length of a head.
pub fn at_scale(op: &Op) -> Result<Op> {
    Ok(match op {
        Op::Moe(_) => {
            let mut op = shrink(op, 1)?;
            let [_, routed] = op.matrices_mut();
            routed.into_iter().for_each(|matrix| matrix.placement = None);
            op
        }
        Op::Sample(op) => {
            let rows = (HEAD_BYTES / op.head.format.row_bytes(op.head.cols)).next_multiple_of(FP8_BLOCK);
            let head = leading(&op.head, rows.clamp(1, op.head.rows))?;
            Op::Sample(Sample { vocabulary: op.vocabulary.min(head.rows), head, ..*op })
        }
        _ => op.clone(),
    })
}

/// This many experts of noise in the op's formats, each as small as those allow.
pub fn tiny_moe(op: &Moe, count: usize) -> Moe {
    let formats = op.experts[0].matrices().map(|matrix| matrix.format);
    let width = formats.iter().chain([&op.router.format]).map(|format| format.block_cols()).fold(64, usize::max);
    let mut noise = Noise::new(2);
    Moe {
        router: noise.matrix(op.router.format, count, width),
        router_bias: None,
        top_k: op.top_k.min(count),
        experts: noise.mlps(count, formats, width, width),
        shared: None,
        ..*op
    }
}

fn whole(mlp: &Mlp) -> Result<Mlp> {
    let [gate, up, down] = mlp.matrices().map(|matrix| leading(matrix, matrix.rows));
    Ok(Mlp { gate: gate?, up: up?, down: down?, ..mlp.clone() })
}

/// A copy of the first rows. Reading them in place would leave the file's pages in this process's memory.
fn leading(matrix: &Matrix, rows: usize) -> Result<Matrix> {
    let mut bytes = vec![0; rows * matrix.format.row_bytes(matrix.cols)];
    matrix.data.read_at(0, &mut bytes)?;
    let scales = matrix.scales[..matrix.format.scale_count(rows, matrix.cols)].into();
    let (names, placement) = (matrix.names.clone(), matrix.placement);
    Ok(Matrix { names, placement, ..Matrix::new(matrix.format, rows, matrix.cols, bytes.into(), scales)? })
}
