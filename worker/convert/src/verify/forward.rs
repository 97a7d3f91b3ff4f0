//! One pass of a model over the prompts on the CPU, in the memory of a few of its tensors.
//!
//! The program is cut into runs of ops. Each is loaded, given the buffers that the last one left, run and dropped.
//! Experts and tables are never loaded: they are read as tokens ask for them.

use std::ops::Range;
use std::sync::Arc;

use spillway_cpu::CpuDevice;
use spillway_ir::{
    BackendConfig, Batch, Blob, Buf, Choices, Device, ExpertSettings, Linear, Matrix, Op, PAGE_TOKENS, Place,
    Placement, Precision, Program, Result, Sample, Sequence, Strategy, Token,
};

use super::prompts::{COUNT, TOKENS};
use crate::canonical::CanonicalModel;

/// A run takes ops until their matrices come to this.
const RUN_BYTES: usize = 64 << 20;
/// A step's experts are read this many at a time, or fewer.
const EXPERTS_AT_ONCE: usize = 16;
const ROWS: usize = COUNT * TOKENS;
const _: () = assert!(TOKENS <= PAGE_TOKENS);

const BACKEND_CONFIG: BackendConfig = BackendConfig {
    max_num_batched_tokens: ROWS,
    elastic_tokens: 0,
    sequences: COUNT,
    state_slots: COUNT,
    pages: COUNT,
    elastic_pages: 0,
    experts: ExpertSettings { strategy: Strategy::Cpu, cache_slots: 0, pin_limit: None, ram_bytes: 0 },
    deterministic: true,
    cpu_threads: None,
};

pub struct Pass {
    device: CpuDevice,
    /// The model's, with the matmul of its LM head in the place of sampling. The last buffer takes the logits.
    program: Program,
    scale: f32,
    softcap: Option<f32>,
}

impl Pass {
    pub fn new(model: &CanonicalModel) -> Result<Self> {
        let mut program = model.program.clone();
        let Some(Op::Sample(Sample { input, head, scale, softcap, .. })) = program.ops.pop() else {
            return Err(spillway_ir::Error::Invalid("the model has no head".into()));
        };
        let out = program.buffer(head.rows, Precision::F32);
        program.ops.push(Op::Linear(Linear { input, weights: vec![head], bias: None, out, add: None }));
        for op in &mut program.ops {
            // A derived embedding would be made whole, and kept.
            let is_table = matches!(op, Op::Ngram(_)) || op.table().is_some_and(|table| !table.data.is_derived());
            let [own, routed] = op.matrices_mut();
            own.into_iter().filter(|_| is_table).for_each(|table| table.placement = Some(Placement::Mapped));
            routed.into_iter().for_each(read_on_demand);
        }
        Ok(Self { device: CpuDevice::open(None)?, program, scale, softcap })
    }

    /// The bytes of the logits.
    pub fn result_bytes(&self) -> u64 {
        (ROWS * self.program.buffers.last().map_or(0, |logits| logits.width) * size_of::<f32>()) as u64
    }

    /// The most memory that any run takes.
    pub fn peak_bytes(&self) -> u64 {
        let bytes = |ops: Range<usize>| {
            let part = self.part(ops);
            let fetched = part.moes().map(|moe| moe.experts.len().min(EXPERTS_AT_ONCE) * moe.experts[0].bytes()).max();
            // The buffers are also held outside the back end.
            let buffers = ROWS * part.buffers.iter().map(|buffer| buffer.width).sum::<usize>() * size_of::<f32>();
            self.device.footprint(&part, &BACKEND_CONFIG).total(Place::Host) + (fetched.unwrap_or(0) + buffers) as u64
        };
        self.runs().into_iter().map(bytes).max().unwrap_or(0)
    }

    pub fn ops(&self) -> usize {
        self.program.ops.len()
    }

    /// A row of logits for each token. `done` is told of ops as they finish.
    pub fn logits(&self, ids: &[u32], done: impl Fn(usize)) -> Result<Vec<f32>> {
        let sequence = |slot| Sequence {
            rows: TOKENS,
            position: 0,
            pages: vec![slot],
            state_from: slot,
            state_to: slot,
            ..Sequence::default()
        };
        let batch = Batch {
            tokens: ids.iter().copied().map(Token::Id).collect(),
            sequences: (0..COUNT as u32).map(sequence).collect(),
            ..Batch::default()
        };
        let mut buffers: Vec<Vec<f32>> = Vec::new();
        for ops in self.runs() {
            let part = Arc::new(self.part(ops));
            let mut backend = self.device.load(part.clone(), &BACKEND_CONFIG, &self.fastest(&part), &|_, _| ())?;
            buffers.drain(..).enumerate().try_for_each(|(index, values)| backend.write(Buf(index), &values))?;
            backend.launch(&batch)?;
            backend.collect()?;
            buffers = (0..part.buffers.len()).map(|index| backend.read(Buf(index), ROWS)).collect::<Result<_>>()?;
            done(part.ops.len());
        }
        let mut logits = buffers.pop().unwrap_or_default();
        logits.iter_mut().for_each(|logit| *logit *= self.scale);
        if let Some(cap) = self.softcap {
            logits.iter_mut().for_each(|logit| *logit = cap * (*logit / cap).tanh());
        }
        Ok(logits)
    }

    /// The head has a run to itself.
    fn runs(&self) -> Vec<Range<usize>> {
        let (mut runs, mut start, mut bytes, last) = (Vec::new(), 0, 0, self.ops() - 1);
        for (index, op) in self.program.ops.iter().enumerate() {
            let own: usize = op.dense_matrices().iter().map(|matrix| matrix.data.len()).sum();
            if index > start && (bytes + own > RUN_BYTES || index == last) {
                runs.push(start..index);
                (start, bytes) = (index, 0);
            }
            bytes += own;
        }
        runs.push(start..self.ops());
        runs
    }

    fn part(&self, ops: Range<usize>) -> Program {
        let buffers = &self.program.buffers[..self.program.buffers.len() - usize::from(ops.end < self.ops())];
        Program { buffers: buffers.into(), ops: self.program.ops[ops].into(), ..Program::default() }
    }

    fn fastest(&self, part: &Program) -> Choices {
        let best = |op: &Op| {
            let suited = self.device.candidates(op).into_iter().find(|candidate| candidate.unsuited.is_none())?;
            Some((op.key(), suited.variant))
        };
        Choices(part.ops.iter().filter_map(best).collect())
    }
}

/// Read through its file's mapping, an expert would count toward the process's memory from then on.
fn read_on_demand(matrix: &mut Matrix) {
    let stored = matrix.data.clone();
    matrix.data = Blob::derived(stored.len(), 1, move |offset, out| stored.read_at(offset, out));
    matrix.placement = Some(Placement::Mapped);
}
