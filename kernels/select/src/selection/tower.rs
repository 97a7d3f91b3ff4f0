//! Selecting a vision tower's kernels, apart from the language model's.

use spillway_ir::{BackendConfig, Choices, Device, Op, Result, Tower};

use super::self_test::SelfTests;
use super::{Kernel, Selector, candidates};

impl Selector {
    /// Nothing is timed, since the autotuner weighs decode steps.
    pub(super) fn choose_for_tower(
        &mut self,
        device: &dyn Device,
        tower: &Tower,
        config: &BackendConfig,
    ) -> Result<Vec<Kernel>> {
        self.tuning_cache = None;
        let config = Tower::config(tower.max_patches, config);
        let mut ops = Vec::from_iter(tower.ops());
        ops.sort_by_cached_key(|op| op.key());
        let choose = |ops: &[&Op]| {
            let runs = ops.iter().map(|&op| std::slice::from_ref(op));
            let self_tests = SelfTests::new(device, &config, &[], ops[0].key(), Choices::default(), runs);
            let kernel = self.choose(self_tests, &candidates(device, ops))?;
            Ok(Kernel { key: kernel.key.in_tower(), ..kernel })
        };
        ops.chunk_by(|a, b| a.key() == b.key()).map(choose).collect()
    }
}
