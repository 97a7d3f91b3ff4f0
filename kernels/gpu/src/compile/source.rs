//! The embedded kernel source, and how one kernel's text is put together.

use std::fmt::{Display, Write};

use spillway_backend::{Error, FP8_BLOCK, Format, Result};

use crate::{abi, codebook};

macro_rules! embed {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../device/", $name)))),*] };
}

const FILES: &[(&str, &str)] = embed![
    "amd/attention_wave.cu",
    "amd/cores.cuh",
    "amd/product_cores.cu",
    "amd/product_wave.cu",
    "amd/runs.cuh",
    "attention.cuh",
    "attention_flash.cu",
    "attention_merge.cu",
    "attention_portable.cu",
    "attention_prepare.cu",
    "carry.cu",
    "common.cuh",
    "copy.cu",
    "delta.cuh",
    "delta_chunks.cuh",
    "delta_finish.cu",
    "delta_history.cu",
    "delta_portable.cu",
    "delta_prepare.cu",
    "delta_scan.cu",
    "delta_step.cu",
    "embed.cu",
    "formats/bf16.cuh",
    "formats/blocks.cuh",
    "formats/e4m3.cuh",
    "formats/elements.cuh",
    "formats/f16.cuh",
    "formats/f32.cuh",
    "formats/fp8-block.cuh",
    "formats/fp8-row.cuh",
    "formats/iq1_m.cuh",
    "formats/iq1_s.cuh",
    "formats/iq2_s.cuh",
    "formats/iq2_xs.cuh",
    "formats/iq2_xxs.cuh",
    "formats/iq3_s.cuh",
    "formats/iq3_xxs.cuh",
    "formats/iq4_nl.cuh",
    "formats/iq4_xs.cuh",
    "formats/k_scales.cuh",
    "formats/lattice.cuh",
    "formats/mxfp4.cuh",
    "formats/nibbles.cuh",
    "formats/nvfp4.cuh",
    "formats/q2_k.cuh",
    "formats/q3_k.cuh",
    "formats/q4_0.cuh",
    "formats/q4_1.cuh",
    "formats/q4_k.cuh",
    "formats/q5_0.cuh",
    "formats/q5_1.cuh",
    "formats/q5_k.cuh",
    "formats/q6_k.cuh",
    "formats/q8_0.cuh",
    "formats/split.cuh",
    "formats/tables.cuh",
    "formats/tq1_0.cuh",
    "formats/tq2_0.cuh",
    "formats/tq3_1s.cuh",
    "fragments.cuh",
    "gather.cu",
    "handshake.cu",
    "history.cuh",
    "index.cuh",
    "index_choose.cu",
    "index_prepare.cu",
    "index_score.cu",
    "index_score_portable.cu",
    "lend.cu",
    "lookup.cuh",
    "mix.cuh",
    "mix_activate.cu",
    "mix_blend.cu",
    "mix_down.cu",
    "mix_up.cu",
    "ngram_convolve.cu",
    "ngram_gate.cu",
    "ngram_hash.cu",
    "ngram_lookup.cu",
    "norm.cu",
    "plan.cu",
    "post.cu",
    "product.cuh",
    "product_few.cu",
    "product_many.cu",
    "product_portable.cu",
    "product_tiles.cuh",
    "product_warpgroup.cu",
    "rotary.cuh",
    "route.cu",
    "route.cuh",
    "route_report.cu",
    "sample.cu",
    "sample.cuh",
    "sample_parts.cu",
    "scales.cuh",
    "span_elements.cuh",
    "span_groups.cuh",
    "states.cuh",
    "streams.cu",
    "values.cuh",
    "weights.cuh",
];

