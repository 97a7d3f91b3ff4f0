//! What the two models predict, token by token.

use serde::Serialize;

use super::Report;
use super::forward::Pass;
use super::prompts::{COUNT, TOKENS};
use crate::canonical::CanonicalModel;
use crate::{Progress, Result};

/// What the run may take beside the largest tensor. The rest of 2 GiB is for tokenizers, scales and the like.
const MEMORY: u64 = 1536 << 20;
/// The last positions of the ending that the prompts share, over which their outputs are held against each other.
const LAST: usize = 4;
/// The divergence that fails, as a share of the best that a model which gave one output to every input could do.
const MAX_LOST: f64 = 0.75;
/// The share of that limit from which a loss is worth a warning.
const HEAVY_LOSS: f64 = 0.2;
/// The share of the source's spread over prompts that the output must keep.
const MIN_SPREAD: f64 = 0.2;
/// A divergence that rounding alone can give.
const NOISE: f64 = 1e-6;

/// Divergences are Kullback-Leibler's, in nats a token, over the whole vocabulary.
#[derive(Debug, Clone, Serialize)]
pub struct Outputs {
    pub prompts: usize,
    pub tokens: usize,
    /// Of the output's predictions from the source's.
    pub kl_divergence: f64,
    pub kl_limit: f64,
    /// The share of tokens after which both find the same one likeliest.
    pub top1_agreement: f64,
    /// How far each prompt's predictions are from the mean of all, where the latest tokens are the same.
    pub prompt_spread: f64,
    pub source_prompt_spread: f64,
}

/// `models` are the source and the output, whose tensors have the same shapes.
pub fn compare(models: [&CanonicalModel; 2], ids: &[u32], progress: &dyn Progress, report: &mut Report) -> Result<()> {
    if models[0].program_lacks_adapter {
        report.skipped.push("the models were not run, since the source cannot be run with this adapter".into());
        return Ok(());
    }
    let passes = [Pass::new(models[0])?, Pass::new(models[1])?];
    let needed = passes[0].peak_bytes().max(passes[0].result_bytes() + passes[1].peak_bytes());
    let tensors = models.iter().flat_map(|model| &model.program.ops).flat_map(|op| op.dense_matrices());
    let allowed = MEMORY + tensors.map(|matrix| matrix.data.len() as u64).max().unwrap_or(0);
    if needed > allowed {
        let [needed, allowed] = [needed, allowed].map(|bytes| bytes >> 20);
        let why = format!("one step of theirs takes {needed} MiB, and a conversion leaves {allowed} MiB for it");
        report.skipped.push(format!("the models were not run, since {why}"));
        return Ok(());
    }
    progress.start("running both models", passes.iter().map(|pass| pass.ops() as u64).sum());
    let run = |pass: &Pass| pass.logits(ids, |ops| progress.advance(ops as u64)).map(Predictions::new);
    let Some(source) = run(&passes[0])? else {
        report.faults.push("the source's own logits are not finite".into());
        return Ok(());
    };
    let output = match run(&passes[1]) {
        Ok(Some(output)) => output,
        failed => {
            report.faults.push(failed.err().map_or("its logits are not finite".into(), |error| error.to_string()));
            return Ok(());
        }
    };
    let outputs = Outputs::new(&source, &output);
    outputs.judge(report);
    report.outputs = Some(outputs);
    Ok(())
}

impl Outputs {
    fn new(source: &Predictions, output: &Predictions) -> Self {
        let tokens = COUNT * TOKENS;
        let mean = |of: &dyn Fn(usize) -> f64| (0..tokens).map(of).sum::<f64>() / tokens as f64;
        Self {
            prompts: COUNT,
            tokens,
            kl_divergence: mean(&|row| divergence(source.row(row), output.row(row))),
            kl_limit: (MAX_LOST * source.spread(0..tokens)).max(NOISE),
            top1_agreement: mean(&|row| f64::from(likeliest(source.row(row)) == likeliest(output.row(row)))),
            prompt_spread: output.prompt_spread(),
            source_prompt_spread: source.prompt_spread(),
        }
    }

    fn judge(&self, report: &mut Report) {
        if self.source_prompt_spread < NOISE {
            report.warnings.push("the source itself gives the same output whatever its prompt".into());
        } else if self.prompt_spread < MIN_SPREAD * self.source_prompt_spread {
            let share = 100.0 * self.prompt_spread / self.source_prompt_spread;
            report.faults.push(format!(
                "it ignores its prompt: its outputs for different prompts differ {share:.1}% as much as the source's"
            ));
        }
        if self.kl_divergence > self.kl_limit {
            let Self { kl_divergence, kl_limit, .. } = self;
            report.faults.push(format!(
                "it no longer predicts what the source does: the KL divergence is {kl_divergence:.3}, past the limit \
                 of {kl_limit:.3}, and the top-1 agreement {:.1}%",
                100.0 * self.top1_agreement
            ));
        } else if self.kl_divergence > HEAVY_LOSS * self.kl_limit {
            report.warnings.push("it strays far from the source; a type with more bits would serve better".into());
        }
    }
}

/// A row of log-probabilities for each token of the prompts.
struct Predictions(Vec<f32>);

impl Predictions {
    /// `None` if a logit is not finite.
    fn new(mut logits: Vec<f32>) -> Option<Self> {
        let width = logits.len() / (COUNT * TOKENS);
        for row in logits.chunks_mut(width) {
            let most = row[likeliest(row)];
            let total = row.iter().map(|&logit| f64::from((logit - most).exp())).sum::<f64>().ln();
            row.iter_mut().for_each(|logit| *logit = (f64::from(*logit - most) - total) as f32);
        }
        logits.iter().all(|logit| logit.is_finite()).then_some(Self(logits))
    }

    fn row(&self, index: usize) -> &[f32] {
        let width = self.0.len() / (COUNT * TOKENS);
        &self.0[index * width..][..width]
    }

    /// The mean divergence of some rows from their mean.
    fn spread(&self, rows: impl ExactSizeIterator<Item = usize> + Clone) -> f64 {
        let (mut mean, count) = (vec![0.0; self.row(0).len()], rows.len() as f64);
        for row in rows.clone() {
            mean.iter_mut().zip(self.row(row)).for_each(|(mean, log)| *mean += f64::from(log.exp()) / count);
        }
        let mean = Vec::from_iter(mean.into_iter().map(|mean| mean.max(f64::MIN_POSITIVE).ln() as f32));
        rows.map(|row| divergence(self.row(row), &mean)).sum::<f64>() / count
    }

    fn prompt_spread(&self) -> f64 {
        let at = |position: usize| self.spread((position..COUNT * TOKENS).step_by(TOKENS));
        (TOKENS - LAST..TOKENS).map(at).sum::<f64>() / LAST as f64
    }
}

/// The terms `q − p` add up to 0. With them no term is negative, so rounding cannot hide a small divergence.
fn divergence(from: &[f32], to: &[f32]) -> f64 {
    let term = |(&p, &q): (&f32, &f32)| f64::from(p.exp()) * (f64::from(p - q) - 1.0) + f64::from(q.exp());
    from.iter().zip(to).map(term).sum::<f64>().max(0.0)
}

fn likeliest(row: &[f32]) -> usize {
    (0..row.len()).fold(0, |best, id| if row[id] > row[best] { id } else { best })
}
