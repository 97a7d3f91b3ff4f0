//! The MoE layer: top-k routing, and the routed and shared experts.

use std::slice::from_ref;

use spillway_ir::{ExpertGroups, Moe, Placement, Result, Router, Scoring};

use super::dense::{add_mlp, for_rows, mlp_scratch_len, multiply};
use super::{CHUNK_ROWS, CpuOp, Data, Step, downcast};
use crate::experts::{self, ExpertTask};
use crate::math::{add_scaled, exp, max_of, sigmoid, sum_of};
use crate::matmul::Inputs;
use crate::memory::{Grid, carve, whole_lines};
use crate::tiered::TieredLayer;

/// One of a token's experts.
#[derive(Clone, Copy, Default)]
struct Route {
    expert: usize,
    weight: f32,
    /// Where the pair's result is, once pairs are grouped by expert.
    slot: usize,
}

impl CpuOp for Moe {
    fn scratch_len(&self, rows: usize, _: usize) -> usize {
        let rows = rows.min(CHUNK_ROWS);
        let routed = self.experts.first().map_or(0, |mlp| mlp_scratch_len(mlp, rows * self.router.top_k));
        let shared = self.shared.as_ref().map_or(0, |shared| whole_lines(rows) + mlp_scratch_len(&shared.mlp, rows));
        routed.max(shared).max(rows * self.experts.len())
    }

    fn run(&self, step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        let tier = (self.placement() == Some(Placement::Tiered)).then(|| &*downcast(data.kept));
        data.rows.map_all([self.input, self.routed_by()], self.out, |inputs, out| moe(self, tier, step, inputs, out))
    }
}

/// `scored` is the router's input.
fn moe(
    op: &Moe,
    tier: Option<&TieredLayer>,
    step: Step<'_>,
    [input, scored]: [&[f32]; 2],
    out: &mut [f32],
) -> Result<()> {
    let inputs =
        input.chunks(CHUNK_ROWS * op.experts[0].up.cols).zip(scored.chunks(CHUNK_ROWS * op.router.weights.cols));
    for ((input, scored), out) in inputs.zip(out.chunks_mut(CHUNK_ROWS * op.experts[0].down.rows)) {
        add_routed(op, tier, Step { pool: step.pool, scratch: step.scratch, ..step }, [input, scored], out)?;
        if let Some(shared) = &op.shared {
            let mut scratch = &mut *step.scratch;
            let gates = carve(&mut scratch, scored.len() / op.router.weights.cols);
            if let Some(gate) = &shared.gate {
                multiply(step.pool, step.isa, from_ref(gate), Inputs::new(scored, gate.cols), gates, |_, _, _| {});
            }
            let weight = |row: usize| if shared.gate.is_some() { op.scale * sigmoid(gates[row]) } else { op.scale };
            add_mlp(&shared.mlp, Step { pool: step.pool, scratch, ..step }, input, out, weight);
        }
    }
    Ok(())
}

