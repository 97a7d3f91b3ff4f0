//! The weights that a model has asked its checkpoint for. Only the model knows their names and shapes.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use spillway_ir::{Blob, Format, Matrix};

use crate::safetensors::tensor::Tensor;
use crate::safetensors::{names, shards};
use crate::{Checkpoint, Result};

/// One canonical tensor. Each expert's projections count apart.
#[derive(Debug, Clone)]
pub struct Weight {
    /// The canonical name, after `mtp.` in a draft head.
    pub name: String,
    pub shape: Vec<usize>,
    /// The values, with the last dimension as columns. A vector's are F32, and in memory.
    pub matrix: Matrix,
    /// Whether the model takes it as plain numbers, as it does norms, biases and convolutions.
    pub is_vector: bool,
    /// The type that its file has it in.
    pub stored: Format,
}

/// A tensor that is stored with the language model, but is no part of it.
pub struct VisionTensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub format: Format,
    pub data: Blob,
}

#[derive(Default)]
pub(crate) struct RequestedWeights(Mutex<Vec<Weight>>);

impl RequestedWeights {
    fn lock(&self) -> MutexGuard<'_, Vec<Weight>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The stored tensors that went into those weights.
#[derive(Default)]
pub(crate) struct UsedTensors(Mutex<HashSet<String>>);

impl UsedTensors {
    pub(crate) fn insert(&self, name: &str) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(name.into());
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).contains(name)
    }
}

impl Checkpoint {
    /// Every weight that has been asked for, once, in the order of asking.
    pub fn weights(&self) -> Vec<Weight> {
        let (requested, mut seen) = (self.requested.lock(), HashSet::new());
        requested.iter().filter(|weight| seen.insert(&weight.name)).cloned().collect()
    }

    /// The folder with the model's settings and tokenizer, unless its weights' file holds those.
    pub fn folder(&self) -> Option<&Path> {
        self.gguf.is_none().then_some(&self.folder)
    }

    /// The vision tower among a folder's safetensors, by name. It must be unquantized.
    pub fn vision_tower(&self) -> Result<Vec<VisionTensor>> {
        if crate::is_ftw_or_q4nx(&self.folder) {
            return Ok(Vec::new());
        }
        let tensors = BTreeMap::from_iter(shards::read(&self.folder, None, &names::of_vision)?);
        let companion = |(name, tensor): (String, Tensor)| match tensor.format() {
            Ok(format) if format.is_float() => {
                Ok(VisionTensor { name, shape: tensor.shape, format, data: tensor.data })
            }
            _ => Err(tensor.refuse("is quantized")),
        };
        tensors.into_iter().map(companion).collect()
    }

    fn origin(&self, name: &str) -> Option<Format> {
        self.tensors.get(name)?.origin
    }

    /// For a weight of one expert, a tensor that holds all of the layer's.
    fn fused(&self, name: &str, leaf: &str) -> Option<&Tensor> {
        self.tensors.get(&format!("{}.experts.{leaf}", name.split_once(".experts.")?.0))
    }

    /// Adds a matrix's canonical name, and records it under that name.
    pub(crate) fn record_matrix(&self, name: &str, matrix: Matrix) -> Matrix {
        // Fused FP8 whose rows start partway through a block is read as F32.
        let leaf = if name.contains("down_proj") { "down_proj" } else { "gate_up_proj" };
        let widened = matrix.format == Format::F32 && self.fused(name, leaf).is_some_and(Tensor::is_e4m3);
        let format = if widened { Format::Fp8Block } else { matrix.format };
        self.record_stored_as(name, matrix, format)
    }

    pub(crate) fn record_stored_as(&self, name: &str, matrix: Matrix, format: Format) -> Matrix {
        let name = [self.prefix, name].concat();
        let matrix = matrix.named(&name);
        let (shape, stored) = (vec![matrix.rows, matrix.cols], self.origin(&name).unwrap_or(format));
        self.requested.lock().push(Weight { name, shape, matrix: matrix.clone(), is_vector: false, stored });
        matrix
    }

    pub(crate) fn record_vector(&self, name: &str, shape: &[usize], values: &Arc<[f32]>) {
        let of_file = || self.tensors.get(name).or_else(|| self.fused(name, "down_proj_bias"))?.format().ok();
        let stored = self.gguf.as_ref().map_or_else(of_file, |gguf| gguf.format(name)).unwrap_or(Format::F32);
        let (name, cols) = ([self.prefix, name].concat(), shape.last().map_or(1, |&cols| cols.max(1)));
        let (rows, values) = (values.len() / cols, values.clone());
        let data = Blob::derived(values.len(), size_of::<f32>(), move |first, out| {
            out.as_chunks_mut().0.iter_mut().zip(&values[first..]).for_each(|(out, value)| *out = value.to_le_bytes());
            Ok(())
        });
        let (names, stored) = ([name.clone()].into(), self.origin(&name).unwrap_or(stored));
        let matrix = Matrix { format: Format::F32, rows, cols, data, scales: Arc::default(), names, placement: None };
        self.requested.lock().push(Weight { name, shape: shape.into(), matrix, is_vector: true, stored });
    }
}