/// FNV-1a, which is the same in every build.
pub fn digest<'a>(texts: impl IntoIterator<Item = &'a str>) -> u64 {
    let add = |sum: u64, byte| (sum ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    texts.into_iter().fold(0xcbf2_9ce4_8422_2325, |sum, text| text.bytes().fold(sum, add))
}

/// Changes with any kernel's source, and with each release, as that may launch them differently.
pub fn version() -> u64 {
    digest(FILES.iter().map(|(_, body)| *body).chain([&abi::header(), env!("CARGO_PKG_VERSION")]))
}

/// A kernel file and the constants to compile it with.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Spec {
    file: &'static str,
    formats: Option<[Format; 2]>,
    defines: Vec<(&'static str, usize)>,
}

impl Spec {
    pub fn new(file: &'static str) -> Self {
        Self { file, formats: None, defines: Vec::new() }
    }

    /// Those of a gated product's two matrices, or one twice.
    pub fn formats(self, formats: [Format; 2]) -> Self {
        Self { formats: Some(formats), ..self }
    }

    pub fn file(&self) -> &'static str {
        self.file
    }

    /// Whether it is a gated product of two different formats.
    pub fn is_mixed(&self) -> bool {
        self.formats.is_some_and(|[first, second]| first != second)
    }

    /// Whether weights are decoded 32 at a time; see `weights.cuh`.
    pub fn is_grouped(&self) -> bool {
        self.formats.is_some_and(|[first, second]| first != second || first.block_cols() > 1)
    }

    pub fn define(mut self, name: &'static str, value: impl Into<usize>) -> Self {
        self.defines.push((name, value.into()));
        self
    }

    /// The whole text, with includes resolved, so that it alone decides what is compiled.
    pub fn source(&self) -> Result<String> {
        let mut text: String = self.defines.iter().map(|(name, value)| format!("#define {name} {value}\n")).collect();
        self.append("common.cuh", None, &mut text)?;
        text += &abi::header();
        self.append(self.file, None, &mut text)?;
        Ok(text)
    }

    /// `within` is the format whose file this is or was included by.
    fn append(&self, file: &str, within: Option<Format>, text: &mut String) -> Result<()> {
        let found = FILES.iter().find(|(name, _)| *name == file);
        let (_, body) = found.ok_or_else(|| Error::Invalid(format!("there is no GPU source {file}")))?;
        let _ = writeln!(text, "#line 1 \"{file}\"");
        for (index, line) in body.lines().enumerate() {
            match (line.strip_prefix("#include "), self.formats) {
                (Some("FORMATS"), Some(formats)) => self.append_formats(formats, text)?,
                (Some("CODEBOOK"), _) => text.extend(within.map(codebook::source)),
                (Some(quoted), _) => self.append(quoted.trim_matches('"'), within, text)?,
                (None, _) => {
                    text.extend([line, "\n"]);
                    continue;
                }
            }
            let _ = writeln!(text, "#line {} \"{file}\"", index + 2);
        }
        Ok(())
    }

    fn append_formats(&self, [first, second]: [Format; 2], text: &mut String) -> Result<()> {
        let (grouped, mixed) = (u8::from(self.is_grouped()), u8::from(first != second));
        let _ = writeln!(text, "#define GROUPED {grouped}\n#define MIXED {mixed}");
        self.append_format("first_format", first, text)?;
        if first == second {
            *text += "namespace second_format = first_format;\n";
            return Ok(());
        }
        self.append_format("second_format", second, text)
    }

    fn append_format(&self, namespace: &str, format: Format, text: &mut String) -> Result<()> {
        let (cols, bytes) = (format.block_cols(), format.block_bytes());
        let rows = match format {
            Format::Fp8Row => 1,
            Format::Nvfp4 => FP8_BLOCK,
            _ => 0,
        };
        let _ = writeln!(text, "namespace {namespace} {{");
        let _ = writeln!(text, "constexpr u32 BLOCK_COLS = {cols}, BLOCK_BYTES = {bytes}, ROW_SCALE = {rows};");
        self.append(&format!("formats/{}.cuh", format.name()), Some(format), text)?;
        *text += "}\n";
        Ok(())
    }
}

impl Display for Spec {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.file)?;
        match self.formats {
            Some([first, second]) if first != second => write!(f, " {}+{}", first.name(), second.name())?,
            Some([format, _]) => write!(f, " {}", format.name())?,
            None => {}
        }
        self.defines.iter().try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}
