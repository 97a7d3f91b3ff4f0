//! A mixture of experts (MoE), and its router.

use crate::operator::{matrices, operands};
use crate::{
    Activation, Buf, Format, Matrix, Mlp, Noise, Operator, Placement, Result, Setting, Vector, WeightClass, ensure,
};

/// Routed experts: `out += scale · (Σ weightₑ · expertₑ(input) + shared)`, from a bf16 buffer to an f32 one.
#[derive(Debug, Clone)]
pub struct Moe {
    pub input: Buf,
    /// What the router and the shared expert's gate read, if that is not `input`. It is bf16, of any width.
    pub router_input: Option<Buf>,
    pub router: Router,
    /// Alike in shapes, formats, activation and whether they have biases.
    pub experts: Vec<Mlp>,
    pub shared: Option<SharedExpert>,
    pub scale: f32,
    pub out: Buf,
}

impl Moe {
    /// With one input, and no shared expert.
    pub fn new(input: Buf, router: Router, experts: Vec<Mlp>, out: Buf) -> Self {
        Self { input, router_input: None, router, experts, shared: None, scale: 1.0, out }
    }

    /// The buffer that the router reads.
    pub fn routed_by(&self) -> Buf {
        self.router_input.unwrap_or(self.input)
    }

    pub fn shared_gate(&self) -> Option<&Matrix> {
        self.shared.as_ref()?.gate.as_ref()
    }

    /// A layer's routed experts all lie where the first does. With `None`, the strategy decides.
    pub fn placement(&self) -> Option<Placement> {
        self.experts.first().and_then(|mlp| mlp.up.placement)
    }
}

/// Top-k routing: a token goes to the `top_k` experts that score best, the lower index winning a tie, and their scores
/// times `scale` are their weights. The arithmetic must not depend on the shape of the batch.
#[derive(Debug, Clone)]
pub struct Router {
    /// A row for each expert. The logits are `weights · input + bias`.
    pub weights: Matrix,
    pub bias: Option<Vector>,
    pub scoring: Scoring,
    /// Added to sigmoid scores for the choice, but not for the weights: DeepSeek's `e_score_correction_bias`.
    pub selection_bias: Option<Vector>,
    /// Limits the choice to some groups of experts. It needs a selection bias.
    pub groups: Option<ExpertGroups>,
    pub top_k: usize,
    /// Rescales the chosen experts' scores to sum to 1.
    pub normalize: bool,
    pub scale: f32,
    /// A further factor on each expert's weight: Gemma's `per_expert_scale`.
    pub expert_scales: Option<Vector>,
}

/// DeepSeek's group-limited routing. The experts form `count` equal runs, each of which scores the sum of its two best
/// biased scores. Only the experts of the best `kept` compete, the lower group winning a tie.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ExpertGroups {
    pub count: usize,
    pub kept: usize,
}

impl ExpertGroups {
    pub const MAX_COUNT: usize = 32;

    /// Whether this many experts make such groups, from which `top_k` can be chosen.
    pub fn suit(self, experts: usize, top_k: usize) -> bool {
        (1..=self.count).contains(&self.kept)
            && self.count <= Self::MAX_COUNT.min(experts / 2)
            && experts.is_multiple_of(self.count)
            && top_k <= experts / self.count * self.kept
    }
}

/// How a router's logits become scores.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scoring {
    /// Over all experts.
    Softmax,
    /// Of each logit alone.
    Sigmoid,
}

impl Router {
    /// With no bias, and normalized.
    pub fn softmax(weights: Matrix, top_k: usize) -> Self {
        Self {
            weights,
            bias: None,
            scoring: Scoring::Softmax,
            selection_bias: None,
            groups: None,
            top_k,
            normalize: true,
            scale: 1.0,
            expert_scales: None,
        }
    }

    /// Each has a value for every expert.
    fn vectors(&self) -> impl Iterator<Item = &Vector> {
        self.bias.iter().chain(&self.selection_bias).chain(&self.expert_scales)
    }

    fn check(&self, count: usize) -> Result<()> {
        ensure!(self.weights.rows == count, "the router scores {} experts of {count}", self.weights.rows);
        ensure!(self.vectors().all(|it| it.len() == count), "the router's biases and scales must have {count} values");
        let may_be_biased = self.scoring == Scoring::Sigmoid;
        ensure!(may_be_biased || self.selection_bias.is_none(), "only sigmoid scores take a selection bias");
        let suit = |groups: ExpertGroups| self.selection_bias.is_some() && groups.suit(count, self.top_k);
        ensure!(self.groups.is_none_or(suit), "{count} experts cannot be routed in {:?}", self.groups);
        ensure!((1..=count).contains(&self.top_k), "cannot choose {} of {count} experts", self.top_k);
        Ok(())
    }
}

/// An MLP that every token passes.
#[derive(Debug, Clone)]
pub struct SharedExpert {
    pub mlp: Mlp,
    /// One row. The MLP's result is multiplied by `sigmoid(gate · x)`.
    pub gate: Option<Matrix>,
}

