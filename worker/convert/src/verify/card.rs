//! What turns text into the model's tokens, and ends its replies.

use spillway_checkpoint::Card;
use tokenizers::Tokenizer;

use super::{Report, prompts};

/// `from_bytes` is generic, and would have all of the library's parsers compiled again in this crate.
pub fn tokenizer(card: &Card) -> tokenizers::Result<Tokenizer> {
    str::from_utf8(&card.tokenizer)?.parse()
}

/// `own` is the source's tokenizer, if that can be loaded.
pub fn compare(source: &Card, own: Option<&Tokenizer>, output: &Card, report: &mut Report) {
    if source.chat_template.is_some() && source.chat_template != output.chat_template {
        report.warnings.push("its chat template is not the source's".into());
    }
    let lost = source.stop_ids.iter().find(|id| !output.stop_ids.contains(id));
    report.warnings.extend(lost.map(|id| format!("token {id} ends the source's replies, but not its own")));
    let Some(own) = own.filter(|_| source.tokenizer != output.tokenizer) else { return };
    let other = match tokenizer(output) {
        Ok(other) => other,
        Err(error) => return report.faults.push(format!("its tokenizer cannot be loaded: {error}")),
    };
    // SentencePiece's mark for a space is spelled either way in added tokens.
    let spell = |tokenizer: &Tokenizer, id| tokenizer.id_to_token(id).map(|token| token.replace('▁', " "));
    let changed = (0..source.vocabulary as u32).find_map(|id| {
        let (wanted, found) = (spell(own, id)?, spell(&other, id).unwrap_or_default());
        (wanted != found).then(|| format!("token {id} is {found:?}, and in the source {wanted:?}"))
    });
    report.faults.extend(changed);
    if prompts::from_text(own).is_some_and(|ids| prompts::from_text(&other) != Some(ids)) {
        report.warnings.push("its tokenizer does not split text as the source's does".into());
    }
}
