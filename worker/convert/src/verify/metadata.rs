//! What turns text into the model's tokens, and ends its replies.

use spillway_checkpoint::ModelMetadata;
use tokenizers::Tokenizer;

use super::{Report, prompts};

/// `from_bytes` is generic, and would have all of the library's parsers compiled again in this crate.
pub fn tokenizer(metadata: &ModelMetadata) -> tokenizers::Result<Tokenizer> {
    str::from_utf8(&metadata.tokenizer)?.parse()
}

/// The ways in which the two would answer one request differently, although their tensors correspond. `own` is the
/// source's tokenizer, if that can be loaded.
pub fn compare(
    source: &ModelMetadata,
    own: Option<&Tokenizer>,
    output: &ModelMetadata,
    report: &mut Report,
) -> Vec<String> {
    let mut differences = Vec::new();
    if source.chat_template.is_some() && source.chat_template != output.chat_template {
        differences.push("its chat template is not the source's".into());
    }
    let lost = source.stop_ids.iter().find(|&&id| (id as usize) < output.vocabulary && !output.stop_ids.contains(&id));
    differences.extend(lost.map(|id| format!("token {id} ends the source's replies, but not its own")));
    let settings = output.generation_config();
    let changed = source.generation_config().into_iter().filter(|(key, value)| settings.get(key) != Some(value));
    differences.extend(changed.map(|(key, _)| format!("its default {key} is not the source's")));
    if let Some(own) = own.filter(|_| source.tokenizer != output.tokenizer) {
        differences.extend(compare_tokenizers(source, own, output, report));
    }
    differences
}

/// Tokens that differ are a fault. Returns any difference in how text is split.
fn compare_tokenizers(
    source: &ModelMetadata,
    own: &Tokenizer,
    output: &ModelMetadata,
    report: &mut Report,
) -> Option<String> {
    let other = match tokenizer(output) {
        Ok(other) => other,
        Err(error) => {
            report.faults.push(format!("its tokenizer cannot be loaded: {error}"));
            return None;
        }
    };
    // SentencePiece's mark for a space is spelled either way in added tokens.
    let spell = |tokenizer: &Tokenizer, id| tokenizer.id_to_token(id).map(|token| token.replace('▁', " "));
    let changed = (0..source.vocabulary as u32).find_map(|id| {
        let (wanted, found) = (spell(own, id)?, spell(&other, id).unwrap_or_default());
        (wanted != found).then(|| format!("token {id} is {found:?}, and in the source {wanted:?}"))
    });
    report.faults.extend(changed);
    let differs = prompts::from_text(own).is_some_and(|ids| prompts::from_text(&other) != Some(ids));
    differs.then(|| "its tokenizer does not split text as the source's does".into())
}
