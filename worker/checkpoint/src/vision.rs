//! A vision tower's files: among a model's safetensors, or in the `mmproj` that accompanies a GGUF.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use spillway_ir::Matrix;

use crate::inventory::{UsedTensors, VisionTensor};
use crate::{Checkpoint, Error, GgufModel, Result, Settings, files, gguf, skipped};

/// The first has the image processor's settings under `image_processor`, in newer checkpoints.
pub const PROCESSOR_FILES: [&str; 2] = ["processor_config.json", "preprocessor_config.json"];
/// How the tensors start that belong to an audio tower.
const AUDIO: [&str; 5] = ["a.", "mm.a.", "audio_tower.", "audio_model.", "embed_audio."];
/// The types of an `mmproj`, best first.
const TYPES: [&str; 4] = ["BF16", "F16", "F32", "Q8_0"];

/// A tower's settings and tensors, named as their container has them, but for any `model.`.
pub struct TowerFiles {
    path: PathBuf,
    pub is_mmproj: bool,
    /// All of `config.json`, or the `mmproj`'s metadata.
    pub config: Settings,
    /// Empty for an `mmproj`.
    pub processor: Settings,
    tensors: BTreeMap<String, VisionTensor>,
    used: UsedTensors,
}

/// Among the paths of a folder or a repository, the `mmproj` for a model. Its name must say nothing but its type, or
/// else be the model's: a folder may hold many models.
pub fn choose_mmproj<'a>(files: impl IntoIterator<Item = &'a str>, model: &GgufModel) -> Option<&'a str> {
    let words = |file: &GgufModel| {
        let name = file.name().replace(file.tag().unwrap_or_default(), "").to_ascii_lowercase();
        BTreeSet::from_iter(name.split(['-', '_', '.', ' ']).filter(|word| !word.is_empty()).map(String::from))
    };
    let own = words(model);
    let ranked = files.into_iter().filter_map(|path| {
        let file = GgufModel::of(path).filter(|file| !file.name().starts_with('.'))?;
        let mut words = words(&file);
        let is_projector = words.remove("mmproj");
        words.remove("model");
        let rank = TYPES.iter().position(|name| file.tag().is_some_and(|tag| tag.eq_ignore_ascii_case(name)));
        (is_projector && words.is_subset(&own)).then(|| (usize::MAX - words.len(), rank.unwrap_or(TYPES.len()), path))
    });
    ranked.min().map(|(.., path)| path)
}

impl Checkpoint {
    /// The `mmproj` beside a GGUF, or beside the folder that is named for its type.
    fn find_mmproj(file: &Path) -> Option<PathBuf> {
        let (folder, model) = (files::folder_of(file), GgufModel::of(file.file_name()?.to_str()?)?);
        let is_own = model.tag().is_some_and(|tag| folder.ends_with(tag));
        let among = |folder: &Path| {
            choose_mmproj(gguf::list_files(folder, 0).iter().map(String::as_str), &model).map(|name| folder.join(name))
        };
        among(folder).or_else(|| among(folder.parent().filter(|_| is_own)?))
    }

    /// The tower in `mmproj`, or else the checkpoint's own if it has one.
    pub fn open_tower(&self, mmproj: Option<&Path>) -> Result<Option<TowerFiles>> {
        let found = || Self::find_mmproj(self.gguf.as_ref()?.file());
        if let Some(path) = mmproj.map(PathBuf::from).or_else(found) {
            let (config, tensors) = gguf::read_shards(&path)?;
            config.only("general.architecture", &["clip"])?;
            let tensors = tensors.into_values().map(|gguf::GgufTensor { name, shape, format, data, .. }| {
                (name.clone(), VisionTensor { name, shape, format, data })
            });
            let (processor, tensors) = (Settings::new(&path, Default::default()), tensors.collect());
            return Ok(Some(TowerFiles {
                path,
                is_mmproj: true,
                config,
                processor,
                tensors,
                used: Default::default(),
            }));
        }
        let tensors = if self.gguf.is_some() { Vec::new() } else { self.vision_tower()? };
        if tensors.is_empty() {
            return Ok(None);
        }
        let [newer, older] = PROCESSOR_FILES.map(|name| Settings::read_optional(&self.folder.join(name)));
        let named = |tensor: VisionTensor| (tensor.name.trim_start_matches("model.").to_owned(), tensor);
        Ok(Some(TowerFiles {
            path: self.folder.clone(),
            is_mmproj: false,
            config: Settings::read(&self.folder.join("config.json"))?,
            processor: newer?.section("image_processor")?.map_or(older, Ok)?,
            tensors: tensors.into_iter().map(named).collect(),
            used: UsedTensors::default(),
        }))
    }
}

