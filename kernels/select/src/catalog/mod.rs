//! Every kernel that an NVIDIA card may need, and the bundle of them that a release embeds.
//!
//! The list comes from laying out ops, so it follows the back end. Portable kernels are listed for every shape, up to
//! [`MAX_COUNT`] streams and taps. Faster ones that are compiled for a shape are listed for those of published models.

#[cfg(test)]
pub(crate) mod tests;

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;
pub use spillway_gpu::aot::Architecture;
use spillway_gpu::aot::{self, Bundle, Compiled, EVERY_GENERATION, Nvrtc, Spec};
use spillway_gpu::device_query::FAULT_KERNEL;
use spillway_gpu::driver::Target;
use spillway_ir::Format::Bf16;
use spillway_ir::{
    Buf, Choices, Embed, Error, Ffn, Format, HyperPost, HyperPre, Matrix, Mlp, Noise, Norm, Op, Precision, Program,
    Result, Sample, TokenShift,
};

use crate::parity::hyper_connection::FLASH;
use crate::probe::alone;
use crate::selection::timer::CONFIG;

const MAX_COUNT: usize = 16;
const HEAD_DIMS: [usize; 5] = [256, 128, 96, 80, 64];
/// Query heads for each key head, for which the attention kernel without tensor cores is compiled.
const GQA_GROUPS: [usize; 10] = [16, 12, 8, 7, 6, 5, 4, 3, 2, 1];
/// Columns on either side of where a GEMV without tensor cores gives a row more lanes.
const WIDTHS: [usize; 2] = [256, 2048];
/// A hyper-connection is cut into more slices above 160.
const MULTIPROCESSORS: [usize; 2] = [84, 170];

/// The ops that decode a format.
fn format_ops(noise: &mut Noise, format: Format) -> [Op; 7] {
    let [streams, width, rank] = FLASH;
    let all = streams * width;
    // A hyper-connection's second matrix is too narrow for large blocks.
    let up = blank(if rank.is_multiple_of(format.block_cols()) { format } else { Bf16 }, all, rank);
    let (norm, gate_weights) = (vec![1.0; all].into(), Some(vec![0.0; streams * all].into()));
    [
        Op::Embed(Embed { table: blank(format, 1, 256), scale: 1.0, out: Buf::UNSET }),
        Op::Ngram(noise.ngram(format, [2, 1, 256])),
        Op::Linear(noise.linear(&[(format, 64)], WIDTHS[0], false, None)),
        Op::Linear(noise.linear(&[(format, 64)], WIDTHS[1], false, None)),
        ffn(format, format, WIDTHS[0]),
        ffn(format, format, WIDTHS[1]),
        Op::HyperPre(HyperPre {
            input: Buf::UNSET,
            streams,
            norm,
            eps: 1e-6,
            down: blank(format, rank, all),
            up,
            gate_weights,
            gates: Some(Buf::UNSET),
            out: Buf::UNSET,
        }),
    ]
}

fn blank(format: Format, rows: usize, cols: usize) -> Matrix {
    let (data, scales) = (vec![0; rows * format.row_bytes(cols)], vec![1.0; format.scale_count(rows, cols)]);
    Matrix::new(format, rows, cols, data.into(), scales.into()).expect("the columns are whole blocks")
}

fn ffn(gate: Format, up: Format, width: usize) -> Op {
    let mlp = Mlp::new(blank(gate, 256, width), blank(up, 256, width), blank(gate, width, 256));
    Op::Ffn(Ffn { input: Buf::UNSET, mlp, scale: 1.0, out: Buf::UNSET })
}

/// The other ops, with the shapes that need the most shared memory first.
fn shape_ops(noise: &mut Noise) -> Vec<Op> {
    let hyper_post = |streams, width| {
        Op::HyperPost(HyperPost { input: Buf::UNSET, width, streams, gates: Some(Buf::UNSET), out: Buf::UNSET })
    };
    let mut ops = vec![
        Op::Sample(Sample { softcap: Some(1.0), ..Sample::new(Buf::UNSET, noise.matrix(Bf16, 64, 64), 64) }),
        Op::TokenShift(TokenShift { input: Buf::UNSET, precision: Precision::Bf16, width: 64, out: Buf::UNSET }),
        Op::Norm(Norm { input: Buf::UNSET, weight: noise.vector(64, 1.0, 0.0), eps: 1e-6, out: Buf::UNSET }),
        Op::Attention(noise.sparse([12, 1, 256, 64], [4, 128, 4, 4])),
        Op::Attention(noise.sparse_by_head([64, 4, 128, 64], [128, 128, 4])),
        hyper_post(FLASH[0], FLASH[1]),
    ];
    for heads in GQA_GROUPS {
        ops.extend(HEAD_DIMS.map(|dim| Op::Attention(noise.attention([heads, 1, dim, dim], false, false))));
    }
    ops.extend([16, 8].map(|heads| Op::Attention(noise.keys_as_values([heads, 1, 512]))));
    let with_fp8 = |op: &Op| if let Op::Attention(op) = op { Some(op.clone().with_fp8_cache()) } else { None };
    ops.extend(Vec::from_iter(ops.iter().filter_map(with_fp8).map(Op::Attention)));
    ops.push(Op::Attention(noise.normed_across_heads([1, 1, 128])));
    ops.push(Op::Mamba2(noise.mamba2([1, 64, 1, 128], 4)));
    ops.push(Op::LatentAttention(noise.latent_attention([1, 512, 64], None)));
    ops.extend([64, 32].map(|heads| Op::TokenIndexer(noise.token_indexer([heads, 128, 64], 4, true))));
    ops.push(Op::HeadLinear(noise.head_linear(Bf16, [1, 64, 64], 64, Precision::F32)));
    // The second is that of `spillway doctor`'s model.
    ops.extend([128, 64].map(|dim| Op::GatedDelta(noise.gated_delta([1, 1, dim, dim], 4))));
    ops.extend([1024, 512, 256, 128, 64, 32].map(|count| Op::Moe(noise.moe(Bf16, [64, 64, 2, count], None))));
    for count in (1..=MAX_COUNT).rev() {
        ops.push(Op::NgramGate(noise.ngram_gate([2, 8, count, 1])));
        ops.extend([hyper_post(count, 7), Op::HyperPre(noise.hyper_pre([Bf16; 2], [count, 7, 7], true))]);
    }
    ops
}

