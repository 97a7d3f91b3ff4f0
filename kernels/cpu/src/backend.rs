//! A loaded program: its memory, and the loop over its ops.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use spillway_ir::{
    Backend, BackendConfig, Batch, Buf, CacheBlock, CachePool, Choices, Error, KernelTime, Op, Program, Progress,
    Result, SampledToken, Stats, Tile, ensure,
};

use crate::blocks::BlockParts;
use crate::expert_tier::ExpertTier;
use crate::memory::Zeroed;
use crate::ops::{Data, Kept, Rows, Step, cpu_op};
use crate::pool::Pool;
use crate::simd::Isa;
use crate::tower::CpuTower;
use crate::{tiered, weights};

pub fn scratch_len(program: &Program, config: &BackendConfig, threads: usize) -> usize {
    program.ops.iter().map(|op| cpu_op(op).scratch_len(config.max_num_batched_tokens, threads)).max().unwrap_or(0)
}

pub struct CpuBackend {
    program: Program,
    config: BackendConfig,
    windows: Vec<usize>,
    pool: Pool,
    tower: Option<CpuTower>,
    /// One for each op.
    kernels: Vec<Isa>,
    buffers: Vec<Zeroed<f32>>,
    scratch: Zeroed<f32>,
    /// One for each op.
    kept: Vec<Kept>,
    shared_state: Zeroed<f32>,
    tier: Option<Arc<ExpertTier>>,
    token_slots: Vec<u32>,
    /// Steps run within `launch`, and their answers wait here.
    finished: VecDeque<Finished>,
    saved: Vec<Vec<u8>>,
    /// Each op's kernel.
    names: Vec<String>,
    profiling: bool,
    /// Those of the step last collected.
    nanoseconds: Vec<u64>,
}

pub struct Finished {
    pub answers: Vec<SampledToken>,
    /// One for each op, while profiling.
    nanoseconds: Vec<u64>,
}

impl CpuBackend {
    /// The ops must be those of a checked program.
    pub fn load(
        program: &Program,
        config: &BackendConfig,
        choices: &Choices,
        threads: usize,
        progress: Progress<'_>,
    ) -> Result<Self> {
        let kernels = program.ops.iter().map(|op| Isa::named(choices.variant(op))).collect::<Result<_>>()?;
        let mut pool = Pool::new(threads)?;
        let buffers = program
            .buffers
            .iter()
            .map(|buffer| Zeroed::new(buffer.width.saturating_mul(config.max_num_batched_tokens)));
        let buffers = buffers.collect::<Result<_>>()?;
        let scratch = Zeroed::new(scratch_len(program, config, threads))?;
        let tower = program.tower().map(|tower| CpuTower::load(tower, config, choices, &mut pool)).transpose()?;
        let mut kept: Vec<_> = program.ops.iter().map(|op| cpu_op(op).allocate(config)).collect::<Result<_>>()?;
        let program = weights::load(program, &mut pool, progress)?;
        let tier = tiered::load(&program, config, &mut kept, progress)?;
        let name = |op: &Op| {
            let key = op.key();
            format!("cpu.{}.{}.{}", key.op, key.format, choices.variant(op))
        };
        Ok(Self {
            windows: program.windows(),
            shared_state: Zeroed::new(program.shared_state_len().saturating_mul(config.state_slots))?,
            names: program.ops.iter().map(name).collect(),
            program,
            config: *config,
            pool,
            tower,
            kernels,
            buffers,
            scratch,
            kept,
            tier,
            token_slots: vec![0; config.sequences],
            finished: VecDeque::new(),
            saved: Vec::new(),
            profiling: false,
            nanoseconds: Vec::new(),
        })
    }

    pub fn buffer(&mut self, buf: Buf) -> &mut [f32] {
        &mut self.buffers[buf.0]
    }

