//! A scratch model folder, and ways to spoil its JSON. The architectures' tests use it too.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

/// A name, a safetensors type, a shape and the bytes.
pub type Tensor = (String, &'static str, Vec<usize>, Vec<u8>);

/// An F32 tensor that holds 0, 1, 2 and so on.
pub fn counting(name: &str, shape: &[usize]) -> Tensor {
    let bytes = (0..shape.iter().product()).flat_map(|index: usize| (index as f32).to_le_bytes()).collect();
    (name.into(), "F32", shape.into(), bytes)
}

pub fn header_and_data(tensors: &[Tensor]) -> (Value, Vec<u8>) {
    let (mut header, mut data) = (Map::from_iter([("__metadata__".into(), json!({"format": "pt"}))]), Vec::new());
    for (name, dtype, shape, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        header.insert(name.clone(), json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}));
        data.extend(bytes);
    }
    (header.into(), data)
}

pub fn join(header: &Value, data: &[u8]) -> Vec<u8> {
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

pub fn safetensors(tensors: &[Tensor]) -> Vec<u8> {
    let (header, data) = header_and_data(tensors);
    join(&header, &data)
}

pub struct Folder(TempDir);

impl Folder {
    /// A folder with an empty config and, unless there are no tensors, a `model.safetensors`.
    pub fn new(tensors: &[Tensor]) -> Self {
        let folder = Self(TempDir::with_prefix("我的 模型 ").unwrap());
        folder.write("config.json", "{}");
        if !tensors.is_empty() {
            folder.write("model.safetensors", safetensors(tensors));
        }
        folder
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(name);
        fs::write(&path, bytes).unwrap();
        path
    }
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T, impl Display>, parts: &[&str]) {
    let Err(error) = result else { panic!("accepted, rather than refused with {parts:?}") };
    let message = error.to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}

pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() }
}

/// Which nodes of a document to replace, and with what.
pub fn mutations() -> impl Strategy<Value = Vec<(Index, Value)>> {
    let odd = json!([
        null, true, false, -1, 0, 1, 2, 3, 8, 0.5, 1e-300, 1e300, 1u64 << 20, 1u64 << 32, 1u64 << 61, i64::MIN,
        u64::MAX, "", "a\nb", "F8_E4M3", "F4", "U8", "yarn", "llama3", "linear", [], [0, 0], [u64::MAX, u64::MAX],
        {}, {"a": 1},
    ]);
    prop::collection::vec((any::<Index>(), select(odd.as_array().unwrap().clone())), 1..4)
}

pub fn mutate(mut document: Value, mutations: Vec<(Index, Value)>) -> Value {
    fn pointers(node: &Value, at: String) -> Vec<String> {
        let fields = node.as_object().into_iter().flatten().map(|(key, child)| (key.replace('/', "~1"), child));
        let items = node.as_array().into_iter().flatten().enumerate().map(|(index, child)| (index.to_string(), child));
        fields
            .chain(items)
            .flat_map(|(key, child)| pointers(child, format!("{at}/{key}")))
            .chain([at.clone()])
            .collect()
    }
    for (index, value) in mutations {
        let pointer = index.get(&pointers(&document, String::new())).clone();
        *document.pointer_mut(&pointer).unwrap() = value;
    }
    document
}
