//! Elastic steps: a step of more rows than have memory of their own keeps its activations in slots of the expert cache.
//! A long prompt then streams the experts once, and decode has the whole cache.
//!
//! Kernels' addresses are settled when they are lowered, so each size of step has a pass of its own. Passes differ only
//! in where their activations and scratch lie.

use spillway_ir::{BackendConfig, Choices, Program};

use crate::driver::Target;
use crate::expert_cache::Loan;
use crate::ops::Pass;
use crate::runtime::arena::Arena;
use crate::runtime::execution_plan::ExecutionPlan;
use crate::runtime::step::MAX_DECODE;

/// A step borrows for the next of this many equal shares of the most rows.
const SIZES: usize = 4;

pub struct ElasticStep {
    /// The most that it takes.
    pub rows: usize,
    pub pass: Pass,
    pub loan: Loan,
}

/// The config in which `rows` rows have activations.
pub fn with_rows(config: &BackendConfig, rows: usize) -> BackendConfig {
    BackendConfig { elastic_tokens: config.max_num_batched_tokens - rows, ..*config }
}

/// Whether a plan can borrow `bytes`. A graph has one pass, and a pipeline stage's buffers are used between its steps.
pub fn can_borrow(plan: &ExecutionPlan, program: &Program, bytes: usize) -> bool {
    plan.step_plan.rows >= MAX_DECODE && program.is_whole() && Loan::new(&plan.map, bytes).is_some()
}

impl ElasticStep {
    /// Smallest first. `plan` was laid out in `arena`.
    pub fn all(
        target: &Target,
        program: &Program,
        config: &BackendConfig,
        choices: &Choices,
        plan: &ExecutionPlan,
        arena: &Arena,
    ) -> Vec<Self> {
        let sizes = (1..=SIZES).map(|share| config.max_num_batched_tokens * share / SIZES);
        let steps = sizes.filter(|&rows| rows > plan.step_plan.rows).map(|rows| {
            let lay_out = |arena| ExecutionPlan::lay_out(target, program, &with_rows(config, rows), choices, arena);
            let measured = lay_out(Arena::default()).arena;
            let loan = Loan::new(&plan.map, measured.step_bytes()).expect("the largest step could borrow");
            Self { rows, pass: lay_out(arena.with_step_at(loan.start, &measured)).step_plan.pass, loan }
        });
        steps.collect()
    }
}
