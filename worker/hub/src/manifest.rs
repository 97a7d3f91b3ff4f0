//! A manifest: which small files a commit has. Only that tells a file that is gone from one that never was.

use std::{collections::BTreeMap, fs, path::PathBuf};

use spillway_checkpoint::{TOOL_TEMPLATE_FILE, is_adapter};

use crate::cache::{Snapshot, parse_json};

/// Other tools fetch only what they need. Without one of these the replies would differ.
const ESSENTIAL: [&str; 7] = [
    "chat_template.jinja",
    TOOL_TEMPLATE_FILE,
    "generation_config.json",
    "tokenizer_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "1_Pooling/config.json",
];

/// The size and the ETag of each file, where the hub has given them.
pub type Manifest = BTreeMap<String, Option<(u64, String)>>;

/// Spillway's own, or else the tree that `huggingface_hub` keeps after a snapshot's download. They have one format.
pub fn read(snapshot: &Snapshot) -> Option<Manifest> {
    parse(own_path(snapshot)).or_else(|| {
        let mut tree = parse(snapshot.repository.join(format!("trees/{}.json", snapshot.commit)))?;
        tree.retain(|name, _| ESSENTIAL.contains(&name.as_str()) || is_adapter(name) || snapshot.has(name));
        Some(tree)
    })
}

/// Whether the snapshot has once held the whole model.
pub fn is_recorded(snapshot: &Snapshot) -> bool {
    own_path(snapshot).is_file()
}

/// One that cannot be written, or is cut short, only has the hub asked again.
#[cfg(feature = "download")]
pub fn record(snapshot: &Snapshot, manifest: &Manifest) {
    use serde_json::{Value, json};
    let entry = |(size, etag): &(u64, String)| json!({"size": size, "blob_id": etag});
    let files = Value::from_iter(manifest.iter().map(|(name, file)| (name.clone(), file.as_ref().map(entry))));
    let path = own_path(snapshot);
    let folder = fs::create_dir_all(path.parent().unwrap_or(&path));
    let _ = folder.and_then(|()| fs::write(path, json!({"files": files}).to_string()));
}

/// The number is the version of the format.
fn own_path(snapshot: &Snapshot) -> PathBuf {
    snapshot.repository.join(format!("spillway/manifests-1/{}.json", snapshot.commit))
}

fn parse(path: PathBuf) -> Option<Manifest> {
    let json = parse_json(&fs::read(path).ok()?);
    let entries = json["files"].as_object()?.iter().map(|(name, file)| {
        let etag = file["lfs_sha256"].as_str().or(file["blob_id"].as_str());
        (name.clone(), file["size"].as_u64().zip(etag.map(String::from)))
    });
    Some(entries.collect())
}
