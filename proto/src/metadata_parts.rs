//! Tells what the metadata of two models of one name differs in.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use prost::Message;

use crate::ModelMetadata;

/// A hash of each part of a model's metadata, but for its name.
#[derive(Debug, Clone, Copy)]
pub struct MetadataParts {
    /// The parts from which a gateway builds a request, each with what people call it.
    request: [(&'static str, u64); 7],
    weights: u64,
}

impl MetadataParts {
    pub fn of(metadata: &ModelMetadata) -> Self {
        // With no `..`, a field that is added to the message must be given a part here.
        let ModelMetadata {
            name: _,
            tokenizer_json,
            chat_template,
            special_tokens,
            stop_token_ids,
            defaults,
            vocab_size,
            weights_digest,
            image_preprocessor,
        } = metadata;
        let request = [
            ("tokenizer", hash(tokenizer_json)),
            ("vocabulary size", hash(vocab_size)),
            ("chat template", hash(chat_template)),
            ("stop tokens", hash(stop_token_ids)),
            ("special tokens", hash(special_tokens)),
            ("sampling defaults", hash(defaults.as_ref().map(Message::encode_to_vec))),
            ("image support", hash(image_preprocessor)),
        ];
        Self { request, weights: hash(weights_digest) }
    }

    /// The first part that differs. `None` if all agree, as they do when only fields unknown to this version differ.
    pub fn difference(&self, other: &Self) -> Option<&'static str> {
        let part = self.request.iter().zip(&other.request).find(|(own, other)| own != other);
        part.map(|(&(name, _), _)| name).or((self.weights != other.weights).then_some("weights"))
    }

    /// Whether a request that was built for one of the models suits the other too, whatever their weights.
    pub fn builds_same_requests(&self, other: &Self) -> bool {
        self.request == other.request
    }
}

fn hash(part: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(part)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SamplingDefaults;

    fn edited(edit: fn(&mut ModelMetadata)) -> MetadataParts {
        let mut metadata = ModelMetadata::default();
        edit(&mut metadata);
        MetadataParts::of(&metadata)
    }

    #[test]
    fn each_difference_has_its_own_name() {
        let base = edited(|_| ());
        let cases = [
            (edited(|it| it.tokenizer_json.push(1)), "tokenizer"),
            (edited(|it| it.vocab_size = 1), "vocabulary size"),
            (edited(|it| it.chat_template = Some(String::new())), "chat template"),
            (edited(|it| it.stop_token_ids.push(0)), "stop tokens"),
            (edited(|it| it.special_tokens = [("bos_token".into(), "<s>".into())].into()), "special tokens"),
            (
                edited(|it| it.defaults = Some(SamplingDefaults { top_k: Some(1), ..Default::default() })),
                "sampling defaults",
            ),
            (edited(|it| it.image_preprocessor.push('a')), "image support"),
            (edited(|it| it.weights_digest.push('a')), "weights"),
        ];
        for (other, part) in cases {
            assert_eq!([base.difference(&other), other.difference(&base)], [Some(part); 2]);
            assert_eq!(base.builds_same_requests(&other), part == "weights", "{part}");
        }
    }

    #[test]
    fn equal_weights_are_never_blamed() {
        assert_eq!(edited(|_| ()).difference(&edited(|it| it.name.push('a'))), None);
    }
}
