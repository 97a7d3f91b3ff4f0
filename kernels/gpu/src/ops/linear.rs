//! The linear layer and the dense FFN, which are matmuls and nothing else.

use spillway_ir as model;

use super::gemm::{self, Ffn, Gemms, Output};
use super::{GpuOp, Launcher, Lowering, Variant};
use crate::compile::abi::Pdl;
use crate::driver::Target;

impl GpuOp for model::Linear {
    fn variants(&self, target: &Target) -> &'static [Variant] {
        Variant::for_gemms(target)
    }

    fn unsuited(&self) -> Option<String> {
        gemm::unsuited(&self.weights)
    }

    fn lower(&self, to: &mut Lowering) -> Launcher {
        let (input, out, rows) = (to.b.buffer(self.input), to.b.buffer(self.out), self.rows());
        let out = self.add.map_or(Output::f32(out, rows), |scale| Output::added(out, rows, scale));
        let gemms =
            Gemms::new(to.b, to.variant.engine(), &Vec::from_iter(&self.weights), self.bias.as_ref(), input, out);
        Box::new(move |queue, step, _| gemms.each().try_for_each(|(gemm, pdl)| gemm.dense(queue, step.tokens, pdl)))
    }
}

impl GpuOp for model::Ffn {
    fn variants(&self, target: &Target) -> &'static [Variant] {
        Variant::for_gemms(target)
    }

    fn unsuited(&self) -> Option<String> {
        gemm::unsuited(&self.mlp)
    }

    fn lower(&self, to: &mut Lowering) -> Launcher {
        let (input, out) =
            (to.b.buffer(self.input), Output::added(to.b.buffer(self.out), self.mlp.down.rows, self.scale));
        let ffn = Ffn::new(to.b, to.variant.engine(), &self.mlp, input, out);
        Box::new(move |queue, step, _| {
            ffn.up.dense(queue, step.tokens, Pdl::PrefetchWeights)?;
            ffn.down.dense(queue, step.tokens, Pdl::PrefetchWeights)
        })
    }
}
