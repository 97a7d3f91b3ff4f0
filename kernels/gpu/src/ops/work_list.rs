//! Prefill through resident experts, whose work the device lists by itself.

use spillway_ir::Result;

use super::gemm::{Ffn, GEMM_TILE_TOKENS};
use crate::compile::abi::{RouteArgs, WorkListArgs};
use crate::compile::source::Spec;
use crate::expert_cache::Map;
use crate::runtime::builder::Builder;
use crate::runtime::queue::{Kernel, LaunchConfig, Queue};

pub struct WorkList {
    kernel: Kernel,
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
        if map.offloaded || ![&ffn.up, &ffn.down].iter().all(|gemm| gemm.takes_any_list()) {
            return None;
        }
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
            item_tokens: ffn.item_sizes().gemm as u32,
            tokens: 0,
        };
        Some(Self { kernel: b.kernel(Spec::new("gemm/work_list_wgmma.cu")), args, top_k: layer.top_k })
    }

    /// Runs the experts of tokens that have been routed.
    pub fn launch(&self, queue: &mut Queue, tokens: usize, ffn: &Ffn) -> Result<()> {
        let args = WorkListArgs { tokens: tokens as u32, ..self.args };
        let threads = (args.experts as usize).next_multiple_of(32);
        queue.launch(self.kernel, LaunchConfig::new([1, 1, 1], threads, 0), &args)?;
        let max_items = tokens * self.top_k;
        [&ffn.up, &ffn.down].iter().try_for_each(|gemm| gemm.listed_gemm(queue, args.list, args.length, max_items))
    }
}
