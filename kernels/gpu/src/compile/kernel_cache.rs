//! The JIT cache: compiled kernels, kept in the process and on disk between runs.

use std::collections::HashMap;
use std::ffi::CStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs};

use spillway_ir::{Error, Result};

use crate::compile::source::Spec;
use crate::driver::{Driver, Function};
use crate::runtime::parallel;

#[derive(Default)]
pub struct KernelCache {
    loaded: HashMap<Spec, Function>,
}

impl KernelCache {
    /// The functions for these kernels, compiling those not seen before on all cores.
    pub fn functions(&mut self, driver: &dyn Driver, specs: &[Spec]) -> Result<Vec<Function>> {
        let missing: Vec<&Spec> = specs.iter().filter(|spec| !self.loaded.contains_key(spec)).collect();
        let functions = parallel::map(missing.clone(), |spec| {
            build(driver, &spec.source()?, &spec.entry()).map_err(|error| Error::Failed(format!("{spec}: {error}")))
        })?;
        self.loaded.extend(missing.into_iter().cloned().zip(functions));
        Ok(specs.iter().map(|spec| self.loaded[spec]).collect())
    }
}

fn build(driver: &dyn Driver, source: &str, entry: &CStr) -> Result<Function> {
    let compiler = &driver.target().compiler;
    let folder = cache_folder().filter(|_| !compiler.is_empty());
    let path = folder.map(|folder| folder.join(format!("{:016x}", digest((compiler, source)))));
    if let Some(function) = path.as_deref().and_then(read).and_then(|image| driver.load(&image, entry).ok()) {
        return Ok(function);
    }
    let image = driver.compile(source)?;
    if let Some(path) = path {
        // Without a writable cache, the next start only compiles again.
        let _ = write(&path, &image);
    }
    driver.load(&image, entry)
}

/// Where compiled kernels and their timings are kept.
pub fn cache_folder() -> Option<PathBuf> {
    let set = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let root = set("XDG_CACHE_HOME").or_else(|| set("LOCALAPPDATA")).or_else(|| Some(env::home_dir()?.join(".cache")));
    Some(root?.join("spillway").join("kernels"))
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A file is the image and then its digest, as a driver does not survive a damaged image.
fn read(path: &Path) -> Option<Vec<u8>> {
    let bytes = fs::read(path).ok()?;
    let (image, stored) = bytes.split_last_chunk()?;
    (digest(image).to_le_bytes() == *stored).then(|| image.to_vec())
}

fn write(path: &Path, image: &[u8]) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let draft = path.with_extension(std::process::id().to_string());
    fs::write(&draft, [image, &digest(image).to_le_bytes()].concat())?;
    fs::rename(draft, path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_file_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new").join("kernel");
        write(&path, b"machine code").unwrap();
        assert_eq!(read(&path).unwrap(), b"machine code");
        let whole = fs::read(&path).unwrap();
        for length in 0..whole.len() {
            fs::write(&path, &whole[..length]).unwrap();
            assert_eq!(read(&path), None);
        }
    }
}
