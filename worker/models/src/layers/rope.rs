//! RoPE frequencies and their scaling. They are computed in f32 and in transformers' order of operations, because a position of
//! 100,000 multiplies their rounding error by as much.

use std::f64::consts::TAU;

use spillway_checkpoint::{Result, Settings};
use spillway_ir::{Temperature, Vector};

use crate::Architecture;

pub const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
pub const TEMPERATURE_BETA: &str = "llama_4_scaling_beta";
/// The divisor by which GGUF says that a pair of dimensions does not turn.
pub const STILL: f32 = 1e30;

/// How much of each head an architecture's RoPE may turn.
#[derive(Clone, Copy, PartialEq)]
pub enum Rotation {
    Whole,
    /// The first dimensions, as if they were a whole head.
    Partial,
    /// All, or with the `proportional` type only the quickest of a whole head's pairs.
    Proportional,
    /// It has no positions, whatever its config says of RoPE.
    None,
}

#[derive(Clone)]
pub struct Rope {
    pub frequencies: Vector,
    pub scale: f32,
    pub max_context: usize,
    pub theta: f64,
    pub scaling: Scaling,
    /// How many pairs follow each of M-RoPE's axes. For text these hold the same position, which makes it plain RoPE.
    pub mrope_section: Option<Vec<usize>>,
    pub temperature: Option<Temperature>,
}

/// The `rope_type`, with the settings that GGUF has keys for.
#[derive(Clone, Copy, PartialEq)]
pub enum Scaling {
    None,
    Linear { factor: f64 },
    Llama3,
    Proportional,
    Yarn { factor: f64, original_context: usize, beta_fast: Option<f64>, beta_slow: Option<f64>, truncate: bool },
}

/// What every kind of scaling starts from.
struct Unscaled<'a> {
    config: &'a Settings,
    scaling: &'a Settings,
    theta: f64,
    /// Positions per radian, for each pair of dimensions.
    periods: Vec<f32>,
    max_context: usize,
}

impl Rope {
    pub fn read(config: &Settings, head_dim: usize) -> Result<Self> {
        let (architecture, max_context) = (Architecture::of(config)?, config.size("max_position_embeddings", None)?);
        if architecture.rotation == Rotation::None {
            let none = Unscaled { config, scaling: config, theta: 1.0, periods: Vec::new(), max_context };
            return Ok(none.map(Scaling::None, |frequency| frequency));
        }
        config.only("rope_interleaved", &[false])?;
        // Older configs have `rope_scaling` beside a top-level `rope_theta`; newer ones have `rope_parameters`.
        let section = config.section("rope_scaling")?.or(config.section("rope_parameters")?);
        let scaling = section.as_ref().unwrap_or(config);
        let holder = |key| Ok(if scaling.get::<f64>(key)?.is_some() { scaling } else { config });
        for layer_type in ["full_attention", "sliding_attention"] {
            if scaling.section(layer_type)?.is_some() {
                return Err(scaling.refuse(layer_type, "rotary settings by layer type are not supported"));
            }
        }
        scaling.expect_neutral(&[("extrapolation_factor", &[1.0])])?;
        if !architecture.owns(TEMPERATURE_BETA) {
            scaling.expect_neutral(&[(TEMPERATURE_BETA, &[0.0])])?;
        }

        let theta = holder("rope_theta")?.positive("rope_theta", Some(10_000.0))?;
        if theta <= 1.0 {
            return Err(holder("rope_theta")?.refuse("rope_theta", "it must be above 1"));
        }
        let key = if scaling.get::<String>("rope_type")?.is_some() { "rope_type" } else { "type" };
        let kind: Option<String> = if section.is_some() { scaling.get(key)? } else { None };
        let is_proportional =
            architecture.rotation == Rotation::Proportional && kind.as_deref() == Some("proportional");
        let is_partial = is_proportional || architecture.rotation == Rotation::Partial;
        let dims = rotated_dims(holder("partial_rotary_factor")?, head_dim, is_partial)?;
        let periods = periods(theta, if is_proportional { head_dim } else { dims } / 2).collect();
        let base = Unscaled { config, scaling, theta, periods, max_context };

        let mut rope = match kind.as_deref().unwrap_or("default") {
            _ if is_proportional => base.proportional(dims / 2)?,
            "default" => base.map(Scaling::None, |frequency| frequency),
            "linear" => base.linear()?,
            "llama3" => base.llama3()?,
            "yarn" => base.yarn()?,
            _ => return Err(scaling.refuse(key, "the supported rope types are default, linear, llama3 and yarn")),
        };
        if scaling.get::<f64>(TEMPERATURE_BETA)?.is_some_and(|beta| beta != 0.0) {
            let (beta, period) = (scaling.positive(TEMPERATURE_BETA, None)?, scaling.size(ORIGINAL_CONTEXT, None)?);
            rope.temperature = Some(Temperature { beta: beta as f32, period });
        }
        // Dual chunk attention, in Qwen's 1M models, is ordinary attention within its first chunk.
        if let Some(chunks) = config.section("dual_chunk_attention_config")? {
            rope.max_context = rope.max_context.min(chunks.size("chunk_size", None)?);
        }
        Ok(rope)
    }

    pub fn is_yarn(&self) -> bool {
        matches!(self.scaling, Scaling::Yarn { .. })
    }

    /// The frequencies before any scaling.
    pub fn unscaled(&self) -> impl Iterator<Item = f32> {
        periods(self.theta, self.frequencies.len()).map(f32::recip)
    }
}

