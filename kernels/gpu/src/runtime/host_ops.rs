//! Ops whose matrices the GPU cannot reach, and which the CPU therefore runs.
//!
//! Their rows pass through pinned memory. A lookup depends on token ids alone, so it is done before the step starts.
//! Any other op cuts the step in two.

use half::bf16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use spillway_cpu::OpRunner;
use spillway_ir::{
    Access, BackendConfig, Batch, Buf, Choices, Op, Precision, Program, Progress, Result, Role, SampledToken, Token,
    Use,
};

use crate::compile::shared::Ptr;
use crate::driver::host_memory::Pinned;
use crate::runtime::arena::Region;
use crate::runtime::builder::Builder;
use crate::runtime::queue::Queue;

/// A buffer on the device, and where its rows lie on their way to or from the CPU.
#[derive(Clone, Copy)]
pub struct Port {
    buf: Buf,
    width: usize,
    is_f32: bool,
    device: Ptr<u8>,
    host: Ptr<u8>,
}

impl Port {
    fn bytes(&self, rows: usize) -> usize {
        rows * self.width * if self.is_f32 { 4 } else { 2 }
    }

    pub fn to_host(self, queue: &mut Queue, rows: usize) -> Result<()> {
        queue.copy(self.host, self.device, self.bytes(rows))
    }

    pub fn to_device(self, queue: &mut Queue, rows: usize) -> Result<()> {
        queue.copy(self.device, self.host, self.bytes(rows))
    }
}

#[derive(Clone)]
pub struct HostOp {
    pub index: usize,
    pub reads: Vec<Port>,
    pub writes: Vec<Port>,
    pub is_lookup: bool,
    role: Role,
}

/// The ops, laid out.
#[derive(Default)]
pub struct HostOps {
    /// Buffers that none of them uses have no width.
    program: Program,
    ops: Vec<HostOp>,
    /// Those of ops that cut the step, which can share them.
    ports: Vec<Port>,
}

impl HostOps {
    pub fn add(&mut self, b: &mut Builder, program: &Program, op: &Op, role: Role) -> HostOp {
        if self.ops.is_empty() {
            self.program.buffers.clone_from(&program.buffers);
            self.program.buffers.iter_mut().for_each(|buffer| buffer.width = 0);
        }
        let is_lookup = op.table().is_some();
        let mut port = |buf: Buf| {
            self.ports.iter().copied().find(|port| port.buf == buf && !is_lookup).unwrap_or_else(|| {
                let buffer = program.buffers[buf.0];
                self.program.buffers[buf.0] = buffer;
                let (width, is_f32) = (buffer.width, buffer.precision == Precision::F32);
                let mut port = Port { buf, width, is_f32, device: b.buffer(buf), host: Ptr::default() };
                port.host = b.arena.take(Region::HostBuffers, port.bytes(b.config.max_num_batched_tokens));
                self.ports.extend((!is_lookup).then_some(port));
                port
            })
        };
        let [reads, writes] = [Access::reads, Access::writes].map(|moves| {
            op.operands().into_iter().filter(|operand| moves(operand.access)).map(|operand| port(operand.buf)).collect()
        });
        let added = HostOp { index: self.ops.len(), reads, writes, is_lookup, role };
        self.program.ops.push(op.clone());
        self.ops.push(added.clone());
        added
    }

    pub fn uses(&self, config: &BackendConfig) -> Vec<Use> {
        if self.ops.is_empty() { Vec::new() } else { OpRunner::footprint(&self.program, config).0 }
    }

    /// `None` if there are no ops.
    pub fn load(self, config: &BackendConfig, choices: &Choices, progress: Progress<'_>) -> Result<Option<Host>> {
        if self.ops.is_empty() {
            return Ok(None);
        }
        let runner = OpRunner::load(&self.program, config, choices, progress)?;
        Ok(Some(Host { runner, ops: self.ops, token_slots: vec![0; config.sequences], answers: None }))
    }
}

/// The ops, loaded. With any, a step ends within its launch, so that the host knows every token of the next.
pub struct Host {
    pub runner: OpRunner,
    ops: Vec<HostOp>,
    token_slots: Vec<u32>,
    /// Those of this step, if the CPU has sampled.
    answers: Option<Vec<SampledToken>>,
}

impl Host {
    /// A checked batch, with ids in place of its last-token slots.
    pub fn resolve(&self, batch: &Batch) -> Batch {
        Batch {
            tokens: batch.tokens.iter().map(|token| Token::Id(token.id(&self.token_slots))).collect(),
            ..batch.clone()
        }
    }

    /// # Safety
    /// No step may be in flight.
    pub unsafe fn look_up(&mut self, batch: &Batch, pinned: &Pinned) -> Result<()> {
        for index in 0..self.ops.len() {
            if self.ops[index].is_lookup && self.ops[index].role.runs(batch.drafting) {
                // SAFETY: the device is idle.
                unsafe { self.run(index, batch, pinned)? };
            }
        }
        Ok(())
    }

    /// # Safety
    /// The device must be idle, with the op's inputs sent.
    pub unsafe fn run(&mut self, index: usize, batch: &Batch, pinned: &Pinned) -> Result<()> {
        // SAFETY: the device is idle, and one port is used at a time.
        let staged = |port: &Port| unsafe { pinned.slice(port.host, port.bytes(batch.tokens.len())) };
        let op = &self.ops[index];
        for port in &op.reads {
            let values = &mut self.runner.buffer(port.buf)[..batch.tokens.len() * port.width];
            match port.is_f32 {
                true => values.copy_from_slice(bytemuck::cast_slice(staged(port))),
                false => halves(staged(port)).convert_to_f32_slice(values),
            }
        }
        let answers = self.runner.run(index, batch)?;
        if op.writes.is_empty() {
            self.answers = Some(answers);
        }
        for port in &op.writes {
            let values = &self.runner.buffer(port.buf)[..batch.tokens.len() * port.width];
            match port.is_f32 {
                true => staged(port).copy_from_slice(bytemuck::cast_slice(values)),
                false => halves(staged(port)).convert_from_f32_slice(values),
            }
        }
        Ok(())
    }

    /// The step's answers, which are the device's unless the CPU has sampled.
    pub fn conclude(&mut self, batch: &Batch, from_device: Vec<SampledToken>) -> Vec<SampledToken> {
        let answers = self.answers.take().unwrap_or(from_device);
        for (sample_request, answer) in batch.sample_requests.iter().zip(&answers) {
            if let Some(token_slot) = sample_request.token_slot {
                self.token_slots[token_slot as usize] = answer.token;
            }
        }
        answers
    }
}

fn halves(bytes: &mut [u8]) -> &mut [bf16] {
    bytemuck::cast_slice_mut::<u8, u16>(bytes).reinterpret_cast_mut()
}
