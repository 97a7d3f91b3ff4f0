//! A forward pass as data (the compute graph): buffers, and the ops that fill them in order.

use std::sync::Arc;

use crate::{Moe, Op, Operand, Result, Sample, State, Tower, ensure};

/// An index into [`Program::buffers`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Buf(pub usize);

impl Buf {
    /// For an op that gets its buffers from [`Program::isolate`].
    pub const UNSET: Self = Self(usize::MAX);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Precision {
    /// Held in f32.
    F32,
    /// Only ever multiplied by matrices, so a back end may round it to bf16.
    Bf16,
}

/// `width` activations for each row of a batch. A model gives each value its own, and [`Program::assign_buffers`] has
/// them share.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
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

    /// A program of these ops alone, each buffer as wide as they need it. They share the buffers that they shared, and
    /// each [`Buf::UNSET`] is one of its own.
    pub fn isolate(ops: impl IntoIterator<Item = Op>) -> Self {
        let (mut program, mut renamed) = (Self::default(), Vec::<(Buf, Buf)>::new());
        for mut op in ops {
            for (Operand { buffer, .. }, buf) in op.operands().into_iter().zip(op.buffers_mut()) {
                let known = renamed.iter().find(|&&(old, _)| old == *buf && old != Buf::UNSET).map(|&(_, new)| new);
                let new = known.unwrap_or_else(|| program.buffer(buffer.width, buffer.precision));
                renamed.push((std::mem::replace(buf, new), new));
            }
            program.ops.push(op);
        }
        program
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

    /// The ops from this one on, as far as the same steps run them all.
    pub fn run_from(&self, index: usize) -> &[Op] {
        let end = (index..self.roles.len()).find(|&next| self.roles[next] != self.roles[index]);
        &self.ops[index..end.unwrap_or(self.ops.len())]
    }

    /// How many values of a state slot are [`State::Shared`].
    pub fn shared_state_len(&self) -> usize {
        let len = |op: &Op| if let Some(State::Shared(len)) = op.state() { len } else { 0 };
        self.ops.iter().map(len).max().unwrap_or(0)
    }

    /// Whether it starts from tokens. A pipeline's later stages do not.
    pub fn embeds(&self) -> bool {
        matches!(self.ops.first(), Some(Op::Embed(_)))
    }

    /// The op that it ends with, if that samples tokens. Of a pipeline's stages, only the last has one.
    pub fn sampler(&self) -> Option<&Sample> {
        if let Some(Op::Sample(op)) = self.ops.last() { Some(op) } else { None }
    }

    /// The vision tower that is loaded with it.
    pub fn tower(&self) -> Option<&Arc<Tower>> {
        self.ops.iter().find_map(|op| if let Op::ImageEmbed(op) = op { op.tower.as_ref() } else { None })
    }

    /// Whether it has both of a model's ends.
    pub fn is_whole(&self) -> bool {
        self.embeds() && self.sampler().is_some()
    }

    /// The sliding windows of its ops' caches, rising. The caches with one window form a cache group, which has its own
    /// pages and block table. Those without form the full-attention group.
    pub fn windows(&self) -> Vec<usize> {
        let windows = self.ops.iter().flat_map(|op| op.caches()).filter_map(|cache| cache.window);
        std::collections::BTreeSet::from_iter(windows).into_iter().collect()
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
            self.check_op(op).map_err(|error| crate::Error::Invalid(format!("op {index} ({}): {error}", op.name())))
        })
    }

    fn check_op(&self, op: &Op) -> Result<()> {
        op.check()?;
        let operands = op.operands();
        for (index, &Operand { buf, buffer, .. }) in operands.iter().enumerate() {
            let found = self.buffers.get(buf.0);
            ensure!(buffer.width > 0 && found == Some(&buffer), "needs {buffer:?}, but buffer {} is {found:?}", buf.0);
            ensure!(operands[..index].iter().all(|other| other.buf != buf), "it uses buffer {} twice", buf.0);
        }
        Ok(())
    }
}
