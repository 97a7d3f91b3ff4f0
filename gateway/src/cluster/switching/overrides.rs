//! Lays the operator's settings for a model over its metadata.

use spillway_proto::{ModelMetadata, ModelOverrides, SamplingDefaults};

use crate::chat::Parsers;

pub fn apply_overrides(overrides: ModelOverrides, metadata: &mut ModelMetadata, parsers: &mut Parsers) {
    let ModelOverrides { chat_template, greedy, defaults, reasoning_parser, tool_call_parser } = overrides;
    metadata.chat_template = chat_template.or(metadata.chat_template.take());
    parsers.reasoning = reasoning_parser.parse().unwrap_or(parsers.reasoning);
    parsers.tool_calls = tool_call_parser.parse().unwrap_or(parsers.tool_calls);

    let (given, mut own) = (defaults.unwrap_or_default(), metadata.defaults.take().unwrap_or_default());
    if greedy {
        // Banned tokens and stop strings are part of the model, and no sampling preference.
        let SamplingDefaults { logit_bias, stop_strings, .. } = own;
        own = SamplingDefaults { temperature: Some(0.0), logit_bias, stop_strings, ..Default::default() };
    }
    metadata.defaults = Some(SamplingDefaults {
        temperature: given.temperature.or(own.temperature),
        top_k: given.top_k.or(own.top_k),
        top_p: given.top_p.or(own.top_p),
        min_p: given.min_p.or(own.min_p),
        repetition_penalty: given.repetition_penalty.or(own.repetition_penalty),
        presence_penalty: given.presence_penalty.or(own.presence_penalty),
        frequency_penalty: given.frequency_penalty.or(own.frequency_penalty),
        max_tokens: given.max_tokens.or(own.max_tokens),
        ..own
    });
}
