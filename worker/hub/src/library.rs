//! The models on this machine: those in the hub cache, and those under a folder. No weights are read.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use spillway_checkpoint::{GgufModel, ftw};

use crate::{
    cache::{self, Cached, Snapshot},
    gguf_tag, variables,
};

/// How far below a folder models are looked for. LM Studio's lie two down, in `PUBLISHER/NAME`.
const MAX_DEPTH: usize = 3;
const SHORT_COMMIT: usize = 7;

#[derive(Debug, Clone)]
pub struct Entry {
    /// `OWNER/NAME[:TAG][@REVISION]` in the hub cache, and elsewhere the name of the folder or the GGUF file.
    pub name: String,
    /// A shorter name that means this model too.
    pub alias: Option<String>,
    /// A folder, or the first file of a GGUF model.
    pub path: PathBuf,
    /// Of the weights' files.
    pub bytes: u64,
    /// Set for a model in the hub cache.
    pub commit: Option<String>,
    /// The `model_type`s in its config.json. A GGUF model has none.
    pub model_types: Vec<String>,
    /// For a GGUF model, its files. For a folder, none.
    pub(crate) gguf_files: Vec<PathBuf>,
}

/// The complete models in the hub cache, in order of name.
pub fn in_hub_cache() -> Vec<Entry> {
    let cache = variables::cache().and_then(|cache| std::path::absolute(cache).ok());
    cache.iter().flat_map(|cache| children(cache)).flat_map(|repository| in_repository(&repository)).collect()
}

/// Those of the main branch come first.
pub(crate) fn in_repository(repository: &Path) -> Vec<Entry> {
    let mut snapshots =
        Vec::from_iter(children(&repository.join("snapshots")).iter().filter_map(|it| Snapshot::at(it)));
    let main = Snapshot::main(repository).map(|main| main.commit);
    snapshots.sort_by_key(|snapshot| Some(&snapshot.commit) != main.as_ref());
    let mut entries = Vec::new();
    for snapshot in snapshots {
        let Some(id) = snapshot.hub_id() else { continue };
        let is_main = Some(&snapshot.commit) == main.as_ref();
        let revision = if is_main { String::new() } else { format!("@{}", revision_name(&snapshot)) };
        let (folder, commit) = (snapshot.folder(), Some(snapshot.commit.clone()));
        let is_folder_model = Cached::folder(snapshot.clone()).lacks().is_none();
        if is_folder_model {
            entries.push(Entry { commit: commit.clone(), ..of_folder(format!("{id}{revision}"), &folder) });
        }
        let models = cache::ggufs(&snapshot);
        let usual = gguf_tag::choose(&models, None).ok().filter(|_| !is_folder_model);
        for model in &models {
            let name = format!("{id}:{}{revision}", gguf_tag::label(&models, model));
            let alias = (usual == Some(model)).then(|| format!("{id}{revision}"));
            entries.push(Entry { alias, commit: commit.clone(), ..of_gguf(name, &folder, model) });
        }
    }
    entries
}

/// The branch or tag that stands for a snapshot, or else the start of its commit.
fn revision_name(snapshot: &Snapshot) -> String {
    let points_here = |file: &PathBuf| fs::read_to_string(file).is_ok_and(|commit| commit.trim() == snapshot.commit);
    let named = children(&snapshot.repository.join("refs")).into_iter().find(points_here);
    named.map_or_else(|| snapshot.commit.chars().take(SHORT_COMMIT).collect(), |file| last_part(&file))
}

/// The models under a folder, in order of path. Where two would have one name, the later is named by its path.
pub fn in_folder(root: &Path) -> Vec<Entry> {
    let (mut entries, mut names) = (Vec::new(), BTreeSet::new());
    let Ok(root) = std::path::absolute(root) else { return entries };
    walk(&root, MAX_DEPTH, &mut entries);
    for entry in &mut entries {
        if !names.insert(entry.name.clone()) {
            let parent = entry.path.parent().and_then(|parent| parent.strip_prefix(&root).ok());
            let parts = parent.into_iter().flatten().map(|part| part.to_string_lossy() + "/");
            entry.name.insert_str(0, &parts.collect::<String>());
        }
    }
    entries
}

fn walk(folder: &Path, depth: usize, entries: &mut Vec<Entry>) {
    let mut models = GgufModel::in_folder(folder, 0);
    models.retain(|model| model.files.iter().all(|file| folder.join(file).is_file()));
    if models.is_empty() && ["config.json", ftw::INDEX].iter().any(|file| folder.join(file).is_file()) {
        return entries.push(of_folder(last_part(folder), folder));
    }
    let alias = (models.len() == 1 && depth < MAX_DEPTH).then(|| last_part(folder));
    entries.extend(models.iter().map(|it| Entry { alias: alias.clone(), ..of_gguf(it.stem.clone(), folder, it) }));
    for child in children(folder).iter().filter(|child| depth > 0 && child.is_dir()) {
        walk(child, depth - 1, entries);
    }
}

fn of_folder(name: String, folder: &Path) -> Entry {
    let config = cache::parse_json(&fs::read(folder.join("config.json")).unwrap_or_default());
    let types = [&config["model_type"], &config["text_config"]["model_type"]];
    let model_types = types.into_iter().filter_map(|name| Some(name.as_str()?.to_owned())).collect();
    let bytes = weights_bytes(folder);
    Entry { name, alias: None, path: folder.into(), bytes, commit: None, model_types, gguf_files: Vec::new() }
}

fn of_gguf(name: String, folder: &Path, model: &GgufModel) -> Entry {
    let gguf_files = Vec::from_iter(model.files.iter().map(|file| folder.join(file)));
    let path = gguf_files[0].clone();
    Entry { name, alias: None, bytes: weights_bytes(&path), path, commit: None, model_types: Vec::new(), gguf_files }
}

/// The size of the weights of a model's folder, or of the model that a file is part of.
pub fn weights_bytes(path: &Path) -> u64 {
    let folder = if path.is_dir() { path } else { path.parent().unwrap_or(path) };
    let files = match GgufModel::of(&last_part(path)).filter(|_| !path.is_dir()) {
        Some(model) => model.files,
        None => cache::served_files(folder, |name| folder.join(name).is_file()).into_iter().flatten().collect(),
    };
    let bytes = files.iter().filter_map(|file| folder.join(file).metadata().ok()).map(|file| file.len()).sum::<u64>();
    // A file that is named by itself may have any name.
    bytes.max(path.metadata().ok().filter(|it| it.is_file()).map_or(0, |file| file.len()))
}

/// In order of name, without the hidden ones.
pub(crate) fn children(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut paths = Vec::from_iter(paths.filter(|path| !last_part(path).starts_with('.')));
    paths.sort();
    paths
}

/// The repository that a name of the form `OWNER/NAME[:TAG][@REVISION]` lies in.
pub(crate) fn repository_of(name: &str) -> Option<PathBuf> {
    cache::repository(crate::HubId::parse(name.split('@').next()?)?).ok()
}

/// The model in the hub cache that has this name.
pub(crate) fn named(name: &str) -> Option<Entry> {
    let is_it = |own: &String| own.eq_ignore_ascii_case(name);
    let entries = in_repository(&repository_of(name)?);
    entries.into_iter().find(|entry| is_it(&entry.name) || entry.alias.as_ref().is_some_and(is_it))
}

pub(crate) fn last_part(path: &Path) -> String {
    path.file_name().map_or("model".into(), |name| name.to_string_lossy().into_owned())
}
