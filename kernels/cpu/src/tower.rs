//! A loaded vision tower. A pass takes about as long as a chunk of prefill, so each call runs one.

use spillway_ir::{BackendConfig, Choices, PassKind, Result, Tile, Tower, TowerPass};

use crate::backend::scratch_len;
use crate::memory::Zeroed;
use crate::ops::{Data, Rows, Step, cpu_op};
use crate::pool::Pool;
use crate::simd::Isa;
use crate::weights::{self, WeightOffsets};

pub struct CpuTower {
    tower: Tower,
    config: BackendConfig,
    choices: Choices,
    /// The scratch, and then the buffers that all passes share. They have memory only while a tile is under way.
    memory: Vec<Zeroed<f32>>,
}

/// The lengths of [`CpuTower::memory`] for a tile of this many patches.
fn lengths(tower: &Tower, patches: usize, config: &BackendConfig, threads: usize) -> Vec<usize> {
    let mut lengths = Vec::new();
    for pass in &tower.passes {
        let rows = tower.rows(pass, patches);
        let scratch = scratch_len(&pass.program, &Tower::config(rows, config), threads);
        lengths.resize(lengths.len().max(1 + pass.program.buffers.len()), 0);
        let own = [scratch].into_iter().chain(pass.program.buffers.iter().map(|buffer| rows * buffer.width));
        lengths.iter_mut().zip(own).for_each(|(length, own)| *length = own.max(*length));
    }
    lengths
}

/// Its weights, and all that the largest tile takes.
pub fn footprint(tower: &Tower, config: &BackendConfig, threads: usize) -> usize {
    let weights = tower.passes.iter().flat_map(|pass| WeightOffsets::new(&pass.program).1).map(|line| line.bytes);
    let cache = tower.ops().map(|op| cpu_op(op).cache_bytes(&Tower::config(tower.max_patches, config))).max();
    let values: usize = lengths(tower, tower.max_patches, config, threads).iter().sum();
    weights.sum::<u64>() as usize + cache.unwrap_or(0) + values * size_of::<f32>()
}

impl CpuTower {
    pub fn load(tower: &Tower, config: &BackendConfig, choices: &Choices, pool: &mut Pool) -> Result<Self> {
        let mut tower = tower.clone();
        for pass in &mut tower.passes {
            pass.program = weights::load(&pass.program, pool, &|_, _| ())?;
        }
        Ok(Self { tower, config: *config, choices: choices.of_tower(), memory: Vec::new() })
    }

    pub fn encode(&mut self, tile: &mut Tile, pool: &mut Pool) -> Result<()> {
        self.tower.check_tile(tile)?;
        let lengths = lengths(&self.tower, tile.span.len, &self.config, pool.threads());
        if !self.memory.iter().map(|values| values.len()).eq(lengths.iter().copied()) {
            self.memory = lengths.into_iter().map(Zeroed::new).collect::<Result<_>>()?;
        }
        let pass @ TowerPass { kind, program } = &self.tower.passes[tile.next_pass];
        let (batch, (scratch, buffers)) = (self.tower.batch(pass, tile), self.memory.split_at_mut(1));
        let count = batch.tokens.len();
        buffers[Tower::HIDDEN.0].copy_from_slice(&tile.hidden);
        if *kind == PassKind::Patches {
            buffers[Tower::PORT.0][..tile.pixels.len()].copy_from_slice(&tile.pixels);
        }
        for op in &program.ops {
            let step =
                Step { pool, isa: Isa::named(self.choices.variant(op))?, batch: &batch, scratch: &mut scratch[0] };
            let data = Data {
                rows: Rows { program, buffers, count },
                kept: &mut cpu_op(op).allocate(&Tower::config(count, &self.config))?,
                shared_state: &mut [],
                token_slots: &[],
                answers: &mut Vec::new(),
            };
            cpu_op(op).run(step, data)?;
        }
        match *kind {
            PassKind::Projector(part) => {
                tile.parts[part] = buffers[Tower::PORT.0][..count * program.buffers[Tower::PORT.0].width].to_vec();
            }
            PassKind::Patches | PassKind::Block => tile.hidden.copy_from_slice(&buffers[Tower::HIDDEN.0]),
        }
        tile.next_pass += 1;
        if tile.next_pass == self.tower.passes.len() {
            self.memory.clear();
        }
        Ok(())
    }
}
