//! The embedded kernel source, and how one kernel's text is put together.

use std::ffi::CString;
use std::fmt::{Display, Write};

use spillway_ir::{Error, FP8_BLOCK, Format, Result};

use crate::compile::abi;
use crate::compile::codebook;
use crate::driver::{Target, TensorCores};

/// Every file under `csrc/` with its text, as `build.rs` lists them.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/sources.rs"));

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

    /// For a kernel that includes `mma_fragments.cuh`, which has another layout on Volta.
    pub fn with_fragments(self, target: &Target) -> Self {
        if target.tensor_cores == Some(TensorCores::Volta) { self.define("VOLTA", true) } else { self }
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
            Format::Nvfp4 | Format::Nvfp4Half => FP8_BLOCK,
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
