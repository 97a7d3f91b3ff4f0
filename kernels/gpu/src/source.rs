//! The embedded kernel source, and how one kernel's text is put together.

use std::fmt::{Display, Write};

use spillway_backend::{Error, Format, Result};

use crate::abi;

macro_rules! embed {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../device/", $name)))),*] };
}

const FILES: &[(&str, &str)] = embed![
    "attention.cuh",
    "attention_flash.cu",
    "attention_merge.cu",
    "attention_portable.cu",
    "attention_prepare.cu",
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
    "formats/f16.cuh",
    "formats/f32.cuh",
    "formats/fp8-block.cuh",
    "formats/split.cuh",
    "fragments.cuh",
    "gather.cu",
    "norm.cu",
    "plan.cu",
    "post.cu",
    "product.cuh",
    "product_few.cu",
    "product_many.cu",
    "product_portable.cu",
    "product_tiles.cuh",
    "product_warpgroup.cu",
    "route.cu",
    "route.cuh",
    "route_report.cu",
    "sample.cu",
    "sample.cuh",
    "sample_parts.cu",
    "weights.cuh",
];

/// A kernel file and the constants to compile it with.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Spec {
    file: &'static str,
    format: Option<Format>,
    defines: Vec<(&'static str, usize)>,
}

impl Spec {
    pub fn new(file: &'static str) -> Self {
        Self { file, format: None, defines: Vec::new() }
    }

    pub fn format(self, format: Format) -> Self {
        Self { format: Some(format), ..self }
    }

    pub fn define(mut self, name: &'static str, value: impl Into<usize>) -> Self {
        self.defines.push((name, value.into()));
        self
    }

    /// The whole text, with includes resolved, so that it alone decides what is compiled.
    pub fn source(&self) -> Result<String> {
        let mut text: String = self.defines.iter().map(|(name, value)| format!("#define {name} {value}\n")).collect();
        self.append("common.cuh", &mut text)?;
        text += &abi::header();
        self.append(self.file, &mut text)?;
        Ok(text)
    }

    fn append(&self, file: &str, text: &mut String) -> Result<()> {
        let found = FILES.iter().find(|(name, _)| *name == file);
        let (_, body) = found.ok_or_else(|| Error::Invalid(format!("there is no GPU source {file}")))?;
        let _ = writeln!(text, "#line 1 \"{file}\"");
        for (index, line) in body.lines().enumerate() {
            let included = match (line.strip_prefix("#include "), self.format) {
                (Some("FORMAT"), Some(format)) => format!("formats/{}.cuh", format.name()),
                (Some(quoted), _) => quoted.trim_matches('"').to_owned(),
                (None, _) => {
                    text.extend([line, "\n"]);
                    continue;
                }
            };
            self.append(&included, text)?;
            let _ = writeln!(text, "#line {} \"{file}\"", index + 2);
        }
        Ok(())
    }
}

impl Display for Spec {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.file)?;
        self.format.iter().try_for_each(|format| write!(f, " {}", format.name()))?;
        self.defines.iter().try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}
