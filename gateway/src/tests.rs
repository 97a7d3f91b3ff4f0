//! Holds the crate's layering, so that no import cycle forms between its folders.

use std::fs;
use std::path::{Path, PathBuf};

/// From the bottom up. A module may import from itself and from lower layers, but not from its peers. The
/// folders in `chat` may also use the types beside them, such as `Tool` and `Model`.
const LAYERS: &[&[&str]] = &[
    &["error", "json", "testing"],
    &["offload"],
    &["tokenizer"],
    &["chat::schema"],
    &["chat::grammar"],
    &["chat::formats"],
    &["chat::parser"],
    &["chat"],
    &["config"],
    &["cluster"],
    &["api::common"],
    &["api::anthropic", "api::openai", "api::responses"],
    &["api"],
    &["http"],
];

/// The layer and the module that a path from the crate's root lies in.
fn module_of(path: &str) -> Option<(usize, &'static str)> {
    let mut modules = LAYERS.iter().enumerate().flat_map(|(layer, names)| names.iter().map(move |&name| (layer, name)));
    modules.find(|(_, name)| format!("{path}::").starts_with(&format!("{name}::")))
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

/// Each path in `source` that begins with `crate` or `super`, from the crate's root and up to any brace.
fn imports(module: &[&str], source: &str) -> Vec<String> {
    let paths = source.split(|letter: char| !letter.is_alphanumeric() && !"_:".contains(letter));
    let resolve = |path: &str| {
        let segments: Vec<_> = path.split("::").collect();
        let parents = segments.iter().take_while(|&&segment| segment == "super").count();
        if path.starts_with("super::") {
            Some([&module[..module.len() - parents], &segments[parents..]].concat().join("::"))
        } else {
            path.strip_prefix("crate::").map(String::from)
        }
    };
    paths.filter_map(resolve).collect()
}

#[test]
fn every_import_points_to_a_lower_layer() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for file in files(&root) {
        let stem = file.strip_prefix(&root).unwrap().with_extension("");
        let module: Vec<_> = stem.iter().filter_map(|name| name.to_str()).filter(|&name| name != "mod").collect();
        if module == ["lib"] || module.contains(&"tests") {
            continue;
        }
        let own = module_of(&module.join("::")).unwrap_or_else(|| panic!("{} is in no layer", file.display()));
        let source = fs::read_to_string(&file).unwrap();
        for path in imports(&module, source.split("mod tests {").next().unwrap()) {
            let is_allowed = module_of(&path)
                .is_some_and(|other| other == own || other.0 < own.0 || other.1 == "chat" && module[0] == "chat");
            assert!(is_allowed, "{} may not import `crate::{path}`", file.display());
        }
    }
}
