//! Embeds the bundle of compiled kernels that `SPILLWAY_KERNEL_BUNDLE` names, or else an empty one.

use std::path::PathBuf;
use std::{env, fs};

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
    fs::write(folder.join("kernels.bundle"), bundle).map_err(|error| error.to_string())
}
