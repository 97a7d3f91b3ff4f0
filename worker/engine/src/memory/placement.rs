//! Weight placement: where lookup tables and routed experts lie, as far as `--override-tensor` has not said.

use std::sync::Arc;

use spillway_ir::{Device, Error, Matrix, Moe, Op, Place, Placement, Program, Result, Strategy, UseKind};

use super::host::{HostMemory, process_bytes};
use super::overrides::{Names, normalize};
use super::{AGENT_CONTEXT, DEFAULT_MEMORY_RATIO, Facts, Plan, plan, size};
use crate::MemoryConfig;

/// A plan, and the program with the placements that it is for.
pub struct Placed {
    pub plan: Plan,
    pub program: Arc<Program>,
    /// Experts are tiered because host memory cannot hold them all.
    pub spills: bool,
}

#[derive(Clone, Copy)]
pub struct Placer<'a> {
    pub device: &'a dyn Device,
    pub flags: &'a MemoryConfig,
    pub host: HostMemory,
    pub max_context: usize,
    /// False once the system has refused to pin the tables.
    pub pins_tables: bool,
}

/// The placements of what has none.
#[derive(Clone, Copy)]
struct Defaults {
    embedding: Option<Placement>,
    ngrams: Placement,
    experts: Option<Placement>,
}

/// The layers whose experts the strategy and the cache are for.
pub fn cacheable(program: &Program) -> impl Iterator<Item = &Moe> {
    let moes = program.ops.iter().filter_map(|op| if let Op::Moe(moe) = op { Some((op, moe)) } else { None });
    moes.filter(|(op, moe)| !op.needs_cpu() && !matches!(moe.placement(), Some(Placement::Device | Placement::Cpu)))
        .map(|it| it.1)
}

