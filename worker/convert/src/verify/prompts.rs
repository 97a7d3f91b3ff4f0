//! What both models are run on: different passages, which all go on with the same few tokens.
//!
//! Even a model that has lost its context answers to the latest token. Over the shared ending, only what it has kept of
//! a passage can set one prompt's output apart from another's.

use std::collections::HashSet;

use tokenizers::Tokenizer;

use super::Report;

pub const COUNT: usize = PASSAGES.len();
pub const PASSAGE_TOKENS: usize = 24;
pub const TOKENS: usize = PASSAGE_TOKENS + 8;

/// Each has more tokens than are taken of it.
const PASSAGES: [&str; 8] = [
    "The river rose through the night, and by morning the engineers had opened every gate of the dam to let the flood \
     pass safely into the valley below.",
    "To bake bread, mix flour, water, salt and yeast, knead the dough for ten minutes, and leave it in a warm kitchen \
     until it has doubled in size.",
    "def mean(values):\n    if not values:\n        raise ValueError(\"the list is empty\")\n    total = sum(values)\n    \
     return total / len(values)\n",
    "A prime number has exactly two divisors. The first few are 2, 3, 5, 7 and 11, and Euclid proved that there are \
     infinitely many of them.",
    "Le train pour Marseille part à huit heures, et les voyageurs qui attendent sur le quai regardent la pluie tomber \
     sur les toits de Paris.",
    "Jupiter is the largest planet in the solar system, and its four big moons were first seen through a telescope by \
     Galileo in the year 1610.",
    "The striker took the ball past two defenders and scored in the last minute of the match, and the crowd in the \
     stadium sang until midnight.",
    "The patient came to the clinic with a fever and a dry cough, so the doctor listened to her lungs and ordered a \
     blood test at once.",
];
const ENDING: &str = "...\n\nThe text above is mostly about the subject of";

/// The ids of all prompts, end to end, each below `known`.
pub fn choose(tokenizer: Option<&Tokenizer>, known: u32, report: &mut Report) -> Vec<u32> {
    tokenizer.and_then(from_text).filter(|ids| ids.iter().all(|&id| id < known)).unwrap_or_else(|| {
        report.skipped.push("the tokenizer does not cover ordinary text, so the prompts are random tokens".into());
        random(known)
    })
}

/// `None` if the tokenizer knows too little of the text to keep the prompts apart.
pub fn from_text(tokenizer: &Tokenizer) -> Option<Vec<u32>> {
    let start = |text: &str, special: bool, count: usize| {
        Some(tokenizer.encode(text, special).ok()?.get_ids().get(..count)?.to_vec())
    };
    let ending = start(ENDING, false, TOKENS - PASSAGE_TOKENS)?;
    let prompts = PASSAGES.iter().map(|passage| Some([start(passage, true, PASSAGE_TOKENS)?, ending.clone()].concat()));
    Some(prompts.collect::<Option<Vec<_>>>()?.concat()).filter(|ids| HashSet::<_>::from_iter(ids).len() >= TOKENS)
}

fn random(known: u32) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut sample = |count: usize| Vec::from_iter((0..count).map(|_| rng.u32(..known)));
    let ending = sample(TOKENS - PASSAGE_TOKENS);
    (0..COUNT).flat_map(|_| [sample(PASSAGE_TOKENS), ending.clone()].concat()).collect()
}
