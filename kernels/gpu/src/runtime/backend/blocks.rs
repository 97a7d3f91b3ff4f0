//! Where a page or a state slot lies. Its saved bytes are the device's part, and then that of any ops on the CPU.

use spillway_ir::{CacheBlock, CachePool, Error, Result, ensure};

use super::{GpuBackend, Memory};
use crate::compile::shared::Ptr;
use crate::runtime::block_copies::BlockCopies;
use crate::runtime::execution_plan::StepPlan;
use crate::runtime::step::Pages;

impl GpuBackend {
    /// The address and size of the device's part.
    fn locate(&self, CacheBlock { pool, id }: CacheBlock) -> Result<(Ptr<u8>, usize)> {
        let StepPlan { pages, window_pages, states, block_staging, .. } = &self.step_plan;
        ensure!((id as usize) < pool.blocks(&self.config), "{pool:?} has no block {id}");
        let (address, bytes) = match pool {
            CachePool::States => (states.address(id), states.bytes),
            CachePool::Pages(None) => {
                let (fixed_count, elastic) = (self.config.fixed_pages(), self.memory.experts.active_elastic_pages());
                (Pages { own: *pages, fixed_count, elastic, windows: &[] }.address(id)?, pages.bytes)
            }
            CachePool::Pages(Some(window)) => {
                let group = window_pages.iter().find(|(own, _)| *own == window);
                let (_, parts) = group.ok_or_else(|| Error::Invalid(format!("no layer has a window of {window}")))?;
                (parts.address(id), parts.bytes)
            }
        };
        ensure!(bytes == 0 || !block_staging.is_empty(), "a stage of a pipeline cannot copy its blocks");
        Ok((Ptr::new(address), bytes))
    }

    pub(super) fn saved_bytes(&mut self, pool: CachePool) -> Result<usize> {
        let block = CacheBlock { pool, id: 0 };
        let on_host = self.host.as_mut().map(|host| host.runner.block(block)).transpose()?.map_or(0, |it| it.bytes());
        Ok(self.locate(block)?.1 + on_host)
    }

    /// With ops on the CPU every step has ended within its launch, so their parts are copied at once.
    pub(super) fn save(&mut self, blocks: &[CacheBlock]) -> Result<()> {
        let mut located = Vec::new();
        for &block in blocks {
            let (address, bytes) = self.locate(block)?;
            let on_host = self.host.as_mut().map(|host| host.runner.block(block)).transpose()?;
            located.push((address, bytes, on_host.map(|parts| parts.to_vec()).unwrap_or_default()));
        }
        self.copy_blocks(|copies, memory| copies.save(memory, located))
    }

    pub(super) fn restore(&mut self, blocks: &[(CacheBlock, &[u8])]) -> Result<()> {
        let mut located = Vec::new();
        for &(block, bytes) in blocks {
            let (whole, (address, on_device)) = (self.saved_bytes(block.pool)?, self.locate(block)?);
            ensure!(bytes.len() == whole, "a block has {whole} bytes, not {}", bytes.len());
            if let Some(host) = &mut self.host {
                host.runner.block(block)?.copy_from(&bytes[on_device..])?;
            }
            located.push((address, &bytes[..on_device]));
        }
        self.copy_blocks(|copies, memory| copies.restore(memory, located))
    }

    pub(super) fn copy_blocks<T>(
        &mut self,
        work: impl FnOnce(&mut BlockCopies, &mut Memory) -> Result<T>,
    ) -> Result<T> {
        self.usable()?;
        // These copies are no part of a step.
        let profiling = std::mem::take(&mut self.memory.queue.profile.on);
        let outcome = work(&mut self.block_copies, &mut self.memory);
        self.memory.queue.profile.on = profiling;
        outcome.map_err(|error| self.fail(error))
    }
}