    pub fn block(&mut self, block: CacheBlock) -> Result<BlockParts<'_>> {
        BlockParts::new((&self.program, &self.config), &mut self.kept, &mut self.shared_state, block)
    }

    /// Runs a checked batch through the ops of its step, or through `only` one.
    pub fn run(&mut self, batch: &Batch, only: Option<usize>) -> Result<Finished> {
        let (mut answers, mut nanoseconds) = (Vec::new(), Vec::new());
        let mut clock = self.profiling.then(Instant::now);
        for (index, (op, &isa)) in self.program.ops.iter().zip(&self.kernels).enumerate() {
            if only.map_or(self.program.role(index).runs(batch.drafting), |only| only == index) {
                let step = Step { pool: &mut self.pool, isa, batch, scratch: &mut self.scratch };
                let data = Data {
                    rows: Rows { program: &self.program, buffers: &mut self.buffers, count: batch.tokens.len() },
                    kept: &mut self.kept[index],
                    shared_state: &mut self.shared_state,
                    token_slots: &self.token_slots,
                    answers: &mut answers,
                };
                cpu_op(op).run(step, data)?;
            }
            if let Some(clock) = &mut clock {
                let start = std::mem::replace(clock, Instant::now());
                nanoseconds.push((*clock - start).as_nanos() as u64);
            }
        }
        for (sample_request, answer) in batch.sample_requests.iter().zip(&answers) {
            if let Some(token_slot) = sample_request.token_slot {
                self.token_slots[token_slot as usize] = answer.token;
            }
        }
        Ok(Finished { answers, nanoseconds })
    }

    /// A buffer's width and values, while no step is in flight.
    fn idle_buffer(&mut self, buf: Buf) -> Result<(usize, &mut [f32])> {
        ensure!(self.finished.is_empty(), "buffers are out of reach while a step is in flight");
        ensure!(buf.0 < self.buffers.len(), "there is no buffer {}", buf.0);
        Ok((self.program.buffers[buf.0].width, &mut self.buffers[buf.0]))
    }
}

impl Backend for CpuBackend {
    fn launch(&mut self, batch: &Batch) -> Result<()> {
        ensure!(self.finished.len() < 2, "two steps are already in flight");
        batch.check(&self.program, &self.config, &self.windows)?;
        self.tier.iter().for_each(|tier| tier.tables().decay());
        let step = self.run(batch, None)?;
        self.finished.push_back(step);
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<SampledToken>> {
        let step = self.finished.pop_front().ok_or_else(|| Error::Invalid("no step is in flight".into()))?;
        self.nanoseconds = step.nanoseconds;
        Ok(step.answers)
    }

    fn stats(&self) -> Stats {
        Stats { disk_read_bytes: self.tier.as_ref().map_or(0, |tier| tier.read_bytes()), ..Stats::default() }
    }

    fn block_bytes(&mut self, pool: CachePool) -> Result<usize> {
        Ok(self.block(CacheBlock { pool, id: 0 })?.bytes())
    }

    fn save_blocks(&mut self, blocks: &[CacheBlock]) -> Result<()> {
        let copies = blocks.iter().map(|&block| Ok(self.block(block)?.to_vec())).collect::<Result<Vec<_>>>()?;
        self.saved.extend(copies);
        Ok(())
    }

    fn take_saved(&mut self, _: bool) -> Result<Vec<Vec<u8>>> {
        Ok(std::mem::take(&mut self.saved))
    }

    fn restore_blocks(&mut self, blocks: &[(CacheBlock, &[u8])]) -> Result<()> {
        blocks.iter().try_for_each(|&(block, bytes)| self.block(block)?.copy_from(bytes))
    }

    fn encode(&mut self, tile: &mut Tile) -> Result<()> {
        self.tower
            .as_mut()
            .ok_or_else(|| Error::Invalid("the program has no tower".into()))?
            .encode(tile, &mut self.pool)
    }

    fn set_profiling(&mut self, on: bool) {
        self.profiling = on;
        self.nanoseconds.clear();
    }

    fn kernel_times(&self) -> Vec<KernelTime> {
        let times = self.names.iter().zip(&self.nanoseconds);
        times.map(|(name, &nanoseconds)| KernelTime { name: name.clone(), nanoseconds }).collect()
    }

    fn write(&mut self, buf: Buf, values: &[f32]) -> Result<()> {
        let (width, buffer) = self.idle_buffer(buf)?;
        let fits = values.len() <= buffer.len() && values.len().is_multiple_of(width);
        ensure!(fits, "{} values are not whole rows within buffer {}", values.len(), buf.0);
        buffer[..values.len()].copy_from_slice(values);
        Ok(())
    }

    fn read(&mut self, buf: Buf, rows: usize) -> Result<Vec<f32>> {
        ensure!(
            rows <= self.config.max_num_batched_tokens,
            "a buffer has {} rows, not {rows}",
            self.config.max_num_batched_tokens
        );
        let (width, buffer) = self.idle_buffer(buf)?;
        Ok(buffer[..rows * width].to_vec())
    }
}
