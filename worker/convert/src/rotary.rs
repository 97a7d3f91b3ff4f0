//! The rotary settings, which configs spell in several ways and GGUF partly stores as a tensor.

use std::f32::consts::TAU;

use serde_json::{Value, json};
use spillway_checkpoint::Settings;

use crate::{CanonicalModel, Error, Result};

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
const GPT_OSS: &str = r#"{
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}
}"#;

pub struct Rotary {
    pub theta: f64,
    /// The `rope_type`.
    pub kind: String,
    /// Holds that type's own settings.
    pub scaling: Settings,
    pub original_context: usize,
    /// Of the dimensions that rotate.
    pub pairs: usize,
    /// How many pairs follow each of M-RoPE's axes, in the families that have it.
    pub sections: Option<Vec<usize>>,
}

impl Rotary {
    pub fn read(source: &CanonicalModel) -> Result<Self> {
        let (theta, defaults) = match source.architecture.as_str() {
            "gpt_oss" => (150_000.0, GPT_OSS),
            "mixtral" => (1e6, "{}"),
            _ => (1e4, "{}"),
        };
        let config = source.config.with_defaults(defaults)?;
        let section = config.section("rope_scaling")?.or(config.section("rope_parameters")?);
        let kind = match &section {
            Some(section) => section.get("rope_type")?.or(section.get("type")?),
            None => None,
        };
        let scaling = section.unwrap_or_else(|| config.clone());
        let longest = config.size("max_position_embeddings", None)?;
        let pairs = source.attentions().next().map_or(0, |attention| attention.frequencies.len());

        let of_gguf = source.checkpoint.gguf_metadata().into_iter().flat_map(Settings::entries);
        let of_gguf = of_gguf.filter(|(key, _)| key.ends_with(".rope.dimension_sections"));
        let of_gguf = of_gguf.filter_map(|(_, sizes)| serde_json::from_value::<[usize; 4]>(sizes.clone()).ok()).next();
        let sections = scaling.get("mrope_section")?.or(of_gguf.map(|sizes| sizes[..3].into()));
        let even = || vec![pairs.div_ceil(3), (pairs + 1) / 3, pairs / 3];
        Ok(Self {
            theta: scaling.positive("rope_theta", Some(config.positive("rope_theta", Some(theta))?))?,
            kind: kind.unwrap_or_else(|| "default".into()),
            original_context: config.size(ORIGINAL_CONTEXT, Some(scaling.size(ORIGINAL_CONTEXT, Some(longest))?))?,
            sections: source.is_hybrid().then(|| sections.unwrap_or_else(even)),
            scaling,
            pairs,
        })
    }

    /// The frequencies before any scaling.
    pub fn unscaled(&self) -> impl Iterator<Item = f32> {
        (0..self.pairs).map(|pair| (self.theta as f32).powf(pair as f32 / self.pairs as f32).recip())
    }

    /// The settings of Llama 3's scaling that divide the frequencies by these numbers.
    pub fn llama3(&self, divisors: &[f32]) -> Result<Value> {
        const LOW: f32 = 1.0;
        let factor = divisors.iter().copied().fold(1.0, f32::max);
        let fits = |&(high, context): &(f32, u32)| {
            self.unscaled().zip(divisors).all(|(frequency, divisor)| {
                let kept = ((context as f32 * frequency / TAU - LOW) / (high - LOW)).clamp(0.0, 1.0);
                (divisor * (kept + (1.0 - kept) / factor) - 1.0).abs() < 1e-4
            })
        };
        let mut candidates =
            [4.0, 2.0, 8.0, 16.0, 32.0].into_iter().flat_map(|high| (4..24).map(move |n| (high, 1 << n)));
        let (high, context) = candidates.find(fits).filter(|_| self.kind == "default").ok_or_else(|| {
            Error::new("config.json cannot describe the rotary scaling in rope_freqs.weight; choose a GGUF format")
        })?;
        Ok(json!({
            "rope_type": "llama3", "factor": factor, "low_freq_factor": LOW, "high_freq_factor": high,
            ORIGINAL_CONTEXT: context,
        }))
    }
}