impl Placer<'_> {
    fn on_gpu(&self) -> bool {
        self.device.info().memory.is_some()
    }

    /// Takes the first that fits of some placements, from the fastest to the one that needs least memory.
    pub fn place(&self, program: &Program) -> Result<Placed> {
        let mut program = program.clone();
        let mut warnings = normalize(&mut program, self.on_gpu());
        warnings.extend(self.check_flags(&program)?);
        let may_spill = program.moes().any(|moe| moe.placement().is_none())
            && !(self.on_gpu() && self.flags.moe_strategy == Some(Strategy::Resident));
        let mut placed = self.with_experts(&program, None).or_else(|cramped| match may_spill {
            true => self.with_experts(&program, Some(Placement::Tiered)),
            false => Err(cramped),
        })?;
        let lines = placed.plan.footprint.0.iter().filter(|it| (it.kind, it.place) == (UseKind::Experts, Place::Disk));
        if let (true, on_disk @ 1..) = (placed.spills, lines.map(|line| line.bytes).sum()) {
            let remedy = match self.host {
                HostMemory { ram_limit: Some(_), .. } => "raise --ram-limit",
                HostMemory { cgroup_limit: Some(_), .. } => "raise the container's memory limit",
                _ => "free some memory",
            };
            warnings.push(format!(
                "{} of the experts do not fit in memory, so they are read from the checkpoint as they are needed, \
                 which is slow; {remedy}, or serve a smaller model",
                size(on_disk),
            ));
        }
        placed.plan.warnings.extend(warnings);
        Ok(placed)
    }

    fn with_experts(&self, program: &Program, experts: Option<Placement>) -> Result<Placed> {
        let attempt = |embedding, ngrams| self.attempt(program, Defaults { embedding, ngrams, experts });
        if !self.on_gpu() {
            return attempt(None, Placement::Mapped);
        }
        // A pinned table must leave the experts their pins, and other programs a tenth of the memory.
        let may_pin = |placed: &Placed| {
            let host = placed.plan.footprint.total(Place::Host);
            self.pins_tables && self.flags.pin_limit.is_none_or(|limit| host <= limit)
        };
        let with_ngrams = |ngrams| {
            let on_device = attempt(None, ngrams);
            let roomy = |Placed { plan, .. }: &Placed| {
                let context = self.flags.num_tokens.unwrap_or(AGENT_CONTEXT).min(self.max_context);
                plan.backend_config.experts.strategy == Strategy::Resident && plan.context >= context
            };
            if on_device.as_ref().is_ok_and(roomy) {
                return on_device;
            }
            // A mapped table keeps steps from running ahead, which costs more than the room that it frees.
            let pinned = attempt(Some(Placement::Pinned), ngrams).ok().filter(may_pin);
            pinned.map_or(on_device, Ok).or_else(|_| attempt(Some(Placement::Mapped), ngrams))
        };
        let has_ngrams = program.ops.iter().any(|op| matches!(op, Op::Ngram(op) if op.table.placement.is_none()));
        let leaves_room = |placed: &Placed| {
            self.host.free.is_none_or(|free| placed.plan.footprint.total(Place::Host) <= free - free / 10)
        };
        let pinned = (has_ngrams && experts.is_none()).then(|| with_ngrams(Placement::Pinned).ok()).flatten();
        pinned
            .filter(|placed| may_pin(placed) && leaves_room(placed))
            .map_or_else(|| with_ngrams(Placement::Mapped), Ok)
    }

    fn attempt(&self, program: &Program, defaults: Defaults) -> Result<Placed> {
        let program = Arc::new(defaults.apply(program));
        let (on_gpu, mut flags) = (self.on_gpu(), *self.flags);
        if on_gpu && flags.moe_strategy.is_none() && cacheable(&program).any(|moe| moe.placement().is_some()) {
            flags.moe_strategy = Some(if flags.deterministic { Strategy::Offload } else { Strategy::Hybrid });
        }
        let facts = Facts {
            footprint: &|backend_config| self.device.footprint(&program, backend_config),
            device_memory: self.device.info().memory,
            is_unified: self.device.info().is_unified,
            host_memory: self.host.free,
            host_limit: self.host.cgroup_limit,
            ram_limit: self.host.ram_limit,
            has_tiered_experts: defaults.experts.is_some(),
            commit_left: self.host.commit_left,
            max_context: self.max_context,
            experts: cacheable(&program).map(|moe| moe.experts.len()).sum(),
            expert_bytes: cacheable(&program).map(|moe| moe.experts[0].bytes() as u64).max().unwrap_or(0),
        };
        let mut plan = plan(&flags, &facts)?;
        if facts.has_tiered_experts {
            plan.backend_config.experts.ram_bytes = self.room_for_experts(&facts, &plan);
            plan.footprint = (facts.footprint)(&plan.backend_config);
        }
        let spills = facts.has_tiered_experts;
        Ok(Placed { plan, program, spills })
    }

    /// The host memory that a plan leaves. Unless `--ram-limit` has said how much, other programs keep a share.
    fn room_for_experts(&self, facts: &Facts<'_>, plan: &Plan) -> u64 {
        let (free, on_gpu) = (self.host.free.unwrap_or(0), self.on_gpu());
        let ceiling = match (self.flags.memory_ratio.filter(|_| !on_gpu), self.host.ram_limit) {
            (None, Some(_)) => free,
            (ratio, _) => {
                ((free as f64 * ratio.unwrap_or(DEFAULT_MEMORY_RATIO)) as u64).saturating_sub(process_bytes(on_gpu))
            }
        };
        let charge = plan.footprint.total(Place::Device) + plan.footprint.total(Place::Host);
        let uncommitted = self.host.commit_left.map_or(u64::MAX, |left| left.saturating_sub(charge));
        ceiling.saturating_sub(facts.bytes_in(&plan.footprint, Place::Host)).min(uncommitted)
    }

    /// Refuses placements that other flags rule out, and warns of those that they bend.
    fn check_flags(&self, program: &Program) -> Result<Vec<String>> {
        let [mut pinned, mut unresident, mut limited, mut streamed]: [Names; 4] = Default::default();
        let mut tables: Vec<&Matrix> = Vec::new();
        for matrix in program.ops.iter().flat_map(Op::own_matrices).filter(|it| it.placement == Some(Placement::Pinned))
        {
            pinned.add(matrix);
            tables.extend((!tables.contains(&matrix)).then_some(matrix));
        }
        let mut bytes: u64 = tables.iter().map(|matrix| matrix.data.len() as u64).sum();
        let limit = self.flags.pin_limit.unwrap_or(u64::MAX);
        if let Some(reason) = pinned.after(&format!("--pin-limit is less than the {} to be pinned", size(bytes)))
            && bytes > limit
        {
            return Err(Error::unavailable(reason, "raise --pin-limit, or pin less with --override-tensor"));
        }
        for op in program.ops.iter().filter(|op| self.on_gpu() && !op.needs_cpu()) {
            let Op::Moe(moe) = op else { continue };
            let (first, placement) = (moe.experts[0].matrices()[0], moe.placement());
            let names = [
                (&mut unresident, matches!(placement, Some(Placement::Pinned | Placement::Mapped))),
                (&mut limited, placement == Some(Placement::Pinned)),
                (&mut streamed, placement.is_some_and(Placement::needs_cpu) && self.flags.deterministic),
            ];
            names.into_iter().filter(|it| it.1).for_each(|(names, _)| names.add(first));
            if matches!(placement, None | Some(Placement::Pinned)) {
                bytes += (moe.experts.len() * moe.experts[0].bytes()) as u64;
            }
        }
        if let Some(reason) = unresident.after("--moe-strategy resident leaves no cache for pinned or mapped experts")
            && self.flags.moe_strategy == Some(Strategy::Resident)
        {
            return Err(Error::unavailable(reason, "leave --moe-strategy at auto, or place them on the cpu"));
        }
        let warnings = [
            limited.after("--pin-limit leaves some experts of these layers unpinned").filter(|_| bytes > limit),
            streamed.after("--deterministic copies the experts of these layers to the GPU to compute them"),
        ];
        Ok(warnings.into_iter().flatten().collect())
    }
}

