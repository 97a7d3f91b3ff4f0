//! The soft cap on logits, between the LM head and the sampler.

use spillway_ir::Result;

use crate::compile::abi::SoftcapArgs;
use crate::compile::shared::Ptr;
use crate::compile::source::Spec;
use crate::runtime::builder::Builder;
use crate::runtime::queue::{Kernel, LaunchConfig, Queue};

const THREADS: usize = 256;

pub struct Softcap(Kernel, SoftcapArgs);

impl Softcap {
    pub fn new(b: &mut Builder, logits: Ptr<f32>, width: usize, cap: f32) -> Self {
        Self(b.kernel(Spec::new("sampling/logit_softcap.cu")), SoftcapArgs { logits, width: width as u32, cap })
    }

    pub fn launch(&self, queue: &mut Queue, rows: usize) -> Result<()> {
        let grid = [(self.1.width as usize).div_ceil(THREADS), rows, 1];
        queue.launch(self.0, LaunchConfig::new(grid, THREADS, 0), &self.1)
    }
}
