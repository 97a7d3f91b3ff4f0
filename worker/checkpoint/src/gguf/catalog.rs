//! Which GGUF models a folder or a repository holds, going by the names of its files.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

/// One model: a file, or a set of shards.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GgufModel {
    /// Its path without the shard's number and the extension.
    pub stem: String,
    /// Every file that it needs, in order, whether or not they were all listed.
    pub files: Vec<String>,
}

impl GgufModel {
    /// The model that a file belongs to, if the file is named as a GGUF.
    pub fn of(file: &str) -> Option<Self> {
        let (whole, extension) = file.rsplit_once('.').filter(|(_, end)| end.eq_ignore_ascii_case("gguf"))?;
        let Some((stem, count)) = shard(whole) else {
            return Some(Self { stem: whole.into(), files: vec![file.into()] });
        };
        let files = (1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}.{extension}")).collect();
        Some(Self { stem: stem.into(), files })
    }

    /// The language models among some paths, which have `/` between their parts.
    pub fn among<'a>(files: impl IntoIterator<Item = &'a str>) -> Vec<Self> {
        let visible = |file: &&str| file.split(['/', '\\']).all(|part| !part.is_empty() && !part.starts_with('.'));
        let models = files.into_iter().filter(visible).filter_map(Self::of).filter(|model| !model.is_companion());
        models.map(|model| (model.files[0].clone(), model)).collect::<BTreeMap<_, _>>().into_values().collect()
    }

    /// The language models in a folder, and in `depth` levels of folders under it.
    pub fn in_folder(folder: &Path, depth: usize) -> Vec<Self> {
        Self::among(list(folder, depth).iter().map(String::as_str))
    }

    /// The stem without its folder.
    pub fn name(&self) -> &str {
        self.stem.rsplit('/').next().unwrap_or_default()
    }

    /// The quantization that the path mentions, such as `Q4_K_M` or `UD-IQ2_XXS`.
    pub fn tag(&self) -> Option<&str> {
        const STARTS: [&str; 8] = ["Q", "IQ", "TQ", "F", "FP", "BF", "MXFP", "NVFP"];
        let (name, upper) = (&self.stem, self.stem.to_ascii_uppercase());
        let numbered = |rest: &str| rest.starts_with(|c: char| c.is_ascii_digit());
        let mut words = upper.rmatch_indices(['-', '.', ' ', '/', '_']).map(|(at, _)| at + 1).chain([0]);
        let start =
            words.find(|&at| STARTS.iter().any(|start| upper[at..].strip_prefix(start).is_some_and(numbered)))?;
        let end = name[start..].find(['-', '.', ' ', '/']).map_or(name.len(), |length| start + length);
        Some(&name[upper[..start].strip_suffix("UD-").map_or(start, str::len)..end])
    }

    /// A projector, a draft head or calibration data. "MTP" further on in a name marks a whole model with its head.
    fn is_companion(&self) -> bool {
        let name = self.name().to_ascii_lowercase();
        let has = |wanted: &str| name.split(|c: char| !c.is_ascii_alphanumeric()).any(|word| word == wanted);
        ["mtp-", "mtp_", "eagle3-", "dflash-", "dspark-"].iter().any(|start| name.starts_with(start))
            || self.stem.to_ascii_lowercase().starts_with("mtp/")
            || has("mmproj")
            || has("draft")
            || has("imatrix") && self.tag().is_none()
    }
}

/// Splits `NAME-00002-of-00003` into the name and the count.
fn shard(whole: &str) -> Option<(&str, u16)> {
    let number = |digits: &str| {
        digits.parse::<u16>().ok().filter(|_| digits.len() == 5 && digits.bytes().all(|byte| byte.is_ascii_digit()))
    };
    let (rest, count) = whole.rsplit_once("-of-")?;
    let (stem, index) = rest.rsplit_once('-')?;
    let count = number(count)?;
    (1..=count).contains(&number(index)?).then_some((stem, count))
}

pub(crate) fn list(folder: &Path, depth: usize) -> Vec<String> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let Ok(name) = entry.file_name().into_string() else { continue };
        if !entry.path().is_dir() {
            files.push(name);
        } else if depth > 0 {
            files.extend(list(&entry.path(), depth - 1).iter().map(|file| format!("{name}/{file}")));
        }
    }
    files
}
