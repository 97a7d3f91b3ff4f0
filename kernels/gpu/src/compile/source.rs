//! The embedded kernel source, and how one kernel's text is put together.

use std::ffi::CString;
use std::fmt::{Display, Write};

use spillway_ir::{Error, FP8_BLOCK, Format, Result};

use crate::compile::abi;
use crate::compile::codebook;

macro_rules! embed {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../../csrc/", $name)))),*] };
}

const FILES: &[(&str, &str)] = embed![
    "attention/attention.cuh",
    "attention/attention_amd.cu",
    "attention/attention_portable.cu",
    "attention/flash_attention.cu",
    "attention/indexer.cuh",
    "attention/indexer_prepare.cu",
    "attention/indexer_score.cu",
    "attention/indexer_score_portable.cu",
    "attention/indexer_top_k.cu",
    "attention/rope.cuh",
    "attention/rope_kv_write.cu",
    "attention/split_kv_merge.cu",
    "embedding/embedding.cu",
    "embedding/lookup.cuh",
    "embedding/ngram_conv.cu",
    "embedding/ngram_gate.cu",
    "embedding/ngram_hash.cu",
    "embedding/ngram_lookup.cu",
    "gemm/block_scales.cuh",
    "gemm/gemm.cuh",
    "gemm/gemm_amd.cu",
    "gemm/gemm_mma.cu",
    "gemm/gemm_portable.cu",
    "gemm/gemm_tiles.cuh",
    "gemm/gemm_wgmma.cu",
    "gemm/gemv.cu",
    "gemm/gemv_amd.cu",
    "gemm/gemv_block_quant.cuh",
    "gemm/gemv_elements.cuh",
    "gemm/weight_loads_amd.cuh",
    "hyper_connection/hyper_post_norm.cu",
    "hyper_connection/hyper_pre.cuh",
    "hyper_connection/hyper_pre_activate.cu",
    "hyper_connection/hyper_pre_blend.cu",
    "hyper_connection/hyper_pre_down.cu",
    "hyper_connection/hyper_pre_up.cu",
    "linear_attn/delta.cuh",
    "linear_attn/delta_chunk_prepare.cu",
    "linear_attn/delta_chunk_scan.cu",
    "linear_attn/delta_chunks.cuh",
    "linear_attn/delta_conv_state.cu",
    "linear_attn/delta_gated_norm.cu",
    "linear_attn/delta_portable.cu",
    "linear_attn/delta_recurrent.cu",
    "moe/cpu_dispatch.cu",
    "moe/elastic_kv_resize.cu",
    "moe/expert_cache_plan.cu",
    "moe/mailbox_handshake.cu",
    "moe/report_expert_counts.cu",
    "moe/router.cuh",
    "moe/router_top_k.cu",
    "norm/rms_norm.cu",
    "platform/common.cuh",
    "platform/matrix_cores_amd.cuh",
    "platform/mma_fragments.cuh",
    "platform/table_copy.cu",
    "platform/vector.cuh",
    "quant/bf16.cuh",
    "quant/blocks.cuh",
    "quant/e4m3.cuh",
    "quant/elements.cuh",
    "quant/f16.cuh",
    "quant/f32.cuh",
    "quant/fp8-block.cuh",
    "quant/fp8-row.cuh",
    "quant/iq1_m.cuh",
    "quant/iq1_s.cuh",
    "quant/iq2_s.cuh",
    "quant/iq2_xs.cuh",
    "quant/iq2_xxs.cuh",
    "quant/iq3_s.cuh",
    "quant/iq3_xxs.cuh",
    "quant/iq4_nl.cuh",
    "quant/iq4_xs.cuh",
    "quant/k_scales.cuh",
    "quant/lattice.cuh",
    "quant/mxfp4.cuh",
    "quant/nibbles.cuh",
    "quant/nvfp4.cuh",
    "quant/q2_k.cuh",
    "quant/q3_k.cuh",
    "quant/q4_0.cuh",
    "quant/q4_1.cuh",
    "quant/q4_k.cuh",
    "quant/q5_0.cuh",
    "quant/q5_1.cuh",
    "quant/q5_k.cuh",
    "quant/q6_k.cuh",
    "quant/q8_0.cuh",
    "quant/split.cuh",
    "quant/tables.cuh",
    "quant/tq1_0.cuh",
    "quant/tq2_0.cuh",
    "quant/tq3_1s.cuh",
    "quant/weights.cuh",
    "sampling/gather_rows.cu",
    "sampling/sampler.cu",
    "sampling/sampler.cuh",
    "sampling/sampler_partials.cu",
    "state/history.cuh",
    "state/snapshots.cuh",
    "state/token_shift.cu",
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

    /// Those of a gated GEMM's two matrices, or one twice.
    pub fn formats(self, formats: [Format; 2]) -> Self {
        Self { formats: Some(formats), ..self }
    }

    pub fn file(&self) -> &'static str {
        self.file
    }

    /// The kernel's entry point, as a profiler shows it. Each is named as its file is.
    pub fn entry(&self) -> CString {
        let name = self.file.rsplit('/').next().unwrap_or_default();
        CString::new(name.trim_end_matches(".cu")).expect("no file's name holds a zero")
    }

    /// Whether it is a gated GEMM of two different formats.
    pub fn is_mixed(&self) -> bool {
        self.formats.is_some_and(|[first, second]| first != second)
    }

    /// Whether weights are decoded 32 at a time; see `weights.cuh`.
    pub fn is_block_quant(&self) -> bool {
        self.formats.is_some_and(|[first, second]| first != second || first.block_cols() > 1)
    }

    pub fn define(mut self, name: &'static str, value: impl Into<usize>) -> Self {
        self.defines.push((name, value.into()));
        self
    }

    /// The whole text, with includes resolved, so that it alone decides what is compiled.
    pub fn source(&self) -> Result<String> {
        let mut text: String = self.defines.iter().map(|(name, value)| format!("#define {name} {value}\n")).collect();
        self.append("platform/common.cuh", None, &mut text)?;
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
        let (grouped, mixed) = (u8::from(self.is_block_quant()), u8::from(first != second));
        let _ = writeln!(text, "#define BLOCK_QUANT {grouped}\n#define MIXED {mixed}");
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
        self.append(&format!("quant/{}.cuh", format.name()), Some(format), text)?;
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

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_kernel_has_an_entry_point_of_its_own_that_is_named_as_its_file() {
        let mut entries = HashSet::new();
        for &(file, body) in FILES.iter().filter(|(file, _)| file.ends_with(".cu")) {
            let entry = Spec::new(file).entry().into_string().unwrap();
            assert!(body.contains(&format!("\nKERNEL({entry}, ")), "{file}");
            assert!(entries.insert(entry), "{file}");
        }
    }
}
