//! The ops that treat each row on its own.

use std::f64::consts::FRAC_2_PI;

use rayon::prelude::*;
use spillway_ir::{
    Activation, Cast, Embed, ExpertGroups, Ffn, Linear, Matrix, Mlp, Moe, Norm, PostNorm, Result, Router, Scoring,
    Vector,
};

use super::{Call, ReferenceOp};

pub type Rows = Vec<Vec<f32>>;

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut sum: f64 = a_rest.iter().zip(b_rest).map(|(&a, &b)| a as f64 * b as f64).sum();
    // Eight terms at a time keep the wait at each start short, in unoptimized builds too.
    for (a, b) in a.iter().zip(b) {
        sum += (a[0] as f64 * b[0] as f64 + a[1] as f64 * b[1] as f64)
            + (a[2] as f64 * b[2] as f64 + a[3] as f64 * b[3] as f64)
            + (a[4] as f64 * b[4] as f64 + a[5] as f64 * b[5] as f64)
            + (a[6] as f64 * b[6] as f64 + a[7] as f64 * b[7] as f64);
    }
    sum
}

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub fn silu(x: f64) -> f64 {
    x * sigmoid(x)
}

pub fn softmax(scores: &[f64]) -> Vec<f64> {
    let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let weights: Vec<f64> = scores.iter().map(|score| (score - largest).exp()).collect();
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / total).collect()
}

pub fn rms_norm(x: &[f32], weight: &[f32], eps: f32) -> Vec<f32> {
    let root = (dot(x, x) / x.len() as f64 + eps as f64).sqrt();
    x.iter().zip(weight).map(|(&x, &weight)| (weight as f64 * x as f64 / root) as f32).collect()
}

/// `matrix · input` for each input.
pub fn project(matrix: &Matrix, inputs: &[impl AsRef<[f32]> + Sync]) -> Rows {
    if inputs.is_empty() {
        return Vec::new();
    }
    let view = matrix.view();
    let by_output: Rows = (0..matrix.rows)
        .into_par_iter()
        .map_init(
            || vec![0.0; matrix.cols],
            |weights, row| {
                view.decode_row(row, weights);
                inputs.iter().map(|input| dot(weights, input.as_ref()) as f32).collect()
            },
        )
        .collect();
    (0..inputs.len()).map(|input| by_output.iter().map(|products| products[input]).collect()).collect()
}

impl ReferenceOp for Embed {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        let embed = |id: u32| {
            let mut row = vec![0.0; self.table.cols];
            self.table.view().decode_row(id as usize, &mut row);
            row
        };
        Ok(vec![scaled(call.token_ids().into_iter().map(embed).collect(), self.scale)])
    }
}

impl ReferenceOp for Norm {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        Ok(vec![call.rows(self.input).iter().map(|row| rms_norm(row, &self.weight, self.eps)).collect()])
    }
}

impl ReferenceOp for PostNorm {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        let scale = self.add.unwrap_or(1.0);
        let results = call.rows(self.input).iter().map(|row| rms_norm(row, &self.weight, self.eps)).collect();
        let mut results = scaled(results, scale);
        if self.add.is_some() {
            results.iter_mut().zip(call.rows(self.out)).for_each(|(result, old)| add(result, scale as f64 - 1.0, old));
        }
        Ok(vec![results])
    }
}

impl ReferenceOp for Cast {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        Ok(vec![call.rows(self.input).iter().map(|row| row.to_vec()).collect()])
    }
}

impl ReferenceOp for Linear {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        let inputs = call.rows(self.input);
        let mut results = vec![Vec::new(); inputs.len()];
        for matrix in &self.weights {
            results.iter_mut().zip(project(matrix, &inputs)).for_each(|(result, part)| result.extend(part));
        }
        Ok(vec![scaled(biased(results, self.bias.as_ref()), self.add.unwrap_or(1.0))])
    }
}

impl ReferenceOp for Ffn {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        Ok(vec![scaled(mlp(&self.mlp, &call.rows(self.input)), self.scale)])
    }
}

fn scaled(mut results: Rows, scale: f32) -> Rows {
    results.iter_mut().flatten().for_each(|value| *value *= scale);
    results
}

fn biased(mut results: Rows, bias: Option<&Vector>) -> Rows {
    if let Some(bias) = bias {
        results.iter_mut().for_each(|result| add(result, 1.0, bias));
    }
    results
}