impl Defaults {
    fn apply(self, program: &Program) -> Program {
        let is_head = |table: &Matrix| program.ops.iter().any(|op| matches!(op, Op::Sample(op) if op.head == *table));
        let mut placed = program.clone();
        for op in &mut placed.ops {
            let (table, placement) = match op {
                Op::Embed(op) if is_head(&op.table) => continue,
                Op::Embed(op) if op.table.data.is_derived() && self.embedding == Some(Placement::Mapped) => {
                    (&mut op.table, Some(Placement::Cpu))
                }
                Op::Embed(op) => (&mut op.table, self.embedding),
                Op::Ngram(op) => (&mut op.table, Some(self.ngrams)),
                _ => {
                    let [_, routed] = op.matrices_mut();
                    routed.into_iter().for_each(|matrix| matrix.placement = matrix.placement.or(self.experts));
                    continue;
                }
            };
            table.placement = table.placement.or(placement);
        }
        placed
    }
}

#[cfg(test)]
mod tests {
    use spillway_kernels::device_query::{hypothetical_gpu, sample_program};

    use super::*;

    #[test]
    fn an_embedding_leaves_the_gpu_to_experts_and_the_limit_holds_where_it_cannot_be_pinned() {
        let (device, program) = (hypothetical_gpu(1 << 30), sample_program());
        let place = |flags: MemoryConfig, pins_tables| {
            let placer =
                Placer { device: &*device, flags: &flags, host: HostMemory::default(), max_context: 64, pins_tables };
            let Placed { plan, program, .. } = placer.place(&program).unwrap();
            (program.ops[0].table().unwrap().placement, plan.footprint.total(Place::Device))
        };
        assert_eq!(place(MemoryConfig::default(), true).0, None);
        let (one, moe_strategy) = (Some(1), Some(Strategy::Cpu));
        let least =
            MemoryConfig { moe_strategy, max_running_requests: one, max_prefill_length: one, ..Default::default() };
        assert_eq!([true, false].map(|pins| place(least, pins).0), [Some(Placement::Pinned), None]);

        // Lowering the limit squeezes out all that can give way, and last the embedding.
        let mut limit = place(least, false).1;
        let placement = std::iter::repeat_with(|| {
            let (placement, taken) = place(MemoryConfig { vram_limit: Some(limit - 1), ..least }, false);
            assert!(taken < std::mem::replace(&mut limit, taken));
            placement
        });
        assert_eq!(placement.flatten().next(), Some(Placement::Mapped));
    }
}