impl TowerFiles {
    pub fn refuse(&self, why: impl std::fmt::Display) -> Error {
        Error::new(&self.path, why)
    }

    /// How many values a tensor has, if it is there.
    pub fn len(&self, name: &str) -> Option<usize> {
        self.tensors.get(name).map(|tensor| tensor.shape.iter().product())
    }

    /// A tensor whose last dimensions make up `cols`, and whose others `rows`.
    pub fn matrix(&self, name: &str, rows: usize, cols: usize) -> Result<Matrix> {
        let tensor = self.tensors.get(name).ok_or_else(|| self.refuse(format_args!("tensor {name} is missing")))?;
        self.used.insert(name);
        let product = |sizes: &[usize]| sizes.iter().product::<usize>();
        let mut splits = (0..=tensor.shape.len()).map(|at| tensor.shape.split_at(at));
        if !splits.any(|(outer, inner)| [product(outer), product(inner)] == [rows, cols]) {
            return Err(self.refuse(format_args!("tensor {name} has shape {:?}, not {rows} × {cols}", tensor.shape)));
        }
        let matrix = Matrix::new(tensor.format, rows, cols, tensor.data.clone(), Default::default());
        Ok(matrix.map_err(|why| self.refuse(format_args!("tensor {name}: {why}")))?.named(name))
    }

    /// The values of some rows of such a tensor.
    pub fn rows(&self, name: &str, [rows, cols]: [usize; 2], wanted: std::ops::Range<usize>) -> Result<Vec<f32>> {
        let matrix = self.matrix(name, rows, cols)?;
        let mut values = vec![0.0; wanted.len() * cols];
        let read = wanted.zip(values.chunks_mut(cols)).try_for_each(|(row, out)| matrix.read_row(row, out));
        read.map(|()| values).map_err(|error| self.refuse(format_args!("tensor {name} is unreadable: {error}")))
    }

    /// Call this once every weight has been asked for.
    pub fn expect_all_used(&self) -> Result<()> {
        let is_idle =
            |name: &str| AUDIO.iter().any(|start| name.starts_with(start)) || skipped::has_ignorable_suffix(name);
        let mut unused = self.tensors.keys().filter(|name| !self.used.contains(name) && !is_idle(name));
        let Some(first) = unused.next() else { return Ok(()) };
        Err(self.refuse(format_args!("tensor {first} {}", skipped::left_over(1 + unused.count()))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_gets_its_own_projector_in_the_best_type_and_never_another_models() {
        let choose = |model, files: &'static str| choose_mmproj(files.split(' '), &GgufModel::of(model).unwrap());
        let plain = "a-Q8_0.gguf mmproj-F32.gguf mmproj-BF16.gguf mmproj-F16.gguf ._mmproj-BF16.gguf";
        assert_eq!(choose("Q8_0/a-UD-Q8_0-00001-of-00002.gguf", plain), Some("mmproj-BF16.gguf"));
        let named = "mmproj-Qwen3.5-9B-f16.gguf Qwen3.5-4B.mmproj-Q8_0.gguf";
        assert_eq!(choose("Qwen3.5-9B-Q4_K_M.gguf", named), Some("mmproj-Qwen3.5-9B-f16.gguf"));
        assert_eq!(choose("qwen3.5-4b.Q4_K_M.gguf", named), Some("Qwen3.5-4B.mmproj-Q8_0.gguf"));
        assert_eq!(choose("Qwen3.5-2B-Q4_K_M.gguf", named), None);
        assert_eq!(choose("gemma-4-Q4_0.gguf", "mmproj-model-f16.gguf"), Some("mmproj-model-f16.gguf"));
    }
}