fn add_routed(
    op: &Moe,
    tier: Option<&TieredLayer>,
    step: Step<'_>,
    [input, scored]: [&[f32]; 2],
    out: &mut [f32],
) -> Result<()> {
    let Step { pool, isa, mut scratch, .. } = step;
    let (rows, count, width) = (scored.len() / op.router.weights.cols, op.experts.len(), op.experts[0].down.rows);

    let logits = &mut scratch[..rows * count];
    // The router takes its inputs unrounded in any format.
    let inputs = Inputs::new(scored, op.router.weights.cols);
    multiply(pool, isa, from_ref(&op.router.weights), inputs, logits, |_, experts, logits| {
        if let Some(bias) = &op.router.bias {
            add_scaled(logits, 1.0, &bias[experts]);
        }
    });
    let mut routes = vec![Route::default(); rows * op.router.top_k];
    let grid = Grid::new(&mut routes, op.router.top_k);
    // SAFETY: each row is visited once.
    for_rows(
        pool,
        isa,
        logits,
        count,
        #[inline(always)]
        |row, logits| route(&op.router, logits, unsafe { grid.row(row) }),
    );

    let mut groups = vec![0..0; count];
    routes.iter().for_each(|route| groups[route.expert].end += 1);
    let mut start = 0;
    for group in &mut groups {
        (*group, start) = (start..start, start + group.end);
    }
    let mut order = vec![0; routes.len()];
    for (pair, route) in routes.iter_mut().enumerate() {
        route.slot = groups[route.expert].end;
        groups[route.expert].end += 1;
        order[route.slot] = (pair / op.router.top_k) as u32;
    }
    let used = op.experts.iter().zip(groups.iter().cloned()).filter(|(_, group)| !group.is_empty());

    let results = carve(&mut scratch, routes.len() * width);
    let inputs = Inputs { order: Some(&order), ..Inputs::new(input, op.experts[0].up.cols) };
    // SAFETY: the groups lie end to end.
    let mut run = |tasks: &[ExpertTask<'_>]| unsafe { experts::run(pool, &isa, tasks, inputs, scratch, results) };
    match (tier, op.placement()) {
        (Some(tier), _) => tier.run(op, &groups, rows, run)?,
        (_, Some(Placement::Mapped)) => experts::with_fetched(&Vec::from_iter(used), run)?,
        _ => run(&Vec::from_iter(used.map(|(mlp, group)| ExpertTask::new(mlp, group)))),
    }
    for_rows(
        pool,
        isa,
        out,
        width,
        #[inline(always)]
        |row, out| {
            for route in &routes[row * op.router.top_k..][..op.router.top_k] {
                add_scaled(out, op.scale * route.weight, &results[route.slot * width..]);
            }
        },
    );
    Ok(())
}

/// Fills `routes` with the best experts in order.
#[inline(always)]
fn route(router: &Router, logits: &[f32], routes: &mut [Route]) {
    match &router.selection_bias {
        Some(bias) => {
            let scores = logits.iter().zip(&**bias).map(|(&logit, bias)| sigmoid(logit) + bias);
            match router.groups {
                Some(groups) => top_k_in_groups(&Vec::from_iter(scores), groups, routes),
                None => top_k(scores, routes),
            }
        }
        None => top_k(logits.iter().copied(), routes),
    }
    match router.scoring {
        Scoring::Softmax => softmax(logits, router.normalize, routes),
        Scoring::Sigmoid => {
            routes.iter_mut().for_each(|route| route.weight = sigmoid(logits[route.expert]));
            if router.normalize {
                let total = routes.iter().map(|route| route.weight).sum::<f32>().max(f32::MIN_POSITIVE);
                routes.iter_mut().for_each(|route| route.weight /= total);
            }
        }
    }
    routes.iter_mut().for_each(|route| route.weight *= router.scale);
    if let Some(scales) = &router.expert_scales {
        routes.iter_mut().for_each(|route| route.weight *= scales[route.expert]);
    }
}

#[inline(always)]
fn top_k_in_groups(scores: &[f32], groups: ExpertGroups, routes: &mut [Route]) {
    let (size, mut kept) = (scores.len() / groups.count, [Route::default(); ExpertGroups::MAX_COUNT]);
    let sum_of_two = |group: &[f32]| {
        let mut best = [Route::default(); 2];
        top_k(group.iter().copied(), &mut best);
        best[0].weight + best[1].weight
    };
    top_k(scores.chunks(size).map(sum_of_two), &mut kept[..groups.kept]);
    let competes = |expert: usize| kept[..groups.kept].iter().any(|group| group.expert == expert / size);
    top_k(scores.iter().enumerate().map(|(at, &score)| if competes(at) { score } else { f32::NEG_INFINITY }), routes);
}

/// The lower index wins a tie. Each weight is left as the expert's score.
#[inline(always)]
fn top_k(scores: impl Iterator<Item = f32>, routes: &mut [Route]) {
    let mut filled = 0;
    for (expert, score) in scores.enumerate() {
        let place = routes[..filled].iter().rposition(|route| route.weight >= score).map_or(0, |index| index + 1);
        if place < routes.len() {
            filled = routes.len().min(filled + 1);
            routes.copy_within(place..filled - 1, place + 1);
            routes[place] = Route { expert, weight: score, slot: 0 };
        }
    }
}

#[inline(always)]
fn softmax(logits: &[f32], normalize: bool, routes: &mut [Route]) {
    let largest = max_of(logits, |logit| logit);
    routes.iter_mut().for_each(|route| route.weight = exp(route.weight - largest));
    // A NaN logit reaches the weights either way.
    let all = sum_of(
        logits,
        #[inline(always)]
        |logit| exp(logit - largest),
    );
    let total = if normalize && !all.is_nan() { routes.iter().map(|route| route.weight).sum() } else { all };
    routes.iter_mut().for_each(|route| route.weight /= total);
}