fn periods(theta: f64, pairs: usize) -> impl Iterator<Item = f32> {
    (0..pairs).map(move |pair| (theta as f32).powf(pair as f32 / pairs as f32))
}

fn rotated_dims(settings: &Settings, head_dim: usize, partial: bool) -> Result<usize> {
    const KEY: &str = "partial_rotary_factor";
    let share = settings.positive(KEY, Some(1.0))?;
    if !partial && share != 1.0 {
        return Err(settings.refuse(KEY, "this architecture rotates whole heads"));
    }
    let dims = (head_dim as f64 * share) as usize;
    if dims == 0 || dims > head_dim || !dims.is_multiple_of(2) {
        let why = format!("that rotates {dims} dimensions of a head_dim of {head_dim}, but they must form pairs");
        return Err(settings.refuse(if share == 1.0 { "head_dim" } else { KEY }, why));
    }
    Ok(dims)
}

impl Unscaled<'_> {
    fn map(&self, scaling: Scaling, scaled: impl Fn(f32) -> f32) -> Rope {
        let frequencies = self.periods.iter().map(|period| scaled(period.recip())).collect();
        let mrope_section = self.scaling.get("mrope_section").unwrap_or_default();
        Rope {
            frequencies,
            scale: 1.0,
            max_context: self.max_context,
            theta: self.theta,
            scaling,
            mrope_section,
            temperature: None,
        }
    }

    fn original_context(&self) -> Result<f64> {
        let nested = self.scaling.size(ORIGINAL_CONTEXT, Some(self.max_context))?;
        Ok(self.config.size(ORIGINAL_CONTEXT, Some(nested))? as f64)
    }

    fn linear(&self) -> Result<Rope> {
        let factor = self.scaling.positive("factor", None)?;
        Ok(self.map(Scaling::Linear { factor }, |frequency| frequency / factor as f32))
    }

    /// Only the first `pairs` turn. The others keep their places, with a frequency of 0.
    fn proportional(&self, pairs: usize) -> Result<Rope> {
        let factor = self.scaling.positive("factor", Some(1.0))? as f32;
        let rope = self.map(Scaling::Proportional, |frequency| frequency / factor);
        let frequencies = rope.frequencies.iter().enumerate().map(|(pair, &own)| if pair < pairs { own } else { 0.0 });
        Ok(Rope { frequencies: frequencies.collect(), ..rope })
    }

    /// Slows long waves by `factor`, keeps short ones, and blends those in between.
    fn llama3(&self) -> Result<Rope> {
        let factor = self.scaling.positive("factor", None)? as f32;
        let low = self.scaling.positive("low_freq_factor", None)?;
        let high = self.scaling.positive("high_freq_factor", None)?;
        if high < low {
            return Err(self.scaling.refuse("high_freq_factor", format_args!("it is below low_freq_factor, {low}")));
        }
        let context = self.original_context()?;
        Ok(self.map(Scaling::Llama3, |frequency| {
            let wavelength = frequency.recip() * TAU as f32;
            if wavelength >= (context / low) as f32 {
                frequency / factor
            } else if wavelength < (context / high) as f32 {
                frequency
            } else {
                let kept = (wavelength.recip() * context as f32 - low as f32) / (high - low) as f32;
                (1.0 - kept) * frequency / factor + kept * frequency
            }
        }))
    }

    /// Like `llama3`, but blends by dimension, and sharpens attention to make up for the longer context.
    fn yarn(&self) -> Result<Rope> {
        let (scaling, context) = (self.scaling, self.original_context()?);
        let factor = scaling.positive("factor", Some(self.max_context as f64 / context))?;
        // transformers takes a 0 in these settings to mean that they are absent.
        let nonzero = |key| {
            let present = scaling.get::<f64>(key)?.filter(|&value| value != 0.0);
            present.map(|_| scaling.positive(key, None)).transpose()
        };
        let sharpening = |weight: f64| if factor > 1.0 { 0.1 * weight * factor.ln() + 1.0 } else { 1.0 };
        let implied = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
            (Some(above), Some(below)) => sharpening(above) / sharpening(below),
            _ => sharpening(1.0),
        };
        let scale = scaling.positive("attention_factor", Some(implied))? as f32;

        let dims = 2.0 * self.periods.len() as f64;
        let pair_that_turns = |times: f64| dims * (context / (times * TAU)).ln() / (2.0 * self.theta.ln());
        let (beta_fast, beta_slow) = (nonzero("beta_fast")?, nonzero("beta_slow")?);
        let (mut first, mut last) =
            (pair_that_turns(beta_fast.unwrap_or(32.0)), pair_that_turns(beta_slow.unwrap_or(1.0)));
        let truncate = scaling.get("truncate")?.unwrap_or(true);
        if truncate {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(dims - 1.0));
        let span = if first == last { 0.001 } else { last - first };
        let frequencies = self.periods.iter().enumerate().map(|(pair, period)| {
            let kept = 1.0 - ((pair as f32 - first as f32) / span as f32).clamp(0.0, 1.0);
            (factor as f32 * period).recip() * (1.0 - kept) + period.recip() * kept
        });
        // Qwen's instructions add YaRN to a config without raising `max_position_embeddings`.
        let stretched = (context * factor).min(f64::from(1 << f32::MANTISSA_DIGITS)) as usize;
        let yarn = Scaling::Yarn { factor, original_context: context as usize, beta_fast, beta_slow, truncate };
        let max_context = self.max_context.max(stretched);
        Ok(Rope { frequencies: frequencies.collect(), scale, max_context, ..self.map(yarn, |frequency| frequency) })
    }
}
