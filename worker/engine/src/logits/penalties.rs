//! Repetition, presence and frequency penalties and logit bias, as one adjustment for each token id.

use std::collections::HashMap;

use spillway_ir::LogitAdjustment;
use spillway_proto as proto;

/// Settings beyond this could overflow.
const LIMIT: f32 = 1e6;

#[derive(Clone)]
pub struct Penalties {
    settings: proto::Penalties,
    unpadded_vocab: usize,
    pub adjustments: Vec<LogitAdjustment>,
    /// Each id's place in `adjustments`, and how often it was generated.
    places: HashMap<u32, (usize, u32)>,
}

impl Penalties {
    pub fn new(mut settings: proto::Penalties, prompt: &[u32], unpadded_vocab: usize) -> Result<Self, String> {
        if settings.repetition == 0.0 {
            settings.repetition = 1.0;
        }
        let modest =
            settings.bias.values().chain([&settings.presence, &settings.frequency]).all(|it| it.abs() <= LIMIT);
        if !(modest && (LIMIT.recip()..=LIMIT).contains(&settings.repetition)) {
            return Err(format!("penalties and biases must be within ±{LIMIT}, and the repetition penalty positive"));
        }
        let (biased, repeats) = (Vec::from_iter(settings.bias.keys().copied()), settings.repetition != 1.0);
        let mut this = Self { settings, unpadded_vocab, adjustments: Vec::new(), places: HashMap::new() };
        biased.iter().for_each(|&id| this.update(id, false, 0));
        prompt.iter().filter(|_| repeats).for_each(|&id| this.update(id, true, 0));
        Ok(this)
    }

    /// Whether the adjustments change as tokens are generated.
    pub fn follow_tokens(&self) -> bool {
        self.settings.repetition != 1.0 || self.settings.presence != 0.0 || self.settings.frequency != 0.0
    }

    pub fn observe(&mut self, token: u32) {
        if self.follow_tokens() {
            self.update(token, true, 1);
        }
    }

    fn update(&mut self, id: u32, seen: bool, times: u32) {
        if id as usize >= self.unpadded_vocab {
            return;
        }
        let proto::Penalties { repetition, presence, frequency, bias } = &self.settings;
        let (place, count) = self.places.entry(id).or_insert_with(|| {
            self.adjustments.push(LogitAdjustment { id, penalty: 1.0, bias: 0.0 });
            (self.adjustments.len() - 1, 0)
        });
        *count += times;
        let spent = if *count > 0 { presence + frequency * *count as f32 } else { 0.0 };
        let penalty = if seen { *repetition } else { 1.0 };
        self.adjustments[*place] = LogitAdjustment { id, penalty, bias: bias.get(&id).unwrap_or(&0.0) - spent };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repetition_counts_the_prompt_and_the_other_two_only_the_output() {
        let bias = [(1, 10.0), (4, -3.0), (9, 1.0)].into();
        let settings = proto::Penalties { repetition: 2.0, presence: 0.5, frequency: 0.25, bias };
        let mut penalties = Penalties::new(settings, &[1, 2, 2], 9).unwrap();
        [3, 1, 3].into_iter().for_each(|token| penalties.observe(token));
        let adjusted: Vec<_> =
            penalties.adjustments.iter().map(|adjustment| (adjustment.id, adjustment.apply(4.0))).collect();
        assert_eq!(adjusted, [(1, 11.25), (4, 1.0), (2, 2.0), (3, 1.0)]);
    }
}
