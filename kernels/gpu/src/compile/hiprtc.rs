//! AMD's run-time compiler, which `hip-sys` does not cover.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::OnceLock;

use libloading::Library;
use spillway_ir::{Error, Result};

use crate::compile::rtc::{Rtc, load};
use crate::driver::amd::Architecture;

/// Leaves out a header that takes 0.3 s for every kernel. Not every version knows it.
const NO_HEADER: &str = "--hiprtc-no-builtin-header";
/// Kernels read memory as several types, and add floats only to device memory, where the instruction for it is safe.
const OPTIONS: [&str; 5] = ["-O3", "-std=c++17", "-w", "-fno-strict-aliasing", "-munsafe-fp-atomics"];

/// A compiler for one architecture.
pub struct Hiprtc {
    library: &'static Library,
    /// That of ROCm. `hiprtcVersion` gives the same number for all of them.
    version: String,
    architecture: Architecture,
    #[doc(hidden)]
    pub needs_header: bool,
}

/// The library of a major version of ROCm, from an installation that the environment names or from the library path.
/// It stays loaded, since the LLVM within it cannot be set up twice.
fn library(major: u32) -> Result<&'static Library> {
    static LOADED: OnceLock<Library> = OnceLock::new();
    if let Some(library) = LOADED.get() {
        return Ok(library);
    }
    let names = match cfg!(windows) {
        true => Vec::from_iter((0..10).rev().map(|minor| format!("hiprtc{major:02}{minor:02}.dll"))),
        false => vec![format!("libhiprtc.so.{major}"), "libhiprtc.so".into()],
    };
    let roots = ["ROCM_PATH", "HIP_PATH"]
        .into_iter()
        .filter_map(std::env::var_os)
        .filter(|root| !root.is_empty())
        .chain([OsString::from("/opt/rocm")]);
    let folders = roots.flat_map(|root| ["lib", "bin"].map(|folder| PathBuf::from(&root).join(folder)));
    let mut paths = [PathBuf::new()].into_iter().chain(folders).flat_map(|dir| names.iter().map(move |n| dir.join(n)));
    let found = paths.find_map(|path| load(&path)).ok_or_else(|| {
        Error::unavailable(
            format!("hiprtc, which compiles the kernels, was not found (tried {})", names.join(", ")),
            format!("install the HIP runtime of ROCm {major}, and set ROCM_PATH or put its folder on the library path"),
        )
    })?;
    Ok(LOADED.get_or_init(|| found))
}

impl Hiprtc {
    /// Finds the hiprtc of a version of ROCm, such as 6.4.43482, and sees that it knows the architecture.
    pub fn open(architecture: Architecture, [major, minor, patch]: [u32; 3]) -> Result<Self> {
        let version = format!("{major}.{minor}.{patch}");
        let mut compiler = Self { library: library(major)?, version, architecture, needs_header: false };
        if compiler.compile("").is_err() {
            compiler.needs_header = true;
            compiler.compile("").map_err(|error| {
                Error::unavailable(
                    format!("ROCm {} cannot compile for {}: {error}", compiler.version, compiler.architecture.name),
                    "install a ROCm that supports this card, with its device libraries, and set ROCM_PATH",
                )
            })?;
        }
        Ok(compiler)
    }

    /// Names the compiler, the architecture, the options and the primitives, on all of which compiled code depends.
    pub fn identity(&self) -> String {
        format!("hiprtc {} {}\n{OPTIONS:?}\n{}", self.version, self.architecture.name, self.architecture.program(""))
    }

    /// Compiles to a code object.
    pub fn compile(&self, source: &str) -> Result<Vec<u8>> {
        let target = format!("--offload-arch={}", self.architecture.name);
        let options = OPTIONS.into_iter().chain([target.as_str()]).chain((!self.needs_header).then_some(NO_HEADER));
        Rtc(self.library, "hiprtc").compile(&self.architecture.program(source), &Vec::from_iter(options), "GetCode")
    }
}