fn activate(activation: Activation, gate: f32, up: f32) -> f64 {
    match activation {
        Activation::Silu => silu(gate as f64) * up as f64,
        Activation::Clamped { alpha, limit } => {
            // Unlike `min`, these keep a NaN.
            let cap = |x: f32| if x > limit { limit } else { x };
            let (gate, up) = (cap(gate) as f64, -cap(-cap(up)) as f64);
            (up + 1.0) * gate * sigmoid(alpha as f64 * gate)
        }
        Activation::GeluTanh => {
            let gate = gate as f64;
            0.5 * gate * (1.0 + (FRAC_2_PI.sqrt() * (gate + 0.044715 * gate.powi(3))).tanh()) * up as f64
        }
        Activation::SquaredRelu if up < 0.0 => 0.0,
        Activation::SquaredRelu => up as f64 * up as f64,
    }
}

pub fn mlp(mlp: &Mlp, inputs: &[&[f32]]) -> Rows {
    let bias = |part: usize| mlp.biases.as_ref().map(|biases| &biases[part]);
    let ups = biased(project(&mlp.up, inputs), bias(1));
    let join = |(gate, up): (Vec<f32>, Vec<f32>)| {
        gate.into_iter().zip(up).map(|(gate, up)| activate(mlp.activation, gate, up) as f32).collect()
    };
    let gates = mlp.gate.as_ref().map_or_else(|| ups.clone(), |gate| biased(project(gate, inputs), bias(0)));
    let hidden: Rows = gates.into_iter().zip(ups).map(join).collect();
    biased(project(&mlp.down, &hidden), bias(2))
}

impl ReferenceOp for Moe {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        Ok(vec![scaled(moe(self, &call.rows(self.input), &call.rows(self.routed_by())), self.scale)])
    }
}

fn moe(op: &Moe, inputs: &[&[f32]], scored: &[&[f32]]) -> Rows {
    let mut routed = vec![Vec::new(); op.experts.len()];
    for (row, logits) in router_logits(&op.router, scored).iter().enumerate() {
        route(&op.router, logits).into_iter().for_each(|(expert, weight)| routed[expert].push((row, weight)));
    }
    let mut results = vec![vec![0.0; op.experts[0].down.rows]; inputs.len()];
    for (expert, routed) in op.experts.iter().zip(routed) {
        let inputs: Vec<_> = routed.iter().map(|&(row, _)| inputs[row]).collect();
        for ((row, weight), output) in routed.into_iter().zip(mlp(expert, &inputs)) {
            add(&mut results[row], weight, &output);
        }
    }
    if let Some(shared) = &op.shared {
        let gates = shared.gate.as_ref().map(|gate| project(gate, scored));
        for (row, output) in mlp(&shared.mlp, inputs).iter().enumerate() {
            add(&mut results[row], gates.as_ref().map_or(1.0, |gates| sigmoid(gates[row][0] as f64)), output);
        }
    }
    results
}

pub fn router_logits(router: &Router, inputs: &[&[f32]]) -> Rows {
    biased(project(&router.weights, inputs), router.bias.as_ref())
}

/// The chosen experts and their weights.
fn route(router: &Router, logits: &[f32]) -> Vec<(usize, f64)> {
    let logits: Vec<f64> = logits.iter().map(|&logit| logit as f64).collect();
    let scores = match router.scoring {
        Scoring::Softmax => softmax(&logits),
        Scoring::Sigmoid => logits.iter().map(|&logit| sigmoid(logit)).collect(),
    };
    let chosen = &ranked_experts(router, &logits)[..router.top_k];
    let total: f64 = if router.normalize { chosen.iter().map(|&expert| scores[expert]).sum() } else { 1.0 };
    let scale =
        |expert: usize| router.scale as f64 * router.expert_scales.as_ref().map_or(1.0, |own| own[expert] as f64);
    chosen.iter().map(|&expert| (expert, scale(expert) * scores[expert] / total)).collect()
}

/// All experts, the best first.
pub fn ranked_experts(router: &Router, logits: &[f64]) -> Vec<usize> {
    let rank = |expert: usize| {
        router.selection_bias.as_ref().map_or(logits[expert], |bias| sigmoid(logits[expert]) + bias[expert] as f64)
    };
    let mut experts = Vec::from_iter(0..logits.len());
    experts.sort_by(|&a, &b| rank(b).total_cmp(&rank(a)));
    if let Some(ExpertGroups { count, kept }) = router.groups {
        let group_of = |expert: usize| expert / (logits.len() / count);
        let score =
            |group| experts.iter().filter(|&&it| group_of(it) == group).take(2).map(|&it| rank(it)).sum::<f64>();
        let mut groups = Vec::from_iter(0..count);
        groups.sort_by(|&a, &b| score(b).total_cmp(&score(a)));
        experts.sort_by_key(|&expert| !groups[..kept].contains(&group_of(expert)));
    }
    experts
}

/// `sum += weight · values`.
pub fn add(sum: &mut [f32], weight: f64, values: &[f32]) {
    for (sum, &value) in sum.iter_mut().zip(values) {
        *sum = (*sum as f64 + weight * value as f64) as f32;
    }
}
