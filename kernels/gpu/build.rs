//! Embeds the CUDA sources, and the bundle of compiled kernels that `SPILLWAY_KERNEL_BUNDLE` names or else an empty one.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> Result<(), String> {
    const VARIABLE: &str = "SPILLWAY_KERNEL_BUNDLE";
    println!("cargo::rerun-if-env-changed={VARIABLE}");
    let mut bundle = Vec::new();
    if let Some(path) = env::var_os(VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from) {
        let shown = path.display();
        println!("cargo::rerun-if-changed={shown}");
        bundle = fs::read(&path).map_err(|error| format!("{VARIABLE}={shown}: {error}; give an absolute path"))?;
        if !bundle.starts_with(b"SPWYPTX") {
            return Err(format!("{VARIABLE}={shown} is not a bundle of kernels"));
        }
    }
    let folder = PathBuf::from(env::var_os("OUT_DIR").ok_or("Cargo did not set OUT_DIR")?);
    println!("cargo::rerun-if-changed=csrc");
    let written = sources().and_then(|sources| fs::write(folder.join("sources.rs"), sources));
    written.and_then(|()| fs::write(folder.join("kernels.bundle"), bundle)).map_err(|error| error.to_string())
}

/// A Rust expression that lists the name and the text of each source in the folders of `csrc/`.
fn sources() -> io::Result<String> {
    let mut entries = Vec::new();
    for folder in fs::read_dir("csrc")?.flatten().filter(|entry| entry.path().is_dir()) {
        for file in fs::read_dir(folder.path())? {
            let name = format!("{}/{}", folder.file_name().display(), file?.file_name().display());
            if name.ends_with(".cu") || name.ends_with(".cuh") {
                let path = format!("concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/csrc/\", {name:?})");
                entries.push(format!("({name:?}, include_str!({path})),\n"));
            }
        }
    }
    entries.sort();
    Ok(format!("&[{}]", entries.concat()))
}
