//! The keys of RoPE and its scaling. GGUF stores the `llama3` kind as a tensor of divisors, `rope_freqs.weight`.

use std::f32::consts::TAU;

use serde_json::{Map, Value, json};
use spillway_checkpoint::{Checkpoint, ROPE_FREQS, Result};

use super::{Mapping, Reader, WriteResult, Writer, inexpressible};
use crate::Model;
use crate::layers::rope::{ORIGINAL_CONTEXT, Rope, Rotation, STILL, Scaling, TEMPERATURE_BETA};

pub(super) const ROTATED: &str = "rope.dimension_count";
const TYPE: &str = "rope.scaling.type";
const SECTIONS: &str = "rope.dimension_sections";
/// It holds YaRN's `mscale_all_dim` where `mscale` is 1, and for MLA a tenth of both.
pub(super) const MSCALE: &str = "rope.scaling.yarn_log_multiplier";
const BETA: &str = "attention.temperature_scale";

/// Ministral 3's attention temperature, whose period is YaRN's original context, and its YaRN's scale.
pub const TEMPERATURE: Mapping = Mapping::Custom { read: read_temperature, write: write_temperature };

fn read_temperature(reader: &mut Reader<'_>) -> Result<()> {
    let (keys, rope) = (&reader.keys, &mut reader.config["rope_parameters"]);
    // transformers needs both settings in any case.
    rope[TEMPERATURE_BETA] = 0.0.into();
    if rope["rope_type"] != "yarn" {
        rope[ORIGINAL_CONTEXT] = keys.size("context_length", None)?.into();
        return Ok(());
    }
    rope[TEMPERATURE_BETA] = keys.nonzero(BETA)?.unwrap_or(0.0).into();
    if let Some(all_dims) = keys.nonzero(MSCALE)? {
        (rope["mscale"], rope["mscale_all_dim"]) = (1.0.into(), all_dims.into());
    }
    Ok(())
}

fn write_temperature(writer: &mut Writer<'_>) -> WriteResult {
    let Rope { scaling, scale, temperature, .. } = writer.model.rope;
    let yarn = if let Scaling::Yarn { factor, original_context, .. } = scaling {
        Some((factor, original_context))
    } else {
        None
    };
    if temperature.is_some_and(|temperature| yarn.is_none_or(|(_, context)| context != temperature.period)) {
        return inexpressible("an attention temperature whose period is not YaRN's original context");
    }
    if let Some((factor, _)) = yarn {
        writer.keys.set(BETA, temperature.map_or(0.0, |temperature| temperature.beta));
        let sharpening = 0.1 * factor.ln();
        let all_dims = (((1.0 + sharpening) / f64::from(scale) - 1.0) / sharpening * 1e4).round() / 1e4;
        writer.keys.set_any(MSCALE, (factor > 1.0 && all_dims >= 0.0).then_some(all_dims.abs() as f32));
    }
    Ok(())
}

