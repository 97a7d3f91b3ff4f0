//! A mixture of experts (MoE) with softmax top-k routing.

use crate::operator::{matrices, operands};
use crate::{
    Activation, Buf, Format, Matrix, Mlp, Noise, Operator, Placement, Result, Setting, Vector, WeightClass, ensure,
};

/// Routed experts: `out += scale · (Σ weightₑ · expertₑ(input) + shared)`, from a bf16 buffer to an f32 one.
///
/// The weights are the `top_k` largest of `softmax(router · input + router_bias)`, the lower index winning a tie. The
/// router's arithmetic must not depend on the shape of the batch.
#[derive(Debug, Clone)]
pub struct Moe {
    pub input: Buf,
    pub router: Matrix,
    pub router_bias: Option<Vector>,
    pub top_k: usize,
    /// Rescales the kept weights to sum to 1.
    pub normalize: bool,
    /// Alike in shapes, formats, activation and whether they have biases.
    pub experts: Vec<Mlp>,
    pub shared: Option<SharedExpert>,
    pub scale: f32,
    pub out: Buf,
}

impl Moe {
    /// A layer's routed experts all lie where the first does. With `None`, the strategy decides.
    pub fn placement(&self) -> Option<Placement> {
        self.experts.first().and_then(|mlp| mlp.up.placement)
    }
}

/// `sigmoid(gate · x) · mlp(x)`, where `gate` has one row.
#[derive(Debug, Clone)]
pub struct SharedExpert {
    pub mlp: Mlp,
    pub gate: Matrix,
}

impl Operator for Moe {
    fn name(&self) -> &'static str {
        "experts"
    }

    fn check(&self) -> Result<()> {
        let count = self.experts.len();
        ensure!(self.router.rows == count, "the router scores {} experts of {count}", self.router.rows);
        ensure!(self.router_bias.iter().all(|bias| bias.len() == count), "the router's bias must have {count} values");
        ensure!((1..=count).contains(&self.top_k), "cannot pick {} of {count} experts", self.top_k);
        let shape = |mlp: &Mlp| {
            let biases = mlp.biases.as_ref().map(|all| all.each_ref().map(|bias| bias.len()));
            (mlp.matrices().map(|matrix| (matrix.format, matrix.rows, matrix.cols)), biases, mlp.activation)
        };
        let first = shape(&self.experts[0]);
        ensure!(self.experts.iter().all(|mlp| shape(mlp) == first), "a layer's experts must share shape and format");
        ensure!(self.shared.iter().all(|shared| shared.gate.rows == 1), "the shared expert's gate must have one row");
        let (cols, rows) = (self.router.cols, self.experts[0].down.rows);
        ensure!(self.shared.iter().all(|shared| shared.gate.cols == cols), "the shared expert's gate must take {cols}");
        for mlp in self.shared.iter().map(|shared| &shared.mlp).chain(&self.experts[..1]) {
            ensure!((mlp.up.cols, mlp.down.rows) == (cols, rows), "every expert must take {cols} values to {rows}");
            mlp.check()?;
        }
        Ok(())
    }

    operands! { |op|
        input: Read, Bf16, op.router.cols;
        out: Accumulate, F32, op.experts[0].down.rows;
    }

    matrices!(|router, shared, experts| {
        let shared = IntoIterator::into_iter(shared).flat_map(|SharedExpert { mlp, gate }| {
            WeightClass::SharedExperts.of(mlp).chain(WeightClass::Routers.of([gate]))
        });
        let routed = WeightClass::RoutedExperts.of(IntoIterator::into_iter(experts).flatten());
        shared.chain(WeightClass::Routers.of([router])).chain(routed)
    });

    fn vectors(&self) -> Vec<&Vector> {
        let mlps = self.experts.iter().chain(self.shared.iter().map(|shared| &shared.mlp));
        mlps.flat_map(|mlp| mlp.biases.iter().flatten()).chain(&self.router_bias).collect()
    }

    fn specialization(&self) -> Vec<usize> {
        let routing = vec![self.top_k, self.normalize.into(), self.router_bias.is_some().into()];
        [routing, self.experts[0].specialization()].concat()
    }

    fn settings(&self) -> Vec<Setting> {
        vec![
            Setting::size("the experts of a token", self.top_k),
            Setting::number("the normalizing of routing weights", self.normalize),
            Setting::residual_scale(self.scale),
            self.experts[0].setting(),
        ]
    }

    fn tolerance(&self) -> f64 {
        // Three matrices, the hidden activations and each expert's output are rounded.
        1.2e-2
    }

    fn shrink(&mut self, scale: usize) -> Result<()> {
        let count = (scale * (self.top_k + 2).next_multiple_of(8)).min(self.experts.len());
        self.experts.truncate(count);
        self.experts.iter_mut().try_for_each(Mlp::read_in)?;
        self.router.keep_rows(count)?;
        self.router_bias = self.router_bias.as_ref().map(|bias| bias[..count].into());
        if let Some(shared) = &mut self.shared {
            shared.mlp.read_in()?;
            shared.gate.keep_rows(1)?;
        }
        Ok(())
    }

    fn shrink_for_timing(&mut self) -> Result<()> {
        self.shrink(1)?;
        self.experts.iter_mut().flatten().for_each(|matrix| matrix.placement = None);
        Ok(())
    }

    fn examples(noise: &mut Noise, format: Format) -> Vec<(&'static str, Self)> {
        let width = format.block_cols().max(128);
        vec![("cell", noise.moe(format, [width, width, 2, 4], None))]
    }
}

impl Noise {
    /// Gives the router and every expert biases of their own.
    pub fn biased_moe(&mut self, moe: Moe, activation: Activation) -> Moe {
        Moe {
            router_bias: Some(self.vector(moe.experts.len(), 0.0, 0.7)),
            experts: moe.experts.into_iter().map(|mlp| self.biased(mlp, activation)).collect(),
            shared: moe.shared.map(|shared| SharedExpert { mlp: self.biased(shared.mlp, activation), ..shared }),
            ..moe
        }
    }

    /// `top_k` of `count` experts, with a shared one of the given inner width.
    pub fn moe(&mut self, format: Format, [hidden, inner, top_k, count]: [usize; 4], shared: Option<usize>) -> Moe {
        // Checkpoints do not quantize routers and gates.
        let plain = if format.is_float() { format } else { Format::Bf16 };
        Moe {
            input: Buf::UNSET,
            router: self.matrix(plain, count, hidden),
            router_bias: None,
            top_k,
            normalize: true,
            experts: self.mlps(count, [format; 3], hidden, inner),
            shared: shared.map(|inner| SharedExpert {
                mlp: self.mlp(format, hidden, inner),
                gate: self.matrix(plain, 1, hidden),
            }),
            scale: 1.0,
            out: Buf::UNSET,
        }
    }
}
