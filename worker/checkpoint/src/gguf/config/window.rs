//! Sliding windows, and those that llama.cpp's converter drops when it writes a Mistral model as `llama`.

use serde_json::Value;

use super::Translation;
use crate::{Result, Settings};

const SIZE: &str = "attention.sliding_window";
/// A model's hidden size, feed-forward size and key heads, and its rotary base.
type Shape = ([u64; 3], f64);
/// Mistral 7B v0.1 and its fine-tunes. Later versions have no window, and like Llama 3 a larger base.
const MISTRAL_7B: Shape = ([4096, 14336, 8], 1e4);
const MISTRAL_7B_WINDOW: usize = 4096;
const MINISTRAL_8B: Shape = ([4096, 12288, 8], 1e8);
const MINISTRAL_8B_WINDOW: usize = 32768;

impl Translation<'_> {
    pub(super) fn window(&mut self, metadata: &Settings) -> Result<()> {
        self.config["sliding_window"] = Value::Null;
        match (self.architecture, self.keys.get::<f64>(SIZE)?) {
            ("llama", None) => return self.lost_window(metadata),
            ("llama", Some(0.0)) => return Ok(()),
            _ => {}
        }
        self.slide(self.keys.size(SIZE, None)?);
        self.layer_types("attention.sliding_window_pattern", ["full_attention", "sliding_attention"])
    }

    fn slide(&mut self, window: usize) {
        self.config["sliding_window"] = window.into();
        if self.config["model_type"] == "llama" {
            self.config["model_type"] = "mistral".into();
        }
    }

    /// Knows the published models that have a window by their shape.
    fn lost_window(&mut self, metadata: &Settings) -> Result<()> {
        // llama.cpp's converter has written both keys or neither. `spillway convert` keeps a window.
        let is_ours = metadata.value("general.type").is_some() && metadata.value("general.size_label").is_none();
        if is_ours || self.config["model_type"] != "llama" {
            return Ok(());
        }
        let sizes = ["hidden_size", "intermediate_size", "num_key_value_heads"];
        let theta = self.config["rope_parameters"]["rope_theta"].as_f64().unwrap_or_default();
        let shape = (sizes.map(|key| self.config[key].as_u64().unwrap_or_default()), theta);
        if shape == MISTRAL_7B {
            self.slide(MISTRAL_7B_WINDOW);
        } else if shape == MINISTRAL_8B {
            // Which layers slide is lost too, and within the window that makes no difference.
            let context = self.keys.size("context_length", None)?;
            self.config["max_position_embeddings"] = context.min(MINISTRAL_8B_WINDOW).into();
        } else if theta == MISTRAL_7B.1 && is_named_mistral(metadata) {
            let why = "this is a Mistral model, and llama.cpp's converter drops their sliding window; serve the \
                       original, convert it with `spillway convert`, or add the key, with 0 for no window";
            return Err(self.keys.refuse(SIZE, why));
        }
        Ok(())
    }
}

/// Whether the model's name, or that of a model that it was made from, says so.
fn is_named_mistral(metadata: &Settings) -> bool {
    let names = metadata.entries().filter(|(key, _)| key.starts_with("general.") && key.ends_with("name"));
    names.filter_map(|(_, name)| name.as_str()).any(|name| name.to_lowercase().contains("mistral"))
}