impl Reader<'_> {
    pub(super) fn rope(&mut self) -> Result<()> {
        let (keys, head_dim) = (&self.keys, self.storage.head_dim);
        let rotation = self.architecture.rotation;
        if rotation == Rotation::None {
            // llama.cpp's converter writes these all the same.
            return [ROTATED, "rope.freq_base"].into_iter().try_for_each(|key| keys.get::<f64>(key).map(drop));
        }
        let rotated = keys.size(ROTATED, Some(head_dim))?;
        if rotated % 2 == 1 || rotated > head_dim || rotated < head_dim && rotation != Rotation::Partial {
            let why = format!("this architecture cannot rotate that much of a head of {head_dim}");
            return Err(keys.refuse(ROTATED, why));
        }
        // The share is multiplied by the head's width again and cut to a whole number, so it must not fall short.
        let share = (rotated as f64 / head_dim as f64).next_up().min(1.0);
        let factor = keys.nonzero("rope.scaling.factor")?.or(keys.nonzero("rope.scale_linear")?);
        let kind = match (keys.get::<String>(TYPE)?.as_deref(), factor) {
            (Some("none"), _) | (None | Some("linear"), None) => "default",
            (None | Some("linear"), Some(_)) => "linear",
            (Some("yarn"), _) => "yarn",
            _ => return Err(keys.refuse(TYPE, "only \"none\", \"linear\" or \"yarn\" is supported")),
        };
        let mut rope = json!({
            "rope_theta": keys.positive("rope.freq_base", Some(10_000.0))?, "partial_rotary_factor": share,
            "rope_type": kind, "factor": factor.unwrap_or(1.0),
        });
        if kind == "yarn" {
            let context = Some(keys.size("context_length", None)?);
            rope["original_max_position_embeddings"] =
                keys.size("rope.scaling.original_context_length", context)?.into();
            rope["attention_factor"] = keys.nonzero("rope.scaling.yarn_attn_factor")?.into();
            rope["beta_fast"] = keys.nonzero("rope.scaling.yarn_beta_fast")?.into();
            rope["beta_slow"] = keys.nonzero("rope.scaling.yarn_beta_slow")?.into();
            rope["truncate"] = keys.get("rope.scaling.yarn_truncate")?.unwrap_or(true).into();
        }
        if let (true, Ok(Some(sizes))) = (self.architecture.mrope, keys.get::<[usize; 4]>(SECTIONS)) {
            rope["mrope_section"] = sizes[..3].into();
        }
        self.config["rope_parameters"] = rope;
        Ok(())
    }
}

impl Writer<'_> {
    pub(super) fn rope(&mut self) -> WriteResult<Option<Vec<f32>>> {
        let (Model { rope, architecture, .. }, keys) = (self.model, &mut *self.keys);
        if architecture.rotation == Rotation::None {
            keys.set("rope.scaling.finetuned", false);
            return Ok(None);
        }
        keys.set(ROTATED, 2 * rope.frequencies.len());
        keys.set("rope.freq_base", rope.theta as f32);
        let sections = mrope_section(rope).into_iter().chain([0; 4]).take(4).map(|size| size as i32);
        keys.set_any(SECTIONS, architecture.mrope.then(|| Vec::from_iter(sections)));
        match rope.scaling {
            Scaling::None => {}
            Scaling::Linear { factor } => {
                keys.set(TYPE, "linear");
                keys.set("rope.scaling.factor", factor as f32);
            }
            Scaling::Yarn { factor, original_context, beta_fast, beta_slow, truncate } => {
                keys.set(TYPE, "yarn");
                keys.set("rope.scaling.factor", factor as f32);
                keys.set("rope.scaling.original_context_length", original_context);
                keys.set_any("rope.scaling.yarn_beta_fast", beta_fast.map(|beta| beta as f32));
                keys.set_any("rope.scaling.yarn_beta_slow", beta_slow.map(|beta| beta as f32));
                keys.set("rope.scaling.yarn_truncate", truncate);
                let usual = 0.1 * (factor as f32).max(1.0).ln() + 1.0;
                let is_implied = (rope.scale - usual).abs() <= 1e-5 || keys.contains(MSCALE);
                keys.set_any("rope.scaling.yarn_attn_factor", (!is_implied).then_some(rope.scale));
            }
            Scaling::Llama3 if !architecture.schema.gguf.rope_freqs => {
                return inexpressible("the rope type llama3 in this architecture");
            }
            Scaling::Proportional if self.checkpoint.contains(ROPE_FREQS) => {}
            Scaling::Llama3 | Scaling::Proportional => {
                let divisors = rope.unscaled().zip(&*rope.frequencies).map(|(plain, used)| (plain / used).min(STILL));
                return Ok(Some(divisors.collect()));
            }
        }
        Ok(stored_divisors(rope, self.checkpoint)?)
    }
}

/// The config's, or an even split.
fn mrope_section(rope: &Rope) -> Vec<usize> {
    let pairs = rope.frequencies.len();
    rope.mrope_section.clone().unwrap_or_else(|| vec![pairs.div_ceil(3), (pairs + 1) / 3, pairs / 3])
}

