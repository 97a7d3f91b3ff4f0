//! A loaded model: from token ids to embeddings or scores.

use std::path::Path;

use anyhow::{Result, ensure};
use spillway_cpu::{Affine, EncoderRunner};
use spillway_proto::EncodeRequest;
use tokenizers::Tokenizer;
use tonic::Status;

use crate::{
    inputs::{Sequence, read_tokenizer, tokenize},
    settings::{Output, Settings},
    weights::Weights,
};

/// The length of the self-test's sequence, which is no multiple of any tile.
const PROBE_TOKENS: usize = 7;
/// How far the vector kernels' results may lie from the portable ones', as a share of the largest.
const TOLERANCE: f32 = 1e-3;

pub struct Model {
    settings: Settings,
    tokenizer: Tokenizer,
    weights: Weights,
}

impl Model {
    /// Also returns a runner that has passed the self-test.
    pub fn load(folder: &Path, threads: usize) -> Result<(Self, EncoderRunner)> {
        let settings = Settings::read(folder)?;
        let model = Self { tokenizer: read_tokenizer(folder)?, weights: Weights::read(folder, &settings)?, settings };
        let length = PROBE_TOKENS.min(model.settings.max_tokens);
        let ids = Vec::from_iter((0..length).map(|index| (index * 1013 % model.weights.words.rows) as u32));
        let probe = [Sequence { segments: vec![0; length], ids }];
        let mut runner = EncoderRunner::new(threads, false)?;
        let (got, wanted) =
            (model.states(&mut runner, &probe)?, model.states(&mut EncoderRunner::new(1, true)?, &probe)?);
        let limit = TOLERANCE * wanted.iter().fold(0.0, |largest, value| value.abs().max(largest));
        ensure!(
            got.iter().zip(wanted).all(|(got, wanted)| (got - wanted).abs() <= limit),
            "the CPU's kernels fail their self-test"
        );
        Ok((model, runner))
    }

    /// The request's sequences, if it can be served.
    pub fn prepare(&self, request: &EncodeRequest) -> Result<Vec<Sequence>, Status> {
        let (width, words) = (self.settings.width, self.weights.words.rows);
        if request.query.is_some() != self.weights.classifier.is_some() {
            return Err(Status::failed_precondition("its files have been replaced by another kind of model"));
        }
        if request.dimensions.is_some_and(|dimensions| !(1..=width).contains(&(dimensions as usize))) {
            return Err(Status::invalid_argument(format!("`dimensions` must be from 1 to {width}")));
        }
        let sequences = tokenize(&self.tokenizer, &self.settings, request)?;
        let is_bad = |it: &Sequence| it.ids.is_empty() || it.ids.iter().any(|&id| id as usize >= words);
        match sequences.iter().position(is_bad) {
            Some(index) => Err(Status::invalid_argument(format!("input {index} needs tokens, with ids below {words}"))),
            None => Ok(sequences),
        }
    }

    /// An embedding or a score for each sequence, end to end.
    pub fn run(&self, runner: &mut EncoderRunner, batch: &[Sequence], dimensions: Option<u32>) -> Result<Vec<f32>> {
        let (states, width) = (self.states(runner, batch)?, self.settings.width);
        let (mut rest, mut values) = (&states[..], Vec::new());
        for sequence in batch {
            let own;
            (own, rest) = rest.split_at(sequence.ids.len() * width);
            match (self.settings.output, &self.weights.classifier) {
                (Output::Embedding { mean, normalize }, _) => {
                    let pooled = if mean { own } else { &own[..width] };
                    values.extend(pool(pooled, width, dimensions.map_or(width, |kept| kept as usize), normalize));
                }
                (Output::Score { sigmoid }, Some([dense, last])) => {
                    let logit = apply(last, &Vec::from_iter(apply(dense, &own[..width]).into_iter().map(f32::tanh)))[0];
                    values.push(if sigmoid { 1.0 / (1.0 + (-logit).exp()) } else { logit });
                }
                (Output::Score { .. }, None) => unreachable!("a reranker is read with its classifier"),
            }
        }
        ensure!(values.iter().all(|value| value.is_finite()), "its outputs are not finite");
        Ok(values)
    }

    fn states(&self, runner: &mut EncoderRunner, batch: &[Sequence]) -> Result<Vec<f32>> {
        let (Weights { words, positions, segments, encoder, .. }, width) = (&self.weights, self.settings.width);
        let (mut states, mut rows) = (Vec::new(), [(); 3].map(|()| vec![0.0; width]));
        for sequence in batch {
            let mut next = self.settings.padding_id.map_or(0, |id| id as usize + 1);
            for (&id, &segment) in sequence.ids.iter().zip(&sequence.segments) {
                let is_padding = self.settings.padding_id == Some(id);
                words.view().decode_row(id as usize, &mut rows[0]);
                segments.view().decode_row((segment as usize).min(segments.rows - 1), &mut rows[1]);
                positions.view().decode_row(if is_padding { id as usize } else { next }, &mut rows[2]);
                next += usize::from(!is_padding);
                states.extend(rows[0].iter().zip(&rows[1]).zip(&rows[2]).map(|((a, b), c)| a + b + c));
            }
        }
        runner.run(encoder, &mut states, &Vec::from_iter(batch.iter().map(|sequence| sequence.ids.len())))?;
        ensure!(states.iter().all(|value| value.is_finite()), "its hidden states are not finite");
        Ok(states)
    }
}

/// The first `kept` values of the rows' mean.
fn pool(rows: &[f32], width: usize, kept: usize, normalize: bool) -> Vec<f32> {
    let mut sums = vec![0.0; kept];
    for row in rows.chunks(width) {
        sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
    }
    let length = sums.iter().map(|sum| sum * sum).sum::<f32>().sqrt().max(1e-12);
    let divisor = if normalize { length } else { (rows.len() / width) as f32 };
    sums.into_iter().map(|sum| sum / divisor).collect()
}

fn apply(Affine { weight, bias }: &Affine, input: &[f32]) -> Vec<f32> {
    let mut row = vec![0.0; weight.cols];
    let output = |(index, bias): (usize, &f32)| {
        weight.view().decode_row(index, &mut row);
        bias + row.iter().zip(input).map(|(weight, value)| weight * value).sum::<f32>()
    };
    bias.iter().enumerate().map(output).collect()
}