fn programs(formats: &[Format]) -> Vec<Program> {
    let noise = &mut Noise::new(1);
    let mut ops = shape_ops(noise);
    ops.extend(formats.iter().flat_map(|&format| format_ops(noise, format)));
    // An op that is not listed above is compiled for the shapes of its examples.
    let listed = HashSet::<_>::from_iter(ops.iter().map(|op| op.name()));
    let examples = formats.iter().flat_map(|&format| Op::examples(noise, format)).map(|(_, op)| op);
    ops.extend(examples.filter(|op| !listed.contains(op.name())));
    ops.into_iter().map(alone).collect()
}

/// Each way in which a card can run a program of one op.
fn ways(target: &Target, program: &Program) -> Vec<Choices> {
    let suited = aot::candidates(target, &program.ops[0]).into_iter().filter(|it| it.unsuited.is_none());
    suited.map(|candidate| Choices([(program.ops[0].key(), candidate.variant)].into())).collect()
}

/// The kernels of all those ways, each once, in the order of first use.
fn kernels(card: Architecture, programs: &[Program]) -> Vec<Spec> {
    let mut specs = Vec::new();
    for target in MULTIPROCESSORS.map(|count| card.target(count)) {
        for program in programs {
            specs.extend(ways(&target, program).iter().flat_map(|way| aot::kernels(&target, program, &CONFIG, way)));
        }
    }
    let mut seen = HashSet::new();
    specs.retain(|spec| seen.insert(spec.clone()));
    specs
}

/// A gate and up may be of any two formats. So many pairs get only the portable GEMM.
fn mixed_kernels(formats: &[Format]) -> Vec<Spec> {
    let target = Architecture::KNOWN[0].target(1);
    let programs = formats.iter().flat_map(|&gate| formats.iter().map(move |&up| alone(ffn(gate, up, WIDTHS[0]))));
    let specs = programs.flat_map(|program| aot::kernels(&target, &program, &CONFIG, &Choices::default()));
    specs.filter(Spec::is_mixed).collect()
}

/// What to compile for a bundle, by generation and name: each kernel, and whether only Hopper can run it.
fn contents(cards: &[Architecture], formats: &[Format]) -> BTreeMap<(u32, String), (Spec, bool)> {
    let (programs, mut contents) = (programs(formats), BTreeMap::new());
    for &card in cards {
        let Some(generation) = card.generation() else { continue };
        for warpgroups in [false].into_iter().chain(card.warpgroups.then_some(true)) {
            for spec in kernels(Architecture { warpgroups, ..card }, &programs) {
                let name = spec.to_string();
                if !card.generations().any(|known| contents.contains_key(&(known, name.clone()))) {
                    contents.insert((generation, name), (spec, warpgroups));
                }
            }
        }
    }
    contents
        .extend(mixed_kernels(formats).into_iter().map(|spec| ((EVERY_GENERATION, spec.to_string()), (spec, false))));
    contents
}

/// Compiles all that these cards need for weights in these formats, with the NVRTC that is found. What an `earlier`
/// bundle of that NVRTC has is taken from there. `progress` is called with the kernels done and those in all.
pub fn bundle(
    cards: &[Architecture],
    formats: &[Format],
    earlier: &[u8],
    progress: impl Fn(usize, usize) + Sync,
) -> Result<Vec<u8>> {
    let oldest = Architecture::KNOWN[0].number;
    let nvrtc = Nvrtc::open(oldest, 12)?;
    let earlier = Bundle::read(earlier).ok().filter(|earlier| earlier.cuda() == nvrtc.cuda());
    let contents = Vec::from_iter(contents(cards, formats));
    let done = AtomicUsize::new(0);
    let compile = |&((generation, ref name), (ref spec, warpgroups)): &((u32, String), (Spec, bool))| {
        let source = spec.source()?;
        let known = earlier.and_then(|earlier| earlier.find(generation, &source).ok()?);
        let ptx = known.map_or_else(|| nvrtc.ptx(&source, generation.max(oldest), warpgroups), Ok);
        progress(done.fetch_add(1, Ordering::Relaxed) + 1, contents.len());
        Ok(Compiled { generation, source, ptx: ptx.map_err(|error| Error::Failed(format!("{name}: {error}")))? })
    };
    let mut compiled = contents.par_iter().map(compile).collect::<Result<Vec<_>>>()?;
    let ptx = nvrtc.ptx(FAULT_KERNEL, oldest, false)?;
    compiled.push(Compiled { generation: EVERY_GENERATION, source: FAULT_KERNEL.into(), ptx });
    Bundle::write(nvrtc.cuda(), &compiled)
}
