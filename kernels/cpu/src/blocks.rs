//! Where the CPU back end keeps a page or a state slot: a part in each array of each op.

use std::any::Any;

use spillway_ir::{BackendConfig, CacheBlock, CachePool, Program, Result, ensure};

use crate::memory::Zeroed;
use crate::ops::Kept;

/// What an op keeps between steps.
pub trait Blocks: Any + Send {
    /// All that it has of one page of its cache group.
    fn page(&mut self, _id: usize) -> Vec<&mut [u8]> {
        Vec::new()
    }

    /// All that it has of one state slot.
    fn slot(&mut self, _id: usize) -> Vec<&mut [u8]> {
        Vec::new()
    }
}

impl Blocks for () {}

/// A block's parts, in the order of its bytes.
pub struct BlockParts<'a>(Vec<&'a mut [u8]>);

impl<'a> BlockParts<'a> {
    pub(crate) fn new(
        (program, config): (&Program, &BackendConfig),
        kept: &'a mut [Kept],
        shared_state: &'a mut Zeroed<f32>,
        CacheBlock { pool, id }: CacheBlock,
    ) -> Result<Self> {
        let id = id as usize;
        ensure!(id < pool.blocks(config), "{pool:?} has no block {id}");
        let mut parts = Vec::new();
        for (op, kept) in program.ops.iter().zip(kept) {
            match pool {
                CachePool::States => parts.extend(kept.slot(id)),
                CachePool::Pages(window) if op.caches().iter().any(|cache| cache.window == window) => {
                    parts.extend(kept.page(id));
                }
                CachePool::Pages(_) => {}
            }
        }
        if pool == CachePool::States {
            parts.push(shared_state.part(id, config.state_slots));
        }
        Ok(Self(parts))
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|part| part.len()).sum()
    }

    pub fn to_vec(&self) -> Vec<u8> {
        self.0.iter().map(|part| &**part).collect::<Vec<_>>().concat()
    }

    pub fn copy_from(self, mut bytes: &[u8]) -> Result<()> {
        ensure!(bytes.len() == self.bytes(), "a block has {} bytes, not {}", self.bytes(), bytes.len());
        for part in self.0 {
            let (own, rest) = bytes.split_at(part.len());
            part.copy_from_slice(own);
            bytes = rest;
        }
        Ok(())
    }
}
