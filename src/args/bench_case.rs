//! The workloads of `bench`: prompt length, output length and concurrency.

use std::{fmt, str::FromStr};

use anyhow::{Result, ensure};

const MAX_STREAMS: u32 = 1024;
const DEFAULTS: [Case; 2] =
    [Case { prompt: 512, output: 128, streams: 1 }, Case { prompt: 64, output: 64, streams: 8 }];

/// `streams` requests at once, each of `prompt` tokens in and `output` tokens out.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Case {
    pub prompt: u32,
    pub output: u32,
    pub streams: u32,
}

impl Case {
    /// Rows that the model runs for the whole case. A reply's last token needs none.
    pub fn rows(self) -> u64 {
        u64::from(self.streams) * (self.length() - 1)
    }

    fn length(self) -> u64 {
        u64::from(self.prompt) + u64::from(self.output)
    }

    /// A random prompt for each stream, so that no two share a prefix.
    pub fn prompts(self, vocabulary: u32) -> Vec<Vec<u32>> {
        let prompt = |_| (0..self.prompt).map(|_| fastrand::u32(..vocabulary.max(1))).collect();
        (0..self.streams).map(prompt).collect()
    }
}

/// The cases given, if they fit, or else the defaults, cut down until they do.
pub fn choose_cases(given: &[Case], context: u32, max_running: u32) -> Result<Vec<Case>> {
    for case in given {
        let length = case.length();
        ensure!(length <= context.into(), "case {case} needs a context of {length} tokens, but there are {context}");
    }
    let fit = |case: Case| {
        let output = case.output.min(context / 2).max(1);
        let prompt = case.prompt.min(context.saturating_sub(output)).max(1);
        Case { prompt, output, streams: case.streams.min(max_running).max(1) }
    };
    Ok(if given.is_empty() { DEFAULTS.map(fit).into() } else { given.into() })
}

impl FromStr for Case {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let counts: Option<Vec<u32>> = text.split(':').map(|count| count.parse().ok()).collect();
        match counts.as_deref() {
            Some(&[prompt @ 1..=u32::MAX, output @ 1..=u32::MAX, streams @ 1..=MAX_STREAMS]) => {
                Ok(Self { prompt, output, streams })
            }
            _ => Err(format!("give three counts above 0, such as 512:128:1, with at most {MAX_STREAMS} streams")),
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.prompt, self.output, self.streams)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_defaults_fit_any_server() {
        for context in 2..1000 {
            let cases = choose_cases(&[], context, 3).unwrap();
            assert_eq!(choose_cases(&cases, context, 3).unwrap(), cases);
            assert!(cases.iter().all(|case| case.streams <= 3 && case.to_string().parse() == Ok(*case)));
        }
        assert_eq!(choose_cases(&[], 640, 8).unwrap(), DEFAULTS);
    }
}
