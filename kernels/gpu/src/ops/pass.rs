//! The forward pass: a program's ops, lowered and in order.

use std::ops::Range;

use spillway_ir::{Choices, Program, Result, Role};

use super::{Launcher, Lowering, Variant, fusions, gpu_op};
use crate::compile::shared::Ptr;
use crate::expert_cache::{ExpertCache, Map};
use crate::runtime::arena::Region;
use crate::runtime::builder::Builder;
use crate::runtime::host_ops::{HostOps, Port};
use crate::runtime::queue::Queue;
use crate::runtime::step::Step;

enum Action {
    /// With `overlap`, its kernels may overlap their neighbours by PDL.
    Launch {
        launcher: Launcher,
        overlap: bool,
    },
    ToHost(Port),
    /// The step pauses here for one of the [`HostOps`].
    OnHost(usize),
    ToDevice(Port),
}

pub struct Pass(Vec<(Role, Action)>);

impl Pass {
    pub fn new(
        b: &mut Builder,
        program: &Program,
        choices: &Choices,
        map: &Map,
        answers: Ptr<u32>,
        host: &mut HostOps,
    ) -> Self {
        let shared_state = b.state_part(4 * program.shared_state_len());
        let to =
            &mut Lowering { b, variant: Variant::Portable, map, moe_layers: 0, last_moe: None, answers, shared_state };
        let (mut ops, mut actions) = (program.ops.iter().enumerate(), Vec::new());
        while let Some((index, op)) = ops.next() {
            let role = program.role(index);
            if op.needs_cpu() {
                let op = host.add(to.b, program, op, role);
                actions.extend(op.reads.into_iter().map(|port| (role, Action::ToHost(port))));
                actions.extend((!op.is_lookup).then_some((role, Action::OnHost(op.index))));
                actions.extend(op.writes.into_iter().map(|port| (role, Action::ToDevice(port))));
                continue;
            }
            let fused = fusions(program.run_from(index), choices).into_iter().find(|it| choices.fuses(&it.fusion.key));
            to.b.arena.rewind(Region::Scratch);
            to.variant = fused.as_ref().map_or_else(|| Variant::chosen(choices, op), |fused| fused.variant);
            let launcher = match fused {
                Some(fused) => {
                    ops.nth(fused.fusion.ops - 2);
                    (fused.lower)(to)
                }
                None => gpu_op(op).lower(to),
            };
            actions.push((role, Action::Launch { launcher, overlap: to.variant.is_fast() }));
        }
        Self(actions)
    }

    /// The runs of ops that the device does at one go, each with the op that the CPU does after it.
    pub fn segments(&self, drafting: bool) -> impl Iterator<Item = (Range<usize>, Option<usize>)> {
        let pauses = self.0.iter().enumerate().filter_map(move |(at, (role, action))| match *action {
            Action::OnHost(index) if role.runs(drafting) => Some((at, Some(index))),
            _ => None,
        });
        pauses.chain([(self.0.len(), None)]).scan(0, |start, (end, op)| Some((std::mem::replace(start, end)..end, op)))
    }

    pub fn launch(
        &self,
        segment: Range<usize>,
        queue: &mut Queue,
        step: &Step,
        experts: &mut ExpertCache,
    ) -> Result<()> {
        for (_, action) in self.0[segment].iter().filter(|(role, _)| role.runs(step.drafting)) {
            queue.overlap = matches!(action, Action::Launch { overlap: true, .. });
            match action {
                Action::Launch { launcher, .. } => launcher(queue, step, experts),
                Action::ToHost(port) => port.to_host(queue, step.tokens),
                Action::OnHost(_) => Ok(()),
                Action::ToDevice(port) => port.to_device(queue, step.tokens),
            }?;
        }
        queue.barrier();
        Ok(())
    }
}
