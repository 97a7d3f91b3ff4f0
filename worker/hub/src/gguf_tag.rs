//! Which of a repository's GGUF models a tag such as `Q4_K_M` means.

use anyhow::{Result, bail};
use spillway_checkpoint::GgufModel;

/// For a repository of several when no tag is given, as in llama.cpp and Ollama.
const DEFAULT_TAG: &str = "Q4_K_M";

/// The one model that has exactly this name, or else this tag. No model that is still unlisted could fit better.
pub fn exact<'a>(models: &'a [GgufModel], tag: &str) -> Option<&'a GgufModel> {
    let is = |text: &str| text.eq_ignore_ascii_case(tag);
    let file_name = |file: &String| is(file) || file.rsplit('/').next().is_some_and(is);
    let named = models.iter().filter(|model| is(&model.stem) || is(model.name()) || model.files.iter().any(file_name));
    only(named).or_else(|| only(models.iter().filter(|model| model.tag().is_some_and(is))))
}

/// The model that a tag means, which may also be any whole words of its name. The error lists what there is.
pub fn choose<'a>(models: &'a [GgufModel], tag: Option<&str>) -> Result<&'a GgufModel> {
    let wanted = tag.unwrap_or(DEFAULT_TAG);
    let close: Vec<_> = models.iter().filter(|model| has_words(&model.stem, wanted)).collect();
    let alone = only(models.iter()).filter(|_| tag.is_none());
    if let Some(model) = alone.or(exact(models, wanted)).or(only(close.iter().copied())) {
        return Ok(model);
    }
    let list = |listed: Vec<&GgufModel>| listed.iter().map(|model| label(models, model)).collect::<Vec<_>>().join(", ");
    let all = || list(models.iter().collect());
    match tag {
        _ if models.is_empty() => bail!("has no GGUF model"),
        None => bail!("has several GGUF models, so add a colon and one of {}", all()),
        Some(tag) if close.is_empty() => bail!("has no GGUF model tagged {tag}, only {}", all()),
        Some(tag) => bail!("has several GGUF models tagged {tag}, so use one of {}", list(close)),
    }
}

/// The shortest tag that picks a model.
pub fn label<'a>(models: &[GgufModel], model: &'a GgufModel) -> &'a str {
    let mut labels = model.tag().into_iter().chain([model.name(), &model.stem]);
    labels.find(|label| exact(models, label) == Some(model)).unwrap_or(&model.files[0])
}

/// `F16` is not in `BF16`, nor `Q4_K` in `Q4_K_M`.
fn has_words(name: &str, words: &str) -> bool {
    let (name, words) = (name.to_ascii_lowercase(), words.to_ascii_lowercase());
    name.match_indices(&words).any(|(at, _)| {
        !name[..at].ends_with(char::is_alphanumeric)
            && !name[at + words.len()..].starts_with(|c: char| c.is_alphanumeric() || c == '_')
    })
}

fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILES: [&str; 13] = [
        "README.md",
        "Qwen3-MTP-Q4_K_M.gguf",
        "Qwen3-MTP-UD-Q4_K_M.gguf",
        "Qwen3-MTP-UD-IQ2_XXS.gguf",
        "qwen3_q5_0.GGUF",
        "BF16/Qwen3-BF16-00002-of-00002.gguf",
        "Q6_K/model.gguf",
        "small.Q2_K.gguf",
        "large.Q2_K.gguf",
        "mmproj-F16.gguf",
        "mtp-Qwen3-Q8_0.gguf",
        "Qwen3-draft-Q4_0.gguf",
        "imatrix_data.gguf",
    ];

    fn first_file(files: &[&str], tag: Option<&str>) -> Result<String, String> {
        let models = GgufModel::among(files.iter().copied());
        choose(&models, tag).map(|model| model.files[0].clone()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_tag_picks_its_model() {
        for (tag, file) in [
            ("q4_k_m", "Qwen3-MTP-Q4_K_M.gguf"),
            ("UD-Q4_K_M", "Qwen3-MTP-UD-Q4_K_M.gguf"),
            ("IQ2_XXS", "Qwen3-MTP-UD-IQ2_XXS.gguf"),
            ("Q5_0", "qwen3_q5_0.GGUF"),
            ("bf16", "BF16/Qwen3-BF16-00001-of-00002.gguf"),
            ("Q6_K", "Q6_K/model.gguf"),
            ("small.Q2_K", "small.Q2_K.gguf"),
            ("large.Q2_K.gguf", "large.Q2_K.gguf"),
        ] {
            assert_eq!(first_file(&FILES, Some(tag)).as_deref(), Ok(file), "{tag}");
        }
    }

    #[test]
    fn other_tags_list_the_choices() {
        let all = "only BF16, Q6_K, Q4_K_M, UD-IQ2_XXS, UD-Q4_K_M, large.Q2_K, q5_0, small.Q2_K";
        for tag in ["F16", "Q8_0", "Q4_0", "Q4_K", "mmproj-F16.gguf"] {
            assert_eq!(first_file(&FILES, Some(tag)), Err(format!("has no GGUF model tagged {tag}, {all}")));
        }
        assert!(first_file(&FILES, Some("Q2_K")).unwrap_err().ends_with("use one of large.Q2_K, small.Q2_K"));
    }

    #[test]
    fn no_tag_means_the_only_model_or_the_usual_one() {
        assert_eq!(first_file(&FILES, None).unwrap(), "Qwen3-MTP-Q4_K_M.gguf");
        assert_eq!(first_file(&["mmproj-a.gguf", "a.gguf", "../b.gguf"], None).unwrap(), "a.gguf");
        assert!(first_file(&["a-f16.gguf", "a-Q8_0.gguf"], None).unwrap_err().ends_with("one of Q8_0, f16"));
    }
}
