//! Prefill through resident experts, whose work the device lists by itself.

use spillway_ir::Result;

use super::gemm::{Ffn, GEMM_TILE_TOKENS};
use super::gemm_tiled::TiledGemm;
use crate::compile::abi::{GemmArgs, RouteArgs, WorkListArgs};
use crate::compile::source::Spec;
use crate::expert_cache::Map;
use crate::runtime::builder::Builder;
use crate::runtime::queue::{Kernel, LaunchConfig, Queue};

/// A grouped GEMM over a list whose length only the device knows.
pub struct ListedGemm {
    pub gemm: TiledGemm,
    pub row_blocks: usize,
    pub args: GemmArgs,
}

pub struct WorkList {
    kernel: Kernel,
    gemms: [ListedGemm; 2],
    args: WorkListArgs,
    top_k: usize,
}

impl WorkList {
    /// `None` if the host must plan the layer: to stream experts, or to leave those with few tokens to the GEMV.
    pub fn new(b: &mut Builder, map: &Map, layer: usize, route: &RouteArgs, ffn: &Ffn) -> Option<Self> {
        let layer = &map.layers[layer];
        // Taken in any case, as a plan's sizes do not depend on its kernels.
        let pairs = b.config.fixed_tokens() * layer.top_k;
        let (list, length) = (b.scratch(layer.count + pairs / GEMM_TILE_TOKENS), b.scratch(1));
        let gemms = [ffn.up.for_any_list().filter(|_| !map.offloaded)?, ffn.down.for_any_list()?];
        let args = WorkListArgs {
            counts: route.counts,
            pairs: route.pairs,
            slot_of: map.cache.slot_of.at(layer.first_expert),
            addresses: map.cache.addresses,
            scales: layer.scales,
            state: map.state,
            list,
            length,
            experts: route.experts,
            scales_per_expert: layer.scales_per_expert as u32,
            item_tokens: 0,
            tokens: 0,
        };
        Some(Self { kernel: b.kernel(Spec::new("gemm/work_list_wgmma.cu")), gemms, args, top_k: layer.top_k })
    }

    /// Runs the experts of tokens that have been routed.
    pub fn launch(&self, queue: &mut Queue, tokens: usize) -> Result<()> {
        let (experts, pairs) = (self.args.experts as usize, tokens * self.top_k);
        let item_tokens = self.gemms[0].gemm.listed_item_tokens(tokens, pairs.div_ceil(experts)) as u32;
        let args = WorkListArgs { tokens: tokens as u32, item_tokens, ..self.args };
        queue.launch(self.kernel, LaunchConfig::new([1, 1, 1], experts.next_multiple_of(32), 0), &args)?;
        self.gemms.iter().try_for_each(|&ListedGemm { gemm, row_blocks, args: own }| {
            let listed =
                GemmArgs { list: args.list, list_length: args.length, items: pairs as u32, item_tokens, ..own };
            gemm.launch(queue, row_blocks, &listed)
        })
    }
}