impl Operator for Moe {
    fn name(&self) -> &'static str {
        "experts"
    }

    fn check(&self) -> Result<()> {
        self.router.check(self.experts.len())?;
        let shape = |mlp: &Mlp| {
            let biases = mlp.biases.as_ref().map(|all| all.each_ref().map(|bias| bias.len()));
            (
                mlp.matrices().map(|matrix| (matrix.format, matrix.rows, matrix.cols)),
                biases,
                mlp.activation,
                mlp.gate.is_some(),
            )
        };
        let first = shape(&self.experts[0]);
        ensure!(self.experts.iter().all(|mlp| shape(mlp) == first), "a layer's experts must share shape and format");
        let (scored, cols, rows) = (self.router.weights.cols, self.experts[0].up.cols, self.experts[0].down.rows);
        ensure!(self.router_input.is_some() || scored == cols, "the router takes {scored} values, and experts {cols}");
        let fits = self.shared_gate().is_none_or(|gate| (gate.rows, gate.cols) == (1, scored));
        ensure!(fits, "the shared expert's gate must have one row of {scored}");
        for mlp in self.shared.iter().map(|shared| &shared.mlp).chain(&self.experts[..1]) {
            ensure!((mlp.up.cols, mlp.down.rows) == (cols, rows), "every expert must take {cols} values to {rows}");
            mlp.check()?;
        }
        Ok(())
    }

    operands! { |op|
        input: Read, Bf16, op.experts[0].up.cols;
        router_input: Read, Bf16, op.router.weights.cols;
        out: Accumulate, F32, op.experts[0].down.rows;
    }

    matrices!(|router, shared, experts| {
        let shared = IntoIterator::into_iter(shared).flat_map(|SharedExpert { mlp, gate }| {
            WeightClass::SharedExperts.of(mlp).chain(WeightClass::Routers.of(gate))
        });
        let routed = WeightClass::RoutedExperts.of(IntoIterator::into_iter(experts).flatten());
        let Router { weights, .. } = router;
        shared.chain(WeightClass::Routers.of([weights])).chain(routed)
    });

    fn vectors(&self) -> Vec<&Vector> {
        let mlps = self.experts.iter().chain(self.shared.iter().map(|shared| &shared.mlp));
        mlps.flat_map(|mlp| mlp.biases.iter().flatten()).chain(self.router.vectors()).collect()
    }

    fn specialization(&self) -> Vec<usize> {
        let Router { ref bias, scoring, ref selection_bias, top_k, normalize, ref expert_scales, .. } = self.router;
        let vectors = [bias, selection_bias, expert_scales].map(|vector| vector.is_some().into());
        let routing = [scoring as usize, top_k, normalize.into(), self.router.groups.is_some().into()];
        [&vectors[..], &routing, &self.experts[0].specialization()].concat()
    }

    fn settings(&self) -> Vec<Setting> {
        vec![
            Setting::size("the experts of a token", self.router.top_k),
            Setting::number("the normalizing of routing weights", self.router.normalize),
            Setting::number("the scale of routing weights", self.router.scale),
            Setting::list(
                "the groups of experts",
                self.router.groups.iter().flat_map(|groups| [groups.count as f64, groups.kept as f64]),
            ),
            Setting::residual_scale(self.scale),
            self.experts[0].setting(),
        ]
    }

    fn tolerance(&self) -> f64 {
        // Three matrices, the hidden activations and each expert's output are rounded.
        1.2e-2
    }

    fn shrink(&mut self, scale: usize) -> Result<()> {
        let count = (scale * (self.router.top_k + 2).next_multiple_of(8)).min(self.experts.len());
        let suit = |&count: &usize| self.router.groups.is_none_or(|groups| groups.suit(count, self.router.top_k + 1));
        let count = (count..self.experts.len()).find(suit).unwrap_or(self.experts.len());
        self.experts.truncate(count);
        self.experts.iter_mut().try_for_each(Mlp::read_in)?;
        self.router.weights.keep_rows(count)?;
        let Router { bias, selection_bias, expert_scales, .. } = &mut self.router;
        for vector in [bias, selection_bias, expert_scales].into_iter().flatten() {
            *vector = vector[..count].into();
        }
        if let Some(shared) = &mut self.shared {
            shared.mlp.read_in()?;
            shared.gate.iter_mut().try_for_each(|gate| gate.keep_rows(1))?;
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
            router: Router { bias: Some(self.vector(moe.experts.len(), 0.0, 0.7)), ..moe.router },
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
            router_input: None,
            router: Router::softmax(self.matrix(plain, count, hidden), top_k),
            experts: self.mlps(count, [format; 3], hidden, inner),
            shared: shared.map(|inner| SharedExpert {
                mlp: self.mlp(format, hidden, inner),
                gate: Some(self.matrix(plain, 1, hidden)),
            }),
            scale: 1.0,
            out: Buf::UNSET,
        }
    }
}