fn stored_divisors(rope: &Rope, checkpoint: &Checkpoint) -> Result<Option<Vec<f32>>> {
    checkpoint
        .contains(ROPE_FREQS)
        .then(|| Ok(checkpoint.vector(ROPE_FREQS, &[rope.frequencies.len()])?.to_vec()))
        .transpose()
}

/// Turns the `rope_parameters` that [`Reader::rope`] made into the published settings.
pub fn respell(model: &Model, checkpoint: &Checkpoint, config: &mut Map<String, Value>) -> WriteResult {
    const SHARE: &str = "partial_rotary_factor";
    const UNDESCRIBED: &str =
        "config.json cannot describe the rotary scaling in rope_freqs.weight; choose a GGUF format";
    let Model { rope, architecture, .. } = model;
    if rope.scaling == Scaling::Proportional {
        let divisors = stored_divisors(rope, checkpoint)?.unwrap_or_else(|| vec![1.0]);
        let (turning, still) = divisors.split_at(divisors.partition_point(|&divisor| divisor < STILL));
        if turning.is_empty() || turning.iter().any(|&it| it != turning[0]) || still.iter().any(|&it| it < STILL) {
            return Err(UNDESCRIBED.into());
        }
        let own = &mut config["rope_parameters"]["full_attention"];
        own[SHARE] = (turning.len() as f64 / divisors.len() as f64).into();
        if turning[0] != 1.0 {
            own["factor"] = turning[0].into();
        }
        return Ok(());
    }
    let Some(Value::Object(mut own)) = config.shift_remove("rope_parameters") else { return Ok(()) };
    if rope.scaling == Scaling::None {
        own.shift_remove("factor");
    }
    let (rotated, head) = (2 * rope.frequencies.len(), checkpoint.config().size("head_dim", None)? as f64);
    if (head * (rotated as f64 / head)) as usize == rotated {
        own.insert(SHARE.into(), (rotated as f64 / head).into());
    }
    if architecture.mrope {
        own.insert("mrope_section".into(), mrope_section(rope).into());
        own.insert("mrope_interleaved".into(), true.into());
    }
    if architecture.mrope || architecture.owns(TEMPERATURE_BETA) {
        config.insert("rope_parameters".into(), own.into());
    } else {
        // This is the spelling that every version of transformers reads.
        config.extend(own.shift_remove_entry("rope_theta"));
        config.extend(own.shift_remove_entry(SHARE).filter(|_| architecture.rotation == Rotation::Partial));
        config.insert("rope_scaling".into(), (rope.scaling != Scaling::None).then_some(own).into());
    }
    if let Some(divisors) = stored_divisors(rope, checkpoint)? {
        config.insert("rope_scaling".into(), fit_llama3(rope, &divisors).ok_or(UNDESCRIBED)?);
    }
    Ok(())
}

/// The settings of the `llama3` scaling that divide the frequencies by these numbers.
fn fit_llama3(rope: &Rope, divisors: &[f32]) -> Option<Value> {
    const LOW: f32 = 1.0;
    let factor = divisors.iter().copied().fold(1.0, f32::max);
    let fits = |&(high, context): &(f32, u32)| {
        rope.unscaled().zip(divisors).all(|(frequency, divisor)| {
            let kept = ((context as f32 * frequency / TAU - LOW) / (high - LOW)).clamp(0.0, 1.0);
            (divisor * (kept + (1.0 - kept) / factor) - 1.0).abs() < 1e-4
        })
    };
    let mut candidates = [4.0, 2.0, 8.0, 16.0, 32.0].into_iter().flat_map(|high| (4..24).map(move |n| (high, 1 << n)));
    let (high, context) = candidates.find(fits).filter(|_| rope.scaling == Scaling::None)?;
    Some(json!({
        "rope_type": "llama3", "factor": factor, "low_freq_factor": LOW, "high_freq_factor": high,
        "original_max_position_embeddings": context,
    }))
}
